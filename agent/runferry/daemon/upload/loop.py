"""The loop that fills storage and empties it again. No verdict waits for it."""

import asyncio
import re
from functools import partial

import structlog

from runferry.daemon.core.context import DaemonContext
from runferry.daemon.core.loops import for_each_request, repeat
from runferry.daemon.upload.objects import REQUESTS, day_folder
from runferry.daemon.upload.request import RequestUpload
from runferry.model.data.state import Request, Step
from runferry.store import queries
from runferry.store.storage import Storage

log = structlog.get_logger()

TRANSFERS = 3  # of finished jobs at once; each holds one part in memory
RETENTION_PERIOD_SECONDS = 3600
_REQUEST_FOLDER = re.compile(rf"{REQUESTS}\d{{4}}-\d\d-\d\d/\d+-(?P<request>[a-z0-9-]+)/")


async def keep_uploading(context: DaemonContext) -> None:
    storage, config = context.storage, context.config.storage
    outage = context.status.new_outage("storage")
    slots, badge_lock = asyncio.Semaphore(TRANSFERS), asyncio.Lock()

    async def upload(request: Request) -> None:
        if storage:
            await RequestUpload(context, storage, request, outage, slots, badge_lock).run()
        elif request.intent.settings.badge and "badge" not in request.steps:
            request.steps["badge"] = Step(status="skipped", summary="No storage is configured")
            context.record.changed(request)

    async def expire() -> float | None:
        if storage and config:
            await remove_expired(context, storage, context.clock() - config.retention_days * 86400)
        return RETENTION_PERIOD_SECONDS

    async with asyncio.TaskGroup() as group:
        group.create_task(repeat(context, "retention", expire, outage=outage))
        await for_each_request(
            context, "upload", lambda request: storage or request.intent.settings.badge, upload
        )


async def remove_expired(context: DaemonContext, storage: Storage, cutoff: float) -> None:
    """Only what lies in a request's folder is touched, and never what an open or a recent request uses."""
    in_use = await context.record.query(partial(queries.inherited_requests, cutoff))
    in_use.update(context.record.requests)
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
