"""Asks one target's scheduler about all of its jobs at once, and writes down what it says."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from runferry.daemon.attempts.recovery import Recovery
from runferry.daemon.core import transitions
from runferry.daemon.core.calls import Calls
from runferry.daemon.core.context import DaemonContext, TargetState, handle_of
from runferry.daemon.core.loops import scan_spacing
from runferry.event_loop import paced
from runferry.model.data.outcome import Outcome
from runferry.model.data.state import Job
from runferry.targets.interface import Handle, Observation

SPACING_SECONDS = 0.25
SLACK = 1.05  # leaves room for the sweep's query: at 10 s, the two stay within 360 an hour


async def run(
    context: DaemonContext, target: TargetState, tasks: asyncio.TaskGroup, recovery: Recovery
) -> None:
    async def take(observations: Sequence[tuple[Job, Handle, Observation]]) -> None:
        async for job, handle, seen in paced(observations):
            if handle.attempt.role == "candidate" and seen.phase == "running" and not recovery.may_start(job):
                continue  # it waits for its go-ahead, which another attempt may have had
            transitions.take_observation(context, job, handle.attempt, await _masked(context, job, seen))

    def give_up(job: Job, handle: Handle, reason: str) -> None:
        transitions.lose_attempt(context, job, handle.attempt, f"Its state could not be learned: {reason}")

    calls = Calls(context, target, tasks, "observe", target.backend.observe, take, give_up)

    async def run_once() -> float:
        live = [(job, handle_of(job, each)) async for job, each in paced(context.attempts_on(target, "live"))]
        await calls.ask(live)
        await asyncio.sleep(scan_spacing(len(live)))
        return target.config.poll_seconds * SLACK

    await calls.repeat(run_once, target.poll_now, SPACING_SECONDS)


async def _masked(context: DaemonContext, job: Job, seen: Observation) -> Observation:
    """A scheduler may quote the job, as Kubernetes does a container's last words."""
    if seen.outcome is None and not seen.children:
        return seen
    mask, end = (await context.maskers.of(job)).mask_text, seen.script_end

    def masked(outcome: Outcome) -> Outcome:
        return outcome.model_copy(update={"reason": mask(outcome.reason), "details": mask(outcome.details)})

    return replace(
        seen,
        outcome=seen.outcome and masked(seen.outcome),
        unhealthy={node: mask(evidence) for node, evidence in seen.unhealthy.items()},
        children=[each.model_copy(update={"name": mask(each.name)}) async for each in paced(seen.children)],
        script_end=end and end.model_copy(update={"outcome": masked(end.outcome)}),
    )
