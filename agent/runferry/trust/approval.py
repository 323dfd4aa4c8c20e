"""Verifies with GitHub that a maintainer approved a fork's commit, and settles which files that request may use.

The request only names the comment. The comment's workflow has checked out the default branch, so that is where the
files that it sent come from. Only its scripts are replaced by those of the fork.
"""

import asyncio
import base64
import posixpath
from urllib.parse import quote

from runferry.errors import InputError
from runferry.github.api import Api
from runferry.model.common.base import Json
from runferry.model.common.text_files import SAVE_AS_UTF8, clean_text
from runferry.model.data.origin import Origin, Repository
from runferry.model.data.submission import Submission
from runferry.model.protocol.acceptance import COMMAND, approved_sha
from runferry.model.runfile.plan import make_plan
from runferry.trust.identity import can_write, look_up

ISSUE_COMMENT = "issue_comment"
MAX_LISTED_FILES = 3000  # GitHub lists no more of a pull request's files


async def approved_origin(api: Api, caller: Origin, comment_id: int) -> Origin:
    """Raises InputError. `caller` is the comment's workflow run, whose commit and ref are the default branch's.

    The result keeps the run, and takes commit and ref from the pull request, so that nothing is granted to `main`.
    """
    repository = caller.repository
    if caller.event != ISSUE_COMMENT:
        raise InputError(f"approval: only an {ISSUE_COMMENT} workflow can post one, not {caller.event}")
    comment = await look_up(api, repository, f"/issues/comments/{comment_id}")
    if comment is None:
        raise InputError("approval: the comment is gone. Write a new one")
    sha = _commit_approved_by(comment, caller.actor)
    number = int(comment["issue_url"].rpartition("/")[2])
    is_writer, pull = await asyncio.gather(
        can_write(api, repository, caller.actor), look_up(api, repository, f"/pulls/{number}")
    )
    if not is_writer:
        raise InputError(f"approval: {caller.actor} has no write permission on {repository.name}")
    if pull is None or pull["state"] != "open":
        raise InputError(f"approval: #{number} is not an open pull request")
    if (pull["head"]["repo"] or {}).get("id") == repository.id:  # a deleted fork leaves no repository
        raise InputError(f"approval: #{number} is not from a fork, so its own workflow tests it")
    _check_head(pull, sha)
    of_the_pull = {"sha": sha, "head_sha": sha, "ref": f"refs/pull/{number}/head", "pull_request": number}
    of_the_pull |= {"base_ref": pull["base"]["ref"], "head_ref": pull["head"]["ref"]}
    return caller.model_copy(update=of_the_pull | {"fork": True, "trusted": False, "approval": comment_id})


def _commit_approved_by(comment: Json, actor: str) -> str:
    if comment["updated_at"] != comment["created_at"]:  # someone else may have edited it
        raise InputError("approval: the comment was edited. Write a new one")
    if (comment["user"] or {}).get("login") != actor:
        raise InputError(f"approval: the comment is not by {actor}, who started this workflow run")
    sha = approved_sha(comment.get("body") or "")
    if sha is None:
        raise InputError(f"approval: the comment must read `{COMMAND} SHA`, with the commit's full id")
    return sha


def _check_head(pull: Json, sha: str) -> None:
    if (head := pull["head"]["sha"]) != sha:
        raise InputError(
            f"approval: the head of #{pull['number']} is {head[:7]}, not {sha[:7]}. Each push needs a new approval"
        )


async def with_approved_scripts(
    api: Api, submission: Submission, origin: Origin, default_sha: str
) -> tuple[Submission, list[str]]:
    """Return the submission to plan from, and notes on the pull request's changes that this run does not test."""
    repository = origin.repository
    plan = await asyncio.to_thread(make_plan, submission, origin.context())
    scripts = {job.script.path for job in plan.jobs if job.script}
    changed, is_complete = await _changed_paths(api, origin)
    files, untested, notes = dict(submission.files), [], []
    for name, sent in submission.files.items():
        path = posixpath.normpath(name)
        if path.startswith(("/", "../")):
            continue  # a run file that the workflow wrote outside its checkout
        if path in scripts:
            script = await _read(api, repository, path, origin.sha)
            if script is None:
                raise InputError(
                    f"approval: the approved commit has no script {path}. Rebase the pull request"
                )
            files[name] = script
            continue
        original = await _read(api, repository, path, default_sha)
        is_generated = original is None and path not in changed and is_complete
        if not is_generated and original != clean_text(sent, path):
            raise InputError(
                f"approval: {path} is not the default branch's. The workflow must check that out"
            )
        if path in changed:
            untested.append(path)
    if untested:
        names = ", ".join(untested)
        notes.append(
            f"This run used the default branch's version of files that the pull request changes: {names}"
        )
    if not is_complete:
        notes.append(
            "The pull request has too many files to tell whether it changes the run file or what that names."
        )
    return submission.model_copy(update={"files": files}), notes


async def _changed_paths(api: Api, origin: Origin) -> tuple[set[str], bool]:
    """The paths that the pull request changes, and whether GitHub listed them all."""
    paths, count = set(), 0
    address = f"/pulls/{origin.pull_request}/files"
    async for page in api.pages(origin.repository, address, most=MAX_LISTED_FILES // 100):
        count += len(page)
        paths |= {each[key] for each in page for key in ("filename", "previous_filename") if key in each}
    return paths, count < MAX_LISTED_FILES


async def _read(api: Api, repository: Repository, path: str, sha: str) -> str | None:
    found = await look_up(api, repository, f"/contents/{quote(path)}", {"ref": sha})
    if found is None:
        return None
    shown = f"{path} of commit {sha[:7]}"
    if not isinstance(found, dict) or found.get("encoding") != "base64":
        raise InputError(f"approval: {shown} is not a plain file of at most 1 MB")
    try:
        return clean_text(base64.b64decode(found["content"]).decode(), shown)
    except UnicodeDecodeError:
        raise InputError(f"{shown}: {SAVE_AS_UTF8}") from None
