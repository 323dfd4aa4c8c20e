"""The App, its installations and their tokens; and who a token is and what it has left."""

from pydantic import Field

from runferry.sandbox.http.auth import grants, is_member
from runferry.sandbox.http.routing import API, Body, Call
from runferry.sandbox.http.shapes import show_account, show_app, show_repository
from runferry.sandbox.http.wire import ApiError, HttpResponse, Json, not_found, reply, timestamp
from runferry.sandbox.records import Installation
from runferry.sandbox.world import ApiCaller, World

# Installation tokens may be this long, and hold dots.
TOKEN_PADDING = "." + "x" * 240 + "." + "y" * 240


class TokenScope(Body):
    """The body of a call for an installation token, which may narrow its repositories and permissions."""

    repositories: list[str] = Field([])
    repository_ids: list[int] = Field([])
    permissions: dict[str, str] = Field({})


@API.add("GET /app", "app")
def get_app(call: Call) -> HttpResponse:
    world = call.world
    return reply(show_app(world, world.app) | {"installations_count": len(world.installations)})


@API.add("GET /app/installations", "app")
def list_installations(call: Call) -> HttpResponse:
    return call.page(list(call.world.installations.values()), lambda item: _show(call.world, item))


@API.add("GET {repo}/installation", "app")
def get_installation(call: Call) -> HttpResponse:
    installation = call.world.installations.get(call.repo.owner.login)
    if installation is None or not call.repo.installed:
        raise not_found()
    return reply(_show(call.world, installation))


@API.add("POST /app/installations/{installation_id}/access_tokens", "app")
def create_token(call: Call) -> HttpResponse:
    world, scope = call.world, call.body(TokenScope)
    installation = call.lookup({i.id: i for i in list(world.installations.values())}, "installation_id")
    if installation.suspended:
        raise ApiError(403, "This installation has been suspended")
    if not all(grants(installation.permissions, name, level) for name, level in scope.permissions.items()):
        raise ApiError(422, "The permissions requested are not granted to this installation.")
    caller = ApiCaller(
        kind="installation",
        account=world.app.bot,
        budget=f"installation ID {installation.id}",
        permissions={"metadata": "read"} | (scope.permissions or installation.permissions),
        app=world.app,
        installation=installation,
        repository_ids=_chosen_repositories(world, installation, scope),
        expires_at=int(world.now() + world.options.installation_token_seconds),
        known_from=world.now() + world.options.token_lag_seconds,
    )
    token = {
        "token": world.issue_token("ghs_", caller, TOKEN_PADDING),
        "expires_at": timestamp(caller.expires_at),
        "permissions": caller.permissions,
        "repository_selection": "selected",
    }
    return reply(token, 201)


@API.add("GET /installation/repositories")
def list_repositories(call: Call) -> HttpResponse:
    if call.caller.app is None:
        raise ApiError(403, "You must authenticate with an installation access token.")
    repos = [repo for repo in list(call.world.repositories.values()) if is_member(call.caller, repo)]
    return call.page(repos, lambda repo: show_repository(call.world, repo), "repositories")


@API.add("GET /rate_limit")
def get_rate_limit(call: Call) -> HttpResponse:
    resources = {
        name: call.limits.quota(call.caller, name).figures() for name in ("core", "graphql", "search")
    }
    return reply({"resources": resources, "rate": resources["core"]})


@API.add("GET /user")
def get_user(call: Call) -> HttpResponse:
    if call.caller.kind == "anonymous":
        raise ApiError(401, "Requires authentication")
    if call.caller.kind != "person":
        raise ApiError(403, "Resource not accessible by integration")
    profile = {
        "user_view_type": "public",
        **dict.fromkeys(("name", "company", "blog", "location", "email", "hireable", "bio")),
        **dict.fromkeys(("public_repos", "public_gists", "followers", "following"), 0),
        **dict.fromkeys(("created_at", "updated_at"), timestamp(call.world.created_at)),
    }
    return reply(show_account(call.world, call.caller.account) | profile)


def _chosen_repositories(
    world: World, installation: Installation, scope: TokenScope
) -> frozenset[int] | None:
    if not scope.repositories and not scope.repository_ids:
        return None
    repos = list(world.repositories.values())
    ids = {r.name.lower(): r.id for r in repos if r.installed and r.owner is installation.account}
    chosen = frozenset(scope.repository_ids) | {ids.get(name.lower(), 0) for name in scope.repositories}
    if not chosen <= set(ids.values()):
        raise ApiError(
            422,
            "There is at least one repository that does not exist or is not accessible to the installation.",
        )
    return chosen


def _show(world: World, installation: Installation) -> Json:
    return {
        "id": installation.id,
        "account": show_account(world, installation.account),
        "app_id": world.app.id,
        "app_slug": world.app.slug,
        "target_id": installation.account.id,
        "target_type": installation.account.type,
        "repository_selection": "selected",
        "permissions": installation.permissions,
        "events": [],
        "access_tokens_url": f"{world.api_url}/app/installations/{installation.id}/access_tokens",
        "repositories_url": f"{world.api_url}/installation/repositories",
        "html_url": f"{world.url}/settings/installations/{installation.id}",
        "created_at": timestamp(world.created_at),
        "updated_at": timestamp(world.created_at),
        "single_file_name": None,
        "suspended_by": None,
        "suspended_at": timestamp(world.created_at) if installation.suspended else None,
    }
