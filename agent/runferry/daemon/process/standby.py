"""`serve --standby`: waits until the daemon that has the state folder is gone, on this host or on another."""

import asyncio
import socket
from contextlib import ExitStack
from pathlib import Path

import structlog

from runferry.store.control import Control
from runferry.store.lock import LOOK_SECONDS, InUseError, StateLock, lock_file

log = structlog.get_logger()


async def stand_by(state_dir: Path, locks: ExitStack) -> tuple[StateLock, str | None] | None:
    """Return the state folder's lock, and the holder of the leases that came free with it.

    None says that this host has a standby already, so that cron may start one every minute.
    """
    try:
        locks.enter_context(await asyncio.to_thread(lock_file, state_dir / f"standby-{socket.gethostname()}"))
    except InUseError:
        return None
    has_waited = False
    while True:
        try:
            lock = await asyncio.to_thread(StateLock, state_dir)
        except InUseError as error:
            if not has_waited:
                log.info("daemon.standing_by", reason=str(error))
            has_waited = True
            await asyncio.sleep(LOOK_SECONDS)
        else:
            # Only a daemon that was seen in this very folder is known to be gone. A copy of a folder proves nothing.
            health = await asyncio.to_thread(Control(state_dir).read_health) if has_waited else None
            is_remote = health and health.host != socket.gethostname()
            return lock, health.lease_holder if health and is_remote else None
