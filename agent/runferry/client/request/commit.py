"""Which commit a request is about, and what `${{ github.X }}` will be as far as the client can tell."""

import json
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from runferry.client.api import CallerApi
from runferry.client.caller import Environment, git
from runferry.client.request.forks import approval_comment_id
from runferry.errors import InputError
from runferry.github.errors import RejectedError
from runferry.model.data.origin import MANUAL
from runferry.model.runfile.context import github_context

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
    return PostedCommit(sha, github_context(env), _triggering_run(env), approval_comment_id(env))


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


def _triggering_run(env: Environment) -> int | None:
    if env.get("GITHUB_EVENT_NAME") != "workflow_run":
        return None
    try:
        return int(json.loads(Path(env["GITHUB_EVENT_PATH"]).read_bytes())["workflow_run"]["id"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError("GITHUB_EVENT_PATH does not name the run that triggered this one") from error
