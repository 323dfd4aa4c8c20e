"""systemd's notify protocol. Outside systemd it does nothing."""

import asyncio
import os
import socket
from contextlib import suppress

import structlog

from runferry.daemon.core.context import Status

log = structlog.get_logger()


def notify(*assignments: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        path = "\0" + address[1:] if address[0] == "@" else address
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        with socket.socket(socket.AF_UNIX, kind) as channel, suppress(OSError):
            channel.sendto("\n".join(assignments).encode(), path)


async def feed_watchdog(status: Status) -> None:
    """Ping systemd's watchdog for as long as no loop is stuck, so that systemd restarts a daemon that hangs."""
    microseconds = int(os.environ.get("WATCHDOG_USEC", 0))
    was_stuck = False
    while microseconds:
        stuck = status.stuck_loops
        if not stuck:
            notify("WATCHDOG=1")
        elif not was_stuck:
            log.error("daemon.stuck", loops=stuck)
        was_stuck = bool(stuck)
        await asyncio.sleep(microseconds / 3e6)
