"""Writing check runs, many to a GraphQL call, and finding the ones whose creation was never confirmed."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from runferry.errors import UnavailableError
from runferry.event_loop import loop_time
from runferry.github.api import Api
from runferry.github.budget import Cost
from runferry.github.transport import LimitedError, RejectedError, is_limit_error
from runferry.model.data.origin import Repository
from runferry.model.protocol.reply import DUPLICATE
from runferry.results.check_text import Annotation, CheckOutput

REJECTIONS = {"FORBIDDEN": 403, "NOT_FOUND": 404, "UNPROCESSABLE": 422, "VALIDATION": 422}


@dataclass(frozen=True)
class CheckWrite:
    """All that one check should show."""

    repository: Repository
    head_sha: str
    name: str
    external_id: str
    output: CheckOutput
    node_id: str | None = None  # None: create it
    started: bool = True
    conclusion: str | None = None
    started_at: float | None = None
    completed_at: float | None = None
    details_url: str | None = None


@dataclass(frozen=True)
class CheckRun:
    """How GitHub identifies a check that was written."""

    id: int
    node_id: str
    url: str


def cost_of(writes: Sequence[CheckWrite]) -> Cost:
    creations = sum(write.node_id is None for write in writes)
    return Cost("graphql", creations, len(writes) - creations)


async def write_checks(api: Api, writes: Sequence[CheckWrite]) -> list[CheckRun | UnavailableError]:
    """One result for each write, all of one installation. A plain UnavailableError: it may have been made."""
    declared, calls, variables = [], [], {}
    for index, write in enumerate(writes):
        verb = "update" if write.node_id else "create"
        declared.append(f"$c{index}: {verb.capitalize()}CheckRunInput!")
        calls.append(f"c{index}: {verb}CheckRun(input: $c{index}) {{ checkRun {{ id databaseId }} }}")
        variables[f"c{index}"] = _input(write)
    query = f"mutation({', '.join(declared)}) {{ {' '.join(calls)} }}"
    installation, was_down = api.installation_of(writes[0].repository), api.outage.error
    results: list[CheckRun | UnavailableError]
    try:
        reply = await api.graphql(installation, query, variables, cost_of(writes))
        results = [_result(reply, alias, write) for alias, write in zip(variables, writes, strict=True)]
    except UnavailableError as error:
        results = [error] * len(writes)
    # A batch that is too large gets a 502, a timeout or RESOURCE_LIMITS_EXCEEDED from a GitHub that was well.
    if not was_down and any(type(result) is UnavailableError for result in results):
        api.budgets[installation].shrink_batches(len(writes), loop_time())
    return results


def _result(reply: dict[str, Any], alias: str, write: CheckWrite) -> CheckRun | UnavailableError:
    if check := ((reply.get("data") or {}).get(alias) or {}).get("checkRun"):
        # Clients read the id from this address, and GitHub promises no shape for the check's own `url`.
        url = f"{write.repository.html_url}/runs/{check['databaseId']}"
        return CheckRun(check["databaseId"], check["id"], url)
    for error in reply.get("errors") or ():
        if (error.get("path") or [alias])[0] != alias:
            continue
        kind, message = error.get("type", ""), str(error.get("message"))
        if is_limit_error(f"{kind} {message}"):
            return LimitedError(message)
        if kind in REJECTIONS:
            return RejectedError(REJECTIONS[kind], message)
        if "locations" in error and "data" not in reply:  # a bad variable, so nothing was run
            return RejectedError(422, message)
        return UnavailableError(message)
    return UnavailableError("GitHub's reply left the check out")


def _input(write: CheckWrite) -> dict[str, Any]:
    output = write.output
    identity = {"headSha": write.head_sha, "externalId": write.external_id}
    fields = {
        "repositoryId": write.repository.node_id,
        **({"checkRunId": write.node_id} if write.node_id else identity),
        "name": write.name,
        "status": "COMPLETED" if write.conclusion else "IN_PROGRESS" if write.started else "QUEUED",
        "conclusion": write.conclusion and write.conclusion.upper(),
        "startedAt": _timestamp(write.started_at),
        "completedAt": _timestamp(write.completed_at) if write.conclusion else None,
        "detailsUrl": write.details_url,
        "output": {"title": output.title, "summary": output.summary, "text": output.text}
        | ({"annotations": [*map(_annotation, output.annotations)]} if output.annotations else {}),
    }
    return {name: value for name, value in fields.items() if value is not None}


def _annotation(annotation: Annotation) -> dict[str, Any]:
    return {
        "path": annotation.path,
        "location": {"startLine": annotation.line, "endLine": annotation.line},
        "annotationLevel": "FAILURE",
        "title": annotation.title,
        "message": annotation.message,
    }


def _timestamp(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


async def list_checks(api: Api, repository: Repository, sha: str, **filters: str) -> list[dict[str, Any]]:
    """All of this App's check runs on a commit, superseded ones too, without their long text."""
    params: dict[str, str | int] = {"filter": "all", "app_id": api.config.app_id, **filters}
    return [
        {name: value for name, value in check.items() if name != "output"}
        async for page in api.pages(repository, f"/commits/{sha}/check-runs", params)
        for check in page["check_runs"]
    ]


def linked_path(status: dict[str, Any]) -> str:
    """The API's path of the check that a deployment status links to."""
    return "/check-runs/" + str(status["log_url"]).rpartition("/runs/")[2].partition("?")[0]


async def set_aside(api: Api, repository: Repository, check_id: int, name: str, reason: str) -> None:
    """End a check that duplicates another daemon's. It is renamed, so that branch protection heeds the other."""
    body = {"name": f"{DUPLICATE}{name}"[:250], "status": "completed", "conclusion": "neutral"}
    output = {"title": "Duplicate", "summary": reason, "text": ""}
    await api.write(repository, "PATCH", f"/check-runs/{check_id}", body | {"output": output})


async def make_neutral(api: Api, repository: Repository, check_id: int) -> None:
    """Keep a check that has served its purpose from marking its commit as broken.

    `neutral` satisfies branch protection, so this is never for a check whose name can be required.
    """
    body = {"status": "completed", "conclusion": "neutral"}
    await api.write(repository, "PATCH", f"/check-runs/{check_id}", body)


async def close_open_checks(
    api: Api, repository: Repository, sha: str, request_id: str, conclusion: str, output: CheckOutput
) -> None:
    """Complete the request's checks that no record follows any more."""
    for status in ("in_progress", "queued"):
        for check in await list_checks(api, repository, sha, status=status):
            if (check["external_id"] or "").partition("/")[0] == request_id:
                text = {"title": output.title, "summary": output.summary, "text": output.text}
                body = {"status": "completed", "conclusion": conclusion, "output": text}
                if check["started_at"]:  # of checks that share a name, the one completed last counts
                    body["completed_at"] = check["started_at"]
                await api.write(repository, "PATCH", f"/check-runs/{check['id']}", body)
