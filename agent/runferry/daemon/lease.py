"""Keeps a second daemon of the same App and queue off a target, where each would sweep the other's jobs."""

import asyncio
import math
import socket
from contextlib import suppress

import structlog

from runferry.backoff import backoff_seconds
from runferry.daemon.parts import Parts, TargetState
from runferry.errors import RunferryError, UnavailableError
from runferry.model.config import Config
from runferry.targets.interface import LeaseHeldError

log = structlog.get_logger()

LEASE_SECONDS = 180
RENEW_SECONDS = 60
GIVE_UP_SECONDS = 1.5  # a stop waits no longer for a target; the lease then runs out by itself


async def take(parts: Parts, target: TargetState) -> None:
    """A target that does not answer stops nothing but its own jobs."""
    try:
        await target.backend.hold_lease(holder(parts.config), LEASE_SECONDS)
    except LeaseHeldError as error:
        target.leased_until = -math.inf
        raise RunferryError(f"Another daemon of this App and queue holds {target.name}: {error}") from None
    except Exception as error:
        if not isinstance(error, RunferryError | OSError) and not target.outage.error:
            log.exception("loop.failed", loop=f"lease:{target.name}")
        target.outage.failed(error, "lease")
    else:
        target.leased_until = math.inf
        target.outage.worked("lease")


async def run(parts: Parts, target: TargetState, tried: asyncio.Event) -> None:
    """Ends the daemon if another one holds the lease."""
    failures = 0
    while True:
        await take(parts, target)
        tried.set()
        failures = failures + 1 if target.outage.error else 0
        await asyncio.sleep(backoff_seconds(failures) if failures else RENEW_SECONDS)


async def give_up(parts: Parts, target: TargetState) -> None:
    with suppress(UnavailableError, OSError, LeaseHeldError):
        async with asyncio.timeout(GIVE_UP_SECONDS):
            if target.leased and not parts.status.reloading:
                await target.backend.hold_lease(holder(parts.config), 0)


def holder(config: Config) -> str:
    """The same after a restart. The state folder's lock tells two processes on one host apart."""
    return f"{socket.gethostname()}:{config.state_dir}"
