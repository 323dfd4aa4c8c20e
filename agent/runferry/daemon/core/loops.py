"""How every loop runs: one pass at a time, woken by an event, and never ended by an error."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import structlog

from runferry.backoff import retry
from runferry.daemon.core.context import DaemonContext
from runferry.errors import DiskError, Transient, UnavailableError
from runferry.event_loop import KeyedTasks, loop_time
from runferry.model.data.state import Request
from runferry.outage import Outage

log = structlog.get_logger()

T = TypeVar("T")
Pass = Callable[[], Awaitable[float | None]]
"""Does what is due. Returns the seconds until it is due again, or None to wait for its event."""


def scan_spacing(jobs: int) -> float:
    """The seconds to pause after a pass over this many jobs, so that such passes take a fixed share of a core."""
    return jobs * 5e-5


async def rest(wake: asyncio.Event, seconds: float | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await wake.wait()


async def repeat(
    context: DaemonContext,
    name: str,
    run_once: Pass,
    wake: asyncio.Event | None = None,
    outage: Outage | None = None,
    spacing: float = 0,
    endless: bool = False,
) -> None:
    """Call `run_once` for ever, at least `spacing` seconds apart. `outage` hears whether it got its answers.

    The watchdog takes a long pass for a stuck one, unless it is meant to be `endless`.
    """
    wake = wake or asyncio.Event()

    async def watched() -> float | None:
        wake.clear()
        if not endless:
            context.status.busy_since[name] = loop_time()
        try:
            return await run_once()
        finally:
            context.status.busy_since.pop(name, None)

    while True:
        seconds = await keep_trying(context, name, watched, outage)
        await asyncio.sleep(spacing)
        if seconds is None or seconds > spacing:
            await rest(wake, seconds and seconds - spacing)


async def for_each_request(
    context: DaemonContext,
    name: str,
    is_due: Callable[[Request], object],
    work: Callable[[Request], Awaitable[None]],
) -> None:
    """Give each request a task whenever its work is due, so that a slow one delays no other."""
    changes = context.record.follow()

    async def run_once() -> None:
        for request in changes.take_requests():
            if request.id not in tasks.running and is_due(request):
                tasks.start(request.id, partial(work, request))

    async with asyncio.TaskGroup() as group:
        tasks = KeyedTasks[str](group)
        await repeat(context, name, run_once, changes.wake)


async def keep_trying(
    context: DaemonContext, name: str, call: Callable[[], Awaitable[T]], outage: Outage | None = None
) -> T:
    """Repeat the call until it works, whatever its error. `outage` hears whether it got its answers."""
    result = await retry(
        call, lambda error, _: report_failure(context, name, error, outage), errors=Exception
    )
    report_success(context, name, outage)
    return result


def report_failure(context: DaemonContext, loop: str, error: Exception, outage: Outage | None = None) -> None:
    """Log a loop's error, as an outage or as a line of its own, but only once for as long as it lasts."""
    is_new = context.status.loop_errors.get(loop) != repr(error)
    context.status.loop_errors[loop] = repr(error)
    if isinstance(error, DiskError):  # no fault of the service that this loop talks to
        context.record.outage.failed(error, loop)
    elif outage and isinstance(error, Transient):
        outage.failed(error, loop)
    elif isinstance(error, UnavailableError):
        if is_new and not context.api.outage.error:
            log.warning("loop.delayed", loop=loop, error=str(error))
    elif is_new:
        log.error("loop.failed", loop=loop, exc_info=error)


def report_success(context: DaemonContext, loop: str, outage: Outage | None = None) -> None:
    context.status.loop_errors.pop(loop, None)
    context.record.outage.worked(loop)
    if outage:
        outage.worked(loop)
