"""The JSON of accounts, apps and repositories, which many replies embed."""

from runferry.sandbox.http.wire import Json, timestamp
from runferry.sandbox.records import Account, App, StoredRepository
from runferry.sandbox.world import World

_ACCOUNT_LINKS = "followers following gists starred subscriptions organizations repos events received_events"
_REPOSITORY_LINKS = """archive assignees blobs branches collaborators comments commits compare contents
    contributors deployments downloads events forks git_commits git_refs git_tags issue_comment issue_events
    issues keys labels languages merges milestones notifications pulls releases stargazers statuses
    subscribers subscription tags teams trees hooks"""
_REPOSITORY_COUNTS = """forks forks_count stargazers_count watchers watchers_count size open_issues
    open_issues_count subscribers_count network_count"""
_REPOSITORY_FLAGS = "has_projects has_wiki has_pages has_downloads has_discussions archived disabled"


def links(base: str, names: str) -> Json:
    return {f"{name}_url": f"{base}/{name}" for name in names.split()}


def identity(prefix: str, number: int) -> Json:
    return {"id": number, "node_id": f"{prefix}_{number}"}


def repo_url(world: World, repo: StoredRepository) -> str:
    return f"{world.api_url}/repos/{repo.full_name}"


def repo_page(world: World, repo: StoredRepository) -> str:
    return f"{world.url}/{repo.full_name}"


def show_account(world: World, account: Account) -> Json:
    path = account.login.replace("[bot]", "%5Bbot%5D")
    url = f"{world.api_url}/users/{path}"
    return {
        **identity("U", account.id),
        "login": account.login,
        "type": account.type,
        "site_admin": False,
        "gravatar_id": "",
        "url": url,
        "html_url": f"{world.url}/{path}",
        "avatar_url": f"{world.url}/avatars/u/{account.id}",
        **links(url, _ACCOUNT_LINKS),
    }


def show_app(world: World, app: App) -> Json:
    return {
        **identity("A", app.id),
        "slug": app.slug,
        "name": app.slug,
        "description": "",
        "owner": show_account(world, world.account("sandbox", "Organization")),
        "external_url": world.url,
        "html_url": f"{world.url}/apps/{app.slug}",
        "created_at": timestamp(world.created_at),
        "updated_at": timestamp(world.created_at),
        "permissions": app.permissions,
        "events": [],
    }


def show_repository(world: World, repo: StoredRepository) -> Json:
    url, page = repo_url(world, repo), repo_page(world, repo)
    return {
        **identity("R", repo.id),
        "name": repo.name,
        "full_name": repo.full_name,
        "owner": show_account(world, repo.owner),
        "private": repo.private,
        "visibility": "private" if repo.private else "public",
        "fork": repo.fork,
        "default_branch": repo.default_branch,
        "has_issues": repo.has_issues,
        "url": url,
        "html_url": page,
        "svn_url": page,
        **dict.fromkeys(("clone_url", "git_url", "ssh_url"), f"{page}.git"),
        **dict.fromkeys(("created_at", "updated_at", "pushed_at"), timestamp(repo.created_at)),
        **dict.fromkeys(("description", "license", "mirror_url", "homepage", "language")),
        **dict.fromkeys(_REPOSITORY_COUNTS.split(), 0),
        **dict.fromkeys(_REPOSITORY_FLAGS.split(), False),
        **links(url, _REPOSITORY_LINKS),
    }
