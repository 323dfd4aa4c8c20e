"""The loop that fills storage and empties it again. No verdict waits for it."""

import asyncio
import re
import shutil
from contextlib import suppress
from functools import partial

import structlog

from runferry.backoff import Backoff, retry
from runferry.daemon.core.context import DaemonContext
from runferry.daemon.core.loops import for_each_request, repeat
from runferry.daemon.followup import holds_verdict
from runferry.daemon.upload.badge import publish_badge
from runferry.daemon.upload.objects import REQUESTS, SMALL_BYTES, RequestStorage, day_folder
from runferry.errors import Transient, UnavailableError, describe_error
from runferry.event_loop import KeyedTasks
from runferry.model.data.state import Followup, Job, Request
from runferry.model.protocol.feed import HEARTBEAT_SECONDS, FeedJob, Index
from runferry.outage import Outage
from runferry.store import queries
from runferry.store.record import Record
from runferry.store.storage import Storage

log = structlog.get_logger()

TRANSFERS = 3  # of finished jobs at once; each holds one part in memory
RETENTION_PERIOD_SECONDS = 3600
_REQUEST_FOLDER = re.compile(rf"{REQUESTS}\d{{4}}-\d\d-\d\d/\d+-(?P<request>[a-z0-9-]+)/")
GIVE_UP_SECONDS = 24 * 3600  # after the request's last job has ended
ROUND_SECONDS = 0.5
SMALL_TRANSFERS = 4
SECONDS_PER_WRITE = 0.05  # many talkative jobs make the rounds longer, not the load higher


async def keep_uploading(context: DaemonContext) -> None:
    storage, config = context.storage, context.config.storage
    outage = context.status.outage("storage")
    slots, badge_lock = asyncio.Semaphore(TRANSFERS), asyncio.Lock()

    async def upload(request: Request) -> None:
        if storage:
            await RequestUpload(context, storage, request, outage, slots, badge_lock).run()
        elif request.intent.settings.badge and "badge" not in request.followups:
            request.followups["badge"] = Followup(status="skipped", summary="No storage is configured")
            context.record.changed(request)

    async def expire() -> float | None:
        if storage and config:
            await remove_expired(context.record, storage, context.clock() - config.retention_days * 86400)
        return RETENTION_PERIOD_SECONDS

    async with asyncio.TaskGroup() as group:
        group.create_task(repeat(context, "retention", expire, outage=outage))
        await for_each_request(
            context, "upload", lambda request: storage or request.intent.settings.badge, upload
        )


class RequestUpload:
    """Uploads one request's files.

    Each round writes the index and what is new in the live logs. A finished job's files go in a task of
    their own, so that live logs never wait for them.
    """

    def __init__(
        self,
        context: DaemonContext,
        storage: Storage,
        request: Request,
        outage: Outage,
        slots: asyncio.Semaphore,
        badge_lock: asyncio.Lock,
    ) -> None:
        self._context = context
        self._storage = storage
        self._badge_lock = badge_lock
        self._request = request
        self._outage = outage
        self._big_slots = slots  # shared by all requests
        self._small_slots = asyncio.Semaphore(SMALL_TRANSFERS)  # so that no short job waits for a checkpoint
        self._files = RequestStorage(storage, context.spool, context.clock, request)
        self._entries: dict[str, FeedJob] = {}  # by slug
        self._written: Index | None = None
        self._backoff = Backoff()  # of the rounds
        self._stored = {job.id for job in request.jobs if job.uploaded}
        self._struggling: set[str] = set()  # jobs whose last transfer failed

    async def run(self) -> None:
        request = self._request
        async with asyncio.TaskGroup() as group:
            transfers = KeyedTasks[str](group)
            while not self._is_over():
                writes, report = self._files.writes, partial(self._report, request)
                await retry(partial(self._round, transfers), report, self._backoff, Exception)
                self._backoff.worked()
                self._outage.worked(request.id)
                await asyncio.sleep(max(ROUND_SECONDS, (self._files.writes - writes) * SECONDS_PER_WRITE))
            await transfers.stop()
        for job_id in self._struggling:
            self._outage.worked(job_id)

    def _is_over(self) -> bool:
        request = self._request
        left = [job for job in request.jobs if not job.uploaded]
        if request.closed_at is not None or request.stage == "given_up" or not left:
            return True
        if request.ended_at is None or self._context.clock() < request.ended_at + GIVE_UP_SECONDS:
            return False
        self._context.log(request).error("upload.abandoned", jobs=len(left), error=self._outage.error)
        for job in left:
            job.uploaded = True
            self._context.record.changed(job, "Gave up on storage")
        return True

    def _report(self, row: Request | Job, error: Exception, _: Backoff) -> None:
        if isinstance(row, Job):
            self._struggling.add(row.id)
        if isinstance(error, Transient):
            self._outage.failed(error, row.id)
        else:
            describe_error(error, "upload", self._context.log(row))

    async def _round(self, transfers: KeyedTasks[str]) -> None:
        if self._backoff.failures:
            if self._is_over():
                return
            await self._files.put_index(self._written or Index(written_at=self._context.clock()))
            self._files.renew_at = 0  # storage is back, perhaps through credentials that replace the old
        if self._context.clock() >= self._files.renew_at:
            await self._renew_links()
        jobs = [
            (job, job.log.size, job.phase == "done" and not job.findings.is_copy_due)
            for job in self._request.jobs
        ]
        if any(self._has_news(job, size) for job, size, _ in jobs):
            await self._context.record.commit()  # a crash must not take back bytes that a client has seen
        for job, size, done in jobs:
            if done and job.id not in self._stored:
                transfers.start(job.id, partial(self._transfer, job))
            if self._has_news(job, size):
                await self._update_entry(job, size)
        await self._write_index()
        await self._mark_uploaded()

    async def _renew_links(self) -> None:
        """Sign the links again. That needs no answer from storage, so the reply gets its link even during an outage."""
        request, files, record = self._request, self._files, self._context.record
        files.forget_links()
        self._entries.clear()
        request.link = await files.index_link()
        record.changed(request)
        for job in request.jobs if self._links_are_open() else ():
            job.links = await files.open_links(job)
            (record.changed if job.outcome else record.save)(job)  # a check shows them once the job has ended

    def _links_are_open(self) -> bool:
        repository = self._request.origin.repository
        policy = self._context.config.policy(self._request.origin)
        return repository.private if policy is None or policy.open_links is None else policy.open_links

    def _has_news(self, job: Job, size: int) -> bool:
        entry = self._entries.get(job.spec.slug, FeedJob())
        return not entry.complete and (job.id in self._stored or size > entry.size)

    async def _update_entry(self, job: Job, size: int) -> None:
        if job.id in self._stored:
            self._entries[job.spec.slug] = await self._files.describe(job)
        elif job.phase != "done" or _is_big(job) or self._struggling:
            self._entries[job.spec.slug] = await self._files.put_growing_log(job, size)

    async def _transfer(self, job: Job) -> None:
        async def put_files() -> None:
            try:
                await self._files.put_files(job)
            except FileNotFoundError as error:
                self._context.log(job).error("upload.abandoned", jobs=1, error=str(error))

        slots = self._big_slots if _is_big(job) else self._small_slots
        await retry(put_files, partial(self._report, job), errors=Exception, slots=slots)
        self._stored.add(job.id)
        self._struggling.discard(job.id)
        self._outage.worked(job.id)

    async def _write_index(self) -> None:
        """Write the index if it changed, or as a heartbeat.

        After the verdict, failing uploads stop the heartbeat, so that clients give up.
        """
        request, written, now = self._request, self._written, self._context.clock()
        complete = all(self._is_complete(job) for job in request.jobs)
        stuck = request.outcome and self._struggling
        if written is None or written.jobs != self._entries or (_is_old(written, now) and not stuck):
            index = Index(written_at=now, jobs=self._entries, complete=complete)
            await self._files.put_index(index)
            self._written = index

    def _is_complete(self, job: Job) -> bool:
        return job.spec.slug in self._entries and self._entries[job.spec.slug].complete

    async def _mark_uploaded(self) -> None:
        """Mark the jobs whose files are all stored.

        The last mark lets the request close, so the badge is written first.
        """
        context, request = self._context, self._request
        if request.intent.settings.badge and all(map(self._is_complete, request.jobs)):
            if request.outcome is None or holds_verdict(request):
                return
            await publish_badge(context, self._storage, request, self._badge_lock)
        for job in [job for job in request.jobs if not job.uploaded and self._is_complete(job)]:
            with suppress(UnavailableError):  # retention removes them otherwise
                await self._files.remove_blocks(job)
            job.uploaded = True
            context.record.changed(job)
            context.log(job).info(
                "job.uploaded", log_bytes=job.log.size, artifacts=len(job.findings.artifacts)
            )
            if job.findings.artifacts:
                await context.record.commit()
                await asyncio.to_thread(shutil.rmtree, context.spool.job_folder(job) / "artifacts", True)


def _is_big(job: Job) -> bool:
    return job.log.size + sum(job.findings.artifacts.values()) > SMALL_BYTES


def _is_old(index: Index, now: float) -> bool:
    return now >= index.written_at + HEARTBEAT_SECONDS


async def remove_expired(record: Record, storage: Storage, cutoff: float) -> None:
    """Only what lies in a request's folder is touched, and never what an open or a recent request uses."""
    in_use = await record.query(partial(queries.inherited_requests, cutoff))
    in_use.update(record.requests)
    expired: list[str] = []
    async for stored in storage.list(REQUESTS):
        folder = _REQUEST_FOLDER.match(stored.key)
        if folder and stored.key >= day_folder(cutoff + 86400):
            break
        if folder and folder["request"] not in in_use and stored.modified_at < cutoff:
            expired.append(stored.key)
        if len(expired) == 10_000:
            await _remove(storage, expired)
    await _remove(storage, expired)


async def _remove(storage: Storage, keys: list[str]) -> None:
    if keys:
        await storage.delete(keys)
        log.info("storage.pruned", objects=len(keys))
        keys.clear()
