"""Turns an ended attempt whose log has been read into a retry or a verdict."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial

from runferry.backoff import Backoff, retry
from runferry.daemon.core import transitions
from runferry.daemon.core.context import DaemonContext, handle_of
from runferry.daemon.core.history import with_histories
from runferry.daemon.core.loops import keep_trying
from runferry.daemon.reuse.inputs import confirm_images
from runferry.daemon.verdict import bad_nodes, hangs
from runferry.daemon.verdict.findings import gather_findings
from runferry.errors import DiskError, describe_error
from runferry.event_loop import KeyedTasks, Turns
from runferry.model.common.wording import quoted
from runferry.model.data.outcome import Findings, Outcome
from runferry.model.data.state import Job, LogState
from runferry.model.rules import progress, resets, retries
from runferry.model.rules.needs import Needs
from runferry.store.spool import Spool, add_lines
from runferry.targets.kinds import KINDS_WITH_COPIED_WORKSPACES
from runferry.trust.masking import Masker

COLLECTING_AT_ONCE = 4
UNREADABLE_SECONDS = 1800  # then a job whose results cannot be read has failed


class Finisher:
    """Gives one target's ended jobs their verdicts. Each has a task, so that large files delay no other job."""

    def __init__(self, context: DaemonContext, tasks: asyncio.TaskGroup) -> None:
        self._context = context
        self._tasks = KeyedTasks[str](tasks)
        self._collecting = Turns(COLLECTING_AT_ONCE)

    def has(self, job: Job) -> bool:
        return job.id in self._tasks.running

    def take(self, job: Job, why_incomplete: str | None = None) -> None:
        """`why_incomplete` says why the end of its log is missing."""
        decide = partial(self._decide, job, why_incomplete)
        self._tasks.start(job.id, partial(keep_trying, self._context, f"finish:{job.id}", decide))

    async def _decide(self, job: Job, why_incomplete: str | None) -> None:
        if job.phase != "ending":  # it was abandoned while this kept failing
            return
        context = self._context
        await hangs.note_silence(context, job)
        await bad_nodes.avoid_unhealthy(context, job)
        outcome, is_retried = await self._judge_attempt(job)
        if is_retried:
            await self._close_log(job, f"Attempt {len(job.attempts)} ended: {outcome.reason}. Trying again.")
        else:
            await self._close_log(job, outcome.reason if job.gave_up_retry else why_incomplete)
            job.log.cut = job.log.cut or why_incomplete
            job.findings = await with_histories(context, job, outcome, await self._findings(job))
            outcome = retries.with_attempts(job, progress.job_verdict(outcome, job.findings))
            if outcome.conclusion == "success":
                await confirm_images(context, job)
        if not job.gave_up_retry:  # or it has been counted already
            bad_nodes.count_failure(context, job, outcome)
        if job.phase != "ending":  # it was abandoned meanwhile
            return
        if is_retried:
            transitions.retry_job(context, job, outcome, after_reset=self._needs_reset(job))
        else:
            transitions.finish_job(context, job, outcome)

    async def _judge_attempt(self, job: Job) -> tuple[Outcome, bool]:
        """How the attempt ended, and whether the job is tried again."""
        outcome = progress.attempt_outcome(job)
        if job.gave_up_retry:
            return outcome, False
        if rule := await matching_rule(self._context.spool, job, outcome):
            outcome = outcome.model_copy(update={"reason": f"{outcome.reason} ({rule})"})
        if not (rule or retries.should_retry(job, outcome)) or self._context.record.request_of(job).stop:
            return outcome, False
        if self._needs_reset(job) and not await self._can_be_reset(job):
            return retries.not_retried(outcome, "files that it found in its workspace have changed"), False
        return outcome, True

    def _needs_reset(self, job: Job) -> bool:
        """Whether another try would meet the files of the last. One that a restore has found is under way already."""
        is_copied = self._context.targets[job.target].config.kind in KINDS_WITH_COPIED_WORKSPACES
        return resets.has_used_folder(job) and not (is_copied or job.found_attempts)

    async def _can_be_reset(self, job: Job) -> bool:
        kept = Needs(self._context.record.request_of(job).jobs).continued(job)
        assert kept
        return await self._context.targets[job.target].backend.is_workspace_whole(resets.kept_mark(kept))

    async def _close_log(self, job: Job, remark: str | None) -> None:
        maskers = self._context.maskers
        last_lines = await maskers.release_withheld(job)
        job.log = await asyncio.to_thread(self._seal_log, job, await maskers.of(job), last_lines, remark)
        self._context.record.log_grew(job)

    def _seal_log(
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
        masker = await context.maskers.of(job)

        async def gather() -> Findings:
            async with self._collecting.take() if has_files else nullcontext():
                return await gather_findings(context, request, job, handle_of(job))

        def note(error: Exception, backoff: Backoff) -> None:
            if backoff.failing_seconds >= UNREADABLE_SECONDS and not context.record.outage.error:
                raise error
            if backoff.failures == 1:
                context.log(job).warning("job.delayed", call="collect", reason=masker.mask_text(str(error)))

        try:
            return await retry(gather, note)
        except Exception as error:
            reason = describe_error(error, "collect", context.log(job))
        problem = masker.mask_text(f"Its results could not be read: {reason}")
        if spec.tests or spec.metrics:
            return Findings(problem=problem, unpublished=problem, handover_problem=problem)
        return Findings(notes=(problem,), unpublished=problem, handover_problem=problem)


async def matching_rule(spool: Spool, job: Job, outcome: Outcome) -> str | None:
    """What in `retry-on` asks for another attempt, in words. None if nothing does, or no retry is left."""
    rules = job.spec.retry_on
    if rules is None or not retries.may_retry_on(job, outcome):
        return None
    if outcome.exitcode in rules.exit_codes:
        return "retry-on lists that code"
    if not rules.patterns:
        return None
    log = spool.read_from(job, job.attempts[-1].log_start)
    found = await asyncio.to_thread(first_found, rules.patterns, log)
    return found and f"retry-on found {quoted(found)} in its log"


def first_found(patterns: Sequence[str], chunks: Iterable[bytes]) -> str | None:
    """Patterns are plain text, since a user's regular expression could hold up the whole daemon."""
    encoded = {pattern.encode(): pattern for pattern in patterns}
    overlap, text = max(map(len, encoded)), b""
    for chunk in chunks:
        text = text[-overlap:] + chunk
        if found := next((pattern for data, pattern in encoded.items() if data in text), None):
            return found
    return None
