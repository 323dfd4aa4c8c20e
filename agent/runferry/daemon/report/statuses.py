"""Keeps each deployment's status in line with its summary check, and closes requests that need nothing more."""

import asyncio
from contextlib import suppress

from runferry.backoff import Backoff
from runferry.daemon.coordination.ownership import Ownership
from runferry.daemon.coordination.rate_limits import can_spare_last_status, store_creations
from runferry.daemon.core.context import DaemonContext
from runferry.daemon.core.loops import repeat
from runferry.daemon.followup import holds_verdict
from runferry.daemon.report.content import checks_of
from runferry.daemon.report.refusals import clear_refusals
from runferry.daemon.report.writer import CheckWriter
from runferry.errors import UnavailableError
from runferry.event_loop import loop_time
from runferry.github import checks, queue
from runferry.github.transport import RejectedError
from runferry.model.data.state import Request, RequestStage
from runferry.results.check_text import CheckOutput

JOB_CHECK_SECONDS = 120  # how long after the verdict a job may still get a check of its own
GIVE_UP_SECONDS = 14 * 24 * 3600  # GitHub has marked the checks stale by then


class Closer:
    """The loop that posts each request's statuses, and takes it out of memory when all is written."""

    def __init__(self, context: DaemonContext, ownership: Ownership, writer: CheckWriter) -> None:
        self._ownership = ownership
        self._context = context
        self._writer = writer
        self._backoffs: dict[str, Backoff] = {}  # of requests whose last call failed

    async def run(self) -> None:
        await repeat(self._context, "close", self._run_once, self._writer.wrote_summary)

    async def _run_once(self) -> float:
        context, now = self._context, loop_time()
        for request in sorted(context.record.requests.values(), key=self._rank):
            backoff = self._backoffs.get(request.id) or Backoff.for_github()
            if now < backoff.not_before:
                continue
            try:
                await self._tend(request, backoff)
                self._backoffs.pop(request.id, None)
            except UnavailableError as error:
                backoff.failed(error)
                self._backoffs[request.id] = backoff
                if backoff.is_newly_persistent and not context.api.outage.error:
                    context.log(request).warning("status.delayed", error=str(error))
                if context.api.outage.error:  # a timeout for each request would look like a stuck loop
                    break
        await context.record.commit()
        return 1

    def _rank(self, request: Request) -> tuple[float, bool]:
        """Those that failed last go last. Otherwise verdicts first, since a client is waiting for each."""
        backoff = self._backoffs.get(request.id)
        return backoff.not_before if backoff else 0, not request.check.closed

    async def _tend(self, request: Request, backoff: Backoff) -> None:
        if self._waited(request) > GIVE_UP_SECONDS and not holds_verdict(request):
            self._context.log(request).warning("request.abandoned")
            await self._close(request)
            return
        if request.stage == "given_up" and not self._writer.is_writing(request):
            await self._set_checks_aside(request)
            await self._close(request)
        if not self._ownership.may_write(request):
            return
        await self._post_status(request, backoff)
        if self._is_settled(request):
            await self._close_twins(request)
            await clear_refusals(self._context, request)
            await self._close(request)

    def _waited(self, request: Request) -> float:
        return 0 if request.ended_at is None else self._context.clock() - request.ended_at

    async def _post_status(self, request: Request, backoff: Backoff) -> None:
        deployment, outcome = request.intent.deployment, request.outcome
        state, description = "in_progress", self._context.name.acceptance(request.id)
        if outcome and request.check.closed:
            state, description = "success" if outcome.conclusion == "success" else "failure", outcome.reason
        is_due = request.stage == "admitted" or (state != "in_progress" and request.stage != "reported")
        if not (deployment and request.check.url and is_due):
            return
        stage: RequestStage = "accepted" if state == "in_progress" else "reported"
        api, repository = self._context.api, request.origin.repository
        try:
            if not await can_spare_last_status(api, request):
                await queue.post_status(api, repository, deployment.id, state, description, request.check.url)
        except RejectedError as error:
            if not backoff.is_hopeless:
                raise
            self._context.log(request).warning("status.rejected", state=state, error=str(error))
            stage = "owned" if stage == "accepted" else stage  # there is no status to look for
        store_creations(self._context, request, coming=0)
        request.stage = "given_up" if request.stage == "given_up" else stage
        self._context.record.changed(request)  # its jobs have been waiting for the first status

    async def _set_checks_aside(self, request: Request) -> None:
        api, repository, reason = self._context.api, request.origin.repository, request.stop or ""
        for pending in checks_of(request):
            if pending.check.id and not pending.check.closed:
                with suppress(RejectedError):
                    await checks.set_aside(api, repository, pending.check.id, pending.name, reason)
                pending.check.stage = "closed"

    async def _close_twins(self, request: Request) -> None:
        """Complete the duplicates that a create without an answer may have left open."""
        if request.check.may_have_duplicate or any(job.check.may_have_duplicate for job in request.jobs):
            origin, twin = request.origin, CheckOutput("Duplicate", "See the other check of this name.")
            try:
                await checks.close_open_checks(
                    self._context.api, origin.repository, origin.head_sha, request.id, "cancelled", twin
                )
            except RejectedError as error:
                self._context.log(request).warning("check.rejected", name=twin.title, error=str(error))

    async def _close(self, request: Request) -> None:
        context = self._context
        try:
            await asyncio.to_thread(context.spool.remove_sources, request.id)
            for job in request.jobs:
                # A job that may be carried over would hand its artifacts over again.
                if job.spec.gives_artifacts and not job.pass_key:
                    await asyncio.to_thread(context.spool.handover_path(job).unlink, missing_ok=True)
        except OSError:
            context.log(request).exception("loop.failed", loop="close")
        self._writer.forget(request)
        context.maskers.forget(request)
        context.record.close(request)

    def _is_settled(self, request: Request) -> bool:
        context = self._context
        if request.ended_at is None or holds_verdict(request):
            return False
        if any(each.status == "pending" for each in request.followups.values()):
            return False
        for job in request.jobs_and_allocations:
            if any(attempt.target in context.targets for attempt in job.unreleased_attempts):
                return False
            if job.findings.is_copy_due or (context.storage and not (job.uploaded or job.spec.is_allocation)):
                return False
        if request.intent.deployment is None:
            return True
        told = request.check.closed and request.stage == "reported"
        job_checks = self._waited(request) < JOB_CHECK_SECONDS
        return told and not self._writer.is_behind(request, job_checks)
