"""Check runs: the rules for writing one, which GraphQL shares, and the REST routes."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, AwareDatetime, Field, model_validator

from runferry.sandbox.http.routing import API, Body, Call
from runferry.sandbox.http.shapes import identity, repo_page, repo_url, show_app
from runferry.sandbox.http.wire import ApiError, HttpResponse, Json, not_found, reply, timestamp
from runferry.sandbox.records import StoredCheck, StoredRepository
from runferry.sandbox.world import ApiCaller, World

TEXT_BYTES = 65_535
ANNOTATIONS_PER_REQUEST = 50
STALE_SECONDS = 14 * 24 * 3600


def _within_limit(text: str) -> str:
    if (size := len(text.encode())) > TEXT_BYTES:
        raise ValueError(f"only {TEXT_BYTES} bytes are allowed; {size} were supplied")
    return text


LongText = Annotated[str, AfterValidator(_within_limit)]


class NewAnnotation(Body):
    """One annotation, as a caller sends it."""

    path: str = Field(min_length=1)
    start_line: int
    end_line: int
    start_column: int | None = None
    end_column: int | None = None
    annotation_level: Literal["notice", "warning", "failure"]
    message: LongText = Field(min_length=1)
    title: str | None = Field(None, max_length=255)
    raw_details: LongText | None = None

    @model_validator(mode="after")
    def _has_a_possible_range(self) -> Self:
        if self.end_line < self.start_line:
            raise ValueError("end_line is before start_line")
        if self.start_line != self.end_line and (self.start_column or self.end_column):
            raise ValueError("columns are allowed only within one line")
        return self


class OutputBody(Body):
    """The `output` of a check, as a caller sends it."""

    title: str
    summary: LongText
    text: LongText | None = None
    annotations: list[NewAnnotation] = Field([], max_length=ANNOTATIONS_PER_REQUEST)


Conclusion = Literal["action_required", "cancelled", "failure", "neutral", "success", "skipped", "timed_out"]


class CheckChange(Body):
    """The body of a call that updates a check."""

    name: str | None = Field(None, min_length=1)
    details_url: str | None = Field(None, pattern="^https?://")
    external_id: str | None = None
    status: Literal["queued", "in_progress", "completed"] | None = None  # the others are for Actions alone
    conclusion: Conclusion | None = None
    started_at: AwareDatetime | None = None
    completed_at: AwareDatetime | None = None
    output: OutputBody | None = None

    @model_validator(mode="after")
    def _ends_with_a_conclusion(self) -> Self:
        if (self.status == "completed" or self.completed_at) and self.conclusion is None:
            raise ValueError("a completed check needs a conclusion")
        return self


class NewCheck(CheckChange):
    """The body of a call that creates a check."""

    name: str = Field(min_length=1)
    head_sha: str


def add_check(world: World, caller: ApiCaller, repo: StoredRepository, new: NewCheck) -> StoredCheck:
    assert caller.app, "only apps have the permission"
    if new.head_sha not in repo.commits:
        raise ApiError(422, f"No commit found for SHA: {new.head_sha}")
    now = world.now()
    check = StoredCheck(
        world.next_id(), repo.id, caller.app, new.head_sha, new.name, now, now, started_at=now
    )
    _apply(check, new, now)
    repo.checks_by_commit[check.head_sha].append(check)
    world.checks_by_id[check.id] = check
    _announce(world, check)
    return check


def change_check(world: World, caller: ApiCaller, check: StoredCheck, change: CheckChange) -> None:
    if check.app is not caller.app:
        raise ApiError(403, "A check run can only be modified by the GitHub App that created it.")
    _apply(check, change, world.now())
    _announce(world, check)


def find_check(world: World, repo: StoredRepository, number: int) -> StoredCheck:
    check = world.checks_by_id.get(number)
    if check is None or check.repository_id != repo.id:
        raise not_found()
    if 0 <= world.now() - check.created_at < world.options.check_lag_seconds:
        raise not_found()
    return aged(world, check)


def aged(world: World, check: StoredCheck) -> StoredCheck:
    """The check, marked stale if it was left open too long."""
    if check.conclusion is None and world.now() > check.created_at + STALE_SECONDS:
        check.status, check.conclusion = "completed", "stale"
        check.completed_at = check.concluded_at = check.created_at + STALE_SECONDS
    return check


def _apply(check: StoredCheck, change: CheckChange, now: float) -> None:
    check.name = change.name or check.name
    check.details_url = change.details_url or check.details_url
    check.external_id = change.external_id or check.external_id
    if change.started_at:
        check.started_at = change.started_at.timestamp()
    if output := change.output:
        check.title, check.summary, check.text = output.title, output.summary, output.text
        check.annotations += [annotation.model_dump() for annotation in output.annotations]
    check.updated_at = now
    check.writes += 1
    if change.conclusion:
        check.completed_at = change.completed_at.timestamp() if change.completed_at else now
        check.concluded_at = check.concluded_at or now
        check.status, check.conclusion = "completed", change.conclusion
    elif change.status and check.status != "completed":  # a completed check does not reopen
        check.status = change.status


def _announce(world: World, check: StoredCheck) -> None:
    for listener in world.check_listeners:
        listener(check)


@API.add("POST {repo}/check-runs", "checks:write", writes="check")
def create_check(call: Call) -> HttpResponse:
    check = add_check(call.world, call.caller, call.repo, call.body(NewCheck))
    return reply(_show(call, check), 201)


@API.add("GET {repo}/check-runs/{check_id}", "checks:read")
def get_check(call: Call) -> HttpResponse:
    return reply(_show(call, _find(call)))


@API.add("PATCH {repo}/check-runs/{check_id}", "checks:write", writes="update")
def update_check(call: Call) -> HttpResponse:
    check = _find(call)
    change_check(call.world, call.caller, check, call.body(CheckChange))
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
        aged(call.world, check)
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
    return find_check(call.world, call.repo, int(call.params["check_id"]))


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
