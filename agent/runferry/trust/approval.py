"""Verifies with GitHub that a maintainer approved a fork's commit. The request only names the comment."""

import asyncio

from runferry.errors import InputError
from runferry.github.api import Api
from runferry.model.common.base import Json
from runferry.model.data.origin import Origin
from runferry.model.protocol.approval import COMMAND, approved_sha
from runferry.trust.lookups import can_write, look_up

ISSUE_COMMENT = "issue_comment"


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
