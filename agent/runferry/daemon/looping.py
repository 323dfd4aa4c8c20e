"""How every loop runs: one step at a time, woken by an event, and never ended by an error."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import structlog

from runferry.backoff import backoff_seconds
from runferry.daemon.parts import Parts
from runferry.errors import DiskError, UnavailableError
from runferry.event_loop import loop_time
from runferry.outage import Outage

log = structlog.get_logger()

Step = Callable[[], Awaitable[float | None]]
"""Does what is due. Returns the seconds until it is due again, or None to wait for its event."""


def scan_spacing(jobs: int) -> float:
    """A pause after a pass over many jobs. It keeps such passes to a fixed share of a core."""
    return jobs * 5e-5


async def rest(wake: asyncio.Event, seconds: float | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await wake.wait()


async def repeat(
    parts: Parts,
    name: str,
    step: Step,
    wake: asyncio.Event | None = None,
    outage: Outage | None = None,
    spacing: float = 0,
    endless: bool = False,
) -> None:
    """`outage` hears whether each step got its answers. Steps are at least `spacing` seconds apart.

    The watchdog takes a long step for a stuck one, unless it is meant to be `endless`.
    """
    wake = wake or asyncio.Event()
    failures, logged = 0, ""
    while True:
        wake.clear()
        if not endless:
            parts.status.busy_since[name] = loop_time()
        try:
            seconds = await step()
        except Exception as error:
            failures += 1
            if isinstance(error, DiskError):  # no fault of the service that this loop talks to
                parts.record.outage.failed(error, name)
            elif outage and isinstance(error, UnavailableError | OSError):
                outage.failed(error, name)
            elif not isinstance(error, UnavailableError) and repr(error) != logged:
                logged = repr(error)
                log.exception("loop.failed", loop=name)
        else:
            failures, logged = 0, ""
            parts.record.outage.worked(name)
            if outage:
                outage.worked(name)
        finally:
            parts.status.busy_since.pop(name, None)
        if failures:
            await asyncio.sleep(backoff_seconds(failures))
        else:
            await asyncio.sleep(spacing)
            if seconds is None or seconds > spacing:
                await rest(wake, seconds and seconds - spacing)
