"""Writes checks until GitHub shows what the record says: verdicts first, then new checks, then log tails."""

import asyncio
import hashlib
from dataclasses import replace

from runferry.backoff import PERSISTENT
from runferry.daemon.coordination.ownership import Ownership
from runferry.daemon.coordination.rate_limits import store_creations
from runferry.daemon.core.context import DaemonContext
from runferry.daemon.core.loops import repeat
from runferry.daemon.report.backlog import Backlog
from runferry.daemon.report.content import PendingCheck, Rendered, checks_of, render
from runferry.errors import UnavailableError
from runferry.event_loop import loop_time
from runferry.github import checks
from runferry.github.transport import LimitedError, RejectedError
from runferry.model.data.state import Check, Request
from runferry.model.rules.superseding import must_wait_for_namesake

SPACING_SECONDS = 0.05
TURN_SECONDS = 0.25  # between calls that are not urgent, over all installations
LOOK_AGAIN_SECONDS = 3  # a check that was created may be missing from a list for a moment
LOOKS = 2
ABOUT_CONTENT = (400, 413, 422)


class CheckWriter:
    """The loop that queues each change of the record as a pending check, and writes those in batches."""

    def __init__(self, context: DaemonContext, ownership: Ownership) -> None:
        self.wrote_summary = asyncio.Event()
        self._ownership = ownership
        self._context = context
        self._changes = context.record.follow()
        self._backlogs: dict[int, Backlog] = {}
        self._writing: list[PendingCheck] = []
        self._next_turn = 0.0
        self._complained: set[str] = set()  # the external ids of checks whose trouble has been logged

    def is_behind(self, request: Request, job_checks: bool = True) -> bool:
        """Whether a write is pending. Without `job_checks`, a job that has no check yet does not count."""
        if request.id in self._changes.requests or self.is_writing(request):
            return True
        queued = (each for each in checks_of(request) if each.external_id in self._backlog(request))
        return any(job_checks or each.job is None or each.check.stage != "absent" for each in queued)

    def is_writing(self, request: Request) -> bool:
        return any(pending.request is request for pending in self._writing)

    def forget(self, request: Request) -> None:
        pages = (PendingCheck(request, page=number + 2) for number in range(len(request.pages)))
        for pending in (*checks_of(request), *pages):
            self._backlog(request).remove(pending.external_id)
            self._complained.discard(pending.external_id)

    async def run(self) -> None:
        await repeat(self._context, "report", self._run_once, self._changes.wake, spacing=SPACING_SECONDS)

    async def _run_once(self) -> float | None:
        self._queue_changes()
        if batch := self._next_batch():
            self._writing = batch
            try:
                await self._write(batch)
            except Exception as error:
                for pending in batch:
                    self._retry(pending, error)
                raise
            finally:
                self._writing = []
            return 0
        return TURN_SECONDS if self._context.record.requests else None

    def _queue_changes(self) -> None:
        changes, record = self._changes, self._context.record
        for job in changes.jobs.values():
            self._queue(PendingCheck(record.request_of(job), job))
        for request in changes.requests.values():
            self._queue(PendingCheck(request))
        for job in changes.logs.values():
            self._queue(PendingCheck(record.request_of(job)), only_log=True)
            self._queue(PendingCheck(record.request_of(job), job), only_log=True)
        for changed in (changes.jobs, changes.requests, changes.logs):
            changed.clear()

    def _queue(self, pending: PendingCheck, only_log: bool = False) -> None:
        request = pending.request
        if request.intent.deployment and request.closed_at is None and request.stage != "given_up":
            self._backlog(request).add(pending, only_log)

    def _backlog(self, request: Request) -> Backlog:
        installation = request.origin.repository.installation
        if installation not in self._backlogs:
            self._backlogs[installation] = Backlog(self._context.api.budgets[installation])
        return self._backlogs[installation]

    def _next_batch(self) -> list[PendingCheck]:
        now = loop_time()
        in_turn = sorted(self._backlogs.items(), key=lambda item: item[1].next_turn)
        for _, backlog in in_turn:
            if batch := backlog.batch(now, only_urgent=True):
                return batch
        for installation, backlog in in_turn:
            has_turn = now >= max(self._next_turn, backlog.next_turn)
            if has_turn and (batch := backlog.batch(now, only_urgent=False)):
                backlog.next_turn = now + self._context.api.budgets[installation].turn_seconds(now)
                self._next_turn = now + TURN_SECONDS
                return batch
        return []

    async def _write(self, batch: list[PendingCheck]) -> None:
        context = self._context
        due = []
        for pending, rendered in await self._render(await self._take_ready(batch)):
            if _digest(rendered.write) == pending.check.shown:
                continue
            if self._queue_pages(pending.request, rendered.further_pages):
                self._postpone(pending, 1)  # the client stops reading at the verdict, so the pages go first
            else:
                due.append((pending, rendered.write))
        if not due:
            return
        for pending, write in due:
            if write.node_id is None:
                pending.check.stage = "creating"
            pending.check.annotated |= bool(write.output.annotations)
            context.record.save(pending.row)
        if creations := sum(write.node_id is None for _, write in due):
            store_creations(context, batch[0].request, creations)
        await context.record.commit()  # GitHub is never told what a crash could take back
        results = await checks.write_checks(context.api, [write for _, write in due])
        for (pending, write), result in zip(due, results, strict=True):
            self._note_result(pending, write, result)
        await context.record.commit()

    async def _take_ready(self, batch: list[PendingCheck]) -> list[PendingCheck]:
        """Those that may be written now leave the backlog. The others are queued again."""
        for pending in batch:
            self._backlog(pending.request).remove(pending.external_id)
        ready = []
        for pending in batch:
            if not self._ownership.may_write(pending.request):
                self._postpone(pending, TURN_SECONDS)
            elif await self._settle_unanswered(pending):
                ready.append(pending)
        for pending in [each for each in ready if self._must_wait(each)]:
            ready.remove(pending)
            self._postpone(pending, TURN_SECONDS)
        return ready

    async def _render(self, batch: list[PendingCheck]) -> list[tuple[PendingCheck, Rendered]]:
        """Those that cannot be rendered are left out, and tried again."""
        spool, now = self._context.spool, self._context.clock()
        snapshots = [pending.snapshot() for pending in batch]

        def attempt(snapshot: PendingCheck) -> Rendered | Exception:
            try:
                return render(snapshot, spool, now)
            except Exception as error:
                return error

        rendered = []
        results = await asyncio.to_thread(lambda: list(map(attempt, snapshots)))
        for pending, result in zip(batch, results, strict=True):
            if isinstance(result, Rendered):
                rendered.append((pending, result))
                continue
            pending.rejections += 1
            if pending.external_id not in self._complained:
                self._complained.add(pending.external_id)
                self._context.log(pending.row).error("loop.failed", loop="report", exc_info=result)
            self._retry(pending, result)
        return rendered

    def _must_wait(self, pending: PendingCheck) -> bool:
        request, others = pending.request, self._context.record.requests.values()
        return pending.check is request.check and must_wait_for_namesake(request, others)

    def _queue_pages(self, request: Request, texts: tuple[str, ...]) -> int:
        """Queue the reply's further pages that GitHub does not have yet, and return how many those are."""
        request.pages += [Check() for _ in texts[len(request.pages) :]]
        pages = [PendingCheck(request, page=number, text=text) for number, text in enumerate(texts, start=2)]
        missing = [page for page in pages if not page.check.closed]
        for page in missing:
            self._queue(page)
        return len(missing)

    async def _settle_unanswered(self, pending: PendingCheck) -> bool:
        """Learn what became of a create or annotations that were never answered, since neither is idempotent.

        Returns whether the check can be written now. If not, it is queued again.
        """
        check = pending.check
        try:
            if check.stage == "creating" and not await self._find_unanswered(pending):
                self._postpone(pending, LOOK_AGAIN_SECONDS)
                return False
            if check.annotated and not check.closed:
                repository = pending.request.origin.repository
                found = check.id and await self._context.api.get(repository, f"/check-runs/{check.id}")
                check.annotated = bool(found and found["output"]["annotations_count"])
        except UnavailableError as error:
            self._retry(pending, error)
            return False
        return True

    async def _find_unanswered(self, pending: PendingCheck) -> bool:
        """Look for a check whose create got no answer, and return whether its fate is now known."""
        check, origin = pending.check, pending.request.origin
        # A request may have got its label since the create was sent.
        by_name = {} if pending.request.name_label else {"check_name": pending.name}
        listed = await checks.list_checks(self._context.api, origin.repository, origin.head_sha, **by_name)
        if found := next((each for each in listed if each["external_id"] == pending.external_id), None):
            check.id, check.node_id, check.url = found["id"], found["node_id"], found["html_url"]
        else:
            pending.misses += 1
            if pending.misses < LOOKS:
                return False
            check.may_have_duplicate = True
        check.stage, pending.misses = "open" if found else "absent", 0
        return True

    def _note_result(
        self, pending: PendingCheck, write: checks.CheckWrite, result: checks.CheckRun | UnavailableError
    ) -> None:
        check = pending.check
        if isinstance(result, checks.CheckRun):
            check.id, check.node_id, check.url = result.id, result.node_id, result.url
            check.shown, check.stage = _digest(write), "closed" if write.conclusion else "open"
            if pending.job is None:
                self.wrote_summary.set()
        else:
            if isinstance(result, RejectedError | LimitedError) and check.stage == "creating":
                check.stage = "absent"
            pending.rejections += isinstance(result, RejectedError) and result.status in ABOUT_CONTENT
            self._retry(pending, result)
        self._context.record.save(pending.row)

    def _retry(self, pending: PendingCheck, error: Exception) -> None:
        context = self._context
        pending.backoff.failed(error)
        is_outage = context.api.outage.error or context.record.outage.error
        is_logged_elsewhere = is_outage or isinstance(error, LimitedError)
        is_news = not is_logged_elsewhere and pending.external_id not in self._complained
        if is_news and pending.backoff.failures >= PERSISTENT:
            self._complained.add(pending.external_id)
            context.log(pending.row).warning("check.rejected", name=pending.name, error=str(error))
        self._queue(pending)

    def _postpone(self, pending: PendingCheck, seconds: float) -> None:
        pending.backoff.pause(seconds)
        self._queue(pending)


def _digest(write: checks.CheckWrite) -> str:
    shown = replace(write, node_id=None, output=replace(write.output, annotations=()))
    return hashlib.blake2b(repr(shown).encode(), digest_size=12).hexdigest()
