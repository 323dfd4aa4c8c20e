"""Turns an ended attempt whose log has been read into a retry or a verdict."""

import asyncio
from contextlib import nullcontext

from runferry.backoff import Backoff
from runferry.daemon.core import transitions
from runferry.daemon.core.context import DaemonContext, handle_of
from runferry.daemon.core.history import with_histories
from runferry.daemon.core.loops import report_failure, report_success
from runferry.daemon.reuse.inputs import confirm_images
from runferry.daemon.verdict import bad_nodes, hangs
from runferry.daemon.verdict.findings import gather_findings
from runferry.daemon.verdict.retry_on import matching_rule
from runferry.errors import DiskError, UnavailableError
from runferry.event_loop import Turns
from runferry.model.data.outcome import Findings
from runferry.model.data.state import Job, LogState
from runferry.model.rules import progress
from runferry.model.rules.retries import should_retry, with_attempts
from runferry.store.spool import add_lines
from runferry.trust.masking import Masker

COLLECTING_AT_ONCE = 4
UNREADABLE_SECONDS = 1800  # then a job whose results cannot be read has failed


class Finisher:
    """Gives one target's ended jobs their verdicts. Each has a task, so that large files delay no other job."""

    def __init__(self, context: DaemonContext, tasks: asyncio.TaskGroup) -> None:
        self._context = context
        self._tasks = tasks
        self._taken: set[str] = set()
        self._collecting = Turns(COLLECTING_AT_ONCE)

    def has(self, job: Job) -> bool:
        return job.id in self._taken

    def take(self, job: Job, why_incomplete: str | None = None) -> None:
        """`why_incomplete` says why the end of its log is missing."""
        self._taken.add(job.id)
        self._tasks.create_task(self._finish(job, why_incomplete))

    async def _finish(self, job: Job, why_incomplete: str | None) -> None:
        backoff, name = Backoff(), f"finish:{job.id}"
        while job.phase == "ending":
            try:
                await self._decide(job, why_incomplete)
            except Exception as error:  # the job stays in the record until this passes
                report_failure(self._context, name, error)
                await backoff.wait()
        report_success(self._context, name)
        self._taken.discard(job.id)

    async def _decide(self, job: Job, why_incomplete: str | None) -> None:
        context = self._context
        await hangs.note_silence(context, job)
        outcome = progress.attempt_outcome(job)
        await bad_nodes.avoid_unhealthy(context, job)
        if rule := await matching_rule(context, job, outcome):
            outcome = outcome.model_copy(update={"reason": f"{outcome.reason} ({rule})"})
        retry = (rule or should_retry(job, outcome)) and not context.record.request_of(job).stop
        retrying = f"Attempt {len(job.attempts)} ended: {outcome.reason}. Trying again."
        remark = retrying if retry else why_incomplete
        last_lines = await context.maskers.release_withheld(job)
        job.log = await asyncio.to_thread(
            self._close_log, job, await context.maskers.of(job), last_lines, remark
        )
        context.record.log_grew(job)
        if retry:
            bad_nodes.count_failure(context, job, outcome)
            transitions.conclude_attempt(context, job, outcome, retry=True)
        else:
            job.log.cut = job.log.cut or why_incomplete
            job.findings = await with_histories(context, job, outcome, await self._findings(job))
            verdict = with_attempts(job, progress.job_verdict(outcome, job.findings))
            if verdict.conclusion == "success":
                await confirm_images(context, job)
            bad_nodes.count_failure(context, job, verdict)
            transitions.conclude_attempt(context, job, verdict, retry=False)

    def _close_log(
        self, job: Job, masker: Masker, last_lines: dict[str, bytes], remark: str | None
    ) -> LogState:
        state = job.log.model_copy(deep=True)
        rest = [add_lines(state, stream, masker.flush(held)) for stream, held in state.held.items()]
        rest += (add_lines(state, stream, line) for stream, line in last_lines.items())
        state.held, state.withheld = {}, {}
        if remark:
            rest.append(add_lines(state, "runferry", f"{remark}\n".encode()))
        try:
            self._context.spool.append(job, state, b"".join(rest))
            self._context.spool.seal(job, state)
        except OSError as error:
            raise DiskError(f"Cannot store a job's log: {error}") from error
        return state

    async def _findings(self, job: Job) -> Findings:
        context, spec = self._context, job.spec
        request = context.record.request_of(job)
        has_files = spec.tests or spec.artifacts or spec.metrics or request.intent.settings.publish
        backoff = Backoff()
        while True:
            try:
                async with self._collecting.take() if has_files else nullcontext():
                    return await gather_findings(context, request, job, handle_of(job))
            except Exception as error:
                problem = (await context.maskers.of(job)).mask_text(f"Its results could not be read: {error}")
                if not isinstance(error, UnavailableError | OSError):
                    context.log(job).exception("loop.failed", loop="collect")
                elif backoff.failing_seconds < UNREADABLE_SECONDS or context.record.outage.error:
                    if not backoff.failures:
                        context.log(job).warning("job.delayed", call="collect", reason=problem)
                    await backoff.wait()
                    continue
                if spec.tests or spec.metrics:
                    return Findings(problem=problem, unpublished=problem, handover_problem=problem)
                return Findings(notes=(problem,), unpublished=problem, handover_problem=problem)
