"""The daemon's clean-up on demand, under its own rules.

The sweep needs the lease, a grace time and a second look. A cache is never cleared under a job.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial

import typer

from runferry.daemon.cleanup.caches import remove_unless_used
from runferry.daemon.cleanup.sweep import orphans, removable
from runferry.daemon.coordination import leases
from runferry.daemon.process.logging import configure_logging
from runferry.errors import InputError, RunferryError
from runferry.model.config.sections import Config
from runferry.model.rules.caches import caches_in_use, target_of
from runferry.operator.reading import open_reader, require_record
from runferry.operator.targets import connected
from runferry.results.tail import printable
from runferry.results.wording import duration, plural
from runferry.store.cache_uses import CacheUses
from runferry.store.control import Control
from runferry.targets.caches import CacheFolder
from runferry.targets.interface import LeaseHeldError, Leftover, Target


def _say(subject: str, text: str) -> None:
    typer.echo(printable(f"{subject}: {text}"))


async def _on_each_target(config: Config, work: Callable[[Target, str], Awaitable[None]]) -> bool:
    """Whether the work, which gets a target and its name, was done on all. One that fails does not stop the others."""
    configure_logging(logging.ERROR)
    require_record(config.state_dir)

    async def visit(name: str) -> bool:
        try:
            async with connected(config, name) as target:
                await work(target, name)
        except LeaseHeldError as error:
            _say(name, f"not swept, since another daemon of this App and queue holds it: {error}")
        except (RunferryError, OSError) as error:
            _say(name, str(error))
        else:
            return True
        return False

    return all(await asyncio.gather(*map(visit, config.targets)))


async def sweep(config: Config, dry_run: bool) -> bool:
    """Whether every target could be swept."""
    return await _on_each_target(config, partial(_sweep, config, dry_run))


async def _sweep(config: Config, dry_run: bool, target: Target, name: str) -> None:
    first = await _orphans(config, target)
    if not first:
        _say(name, "nothing to remove")
    elif dry_run:
        async with _leased(config, target):  # or another daemon's live jobs would be listed
            for each in first:
                _say(name, f"would remove {each.kind} {each.name}")
    else:
        grace = config.housekeeping.orphan_grace_seconds
        found = plural(len(first), "leftover")
        _say(name, f"found {found}; looking again in {duration(grace)} (orphan_grace_seconds)")
        await asyncio.sleep(grace)
        async with _leased(config, target):
            await _remove(target, name, set(first), await _orphans(config, target))


async def _remove(target: Target, name: str, first: set[Leftover], second: list[Leftover]) -> None:
    due = removable(second, first)
    if any(each.kind == "job" for each in second):
        _say(name, "files stay until these jobs have gone, so run it again for those")
    failures = await target.remove(due) if due else {}
    for each in due:
        if failure := failures.get(each.name):
            _say(name, f"could not remove {each.name}: {failure.reason}")
        else:
            _say(name, f"removed {each.kind} {each.name}")


async def _orphans(config: Config, target: Target) -> list[Leftover]:
    leftovers = await target.leftovers()
    with open_reader(config.state_dir) as reader:
        return orphans(leftovers, config.housekeeping, time.time(), reader.connection)


@asynccontextmanager
async def _leased(config: Config, target: Target) -> AsyncIterator[None]:
    """Proves that no daemon with another record uses the target.

    That this record's daemon runs is no proof: the config may name a queue or target that it has not loaded.
    """
    control = Control(config.state_dir)
    daemon = control.running_daemon()
    holder = daemon.lease_holder if daemon else leases.holder(config)
    await target.hold_lease(holder, leases.LEASE_SECONDS)
    try:
        yield
    finally:
        if not control.running_daemon():
            await target.hold_lease(holder, 0)


class Caches:
    """Goes through the caches that the words name, or all of them if there is no word."""

    def __init__(self, config: Config, words: Sequence[str], clear: bool) -> None:
        self._config, self._clear = config, clear
        self._words = {word.lower() for word in words}
        self._unmatched = set(self._words)
        self._uses = CacheUses(config.state_dir)
        self._are_all_cleared = True

    async def run(self) -> bool:
        """Whether all of it could be done."""
        is_complete = await _on_each_target(self._config, self._visit) and self._are_all_cleared
        if self._unmatched and is_complete:
            raise InputError(f"There is no cache of {min(self._unmatched)}. `runferry cache` lists them.")
        return is_complete

    async def _visit(self, backend: Target, target: str) -> None:
        async with backend.open_caches() as folder:
            names = [name for name in await folder.names() if target_of(name) == target] if folder else []
            if not (names or self._words):
                _say(target, "no caches")
            if folder:
                for name in names:
                    await self._treat(folder, name)
                if self._clear:
                    await folder.purge()

    async def _treat(self, folder: CacheFolder, name: str) -> None:
        now = time.time()
        use = self._uses.last(name, now)
        known_as = {name.lower(), use.repository.lower()}
        if self._words and not self._words & known_as:
            return
        self._unmatched -= known_as
        title = f"{name} ({use.repository}, {use.scope})" if use.repository else name
        if not self._clear:
            when = "in use" if name in self._in_use() else f"last used {duration(max(0, now - use.at))} ago"
            _say(title, f"{await folder.size(name) >> 20:,} MB, {when}")
        elif await remove_unless_used(folder, self._uses, name, self._in_use):
            _say(title, "cleared")
        else:
            self._are_all_cleared = False
            _say(title, "not cleared, since a job is using it. Wait for it, or `runferry drain` first")

    def _in_use(self) -> set[str]:
        with open_reader(self._config.state_dir) as reader:
            return caches_in_use(reader.open_requests())
