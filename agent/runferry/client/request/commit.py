"""Which commit a request is about, and what the client can tell of its origin from the clone or the workflow's event.

A fork's pull request has two workflows: its own, which cannot post, and that of the comment that approves it.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from runferry.client.api import CallerApi
from runferry.client.caller import Environment, git
from runferry.errors import InputError
from runferry.github.transport import RejectedError
from runferry.model.common.base import Json
from runferry.model.data.origin import MANUAL, github_context
from runferry.model.protocol.texts import COMMAND, is_meant_as_approval

LOOKUP_SECONDS = 20


@dataclass(frozen=True)
class PostedCommit:
    """The commit that a request is posted on, and what the client knows of the run that caused it."""

    ref: str  # what the deployment names: a branch, a tag or the commit itself
    context: dict[str, str]
    triggering_run_id: int | None = None
    approval_comment_id: int | None = None

    @property
    def sha(self) -> str:
        return self.context["sha"]


async def find_commit(api: CallerApi, env: Environment, ref: str | None, in_workflow: bool) -> PostedCommit:
    if not in_workflow:
        return await _persons_commit(api, ref)
    sha = env.get("GITHUB_SHA")
    if not sha:
        raise InputError("GITHUB_SHA is not set, though this looks like a workflow job")
    if ref:
        raise InputError("--ref is for a person's request: a workflow's runs the workflow's own commit")
    return PostedCommit(sha, github_context(env), _triggering_run_id(env), approval_comment_id(env))


async def _persons_commit(api: CallerApi, ref: str | None) -> PostedCommit:
    repository = api.caller.repository
    local = None if ref else git("rev-parse", "--verify", "HEAD")
    if not ref and not local:
        raise InputError("this folder is not in a git clone: name a branch, tag or commit with --ref")
    ref = ref or git("symbolic-ref", "--short", "HEAD") or str(local)
    try:
        found = await api.get(f"/commits/{quote(ref)}", until=api.clock() + LOOKUP_SECONDS)
    except RejectedError as error:
        if error.status != 422:
            raise InputError(f"{error}. Check GH_TOKEN") from error
        found = None
    if not found:
        raise InputError(f"GitHub shows this token no {ref!r} in {repository}. Has it been pushed?")
    sha = found["sha"]
    if local not in (None, sha):
        raise InputError(
            f"jobs run what is on GitHub, where {ref} is at {sha[:7]}, and this clone is at {local[:7]}. "
            f"Push it, or give --ref {ref} to run GitHub's"
        )
    known = {"repository": repository, "sha": sha, "ref_name": ref, "event_name": MANUAL}
    known |= {"repository_owner": repository.partition("/")[0], "ref": f"refs/heads/{ref}"}
    return PostedCommit(ref, github_context({}) | known)


def _triggering_run_id(env: Environment) -> int | None:
    return (_event(env, "workflow_run").get("workflow_run") or {}).get("id")


def approval_comment_id(env: Environment) -> int | None:
    """The comment that started this workflow run, if it is meant as an approval. The daemon judges it."""
    comment = _event(env, "issue_comment").get("comment") or {}
    return comment["id"] if is_meant_as_approval(comment.get("body") or "") else None


def unapproved_head(env: Environment) -> str | None:
    """The head commit, if this is the `pull_request` run of a fork, to which GitHub gives no proof of origin."""
    event = _event(env, "pull_request")
    if env.get("ACTIONS_ID_TOKEN_REQUEST_URL") or "pull_request" not in event:
        return None
    head = event["pull_request"]["head"]
    return None if (head["repo"] or {}).get("id") == event["repository"]["id"] else str(head["sha"])


async def passed_request(api: CallerApi, sha: str, check_name: str) -> str:
    """The approved request that passed on this commit. Without one, raises InputError with the comment to write."""
    try:
        params = {"check_name": check_name, "filter": "latest"}
        listed = await api.get(f"/commits/{sha}/check-runs", params, api.clock() + LOOKUP_SECONDS)
    except RejectedError:  # the way on is the same
        listed = None
    for check in listed["check_runs"] if listed else ():
        app = check["app"]
        could_be_the_daemons = app and app["slug"] != "github-actions" and api.caller.heeds(app)
        if could_be_the_daemons and check["conclusion"] == "success":
            return str(check["external_id"])
    raise InputError(
        "a pull request from a fork runs only after approval. A maintainer who has read this commit can comment:\n\n"
        f"{COMMAND} {sha}\n\n"
        f"The verdict is then the check '{check_name}'. Once that is green, a re-run of this job passes too"
    )


def _event(env: Environment, name: str) -> Json:
    """The payload of the event that started this run. It is empty if that is another event."""
    if env.get("GITHUB_EVENT_NAME") != name or not env.get("GITHUB_EVENT_PATH"):
        return {}
    try:
        return dict(json.loads(Path(env["GITHUB_EVENT_PATH"]).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"GITHUB_EVENT_PATH does not hold the {name} event: {error}") from error
