"""Finds out how attempts stand: from squeue, and from sacct for those that have left it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from runferry.errors import UnavailableError, describe_error
from runferry.event_loop import paced
from runferry.model.common.base import Clock
from runferry.targets.batch.endings import (
    FAULTS,
    LOST_SECONDS,
    UNCLEAR_SINCE,
    seconds_unclear,
    still_unclear,
    timed_out,
)
from runferry.targets.batch.scheduler import Forgotten
from runferry.targets.interface import Failed, Handle, Memo, Observation
from runferry.targets.slurm import hostlist
from runferry.targets.slurm.commands import NoAccountingError, SlurmCommands
from runferry.targets.slurm.states import verdict
from runferry.targets.slurm.states.output import UNREADABLE, Row
from runferry.targets.workspace.folder import Folder
from runferry.targets.workspace.markers import Markers

Seen = Observation | Forgotten | Failed

STALE_SECONDS = 900  # accounting that still has such a job as live
CANCELLER_SECONDS = 5  # accounting learns who cancelled a moment after squeue knows that someone did


@dataclass
class ObservedAttempt:
    """An attempt, and Slurm's rows about it."""

    handle: Handle
    rows: list[Row]

    @property
    def parts(self) -> int:
        return cast(int, self.handle.attempt.memo.get("parts", 1))

    @property
    def is_whole(self) -> bool:
        """Whether the rows settle it. squeue forgets an array's first tasks while the last still run."""
        has_failed = not all(map(verdict.is_success, self.rows))
        return not verdict.live_rows(self.rows) and (has_failed or len(self.rows) >= self.parts)

    @property
    def lacks_canceller(self) -> bool:
        cancelled = [row for row in self.rows if row.state == "CANCELLED"]
        return bool(cancelled) and not self.handle.stopping and not any(row.cancelled_by for row in cancelled)


class Observer:
    """Turns Slurm's rows into one result for each attempt."""

    def __init__(self, commands: SlurmCommands, folder: Folder, clock: Clock) -> None:
        self._commands = commands
        self._folder = folder
        self._clock = clock

    async def observe(self, handles: Sequence[Handle]) -> dict[str, Seen]:
        queue = await self._commands.squeue()
        listed = by_job(queue.rows)
        seen: dict[str, Seen] = {}
        unclear = []
        async for handle in paced(handles):
            case = ObservedAttempt(handle, listed[handle.attempt.native_id, handle.mark])
            try:
                if result := _by_queue(case, queue.now):
                    seen[handle.mark] = result
                else:
                    unclear.append(case)
            except Exception as error:
                seen[handle.mark] = Failed(describe_error(error, f"observe:{handle.mark}"))
        return seen | (await self._look_further(unclear) if unclear else {})

    async def _look_further(self, cases: Sequence[ObservedAttempt]) -> dict[str, Seen]:
        try:
            recorded = by_job(await self._commands.sacct({c.handle.attempt.native_id or "0" for c in cases}))
        except NoAccountingError:
            return {c.handle.mark: _ended(c) if c.is_whole else Forgotten() for c in cases}
        except UnavailableError as error:
            why = f"It has left Slurm's queue, and accounting gives no answer. {error}"
            return {c.handle.mark: _ended(c) if c.is_whole else still_unclear(c.handle, why) for c in cases}
        markers = await self._folder.markers([case.handle.mark for case in cases])
        seen: dict[str, Seen] = {}
        for case in cases:
            mark = case.handle.mark
            if isinstance(left := markers[mark], Failed):
                seen[mark] = left
                continue
            try:
                rows = recorded[case.handle.attempt.native_id, mark]
                case.rows = [_given_up(case.handle, row) for row in _merged(case.rows, rows, left)]
                seen[mark] = _unreadable(rows) or await self._by_accounting(case)
            except Exception as error:
                seen[mark] = Failed(describe_error(error, f"observe:{mark}"))
        return seen

    async def _by_accounting(self, case: ObservedAttempt) -> Observation | Forgotten:
        if not case.is_whole:
            return Forgotten(STALE_SECONDS if verdict.live_rows(case.rows) else LOST_SECONDS)
        now = self._clock()
        if case.lacks_canceller and seconds_unclear(case.handle, now) < CANCELLER_SECONDS:
            return still_unclear(case.handle, "It has left Slurm's queue; waiting for its result", now)
        uid = next((row.cancelled_by for row in case.rows if row.cancelled_by), None)
        return _ended(case, uid and await self._commands.user_name(uid))


def _by_queue(case: ObservedAttempt, now: int) -> Observation | Failed | None:
    """None where squeue's rows do not settle it."""
    if verdict.live_rows(case.rows):
        return _unreadable(case.rows) or _live(case.handle, case.rows, now)
    return _ended(case) if len(case.rows) >= case.parts and not case.lacks_canceller else None


def _unreadable(rows: Sequence[Row]) -> Failed | None:
    return next((Failed(row.reason) for row in rows if row.state == UNREADABLE), None)


def by_job(rows: Sequence[Row]) -> Mapping[tuple[str | None, str], list[Row]]:
    """By id and mark together: an id alone may have been given to another job since."""
    groups: dict[tuple[str | None, str], list[Row]] = defaultdict(list)
    for row in rows:
        groups[row.job, row.mark].append(row)
    return groups


def _merged(listed: Sequence[Row], recorded: Sequence[Row], markers: Markers) -> list[Row]:
    """squeue's word stands. Accounting adds the parts that it forgot, run times, and who cancelled."""
    rows = {row.part: verdict.with_true_code(row, markers) for row in recorded}
    row = rows.get("")
    if row and row.state in ("NODE_FAIL", "PREEMPTED") and row.restarts < markers.run:
        rows[""] = row._replace(state="REQUEUED")  # it ran again, and accounting has yet to hear of that
    uid = next((row.cancelled_by for row in recorded if row.cancelled_by), None)
    if any(row.state == "CANCELLED" for row in listed):
        rows = {part: row for part, row in rows.items() if row.state in verdict.ENDED}
    for row in listed:
        rows[row.part] = row._replace(cancelled_by=uid, run_seconds=rows.get(row.part, row).run_seconds)
    return list(rows.values())


def _given_up(handle: Handle, row: Row) -> Row:
    """A job that is cancelled just after a requeue stays REQUEUED in accounting. Allocations always are."""
    is_cancelled = handle.stopping or handle.spec.is_allocation or handle.spec.allocation
    if row.state == "REQUEUED" and is_cancelled:
        return row._replace(state="CANCELLED", restarts=max(1, row.restarts))
    return row


def _memo(handle: Handle, rows: Sequence[Row]) -> Memo | None:
    memo = {name: value for name, value in handle.attempt.memo.items() if name != UNCLEAR_SINCE}
    if requeues := max(row.restarts for row in rows):
        memo["requeues"] = requeues
    return None if memo == handle.attempt.memo else memo


def _live(handle: Handle, rows: Sequence[Row], now: int) -> Observation:
    observation, minutes = verdict.while_live(rows, now), _fractional_limit(handle)
    if minutes and any(_live_run_seconds(row, minutes, now) > minutes * 60 for row in rows):
        observation = replace(observation, outcome=timed_out(minutes))
    return _with_history(handle, rows, observation)


def _fractional_limit(handle: Handle) -> float | None:
    """A limit that is not whole minutes. Slurm cannot enforce it, so the daemon cancels the job."""
    minutes = handle.spec.timeout_minutes
    return minutes if minutes and minutes % 1 else None


def _timed_out_if_late(handle: Handle, row: Row) -> Row:
    """A job cancelled past its fractional limit has timed out. A restored record may lack that reason."""
    minutes = _fractional_limit(handle)
    is_late = minutes and row.state == "CANCELLED" and row.run_seconds > minutes * 60
    return row._replace(state="TIMEOUT") if is_late else row


def _live_run_seconds(row: Row, minutes: float, now: int) -> float:
    """Slurm moves a job's end by the time for which it was suspended."""
    if row.state != "RUNNING" or not row.started_at:
        return 0
    return now - max(row.started_at, (row.ended_at or 0) - math.ceil(minutes) * 60)


def _with_history(handle: Handle, rows: Sequence[Row], seen: Observation) -> Observation:
    """A requeued allocation has lost its steps, and is given up. A step's handle stands for its allocation."""
    if (handle.spec.is_allocation or handle.spec.allocation) and any(row.restarts for row in rows):
        seen = replace(seen, outcome=FAULTS["requeued"])
    preempted_at = min(filter(None, (row.preempted_at for row in rows)), default=None)
    return replace(seen, memo=_memo(handle, rows), preempted_at=preempted_at)


def _ended(case: ObservedAttempt, canceller: str | None = None) -> Observation:
    minutes = cast(float | None, case.handle.attempt.memo.get("minutes"))
    outcome = verdict.outcome_of(
        [_timed_out_if_late(case.handle, row) for row in case.rows], minutes, canceller
    )
    seen = Observation(
        "ended",
        outcome.state,
        started_at=min(filter(None, (row.started_at for row in case.rows)), default=None),
        ended_at=max(filter(None, (row.ended_at for row in case.rows)), default=None),
        outcome=outcome,
        nodes=_nodes(case.rows),
    )
    return _with_history(case.handle, case.rows, seen)


def _nodes(rows: Sequence[Row]) -> list[str]:
    """Of an array that failed, only those of the tasks that did."""
    rows = [row for row in rows if not (row.part.startswith("_") and verdict.is_success(row))] or rows
    return list(dict.fromkeys(name for row in rows for name in hostlist.expand(row.nodes)))
