"""A fork's pull request, as its two workflows see it: the fork's own, which cannot post, and the comment's."""

import json
from pathlib import Path

from runferry.client.api import CallerApi
from runferry.client.caller import Environment
from runferry.errors import InputError
from runferry.github.errors import RejectedError
from runferry.model.common.base import Json
from runferry.model.protocol.approval import COMMAND, is_meant_as_approval

LOOKUP_SECONDS = 20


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
        if check["conclusion"] == "success" and (check["app"] or {}).get("slug") != "github-actions":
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
