"""Requests that the daemon makes for itself while it bisects. GitHub sees nothing of them.

Most rerun the failed job. The last reads the source folders' commits in two images, and needs no GPU.
"""

import asyncio
import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from pydantic import JsonValue

from runferry.followup.context import Context
from runferry.model.common.base import Value
from runferry.model.data.plan import Settings
from runferry.model.data.state import RERUN, Followup, Intent, Job, Request
from runferry.model.data.submission import Submission

RUN_FILE = "sources.yml"
LONGEST_MINUTES = 30  # mostly for pulling the image
PLACEMENT_OPTIONS = ("partition", "account", "qos", "reservation", "constraint")
SCRIPT = Path(__file__).with_name("sources.sh").read_text()
_LINE = re.compile(r"runferry-source (\d{1,6}) ([0-9a-f]{40,64}) (\S*)")
_REMOTE = re.compile(r"(?:https://|ssh://(?:git@)?|git@)([\w.-]+)[:/]([\w./-]+?)(?:\.git)?/?", re.ASCII)


def child_submission(parent: Request, name: str, **changes: object) -> Submission:
    """A copy of the parent's submission. Its id is the same each time, so a crash does not make it run twice."""
    digest = hashlib.sha256(f"{parent.id} {parent.intent.admitted_at} {name}".encode()).hexdigest()
    own = {"id": f"bisect-{digest[:20]}", "detach": True, "reply_key": None, "sealed_secrets": None}
    return parent.intent.submission.model_copy(update=own | changes)


async def run_child(
    context: Context,
    parent: Request,
    followup: Followup,
    submission: Submission,
    overrides: Mapping[str, str],
    images: Collection[str],
) -> Request:
    """Start it unless it was started before, and return it once it has ended."""
    child = await context.record.find(submission.id)
    if child is None:
        jobs = await asyncio.to_thread(context.plan, submission, parent.origin, overrides, images)
        await context.until(lambda: not context.holds)
        intent = Intent(
            submission=submission,
            origin=parent.origin,
            settings=Settings(name=parent.intent.settings.name),
            check_name=f"{parent.intent.check_name} ({submission.id})",
            deployment=None,
            admitted_at=context.clock(),
        )
        child = Request(intent=intent, jobs=jobs)
        context.record.add(child)
        followup.memo[RERUN] = child.id
        context.record.save(parent)
    await context.until(lambda: child.outcome)
    return child


def stop_child(context: Context, followup: Followup, reason: str) -> None:
    child = context.record.requests.get(str(followup.memo.get(RERUN)))
    if child and not (child.outcome or child.stop):
        child.stop = reason
        context.record.changed(child)


class SourceCommits(Value):
    """One source folder's commits in the last good image and the first bad one."""

    folder: str
    good: str | None = None  # commits; None where the folder is no git checkout
    bad: str | None = None
    compare_url: str | None = None


async def read_sources(
    context: Context,
    request: Request,
    followup: Followup,
    job: Job,
    images: tuple[str, str],
    folders: Sequence[str],
) -> list[SourceCommits]:
    """`images` are the last good one and the first bad one."""
    jobs = {
        name: inspection(job, image, folders) for name, image in zip(("good", "bad"), images, strict=True)
    }
    files = {RUN_FILE: json.dumps({"jobs": jobs}, ensure_ascii=False, indent=1)}
    submission = child_submission(request, "sources", file=RUN_FILE, files=files, vars={}, only=())
    child = await run_child(context, request, followup, submission, {}, images)
    tails = [await asyncio.to_thread(context.spool.tail, each, 256 * 1024) for each in child.jobs]
    good_log, bad_log = (tail.data.decode(errors="replace") for tail in tails)
    return compare_sources(folders, good_log, bad_log)


def inspection(job: Job, image: str, folders: Sequence[str]) -> dict[str, JsonValue]:
    """A job that prints the folders' commits in an image.

    It has the failed job's target, placement and registry login.
    """
    spec, demand = job.spec, job.demand
    slurm: dict[str, JsonValue] = {name: spec.slurm[name] for name in PLACEMENT_OPTIONS if name in spec.slurm}
    placement = {"partition": demand.partitions, "account": demand.accounts, "qos": demand.qos}
    for option, names in placement.items():
        if names:
            slurm.setdefault(option, names[0])
    definition: dict[str, JsonValue] = {
        "target": job.target,
        "image": image,
        "checkout": False,
        "timeout-minutes": min(demand.minutes or LONGEST_MINUTES, LONGEST_MINUTES),
        "slurm": slurm,
        "kubernetes": spec.kubernetes,
        "env": {"SOURCE_FOLDERS": "\n".join(folders)},
        "run": SCRIPT,
    }
    if login := spec.credentials:
        definition["credentials"] = {
            "username": login.username,
            "password-secret": login.password_secret,
            "registry": login.registry_for(spec, demand.images),
        }
    return definition


def compare_sources(folders: Sequence[str], good_log: str, bad_log: str) -> list[SourceCommits]:
    before, after = (
        {int(number): (commit, remote) for number, commit, remote in _LINE.findall(log)}
        for log in (good_log, bad_log)
    )
    sources = []
    for number, folder in enumerate(folders):
        good, _ = before.get(number, (None, ""))
        bad, remote = after.get(number, (None, ""))
        home = _REMOTE.fullmatch(remote)
        url = f"https://{home[1]}/{home[2]}/compare/{good}...{bad}" if home and good and good != bad else None
        sources.append(SourceCommits(folder=folder, good=good, bad=bad, compare_url=url))
    return sources
