"""Asks one target's scheduler about all of its jobs at once, and writes down what it says."""

import asyncio

from runferry.daemon.looping import repeat, scan_spacing
from runferry.daemon.parts import Parts, TargetState, handle_of
from runferry.daemon.transitions import end_attempt, explain_wait, stop_job
from runferry.event_loop import paced
from runferry.model import progress
from runferry.model.outcome import Outcome
from runferry.model.state import Job
from runferry.targets.interface import Observation

SPACING_SECONDS = 0.25
SLACK = 1.05  # leaves room for the sweep's query: at 10 s, the two stay within 360 an hour


async def run(parts: Parts, target: TargetState) -> None:
    async def step() -> float:
        jobs = parts.jobs_on(target, "queued", "running")
        if jobs:
            handles = [handle_of(job) async for job in paced(jobs)]
            observations = await target.backend.observe(handles)
            async for job, handle in paced(zip(jobs, handles, strict=True)):
                if isinstance(observation := observations.get(handle.mark), Observation):
                    await _apply(parts, job, observation)
            await parts.record.commit()
            await asyncio.sleep(scan_spacing(len(jobs)))
        return target.config.poll_seconds * SLACK

    await repeat(parts, f"observe:{target.name}", step, target.poll_now, target.outage, SPACING_SECONDS)


async def _apply(parts: Parts, job: Job, seen: Observation) -> None:
    attempt = job.attempts[-1]
    outcome = seen.outcome and await _masked(parts, job, seen.outcome)
    if seen.memo is not None and seen.memo != attempt.memo:
        attempt.memo = seen.memo
        parts.record.save(job)
    attempt.started_at = attempt.started_at or seen.started_at
    if seen.phase == "ended":
        assert outcome is not None
        end_attempt(parts, job, outcome, seen.ended_at)
        return
    if (seen.phase, seen.state) != (job.phase, attempt.state):
        _move(parts, job, seen)
    explain_wait(parts, job, seen.waiting_for)
    if seen.phase == "queued":
        outcome = outcome or progress.queue_timeout(job, parts.clock())
    if outcome:
        stop_job(parts, job, outcome)


def _move(parts: Parts, job: Job, seen: Observation) -> None:
    attempt, note = job.attempts[-1], ""
    if seen.phase == "running" and job.phase == "queued":
        attempt.started_at, note = attempt.started_at or parts.clock(), "Started"
        if attempt.requeued_at:
            attempt.requeued_seconds += max(0, parts.clock() - attempt.requeued_at)
            attempt.requeued_at = None
        parts.log(job).info("job.started")
    elif seen.phase == "queued" and job.phase == "running":
        attempt.requeued_at, note = parts.clock(), "Requeued by the scheduler"
        parts.log(job).info("job.requeued")
    job.phase, attempt.state = "running" if seen.phase == "running" else "queued", seen.state
    parts.record.changed(job, note)


async def _masked(parts: Parts, job: Job, outcome: Outcome) -> Outcome:
    """A scheduler may quote the job, as Kubernetes does a container's last words."""
    masker = await parts.maskers.of(job)
    words = {"reason": masker.mask_text(outcome.reason), "details": masker.mask_text(outcome.details)}
    return outcome.model_copy(update=words)
