"""Removes from one target what carries this instance's mark and has no live record."""

import asyncio
from collections.abc import Collection, Sequence
from functools import partial

import structlog

from runferry.daemon.core.context import DaemonContext, TargetState
from runferry.daemon.core.loops import repeat
from runferry.event_loop import loop_time
from runferry.model.config.sections import HousekeepingConfig
from runferry.model.data.marks import job_id_of
from runferry.store import queries
from runferry.store.database import Connection
from runferry.targets.interface import Leftover, Target

log = structlog.get_logger()


def orphans(
    leftovers: Sequence[Leftover], keeping: HousekeepingConfig, now: float, connection: Connection
) -> list[Leftover]:
    """The leftovers that nothing in the record accounts for. List the leftovers first, and read the record after."""
    return [each for each in leftovers if not _is_accounted_for(each, keeping, now, connection)]


def removable(found: Sequence[Leftover], seen_earlier: Collection[Leftover]) -> list[Leftover]:
    """The orphans that were also seen earlier. Files wait until no orphaned job runs, since one may be using them."""
    jobs = [each for each in found if each.kind == "job"]
    return [each for each in jobs or found if each in seen_earlier]


async def remove_all(backend: Target, kind: str) -> set[Leftover]:
    """Remove every leftover of one kind, live or not, and return those once the target lists none.

    This is for `try` and `doctor`, whose daemons have instance ids of their own. The caller sets the time limit.
    """
    found: set[Leftover] = set()
    while left := [each for each in await backend.leftovers() if each.kind == kind]:
        found.update(left)
        await backend.remove(left)
        await asyncio.sleep(1)
    return found


def _is_accounted_for(
    leftover: Leftover, keeping: HousekeepingConfig, now: float, connection: Connection
) -> bool:
    job_id = job_id_of(leftover.mark) if leftover.mark else None
    if leftover.kind == "job" and job_id:
        return queries.holds_attempt(job_id, leftover.mark or "", connection)
    kept_seconds = keeping.workspace_hours * 3600 if leftover.kind == "workspace" else 0
    return queries.was_open_after(leftover.request_id, job_id, now - kept_seconds, connection)


async def run(context: DaemonContext, target: TargetState) -> None:
    keeping = context.config.housekeeping
    first_seen: dict[Leftover, float] = {}  # in event loop time, which no change of the clock can hurry

    async def run_once() -> float:
        nonlocal first_seen
        if not target.leased:
            return 1
        leftovers = await target.backend.leftovers()
        found = await context.record.query(partial(orphans, leftovers, keeping, context.clock()))
        now = loop_time()
        old = {each for each, since in first_seen.items() if now - since >= keeping.orphan_grace_seconds}
        first_seen = {each: first_seen.get(each, now) for each in found}
        due = removable(found, old)
        failures = await target.backend.remove(due) if due else {}
        for each in due:
            if failure := failures.get(each.name):
                log.warning("sweep.failed", target=target.name, name=each.name, reason=failure.reason)
            else:
                log.info("sweep.removed", target=target.name, kind=each.kind, name=each.name)
        return min(max(keeping.orphan_grace_seconds, 1), 900)

    await repeat(context, f"sweep:{target.name}", run_once, outage=target.outage)
