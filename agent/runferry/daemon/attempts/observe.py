"""Asks one target's scheduler about all of its jobs at once, and writes down what it says."""

import asyncio
from collections.abc import Sequence
from functools import partial

from runferry.daemon.core import candidates, transitions
from runferry.daemon.core.calls import Calls
from runferry.daemon.core.context import DaemonContext, TargetState, handle_of
from runferry.daemon.core.loops import repeat, scan_spacing
from runferry.event_loop import paced
from runferry.model.data.outcome import Outcome
from runferry.model.data.state import Job
from runferry.model.rules import progress
from runferry.targets.interface import Handle, Observation

SPACING_SECONDS = 0.25
SLACK = 1.05  # leaves room for the sweep's query: at 10 s, the two stay within 360 an hour


async def run(context: DaemonContext, target: TargetState, tasks: asyncio.TaskGroup) -> None:
    def give_up(job: Job, handle: Handle, reason: str) -> None:
        reason = f"Its state could not be learned: {reason}"
        if handle.is_candidate:
            candidates.lose(context, job, handle.attempt, reason)
        else:
            transitions.lose_attempt(context, job, reason)

    calls = Calls(context, target, tasks, "observe", target.backend.observe, partial(_take, context), give_up)

    async def step() -> float:
        jobs = context.jobs_on(target, "queued", "running")
        queued = [each for each in context.candidates_on(target) if each[1].attempt.native_id]
        await calls.ask([(job, handle_of(job)) async for job in paced(jobs)] + queued)
        await asyncio.sleep(scan_spacing(len(jobs)))
        return target.config.poll_seconds * SLACK

    await repeat(context, f"observe:{target.name}", step, target.poll_now, target.outage, SPACING_SECONDS)


async def _take(context: DaemonContext, observations: Sequence[tuple[Job, Handle, Observation]]) -> None:
    async for job, handle, seen in paced(observations):
        if seen.unhealthy:
            mask = (await context.maskers.of(job)).mask_text
            handle.attempt.unhealthy = {node: mask(evidence) for node, evidence in seen.unhealthy.items()}
        outcome = seen.outcome and await _masked(context, job, seen.outcome)
        if handle.is_candidate:
            candidates.follow(context, job, handle.attempt, seen, outcome)
        else:
            _apply(context, job, seen, outcome)


def _apply(context: DaemonContext, job: Job, seen: Observation, outcome: Outcome | None) -> None:
    attempt = job.attempts[-1]
    if seen.memo is not None and seen.memo != attempt.memo:
        attempt.memo = seen.memo
        context.record.save(job)
    attempt.started_at = attempt.started_at or seen.started_at
    if seen.phase == "ended":
        assert outcome is not None
        attempt.nodes = tuple(seen.nodes)
        transitions.end_attempt(context, job, outcome, seen.ended_at)
        return
    transitions.follow_scheduler(context, job, seen)
    transitions.explain_wait(context, job, seen.waiting_for)
    if seen.phase == "queued":
        outcome = outcome or progress.queue_timeout(job, context.clock())
    if outcome:
        transitions.stop_job(context, job, outcome)


async def _masked(context: DaemonContext, job: Job, outcome: Outcome) -> Outcome:
    """A scheduler may quote the job, as Kubernetes does a container's last words."""
    masker = await context.maskers.of(job)
    words = {"reason": masker.mask_text(outcome.reason), "details": masker.mask_text(outcome.details)}
    return outcome.model_copy(update=words)
