"""Turns an ended attempt whose log has been read into a retry or a verdict."""

import asyncio
from contextlib import nullcontext

from runferry.backoff import backoff_seconds
from runferry.daemon.collect.findings import gather_findings
from runferry.daemon.parts import Parts, handle_of
from runferry.daemon.transitions import finish_job
from runferry.errors import UnavailableError
from runferry.event_loop import loop_time
from runferry.model import progress
from runferry.model.outcome import Findings, Outcome
from runferry.model.state import Job, LogState
from runferry.store.spool import add_lines
from runferry.trust.masking import Masker

COLLECTING_AT_ONCE = 4
UNREADABLE_SECONDS = 1800  # then a job whose results cannot be read has failed


class Finisher:
    """One for each target. Each job gets a task, so that one job's large files delay no other's verdict."""

    def __init__(self, parts: Parts, tasks: asyncio.TaskGroup) -> None:
        self._parts = parts
        self._tasks = tasks
        self._taken: set[str] = set()
        self._collecting = asyncio.Semaphore(COLLECTING_AT_ONCE)

    def has(self, job: Job) -> bool:
        return job.id in self._taken

    def take(self, job: Job, note: str | None = None) -> None:
        self._taken.add(job.id)
        self._tasks.create_task(self._finish(job, note))

    async def _finish(self, job: Job, note: str | None) -> None:
        parts, failures = self._parts, 0
        while job.phase == "ending":
            try:
                await self._decide(job, note)
            except Exception as error:  # a full disk, most likely: the record keeps the job until it passes
                failures += 1
                if isinstance(error, OSError):
                    parts.record.outage.failed(error, job.id)
                elif failures == 1:
                    parts.log(job).error("loop.failed", loop="finish", exc_info=error)
                await asyncio.sleep(backoff_seconds(failures))
        parts.record.outage.worked(job.id)
        self._taken.discard(job.id)

    async def _decide(self, job: Job, note: str | None) -> None:
        parts = self._parts
        outcome = progress.attempt_outcome(job)
        retry = progress.should_retry(job, outcome) and not parts.record.request_of(job).stop
        remark = f"Attempt {len(job.attempts)} ended: {outcome.reason}. Trying again." if retry else note
        masker = await parts.maskers.of(job)
        job.log = await asyncio.to_thread(self._close_log, job, masker, remark, not retry)
        parts.record.log_grew(job)
        if retry:
            self._retry(job, outcome)
        else:
            job.findings = await self._findings(job)
            finish_job(parts, job, progress.job_verdict(outcome, job.findings))

    def _close_log(self, job: Job, masker: Masker, remark: str | None, for_good: bool) -> LogState:
        state = job.log.model_copy(deep=True)
        rest = [add_lines(state, stream, masker.flush(held)) for stream, held in state.held.items()]
        state.held = {}
        if remark:
            rest.append(add_lines(state, "runferry", f"{remark}\n".encode()))
        self._parts.spool.append(job, state, b"".join(rest))
        if for_good:
            self._parts.spool.seal(job, state)
        return state

    def _retry(self, job: Job, outcome: Outcome) -> None:
        self._parts.log(job).info("job.retrying", attempt=len(job.attempts), reason=outcome.reason)
        job.attempts[-1].outcome = outcome
        job.phase, job.stop = "waiting", None
        self._parts.record.changed(job, "Trying again, since the fault was the cluster's")

    async def _findings(self, job: Job) -> Findings:
        parts, spec = self._parts, job.spec
        request = parts.record.request_of(job)
        has_files = spec.tests or spec.artifacts or spec.metrics or request.intent.settings.publish
        deadline, failures = loop_time() + UNREADABLE_SECONDS, 0
        while True:
            try:
                async with self._collecting if has_files else nullcontext():
                    return await gather_findings(parts, request, job, handle_of(job))
            except Exception as error:
                if not isinstance(error, UnavailableError | OSError):
                    parts.log(job).exception("loop.failed", loop="collect")
                elif loop_time() < deadline or parts.record.outage.error:
                    failures += 1
                    await asyncio.sleep(backoff_seconds(failures))
                    continue
                problem = f"Its results could not be read: {error}"
                if spec.tests or spec.metrics:
                    return Findings(problem=problem, unpublished=problem)
                return Findings(notes=(problem,), unpublished=problem)
