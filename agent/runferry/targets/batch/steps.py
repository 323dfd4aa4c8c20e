"""Presents the steps of shared allocations as ordinary attempts.

An allocation is a batch job that watches its folder steps/, and runs the batch script of each step that is named
there. So the scheduler is asked only about the allocation, and a step is known by its claim and its markers.
"""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from shlex import quote

from runferry.model.data.outcome import Outcome
from runferry.model.data.state import Attempt, Within
from runferry.model.rules.allocations import passed_on
from runferry.model.rules.bad_nodes import NODE_NAME
from runferry.targets.batch.endings import CANCELLED, FAULTS, UNCLEAR_SINCE, by_exit_code, failures, timed_out
from runferry.targets.interface import Failed, Handle, Launch, Observation
from runferry.targets.workspace.folder import Folder
from runferry.targets.workspace.layout import Layout
from runferry.targets.workspace.markers import End, Markers

Seen = dict[str, Observation | Failed]

_NOT_STARTED = Outcome(conclusion="failure", cause="cluster", reason="It had been idle for too long")
_NO_RESULT = Outcome(conclusion="failure", cause="lost", reason="It left no result, as on a full workspace")


def submit_command(layout: Layout, launch: Launch) -> str:
    """Leaves the step's mark where its allocation looks, and prints the allocation's id."""
    if launch.within is None:
        return "# No sbatch: the job is started inside its allocation."
    folder = quote(layout.steps(launch.within.mark))
    spec = launch.spec
    size = (spec.nodes, spec.tasks_per_node, spec.cpus_per_node, spec.gpus_per_node, spec.memory_bytes)
    entry = f'{folder}/"$(date +%s%N)".{"-".join(str(each or 0) for each in size)}.{launch.mark}'
    return f"mkdir -p {folder} && : >{entry} && echo {quote(launch.within.native_id)}"


class Steps:
    """The steps among the attempts of one call."""

    def __init__(self, folder: Folder, handles: Sequence[Handle]) -> None:
        self._folder = folder
        self._steps = [(handle, handle.attempt.within) for handle in handles if handle.attempt.within]
        self.others = [handle for handle in handles if not handle.attempt.within]

    async def observe(self, ask_scheduler: Callable[[Sequence[Handle]], Awaitable[Seen]]) -> Seen:
        """Observe all the attempts, with one question to the scheduler."""
        left = await self._folder.markers([handle.mark for handle, _ in self._steps])
        asked = {within.mark: _stand_in(handle, within) for handle, within in self._steps}
        said = await ask_scheduler([*(asked | {handle.mark: handle for handle in self.others}).values()])
        seen: Seen = {}
        for handle, within in self._steps:
            markers, allocation = left[handle.mark], said.get(within.mark)
            if isinstance(markers, Failed):
                seen[handle.mark] = markers
            elif isinstance(allocation, Failed):
                seen[handle.mark] = allocation
            elif allocation:
                step = observe_step(handle, markers, allocation)
                since = (allocation.memo or {}).get(UNCLEAR_SINCE)
                seen[handle.mark] = replace(step, memo={UNCLEAR_SINCE: since} if since else {})
        # Only the nodes of a failure are of use, so the steps that passed are spared the call.
        failed = {mark: each for mark, each in failures(seen).items() if each.started_at}
        for mark, text in (await self._folder.read_each("read_nodes", failed)).items():
            seen[mark] = text if isinstance(text, Failed) else replace(failed[mark], nodes=_node_names(text))
        return seen | {handle.mark: said[handle.mark] for handle in self.others if handle.mark in said}

    async def cancel(self) -> Mapping[str, Failed]:
        return await self._folder.cancel_steps({handle.mark: within.mark for handle, within in self._steps})


def _node_names(text: str) -> list[str]:
    """One name a line. The job could have written the file, so other lines are dropped."""
    return [line for line in text.splitlines() if NODE_NAME.fullmatch(line)]


def _stand_in(step: Handle, within: Within) -> Handle:
    """A handle of the step's allocation, for when the daemon does not ask about that in the same call."""
    memo = {name: value for name, value in step.attempt.memo.items() if name == UNCLEAR_SINCE}
    attempt = Attempt(
        **within.model_dump(), target=step.attempt.target, submitted_at=step.attempt.submitted_at, memo=memo
    )
    return Handle(step.request_id, step.spec.model_copy(update={"timeout_minutes": None}), attempt)


def observe_step(handle: Handle, markers: Markers, allocation: Observation) -> Observation:
    """The markers must be older than the word on the allocation.

    Slurm changes a job's state before it signals it. So if the allocation is seen to run after a step has
    ended, the step ended by itself.
    """
    started_at, end = markers.started_at, next(iter(markers.ends), None)
    name = handle.spec.allocation.name if handle.spec.allocation else ""
    outcome = allocation.outcome and passed_on(_for_its_steps(allocation.outcome, markers), name)
    if end and _is_own(end, markers, allocation):
        outcome = _outcome(handle, end, markers)
        return Observation("ended", outcome.state, "", started_at, end.at, outcome)
    if allocation.phase == "ended":
        return replace(allocation, started_at=started_at, outcome=outcome, memo=None, nodes=(), unhealthy={})
    if not started_at:
        why = allocation.waiting_for or "Waiting for room in it"
        return Observation("queued", "PENDING", f"Allocation {name}: {why}", outcome=outcome)
    return Observation("running", "RUNNING", allocation.waiting_for, started_at, outcome=outcome)


def _for_its_steps(outcome: Outcome, markers: Markers) -> Outcome:
    """An allocation passes when it ends for want of steps. One that had started by then must not run again."""
    if markers.fault == "preempted":
        return FAULTS["preempted"]
    return outcome if outcome.conclusion != "success" else _NO_RESULT if markers.started_at else _NOT_STARTED


def _is_own(end: End, markers: Markers, allocation: Observation) -> bool:
    """A preempted step ends with its allocation, so that it is not retried in that one."""
    if markers.fault == "preempted" or end.at >= (allocation.preempted_at or math.inf):
        return False
    if markers.fault == "timeout":  # the step hit its own limit, so a later end of the allocation is no cause
        return True
    if allocation.phase == "ended":
        is_idle_end = allocation.outcome is not None and allocation.outcome.conclusion == "success"
        return is_idle_end or (not end.stopped and end.at <= (allocation.ended_at or 0))
    if allocation.outcome:
        return False
    if allocation.state == "PENDING" and not allocation.started_at:
        return end.stopped  # it was cancelled before the allocation ran
    # One that has left the queue keeps its last state, and says what it is waiting for.
    return allocation.state == "RUNNING" and not allocation.waiting_for


def _outcome(handle: Handle, end: End, markers: Markers) -> Outcome:
    minutes, started_at = handle.spec.timeout_minutes, markers.started_at
    if minutes and started_at:
        # Slurm keeps the limit of a step that does not keep it itself, in whole minutes. Markers have whole seconds.
        is_late = end.at - started_at + bool(end.code) >= math.ceil(minutes) * 60
        if markers.fault == "timeout" or (is_late and not markers.is_timed):
            return timed_out(minutes)
    if end.stopped and handle.stopping:
        return CANCELLED
    return by_exit_code(end.code or (143 if end.stopped else 0), markers.fault)
