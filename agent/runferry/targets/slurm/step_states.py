"""How a step stands, from its own markers and the state of its allocation. Pure."""

import math
from dataclasses import replace

from runferry.model.data.outcome import Outcome
from runferry.model.rules.allocations import passed_on
from runferry.targets.batch.endings import exit_reason, limit_reason
from runferry.targets.interface import Handle, Observation
from runferry.targets.workspace.markers import End, Markers

_NOT_STARTED = Outcome(conclusion="failure", cause="cluster", reason="It had been idle for too long")
_OUT_OF_TIME = Outcome(conclusion="timed_out", cause="job", reason="Hit its time limit", state="TIMEOUT")


def observe_step(handle: Handle, markers: Markers, allocation: Observation, now: float) -> Observation:
    """The markers must be older than the word on the allocation.

    Slurm changes a job's state before it signals it. So if the allocation is seen to run after a step has
    ended, the step ended by itself.
    """
    spec, started_at, end = handle.spec, markers.started_at, next(iter(markers.ends), None)
    name = spec.allocation.name if spec.allocation else ""
    outcome = allocation.outcome and passed_on(
        _NOT_STARTED if allocation.outcome.conclusion == "success" else allocation.outcome, name
    )
    if end and not started_at and _came_too_late(end, allocation):
        outcome = outcome or passed_on(_OUT_OF_TIME, name)
        return Observation("ended", outcome.state, ended_at=end.at, outcome=outcome)
    if end and _is_own(end, allocation):
        outcome = _outcome(handle, end, started_at)
        return Observation("ended", outcome.state, "", started_at, end.at, outcome)
    if allocation.phase == "ended":
        return replace(allocation, started_at=started_at, outcome=outcome, memo=None, nodes=(), unhealthy={})
    if not started_at:
        why = allocation.waiting_for or "Waiting for room in it"
        return Observation("queued", "PENDING", f"Allocation {name}: {why}", outcome=outcome)
    if spec.timeout_minutes and not end and now - started_at > spec.timeout_minutes * 60:
        outcome = outcome or _timed_out(spec.timeout_minutes)
    return Observation("running", "RUNNING", allocation.waiting_for, started_at, outcome=outcome)


def _came_too_late(end: End, allocation: Observation) -> bool:
    """Slurm refuses new steps from the time limit on, but ends the allocation only when it next looks."""
    is_past_limit = allocation.state == "TIMEOUT" or end.at >= (allocation.limit_at or math.inf)
    return is_past_limit and not end.stopped


def _is_own(end: End, allocation: Observation) -> bool:
    if allocation.phase == "ended":
        is_idle_end = allocation.outcome is not None and allocation.outcome.conclusion == "success"
        return is_idle_end or (not end.stopped and end.at < (allocation.ended_at or 0))
    if allocation.state == "PENDING" and not allocation.started_at:
        return end.stopped  # it was cancelled before the launcher ran
    # One that has left the queue keeps its last state, and says what it is waiting for.
    return allocation.state == "RUNNING" and not allocation.waiting_for and not allocation.outcome


def _outcome(handle: Handle, end: End, started_at: float | None) -> Outcome:
    minutes = handle.spec.timeout_minutes
    rounding = 1 if end.code else 0  # markers have whole seconds
    if minutes and started_at and end.at - started_at + rounding >= math.ceil(minutes) * 60:
        return _timed_out(minutes)
    if end.stopped and handle.stopping:
        return Outcome(conclusion="cancelled", reason="Cancelled", state="CANCELLED")
    if code := end.code or (143 if end.stopped else 0):
        return Outcome(
            conclusion="failure", cause="job", reason=exit_reason(code), state="FAILED", exitcode=code
        )
    return Outcome(conclusion="success", state="COMPLETED", exitcode=0)


def _timed_out(minutes: float) -> Outcome:
    return Outcome(conclusion="timed_out", cause="job", reason=limit_reason(minutes), state="TIMEOUT")
