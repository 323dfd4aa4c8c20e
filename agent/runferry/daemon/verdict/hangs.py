"""Reads from an ended attempt's log what its watchdog found. Every kind of target says it there."""

import asyncio

from runferry.daemon.core.context import DaemonContext
from runferry.model.data.state import Job
from runferry.results import stacks
from runferry.results.wording import duration

LOG_END_BYTES = 32 << 20  # the stacks of some thousand processes


async def note_silence(context: DaemonContext, job: Job) -> None:
    """To its scheduler, a job that was ended for its silence has only failed."""
    attempt = job.attempts[-1]
    if not (job.spec.silence_minutes and attempt.outcome and attempt.outcome.cause == "job"):
        return
    if seconds := await asyncio.to_thread(lambda: stacks.seconds_silent(_log_end(context, job))):
        reason = f"Was silent for {duration(seconds)}"
        verdict = {"conclusion": "timed_out", "reason": reason, "exitcode": None, "details": ""}
        attempt.outcome = attempt.outcome.model_copy(update=verdict)


async def read_hang(context: DaemonContext, job: Job) -> stacks.Hang:
    return await asyncio.to_thread(lambda: stacks.read_hang(_log_end(context, job)))


def _log_end(context: DaemonContext, job: Job) -> str:
    start = max(job.attempts[-1].log_start, job.log.size - LOG_END_BYTES)
    return b"".join(context.spool.read_from(job, start)).decode(errors="replace")
