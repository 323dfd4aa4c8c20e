"""A repository, its commits, its pull requests and its people."""

from urllib.parse import quote

from runferry.sandbox.commits import AUTHOR
from runferry.sandbox.http.routing import API, Call
from runferry.sandbox.http.shapes import identity, links, repo_page, repo_url, show_account, show_repository
from runferry.sandbox.http.wire import ApiError, HttpResponse, Json, reply, timestamp
from runferry.sandbox.records import StoredRepository

BASE_PERMISSIONS = {"triage": "read", "maintain": "write"}
PULL_LINKS = "comments commits statuses html issue review_comments review_comment self"


@API.add("GET {repo}", "metadata:read")
def get_repository(call: Call) -> HttpResponse:
    return reply(show_repository(call.world, call.repo))


@API.add("GET {repo}/commits/{ref*}", "contents:read")
def get_commit(call: Call) -> HttpResponse:
    commit = call.repo.resolve(call.params["ref"])
    if commit is None:
        raise ApiError(422, f"No commit found for SHA: {call.params['ref']}")
    base = repo_url(call.world, call.repo)
    author = AUTHOR | {"date": timestamp(commit.time)}
    return reply(
        {
            "sha": commit.sha,
            "node_id": f"C_{commit.sha}",
            "parents": [{"sha": p.sha, "url": f"{base}/commits/{p.sha}"} for p in commit.parents],
            "author": None,
            "committer": None,
            "commit": {
                "message": commit.message,
                "author": author,
                "committer": author,
                "comment_count": 0,
                "tree": {"sha": commit.tree, "url": f"{base}/git/trees/{commit.tree}"},
                "url": f"{base}/git/commits/{commit.sha}",
            },
            "url": f"{base}/commits/{commit.sha}",
            "comments_url": f"{base}/commits/{commit.sha}/comments",
            "html_url": f"{repo_page(call.world, call.repo)}/commit/{commit.sha}",
        }
    )


@API.add("GET {repo}/git/matching-refs/{ref*}", "contents:read")
def list_matching_refs(call: Call) -> HttpResponse:
    base, start = f"{repo_url(call.world, call.repo)}/git", f"refs/{call.params['ref']}"

    def show(ref: str, sha: str) -> Json:
        target = {"type": "commit", "sha": sha, "url": f"{base}/commits/{sha}"}
        return {"ref": ref, "node_id": f"REF_{sha}", "url": f"{base}/{quote(ref)}", "object": target}

    return reply([show(ref, head.sha) for ref, head in call.repo.refs.items() if ref.startswith(start)])


@API.add("GET {repo}/collaborators/{login}/permission", "metadata:read")
def get_permission(call: Call) -> HttpResponse:
    if call.caller.kind == "anonymous":
        raise ApiError(401, "Requires authentication")
    person = call.world.accounts.get(call.params["login"].lower())
    if person is None:
        raise ApiError(404, f"{call.params['login']} is not a user")
    role = call.repo.roles.get(person.login, "none" if call.repo.private else "read")
    user = show_account(call.world, person) | {"role_name": role}
    return reply({"permission": BASE_PERMISSIONS.get(role, role), "role_name": role, "user": user})


@API.add("GET {repo}/pulls/{number}", "pull_requests:read")
def get_pull(call: Call) -> HttpResponse:
    repo, pull = call.repo, call.lookup(call.repo.pulls, "number")
    issue = pull.issue
    url = f"{repo_url(call.world, repo)}/pulls/{pull.number}"
    return reply(
        {
            **identity("PR", issue.id),
            **{name: getattr(issue, name) for name in ("number", "state", "title", "body")},
            **{name: timestamp(getattr(issue, name)) for name in ("created_at", "updated_at", "closed_at")},
            "user": show_account(call.world, issue.creator),
            "head": _show_end(call, pull.head_repository, pull.branch, pull.head_sha),
            "base": _show_end(call, repo, repo.default_branch, repo.sha),
            "merge_commit_sha": pull.merge_sha,
            "merged": pull.merged,
            "merged_at": timestamp(issue.closed_at) if pull.merged else None,
            "mergeable": pull.mergeable,
            "mergeable_state": {True: "clean", False: "dirty", None: "unknown"}[pull.mergeable],
            "author_association": "MEMBER" if pull.head_repository is repo else "NONE",
            "labels": [],
            **dict.fromkeys(("locked", "maintainer_can_modify"), False),
            **dict.fromkeys(("milestone", "assignee", "auto_merge", "merged_by")),
            **dict.fromkeys(("comments", "review_comments", "commits", "additions", "deletions"), 0),
            "changed_files": len(pull.changes),
            "url": url,
            "html_url": f"{repo_page(call.world, repo)}/pull/{pull.number}",
            **links(url, "diff patch issue commits review_comments review_comment comments statuses"),
            "_links": {name: {"href": url} for name in PULL_LINKS.split()},
        }
    )


def _show_end(call: Call, repo: StoredRepository, branch: str, sha: str) -> Json:
    return {
        "label": f"{repo.owner.login}:{branch}",
        "ref": branch,
        "sha": sha,
        "repo": show_repository(call.world, repo),
        "user": show_account(call.world, repo.owner),
    }
