"""The daemon's sweep, on demand and under the same rules: the lease, a grace time, and seen twice."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from runferry.daemon.cleanup.sweep import orphans, removable
from runferry.daemon.coordination import leases
from runferry.errors import RunferryError
from runferry.model.config.sections import Config
from runferry.operator.reading import open_reader, require_record
from runferry.operator.targets import connected
from runferry.results.wording import duration, plural
from runferry.store.control import Control
from runferry.targets.interface import LeaseHeldError, Leftover, Target

Say = Callable[[str], None]


async def sweep(config: Config, dry_run: bool, say: Say) -> bool:
    """Whether every target could be swept. One that fails does not stop the others."""
    require_record(config.state_dir)

    async def one(name: str) -> bool:
        try:
            async with connected(config, name) as target:
                await _sweep(config, target, dry_run, lambda line: say(f"{name}: {line}"))
        except LeaseHeldError as error:
            say(f"{name}: not swept, since another daemon of this App and queue holds it: {error}")
        except (RunferryError, OSError) as error:
            say(f"{name}: not swept: {error}")
        else:
            return True
        return False

    return all(await asyncio.gather(*map(one, config.targets)))


async def _sweep(config: Config, target: Target, dry_run: bool, say: Say) -> None:
    first = await _orphans(config, target)
    if not first:
        say("nothing to remove")
    elif dry_run:
        async with _leased(config, target):  # or another daemon's live jobs would be listed
            for each in first:
                say(f"would remove {each.kind} {each.name}")
    else:
        grace = config.housekeeping.orphan_grace_seconds
        say(
            f"found {plural(len(first), 'leftover')}; looking again in {duration(grace)} (orphan_grace_seconds)"
        )
        await asyncio.sleep(grace)
        async with _leased(config, target):
            await _remove(target, set(first), await _orphans(config, target), say)


async def _remove(target: Target, first: set[Leftover], second: list[Leftover], say: Say) -> None:
    due = removable(second, first)
    if any(each.kind == "job" for each in second):
        say("files stay until these jobs have gone, so run it again for those")
    failures = await target.remove(due) if due else {}
    for each in due:
        failure = failures.get(each.name)
        say(
            f"could not remove {each.name}: {failure.reason}"
            if failure
            else f"removed {each.kind} {each.name}"
        )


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
