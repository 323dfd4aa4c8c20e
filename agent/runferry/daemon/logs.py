"""Copies one target's job output into the spool, masked, and hands on the attempts that it has read to the end.

The spool's length and the target's cursor are stored together, so a restart neither loses nor doubles a line.
"""

import asyncio

from runferry.daemon.finish import Finisher
from runferry.daemon.looping import repeat, scan_spacing
from runferry.daemon.parts import Parts, TargetState, handle_of
from runferry.errors import DiskError
from runferry.event_loop import loop_time, paced
from runferry.model.state import Job, LogState
from runferry.store.spool import Spool, add_lines
from runferry.targets.interface import LogRead
from runferry.trust.masking import Masker

READ_SECONDS = 0.5
SECONDS_PER_JOB = 0.0025  # past 200 jobs, passes come less often: GitHub takes only 20 tails a second
LONGEST_READ_SECONDS = 5
UNREADABLE_SECONDS = 900  # then the verdict is given without the rest of the log


class LogReader:
    def __init__(self, parts: Parts, target: TargetState, finisher: Finisher) -> None:
        self._parts = parts
        self._target = target
        self._finisher = finisher
        self._silent_since: dict[str, float] = {}  # ended attempts, by mark, in event loop time

    async def run(self) -> None:
        target = self._target
        await repeat(self._parts, f"logs:{target.name}", self._step, target.read_logs_now, target.outage)

    async def _step(self) -> float | None:
        parts = self._parts
        live = parts.jobs_on(self._target, "queued", "running", "ending")
        jobs = [job for job in live if not self._finisher.has(job) and not self._give_up(job)]
        if not jobs:
            return None
        ended = {job.id for job in jobs if job.phase == "ending"}
        reads = await self._target.backend.read_logs([handle_of(job) async for job in paced(jobs)])
        read = [(job, each) for job in jobs if isinstance(each := reads.get(job.attempts[-1].mark), LogRead)]
        await self._spool([(job, each) for job, each in read if each.pieces])
        for job, each in read:
            if each.cursor != job.attempts[-1].log_cursor:
                job.attempts[-1].log_cursor = each.cursor
                parts.record.save(job)
            if job.id in ended and (each.pieces or not each.more):
                del self._silent_since[job.attempts[-1].mark]
            if job.id in ended and not each.more:
                self._finisher.take(job)
        await parts.record.commit()
        await asyncio.sleep(scan_spacing(len(jobs)))
        if any(each.more and each.pieces for _, each in read):
            return 0
        seconds = min(max(READ_SECONDS, len(jobs) * SECONDS_PER_JOB), LONGEST_READ_SECONDS)
        return seconds / 4 if ended else seconds

    def _give_up(self, job: Job) -> bool:
        if job.phase != "ending":
            return False
        now, mark = loop_time(), job.attempts[-1].mark
        if self._parts.record.outage.error:  # the log is there, and waits for room
            self._silent_since[mark] = now
        if now - self._silent_since.setdefault(mark, now) < UNREADABLE_SECONDS:
            return False
        del self._silent_since[mark]
        self._finisher.take(job, "The end of the log could not be read from the target.")
        return True

    async def _spool(self, grown: list[tuple[Job, LogRead]]) -> None:
        if not grown:
            return
        parts = self._parts
        work = [(job, read, await parts.maskers.of(job)) for job, read in grown]
        try:
            states = await asyncio.to_thread(lambda: [_append(parts.spool, *each) for each in work])
        except OSError as error:
            raise DiskError(f"Cannot store a job's log: {error}") from error
        for (job, read), state in zip(grown, states, strict=True):
            job.log, job.attempts[-1].log_cursor = state, read.cursor
            parts.record.log_grew(job)


def _append(spool: Spool, job: Job, read: LogRead, masker: Masker) -> LogState:
    state = job.log.model_copy(deep=True)
    lines = []
    for piece in read.pieces:
        safe, held = masker.feed(piece.data, state.held.pop(piece.stream, None))
        if held:
            state.held[piece.stream] = held
        lines.append(add_lines(state, piece.stream, safe))
    spool.append(job, state, b"".join(lines))
    return state
