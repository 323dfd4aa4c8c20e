"""The files of an approved request: its scripts are the approved commit's, and all others the default branch's.

The comment's workflow has checked out the default branch, so that is where the files that it sent come from.
"""

import asyncio
import base64
import posixpath
from urllib.parse import quote

from runferry.errors import InputError
from runferry.github.api import Api
from runferry.model.common.text_files import SAVE_AS_UTF8, clean_text
from runferry.model.data.origin import Origin, Repository
from runferry.model.data.submission import Submission
from runferry.model.runfile.plan import make_plan
from runferry.trust.lookups import look_up

MAX_LISTED_FILES = 3000  # GitHub lists no more of a pull request's files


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
