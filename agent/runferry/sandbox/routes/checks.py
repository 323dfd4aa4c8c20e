"""Check runs over REST."""

from runferry.sandbox import checks
from runferry.sandbox.http.routing import API, Call
from runferry.sandbox.http.shapes import identity, repo_page, repo_url, show_app
from runferry.sandbox.http.wire import ApiError, HttpResponse, Json, reply, timestamp
from runferry.sandbox.records import StoredCheck


@API.add("POST {repo}/check-runs", "checks:write", writes="check")
def create_check(call: Call) -> HttpResponse:
    check = checks.create_check(call.world, call.caller, call.repo, call.body(checks.NewCheck))
    return reply(_show(call, check), 201)


@API.add("GET {repo}/check-runs/{check_id}", "checks:read")
def get_check(call: Call) -> HttpResponse:
    return reply(_show(call, _find(call)))


@API.add("PATCH {repo}/check-runs/{check_id}", "checks:write", writes="update")
def update_check(call: Call) -> HttpResponse:
    check = _find(call)
    checks.update_check(call.world, call.caller, check, call.body(checks.CheckChange))
    return reply(_show(call, check))


@API.add("GET {repo}/check-runs/{check_id}/annotations", "checks:read")
def list_annotations(call: Call) -> HttpResponse:
    check = _find(call)
    blobs = f"{repo_page(call.world, call.repo)}/blob/{check.head_sha}"
    return call.page(check.annotations, lambda item: item | {"blob_href": f"{blobs}/{item['path']}"})


@API.add("GET {repo}/commits/{ref*}/check-runs", "checks:read")
def list_checks(call: Call) -> HttpResponse:
    commit = call.repo.resolve(call.params["ref"])
    if commit is None:
        raise ApiError(422, f"No commit found for SHA: {call.params['ref']}")
    query = call.query
    found = [
        checks.aged(call.world, check)
        for check in call.listed(call.repo.checks_by_commit[commit.sha])
        if query.get("check_name") in (None, check.name) and query.get("app_id") in (None, str(check.app.id))
    ]
    if query.get("filter") != "all":
        found = sorted({(c.app.id, c.name): c for c in found}.values(), key=lambda check: check.id)
    found = [check for check in reversed(found) if query.get("status") in (None, check.status)]
    return call.page(
        found,
        lambda check: _show(call, check),
        "check_runs",
        lambda c: (len(found), c.id, c.writes, c.status),
    )


def _find(call: Call) -> StoredCheck:
    return checks.find_check(call.world, call.repo, int(call.params["check_id"]))


def _show(call: Call, check: StoredCheck) -> Json:
    url = f"{repo_url(call.world, call.repo)}/check-runs/{check.id}"
    return {
        **identity("CR", check.id),
        "name": check.name,
        "head_sha": check.head_sha,
        "external_id": check.external_id,
        "status": check.status,
        "conclusion": check.conclusion,
        "started_at": timestamp(check.started_at),
        "completed_at": timestamp(check.completed_at),
        "url": url,
        "html_url": f"{repo_page(call.world, call.repo)}/runs/{check.id}",
        "details_url": check.details_url or call.world.url,
        "output": {
            "title": check.title,
            "summary": check.summary,
            "text": check.text,
            "annotations_count": len(check.annotations),
            "annotations_url": f"{url}/annotations",
        },
        "check_suite": {"id": int(check.head_sha[:6], 16) + check.app.id},
        "app": show_app(call.world, check.app),
        "pull_requests": [],
    }
