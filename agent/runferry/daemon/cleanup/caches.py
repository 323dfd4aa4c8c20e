"""Removes one target's caches that are unused or too large, but none that a job is using.

Measuring and deleting may take many minutes. Only this loop waits for them.
"""

import asyncio
from collections.abc import Callable, Collection

import structlog

from runferry.daemon.core.context import DaemonContext, TargetState
from runferry.daemon.core.loops import repeat
from runferry.errors import UnavailableError
from runferry.event_loop import loop_time
from runferry.model.rules.caches import caches_in_use, target_of
from runferry.store.cache_uses import CacheUses
from runferry.targets.caches import CacheFolder

log = structlog.get_logger()

FIRST_PASS_SECONDS, PASS_SECONDS = 600, 3600
FREE_CHECK_SECONDS = 10  # how often to see whether a cache that is due has become free


async def remove_unless_used(
    folder: CacheFolder, uses: CacheUses, name: str, in_use: Callable[[], Collection[str]]
) -> bool:
    """Move a cache away unless a job uses it, and return whether it was moved. `CacheFolder.purge` frees its room."""
    lock = await asyncio.to_thread(uses.lock, name)
    if lock is None:
        return False
    with lock:
        if name in in_use():
            return False
        await folder.move_away(name)
        await asyncio.to_thread(uses.forget, name)
    return True


class CacheKeeper:
    """The loop for one target."""

    def __init__(self, context: DaemonContext, target: TargetState) -> None:
        self._context, self._target = context, target
        self._uses = CacheUses(context.config.state_dir)
        self._next_pass = loop_time() + FIRST_PASS_SECONDS
        self._small: dict[str, float] = {}  # idle caches that were within the limit, with their last use then
        self._too_large: dict[str, int] = {}  # those that wait for their jobs to end, with their size

    async def run(self) -> None:
        await repeat(self._context, f"caches:{self._target.name}", self._run_once, endless=True)

    async def _run_once(self) -> float:
        is_due = loop_time() >= self._next_pass
        if is_due or (self._too_large and self._too_large.keys() - self._in_use()):
            if is_due:
                self._next_pass = loop_time() + PASS_SECONDS
            if self._target.leased:
                await self._visit(is_due)
        return FREE_CHECK_SECONDS if self._too_large else max(1, self._next_pass - loop_time())

    async def _visit(self, is_full_pass: bool) -> None:
        """Open the target's caches and remove those that are due. What fails is tried again in the next pass."""
        try:
            async with self._target.backend.open_caches() as folder:
                if folder is None:
                    await self._forget_all_but(set())
                    return
                for name, size in list(self._too_large.items()):
                    await self._remove_too_large(folder, name, size)
                if is_full_pass:
                    await self._judge_all(folder)
                await folder.purge()
        except (UnavailableError, OSError) as error:
            self._too_large.clear()
            log.warning("cache.failed", target=self._target.name, reason=str(error))

    async def _forget_all_but(self, names: set[str]) -> None:
        for name in set(await asyncio.to_thread(self._uses.names)) - names - self._in_use():
            if target_of(name) == self._target.name:
                await asyncio.to_thread(self._uses.forget, name)
        self._small = {name: used_at for name, used_at in self._small.items() if name in names}

    async def _judge_all(self, folder: CacheFolder) -> None:
        names = set(await folder.names())
        await self._forget_all_but(names)
        for name in sorted(names - self._too_large.keys()):
            if self._is_mine(name):
                try:
                    await self._judge(folder, name)
                except UnavailableError as error:
                    log.warning("cache.failed", target=self._target.name, name=name, reason=str(error))

    def _is_mine(self, name: str) -> bool:
        """Whether this loop looks after the cache.

        Targets can share a folder, and adopt the caches of a removed one.
        """
        return target_of(name) == self._target.name or target_of(name) not in self._context.targets

    async def _judge(self, folder: CacheFolder, name: str) -> None:
        keeping, now = self._context.config.housekeeping, self._context.clock()
        used_at = (await asyncio.to_thread(self._uses.last, name, now)).at
        was_idle = name not in self._in_use()
        if was_idle and now - used_at > keeping.cache_days * 86400:
            await self._remove(folder, name, "it is unused (cache_days)")
        elif self._small.get(name) != used_at:
            size = await folder.size(name)
            if size > keeping.max_cache_mb << 20:
                await self._remove_too_large(folder, name, size)
            elif was_idle:
                self._small[name] = used_at

    async def _remove_too_large(self, folder: CacheFolder, name: str, size: int) -> None:
        if await self._remove(folder, name, f"it has {size >> 20:,} MB (max_cache_mb)"):
            self._too_large.pop(name, None)
        elif name not in self._too_large:
            self._too_large[name] = size
            log.warning("cache.too_large", target=self._target.name, name=name, mb=size >> 20)

    async def _remove(self, folder: CacheFolder, name: str, reason: str) -> bool:
        if is_removed := await remove_unless_used(folder, self._uses, name, self._in_use):
            log.info("cache.removed", target=self._target.name, name=name, reason=reason)
        return is_removed

    def _in_use(self) -> set[str]:
        return caches_in_use(self._context.record.requests.values())
