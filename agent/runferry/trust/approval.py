"""Verifies with GitHub that a maintainer approved a fork's commit, and settles which files that request may use.

The request only names the comment. The comment's workflow has checked out the default branch, so that is where the
files that it sent come from. Only its scripts are replaced, by those of the fork's merge with its base.
"""

import asyncio
import base64
import posixpath
from urllib.parse import quote

from runferry.errors import InputError, UnavailableError
from runferry.github.api import Api
from runferry.model.common.base import Json
from runferry.model.common.files import SAVE_AS_UTF8, clean_text
from runferry.model.data.origin import Origin, Repository
from runferry.model.data.submission import LAST_TRY_SECONDS, Submission
from runferry.model.protocol.texts import COMMAND, approved_sha
from runferry.model.runfile.plan import make_plan
from runferry.trust.identity import can_write, look_up

ISSUE_COMMENT = "issue_comment"
UNTESTED = "default branch's files"  # the label of a request that does not test all of a fork's changes


async def approved_origin(
    api: Api, caller: Origin, comment_id: int, seconds_left: float
) -> tuple[Origin, str]:
    """Return the origin, and the commit of the base that it is merged with. Raises InputError.

    `caller` is the comment's workflow run, whose commit and ref are the default branch's. The result keeps the run,
    and takes commit and ref from the pull request, so that nothing is granted to `main`.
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
    merge, base = await _merge_of(api, repository, pull, seconds_left)
    of_the_pull = {"sha": merge, "head_sha": sha, "ref": f"refs/pull/{number}/merge", "pull_request": number}
    of_the_pull |= {"base_ref": pull["base"]["ref"], "head_ref": pull["head"]["ref"]}
    of_the_pull |= {"fork": True, "trusted": False, "approval": comment_id}
    return caller.model_copy(update=of_the_pull), base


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


async def _merge_of(api: Api, repository: Repository, pull: Json, seconds_left: float) -> tuple[str, str]:
    """The commit that merges the pull request's head into its base, and that base.

    GitHub makes it in the background, so what it names may be the merge of an earlier head.
    """
    number, head, named = pull["number"], pull["head"]["sha"], pull["merge_commit_sha"]
    if pull["mergeable"] is False:
        raise InputError(
            f"approval: #{number} conflicts with its base. Resolve that, and approve the new commit"
        )
    merge = named and await look_up(api, repository, f"/commits/{named}")
    parents = [parent["sha"] for parent in merge["parents"]] if merge else []
    if parents[1:] == [head]:
        return named, parents[0]
    problem = f"approval: GitHub has not merged {head[:7]} with its base yet. Re-run this workflow"
    raise UnavailableError(problem) if seconds_left > LAST_TRY_SECONDS else InputError(problem)


async def with_approved_scripts(
    api: Api, submission: Submission, origin: Origin, default_sha: str, base_sha: str
) -> tuple[Submission, list[str]]:
    """Return the submission to plan from, and the default branch's files in it that the pull request changes."""
    repository = origin.repository
    plan = await asyncio.to_thread(make_plan, submission, origin.context())
    scripts = {job.script.path for job in plan.jobs if job.script}
    files, untested = dict(submission.files), []
    for name, sent in submission.files.items():
        path = posixpath.normpath(name)
        if path.startswith(("/", "../")):
            continue  # a run file that the workflow wrote outside its checkout
        if path in scripts:
            script = await _read(api, repository, path, origin.sha)
            if script is None:
                raise InputError(f"approval: the pull request's merge has no script {path}")
            files[name] = script
            continue
        original = await _read(api, repository, path, default_sha)
        in_base = await _version(api, repository, path, base_sha)
        is_changed = in_base != await _version(api, repository, path, origin.sha)
        is_generated = original is None and not is_changed
        if not is_generated and original != clean_text(sent, path):
            raise InputError(
                f"approval: {path} is not the default branch's. The workflow must check that out"
            )
        if is_changed:
            untested.append(path)
    return submission.model_copy(update={"files": files}), untested


def untested_note(paths: list[str], check_name: str) -> str:
    return (
        f"This run cannot be the check '{check_name}', since it used the default branch's version of files that the "
        f"pull request changes: {', '.join(paths)}. To test those, push its commit to a branch of this repository "
        "and open a pull request from there."
    )


async def _version(api: Api, repository: Repository, path: str, sha: str) -> object:
    """Something that is equal for equal files. For a link, GitHub gives the content of the file that it leads to."""
    found = await look_up(api, repository, f"/contents/{quote(path)}", {"ref": sha})
    return (found["sha"], found.get("content")) if isinstance(found, dict) else found is not None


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
