"""Copies one target's job output into the spool, masked, and hands on the attempts that it has read to the end.

The spool's length and the target's cursor are stored together, so a restart neither loses nor doubles a line.
"""

import asyncio
from collections.abc import Sequence

from runferry.daemon.core.calls import Calls
from runferry.daemon.core.context import DaemonContext, TargetState, handle_of
from runferry.daemon.core.loops import scan_spacing
from runferry.daemon.verdict.finish import Finisher
from runferry.errors import DiskError
from runferry.event_loop import loop_time, paced
from runferry.model.data.state import Job, LogState
from runferry.store.spool import Spool, add_lines
from runferry.targets.interface import LOG_PASS_SECONDS, MANY_JOBS, Handle, LogRead
from runferry.trust.masking import Masker

LONGEST_PASS_SECONDS = 5
# An ended job gets its verdict without the rest of its log if that cannot be read for this long:
FAILING_SECONDS = 120  # where the target says why
SILENT_SECONDS = 900  # where it does not answer


class LogReader:
    """The loop that reads the logs of all attempts on one target."""

    def __init__(self, context: DaemonContext, target: TargetState, tasks: asyncio.TaskGroup) -> None:
        self._context = context
        self._target = target
        self._finisher = Finisher(context, tasks)
        read = target.backend.read_logs
        self._calls = Calls(context, target, tasks, "logs", read, self._take, self._give_up, FAILING_SECONDS)
        self._silent_since: dict[str, float] = {}  # ended attempts, by mark, in event loop time

    async def run(self) -> None:
        await self._calls.repeat(self._run_once, self._target.read_logs_now)

    async def _run_once(self) -> float | None:
        self._give_up_on_silent()
        # Nothing of a candidate's log is stored, but this is where its target notices that it has started.
        attempts = paced(self._context.attempts_on(self._target, "live", "ending"))
        asked = [(job, handle_of(job, each)) async for job, each in attempts if not self._finisher.has(job)]
        has_ended = any(handle.had_ended for _, handle in asked)
        await self._calls.ask(asked)
        await asyncio.sleep(scan_spacing(len(asked)))
        seconds = min(LOG_PASS_SECONDS * max(1, len(asked) / MANY_JOBS), LONGEST_PASS_SECONDS)
        return None if not asked else seconds / 4 if has_ended else seconds

    async def _take(self, results: Sequence[tuple[Job, Handle, LogRead]]) -> None:
        results = [each for each in results if self._is_being_read(each[0], each[1])]
        await self._spool([(job, read) for job, _, read in results if read.pieces or read.notes])
        for job, handle, read in results:
            if read.cursor != handle.attempt.log_cursor:
                handle.attempt.log_cursor = read.cursor
                self._context.record.save(job)
            if read.pieces:
                self._silent_since.pop(handle.mark, None)
            if read.more and read.pieces:
                self._target.read_logs_now.set()
            elif handle.had_ended and not read.more:
                self._finish(job)

    def _is_being_read(self, job: Job, handle: Handle) -> bool:
        """False for a candidate, and for an attempt that was given up while this read was under way."""
        is_current = handle.attempt.stage in ("live", "ending")
        return is_current and not handle.is_candidate and not self._finisher.has(job)

    def _give_up_on_silent(self) -> None:
        now = loop_time()
        for job, _ in self._context.attempts_on(self._target, "ending"):
            if self._finisher.has(job):
                continue
            mark = job.attempts[-1].mark
            if self._context.record.outage.error:  # the log is there, and waits for room
                self._silent_since[mark] = now
            if now - self._silent_since.setdefault(mark, now) >= SILENT_SECONDS:
                self._finish(job, "The end of the log could not be read from the target.")

    def _give_up(self, job: Job, handle: Handle, reason: str) -> None:
        if handle.had_ended and self._is_being_read(job, handle):
            self._finish(job, f"The end of the log could not be read: {reason}")

    def _finish(self, job: Job, why_incomplete: str | None = None) -> None:
        self._silent_since.pop(job.attempts[-1].mark, None)
        self._finisher.take(job, why_incomplete)

    async def _spool(self, grown: list[tuple[Job, LogRead]]) -> None:
        if not grown:
            return
        context = self._context
        heeded = [(job, *await context.maskers.heed_commands(job, read)) for job, read in grown]
        work = [(job, read, withheld, await context.maskers.of(job)) for job, read, withheld in heeded]
        try:
            states = await asyncio.to_thread(lambda: [_append(context.spool, *each) for each in work])
        except OSError as error:
            raise DiskError(f"Cannot store a job's log: {error}") from error
        for (job, read), state in zip(grown, states, strict=True):
            if state.cut and not job.log.cut:
                context.log(job).warning("log.cut", reason=state.cut)
                context.record.changed(job, f"A part of its log is not kept: {state.cut}")
            job.log, job.attempts[-1].log_cursor = state, read.cursor
            context.record.log_grew(job)


def _append(spool: Spool, job: Job, read: LogRead, withheld: dict[str, str], masker: Masker) -> LogState:
    state = job.log.model_copy(update={"withheld": withheld}, deep=True)
    lines: list[bytes] = []
    for piece in read.pieces:
        held = state.held.pop(piece.stream, None)
        if piece.skipped:
            spool.append(job, state, b"".join(lines) + (b"\n" if state.unfinished is not None else b""))
            spool.skip(state, piece.skipped)
            lines, held, state.unfinished = [], None, None
        safe, held = masker.feed(piece.data, held)
        if held:
            state.held[piece.stream] = held
        lines.append(add_lines(state, piece.stream, safe))
    lines += (add_lines(state, "runferry", f"{masker.mask_text(note)}\n".encode()) for note in read.notes)
    spool.append(job, state, b"".join(lines))
    return state
