"""Keeps the state folder small, and stops admission while it has no room. Open requests are never touched."""

import asyncio
import math
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import structlog

from runferry.daemon.core.context import DaemonContext
from runferry.daemon.core.loops import repeat
from runferry.errors import DiskError
from runferry.model.config.sections import HousekeepingConfig
from runferry.model.data.marks import job_id_of
from runferry.store import history, queries
from runferry.store.database import Connection
from runferry.store.spool import is_request_folder
from runferry.targets.kubernetes.folders import all_workspace_folders

log = structlog.get_logger()

DAY = 86400
DISK = "disk"
DISK_SECONDS = 10
FULL_DISK_SECONDS = 1
EXPIRY_SECONDS = 600
BATCH = 50  # requests to a transaction, so that the record is never kept waiting for long


@dataclass(frozen=True)
class SpoolFolder:
    """A finished request's folder in the spool, or a workspace that one of its Kubernetes jobs left."""

    written_at: float
    size: int
    path: Path
    is_workspace: bool = False


async def run(context: DaemonContext) -> None:
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(repeat(context, "disk", partial(watch_disk, context)))
        tasks.create_task(repeat(context, "expiry", Expiry(context).run_once))


async def watch_disk(context: DaemonContext) -> float:
    """Hold admission while the disk is full. A quota does not show in the free space, so a failed write counts too."""
    config = context.config
    free_mb = (await asyncio.to_thread(shutil.disk_usage, config.state_dir)).free >> 20
    if context.record.outage.error:
        with suppress(DiskError):
            await context.record.commit()
    problem = None if context.record.taken_over.is_set() else context.record.outage.error
    if free_mb < config.housekeeping.min_free_mb:
        problem = f"{config.state_dir} has less than {config.housekeeping.min_free_mb} MB free (min_free_mb)"
    if problem and DISK not in context.admission_blockers and context.record.is_damaged:
        log.error("record.damaged", reason=problem)
    elif problem and DISK not in context.admission_blockers:
        log.error("disk.full", reason=problem, free_mb=free_mb)
    if problem:
        context.admission_blockers[DISK] = problem
    elif context.admission_blockers.pop(DISK, None):
        log.info("disk.recovered", free_mb=free_mb)
    return FULL_DISK_SECONDS if problem else DISK_SECONDS


def expired(
    folders: list[SpoolFolder], keeping: HousekeepingConfig, now: float, shortfall: int = 0
) -> list[SpoolFolder]:
    """The folders to remove: those that are too old, then the oldest until the rest fit and `shortfall` bytes
    are freed. Workspaces go before any log, since a re-run can build them again.
    """
    total, going = sum(folder.size for folder in folders), []
    allowed = min(keeping.max_spool_mb << 20, total - shortfall)
    cutoff = now - keeping.log_days * DAY
    for folder in sorted(
        folders, key=lambda it: (it.written_at >= cutoff, not it.is_workspace, it.written_at)
    ):
        if folder.written_at < cutoff or total > allowed:
            going.append(folder)
            total -= folder.size
    return going


class Expiry:
    """Removes finished requests' files and rows once they are too old, or take too much room."""

    def __init__(self, context: DaemonContext) -> None:
        self._context = context
        self._measured: dict[Path, SpoolFolder] = {}  # a finished request's files never change

    async def run_once(self) -> float:
        await self._expire_logs()  # first, since this needs no room
        await self._context.record.query(partial(history.expire, self._context.clock()))
        await self._expire_records()
        await self._context.source_fetcher.mirrors.tidy()
        return EXPIRY_SECONDS

    async def _expire_logs(self) -> None:
        context = self._context
        paths = await asyncio.to_thread(lambda: list(context.spool.root.glob("*")))
        finished = [path for path in paths if path.name not in context.record.requests]
        packed = await asyncio.to_thread(all_workspace_folders, context.config.state_dir)
        workspaces = await context.record.query(partial(_unused_workspaces, packed))
        self._measured = await asyncio.to_thread(
            lambda: {
                path: self._measured.get(path) or _measure(path, path in workspaces)
                for path in (*finished, *workspaces)
                if path in self._measured or path in workspaces or is_request_folder(path)
            }
        )
        shortfall = await asyncio.to_thread(context.spool.shortfall)
        going = expired(
            list(self._measured.values()), context.config.housekeeping, context.clock(), shortfall
        )
        gone = [folder for folder in going if await self._remove_if_unused(folder)]
        if gone:
            requests = sum(not folder.is_workspace for folder in gone)
            log.info("logs.expired", requests=requests, bytes=sum(folder.size for folder in gone))

    async def _remove_if_unused(self, folder: SpoolFolder) -> bool:
        """A request that was admitted since the folder was chosen may have taken it."""
        record = self._context.record
        async with self._context.finished_files.alone():
            if folder.is_workspace:
                is_unused = bool(await record.query(partial(_unused_workspaces, [folder.path])))
            else:
                is_unused = folder.path.name not in record.requests
            if is_unused:
                await asyncio.to_thread(shutil.rmtree, folder.path, ignore_errors=True)
            return is_unused

    async def _expire_records(self) -> None:
        context, keeping = self._context, self._context.config.housekeeping
        # The record is what refuses a repeated request for a day, and what keeps a workspace from the sweep.
        needed_days, removed = max(1, keeping.workspace_hours / 24), 0
        await context.record.query(
            partial(queries.expire_unadmitted, context.clock() - keeping.record_days * DAY)
        )
        while True:
            is_too_large = await context.record.query(queries.used_bytes) > keeping.max_record_mb << 20
            days = needed_days if is_too_large else max(keeping.record_days, needed_days)
            count = await context.record.query(
                partial(queries.delete_oldest, context.clock() - days * DAY, BATCH)
            )
            if not count:
                break
            removed += count
        if removed:
            log.info("records.expired", requests=removed)


def _unused_workspaces(paths: list[Path], connection: Connection) -> set[Path]:
    """Those that no open request has made or inherited."""
    return {
        path for path in paths if not queries.was_open_after(None, job_id_of(path.name), math.inf, connection)
    }


def _measure(path: Path, is_workspace: bool) -> SpoolFolder:
    stats = [each.lstat() for each in (path, *path.rglob("*"))]
    written_at, size = max(each.st_mtime for each in stats), sum(each.st_size for each in stats)
    return SpoolFolder(written_at, size, path, is_workspace)
