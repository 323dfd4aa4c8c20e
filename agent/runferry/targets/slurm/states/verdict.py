"""What Slurm's rows say of one attempt. Pure."""

import math
import time
from collections.abc import Sequence

from runferry.model.data.outcome import Cause, Conclusion, Outcome
from runferry.targets.batch.endings import FAULT_CODE, FAULTS, by_exit_code, exit_reason, timed_out
from runferry.targets.interface import Observation
from runferry.targets.slurm.states.output import Row
from runferry.targets.workspace.markers import Markers

OUTPUT_NOT_OPENED = 53  # Slurm reports this errno as a signal
MAX_DETAIL_LINES = 50
ESTIMATE_STEP_SECONDS = 300  # estimates drift, and each new text is a write to GitHub
ESTIMATE_HORIZON_SECONDS = 300 * 86400  # behind a job without a time limit, Slurm says "in a year"

# Every other state, known or new, means "not finished". Of several parts, the first state here decides:
# a fault of the job's own must not be retried because another part lost its node.
ENDED: dict[str, tuple[Conclusion, Cause | None, str]] = {
    "OUT_OF_MEMORY": ("failure", "job", "Ran out of memory"),
    "FAILED": ("failure", "job", "Failed"),
    "TIMEOUT": ("timed_out", "job", "Hit its time limit"),
    "DEADLINE": ("timed_out", "job", "Could not finish before its --deadline"),
    "NODE_FAIL": ("failure", "cluster", "A node failed"),
    "BOOT_FAIL": ("failure", "cluster", "A node did not boot"),
    "PREEMPTED": ("failure", "cluster", FAULTS["preempted"].reason),
    "CANCELLED": ("cancelled", None, "Cancelled"),
    "COMPLETED": ("success", None, ""),
}
_ON_NODES = {"RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "SIGNALING", "STAGE_OUT", "RESIZING"}
_WAITING = {
    "PENDING",
    "CONFIGURING",
    "REQUEUED",
    "REQUEUE_HOLD",
    "REQUEUE_FED",
    "SPECIAL_EXIT",
    "RESV_DEL_HOLD",
}
_REASONS = {
    "Priority": "other jobs are ahead of it",
    "Resources": "waiting for free nodes",
    "BeginTime": "its start time has not come",
    "Dependency": "waiting for another job",
    "JobHeldUser": "held by its user",
    "JobHeldAdmin": "held by an administrator",
    "PartitionTimeLimit": "its time limit is over the partition's; set `timeout-minutes`",
    "PartitionNodeLimit": "it asks for more nodes than the partition allows",
    "PartitionDown": "the partition is down",
}
# Reasons for which a job stays pending until someone steps in.
_DEAD_ENDS: dict[str, tuple[Cause, str]] = {
    "DependencyNeverSatisfied": ("job", "Its --dependency can never be satisfied"),
    "launch failed requeued held": ("cluster", "A node failed to launch it, as when a prolog fails"),
    "user env retrieval failed requeued held": ("cluster", "A node failed to load the user's environment"),
    "JobHoldMaxRequeue": ("cluster", "Nodes failed to launch it too often"),
}


def live_rows(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.state not in ENDED]


def while_live(rows: Sequence[Row], now: float) -> Observation:
    live = live_rows(rows)
    started_at = min(
        (row.started_at for row in rows if row.started_at and row.state not in _WAITING), default=None
    )
    outcome = next(filter(None, (_dead_end(row) for row in live if row.state in _WAITING)), None)
    for row in live:
        if row.state in _ON_NODES or (row.state not in _WAITING and row.started_at):
            waiting_for = "Slurm has suspended it" if row.state in ("SUSPENDED", "STOPPED") else ""
            return Observation("running", row.state, waiting_for, started_at, outcome=outcome)
    waiting_for = _waiting_for(live[0]) + _estimate(live, now)
    return Observation("queued", live[0].state, waiting_for, started_at, outcome=outcome)


def _estimate(rows: Sequence[Row], now: float) -> str:
    expected_at = min((row.expected_at for row in rows if row.expected_at), default=now)
    if not 0 < expected_at - now < ESTIMATE_HORIZON_SECONDS:
        return ""
    rounded = time.gmtime(math.ceil(expected_at / ESTIMATE_STEP_SECONDS) * ESTIMATE_STEP_SECONDS)
    return time.strftime("; expected to start by %Y-%m-%d %H:%M UTC", rounded)


def _dead_end(row: Row) -> Outcome | None:
    if known := _DEAD_ENDS.get(row.reason.replace("_", " ")):
        cause, words = known
        return Outcome(conclusion="failure", cause=cause, reason=f"{words} ({row.reason})", state=row.state)
    return None


def _waiting_for(row: Row) -> str:
    if row.state != "PENDING":
        return f"Slurm has it as {row.state}"
    words = f"{row.reason} ({_REASONS[row.reason]})" if row.reason in _REASONS else row.reason
    place = "Requeued by Slurm" if row.restarts else "In Slurm"
    return f"{place}: {'waiting to be scheduled' if row.reason == 'None' else words}"


def is_success(row: Row) -> bool:
    return row.state == "COMPLETED" and not row.code and not row.signal


def outcome_of(rows: Sequence[Row], minutes: float | None, canceller: str | None = None) -> Outcome:
    """One verdict over all the parts of a job that has ended."""
    failed = sorted(
        (row for row in rows if not is_success(row)), key=lambda row: list(ENDED).index(row.state)
    )
    if not failed:
        return by_exit_code(0)
    row = failed[0]
    if row.state == "CANCELLED" and (dead_end := _dead_end(row)):  # a site may have Slurm cancel these
        return dead_end
    conclusion, cause, reason = ENDED["FAILED" if row.state == "COMPLETED" else row.state]
    code: int | None = 128 + row.signal if row.signal else row.code
    if row.signal == OUTPUT_NOT_OPENED:
        cause, code = "cluster", None
        reason = f"Slurm could not open the job's log on {row.nodes}: can that node write to the workspace?"
    elif row.state == "OUT_OF_MEMORY":
        code = row.code or None  # the "signal" is 125, which is none
    elif row.state in ("FAILED", "COMPLETED"):
        code, reason = (code, exit_reason(code)) if code else (None, reason)
    elif row.state == "TIMEOUT" and minutes:
        reason = timed_out(minutes).reason
    elif row.state == "CANCELLED" and canceller:
        reason = f"Cancelled in Slurm by {canceller}"
    elif cause == "cluster" and row.nodes:
        reason += f" (it ran on {row.nodes})"
        code = None if code == FAULT_CODE else code
    if row.started_at is None:
        code = code or None  # it never ran
    details = ""
    if row.part:
        reason = f"{'Component' if row.part[0] == '+' else 'Array task'} {row.part[1:]}: {reason}"
        details = "\n".join(
            f"{r.job}{r.part} {r.state} {r.code}:{r.signal}" for r in failed[:MAX_DETAIL_LINES]
        )
    return Outcome(
        conclusion=conclusion, cause=cause, reason=reason, state=row.state, exitcode=code, details=details
    )


def with_true_code(row: Row, markers: Markers) -> Row:
    """sacct drops the top bit of an exit code. The job's own marker has all of it."""
    index = row.part[1:] if row.part.startswith("_") else "0"
    part = markers.parts.get(int(index)) if index.isdigit() else None
    if row.state == "FAILED" and part and part.end and part.end.code and part.end.code & 0x7F == row.code:
        return row._replace(code=part.end.code)
    return row
