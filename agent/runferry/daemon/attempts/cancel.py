"""Tells one target what to end and what to clean up, until the record shows that it has."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

from runferry.daemon.core.calls import Calls, confirming
from runferry.daemon.core.context import DaemonContext, TargetState, handle_of
from runferry.daemon.core.loops import scan_spacing
from runferry.daemon.core.transitions import release_attempt
from runferry.errors import DiskError
from runferry.event_loop import loop_time
from runferry.model.data.state import Job
from runferry.model.rules.locks import is_lost
from runferry.model.rules.progress import is_stopping
from runferry.targets.interface import Failed, Handle, Target

AGAIN_SECONDS = 15
RELEASE_PATIENCE_SECONDS = 600  # then what an attempt still holds is left to the sweep
STILL_RUNNING = "It is lost but the cluster still has it, so it keeps its lock"

Confirmed = Sequence[tuple[Job, Handle, bool]]


async def run_cancels(context: DaemonContext, target: TargetState, tasks: asyncio.TaskGroup) -> None:
    """Cancel the attempts that are not wanted any more, again and again until `observe` sees them end."""
    asked: dict[str, float] = {}  # when each mark was last cancelled, in event loop time
    poll_at = 0.0

    async def take(confirmed: Confirmed) -> None:
        nonlocal poll_at
        for _, handle, _ in confirmed:
            asked[handle.mark] = poll_at = loop_time()

    calls = Calls(context, target, tasks, "cancel", confirming(target.backend.cancel), take)

    async def run_once() -> float | None:
        nonlocal asked, poll_at
        live = list(context.attempts_on(target, "live"))
        stopping = [(job, handle_of(job, each)) for job, each in live if is_stopping(job, each)]
        asked = {each.mark: asked[each.mark] for _, each in stopping if each.mark in asked}
        cutoff = loop_time() - AGAIN_SECONDS
        due = [(job, each) for job, each in stopping if asked.get(each.mark, -math.inf) <= cutoff]
        if due:
            with suppress(DiskError):  # a full disk must not keep GPUs busy
                await context.record.commit()
        with suppress(DiskError):
            await calls.ask(due)
        if asked and (now := loop_time()) >= poll_at:
            target.poll_now.set()  # often at first, since most jobs end at once
            poll_at = now + 0.3 + (now - max(asked.values())) / 3
        await asyncio.sleep(scan_spacing(len(live)))
        return calls.soonest(max(0, poll_at - loop_time()) if asked else None)

    await calls.repeat(run_once, context.record.wake_on_change(), spacing=0.02)


async def run_releases(context: DaemonContext, target: TargetState, tasks: asyncio.TaskGroup) -> None:
    """Have the target remove what ended attempts still hold, such as their secrets."""

    async def take(confirmed: Confirmed) -> None:
        for job, handle, _ in confirmed:
            release_attempt(context, job, handle.attempt)

    def give_up(job: Job, handle: Handle, reason: str) -> None:
        if reason != STILL_RUNNING:
            context.log(job).warning("release.abandoned", reason=reason)
            release_attempt(context, job, handle.attempt)

    async def release(handles: Sequence[Handle]) -> Mapping[str, Failed]:
        return {**await target.backend.release(handles), **await _end_lock_holders(target.backend, handles)}

    calls = Calls(
        context, target, tasks, "release", confirming(release), take, give_up, RELEASE_PATIENCE_SECONDS
    )

    async def run_once() -> float | None:
        ended = [(job, handle_of(job, each)) for job, each in context.attempts_on(target, "ended")]
        if ended:
            await context.record.commit()
        await calls.ask(ended)
        return calls.soonest(None)

    await calls.repeat(run_once, context.record.wake_on_change(), spacing=0.5)


async def _end_lock_holders(backend: Target, handles: Sequence[Handle]) -> Mapping[str, Failed]:
    """End the lost attempts that hold a lock, and return those that the scheduler still had.

    The scheduler does not list a step, so that counts as running until its allocation has been given back.
    """
    lost = {each.mark: each.attempt.within for each in handles if each.spec.lock and is_lost(each.attempt)}
    live = [each for each in await backend.leftovers() if each.kind == "job"] if lost else []
    if own := [each for each in live if each.mark in lost]:
        await backend.remove(own)
    marks = {each.mark for each in live}
    return {
        mark: Failed(STILL_RUNNING)
        for mark, within in lost.items()
        if (within.mark if within else mark) in marks
    }
