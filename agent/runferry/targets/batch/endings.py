"""How a job ended, in words that are the same under every scheduler, and when its scheduler no longer knows."""

import signal
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from runferry.model.data.outcome import Outcome
from runferry.targets.batch.scheduler import Forgotten
from runferry.targets.interface import Handle, Observation
from runferry.targets.workspace.markers import Markers

LOST_SECONDS = 90  # for a scheduler's history, and NFS, to catch up with a job that has left the queue
UNCLEAR_SINCE = "unclear_since"  # in a memo: when the job was first missed

# The states are Slurm's words, so that what reads them need not know where a job ran.
CANCELLED = Outcome(conclusion="cancelled", reason="Cancelled", state="CANCELLED")

# A batch script that finds the cluster at fault exits with this code, and names the fault in a marker.
FAULT_CODE = 75
FAULTS = {
    name: Outcome(conclusion="failure", cause="cluster", reason=reason, state=state)
    for name, reason, state in (
        ("preempted", "Preempted by a job of higher priority", "PREEMPTED"),
        ("unlaunched", "Its tasks could not be started on all of its nodes", "FAILED"),
        ("requeued", "It was requeued, as after a node's failure", "REQUEUED"),
    )
}


def exit_reason(code: int) -> str:
    """A shell gives 128+N for a command that signal N ended."""
    if code - 128 in range(1, 16):
        return f"Exited with code {code}, as after signal {code - 128} ({signal.Signals(code - 128).name})"
    return f"Exited with code {code}"


def by_exit_code(code: int, fault: str | None = None) -> Outcome:
    if code == FAULT_CODE and fault in FAULTS:
        return FAULTS[fault]
    if not code:
        return Outcome(conclusion="success", state="COMPLETED", exitcode=0)
    return Outcome(conclusion="failure", cause="job", reason=exit_reason(code), state="FAILED", exitcode=code)


def timed_out(minutes: float) -> Outcome:
    reason = f"Hit its limit of {minutes:g} minute{'' if minutes == 1 else 's'}"
    return Outcome(conclusion="timed_out", cause="job", reason=reason, state="TIMEOUT")


def by_supervisor(end: Mapping[str, Any], minutes: float) -> Observation:
    """For a job that is a plain process, from the file `ended` that its supervisor wrote."""
    outcome = by_exit_code(end["code"])
    if end["stopped_by"]:
        stopped = timed_out(minutes) if end["stopped_by"] == "timeout" else CANCELLED
        outcome = stopped.model_copy(update={"exitcode": end["code"]})
    return Observation("ended", outcome.state, "", end["started_at"], end["ended_at"], outcome)


def process_gone() -> Observation:
    reason = "Its process is gone and left no result: it was killed, or the host restarted"
    return Observation("ended", outcome=Outcome(conclusion="failure", cause="lost", reason=reason))


def failures(seen: Mapping[str, object]) -> dict[str, Observation]:
    """By mark, the attempts that have ended with a fault."""
    ended = {
        mark: each for mark, each in seen.items() if isinstance(each, Observation) and each.phase == "ended"
    }
    return {mark: each for mark, each in ended.items() if each.outcome and each.outcome.cause}


def seconds_unclear(handle: Handle, now: float) -> float:
    return now - cast(float, handle.attempt.memo.get(UNCLEAR_SINCE, now))


def still_unclear(handle: Handle, waiting_for: str, now: float | None = None) -> Observation:
    """Leave the attempt as it was. With `now`, start counting `seconds_unclear`."""
    attempt = handle.attempt
    memo = None if now is None else {UNCLEAR_SINCE: now} | attempt.memo
    return Observation(
        "running" if attempt.started_at else "queued",
        attempt.state,
        waiting_for,
        attempt.started_at,
        memo=memo,
    )


def may_name_fault(seen: object) -> bool:
    outcome = seen.outcome if isinstance(seen, Observation) and seen.phase == "ended" else None
    return outcome is not None and (outcome.cause, outcome.exitcode) == ("job", FAULT_CODE)


def judge_fault(handle: Handle, seen: Observation, markers: Markers, now: float) -> Observation:
    """FAULT_CODE may also be the job's own. The markers tell, once the file system shows them."""
    if not markers.all_ended and seconds_unclear(handle, now) < LOST_SECONDS:
        return still_unclear(handle, "It has ended; waiting for its result", now)
    fault = FAULTS.get(markers.fault or "")
    return replace(seen, state=fault.state, outcome=fault) if fault else seen


def judge_forgotten(
    scheduler: str, handle: Handle, forgotten: Forgotten, markers: Markers, now: float
) -> Observation:
    """Go by what the job left. Its own word for success counts only where the scheduler keeps no history."""
    outcome, patience = _from_markers(handle, markers), forgotten.history_seconds
    if patience is None:
        if handle.stopping and not outcome:
            outcome = CANCELLED
        patience = 0 if outcome or len(markers.ends) >= _scripts_of(handle) else LOST_SECONDS
    elif outcome and outcome.conclusion == "success":
        outcome = None
    if patience and seconds_unclear(handle, now) < patience:
        return still_unclear(handle, f"It has left {scheduler}'s queue; waiting for its result", now)
    reason = f"{scheduler} no longer knows the job, and has no record of how it ended"
    return Observation(
        "ended",
        started_at=markers.started_at,
        ended_at=max((end.at for end in markers.ends), default=None),
        outcome=outcome or Outcome(conclusion="failure", cause="lost", reason=reason),
    )


def _scripts_of(handle: Handle) -> int:
    """Each task of an array runs the script, and leaves its own markers."""
    memo = handle.attempt.memo
    return cast(int, memo["parts"]) if memo.get("array") else 1


def _from_markers(handle: Handle, markers: Markers) -> Outcome | None:
    """The exit code of a job that was told to stop proves nothing."""
    codes = [end.code for end in markers.ends if not end.stopped]
    code = next(filter(None, codes), 0)
    return by_exit_code(code, markers.fault) if code or len(codes) >= _scripts_of(handle) else None
