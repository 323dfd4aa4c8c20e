"""Requests that the daemon makes for itself while it bisects. GitHub sees nothing of them."""

import asyncio
import hashlib
from collections.abc import Collection, Mapping

from runferry.followup.context import Context
from runferry.model.data.plan import Settings
from runferry.model.data.state import RERUN, Intent, Request, Step
from runferry.model.data.submission import Submission


def child_submission(parent: Request, name: str, **changes: object) -> Submission:
    """Its id follows from the parent's and the name, so that after a crash it is found, not run again."""
    digest = hashlib.sha256(f"{parent.id} {parent.intent.admitted_at} {name}".encode()).hexdigest()
    own = {"id": f"bisect-{digest[:20]}", "detach": True, "reply_key": None, "sealed_secrets": None}
    return parent.intent.submission.model_copy(update=own | changes)


async def run_child(
    context: Context,
    parent: Request,
    step: Step,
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
        step.memo[RERUN] = child.id
        context.record.save(parent)
    await context.until(lambda: child.outcome)
    return child


def stop_child(context: Context, step: Step, reason: str) -> None:
    child = context.record.requests.get(str(step.memo.get(RERUN)))
    if child and not (child.outcome or child.stop):
        child.stop = reason
        context.record.changed(child)
