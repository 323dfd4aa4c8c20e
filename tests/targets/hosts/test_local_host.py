import asyncio
import time

import pytest

from runferry.targets.hosts import local
from runferry.targets.hosts.interface import Root


@pytest.mark.parametrize("rounds", range(1, 8))
async def test_a_cancel_is_not_lost_at_the_moment_when_a_scan_ends(tmp_path, monkeypatch, rounds):
    """A loop that missed its cancel would keep the daemon from reloading, or from ending."""
    start = local._in_own_thread

    def finished(work):
        future = start(work)
        future.result()
        return future

    monkeypatch.setattr(local, "_in_own_thread", finished)
    scan = asyncio.create_task(local.LocalHost().scan(str(tmp_path), [Root(".", 1)], 60, 100))
    for _ in range(rounds):
        await asyncio.sleep(0)

    was_running = scan.cancel()
    await asyncio.wait([scan])

    assert scan.cancelled() == was_running


async def test_a_command_that_is_cancelled_as_it_starts_does_not_hang():
    command = asyncio.create_task(local.LocalHost().run("true"))
    await asyncio.sleep(0)
    command.cancel()
    time.sleep(0.2)
    await asyncio.wait([command], timeout=30)
    assert command.cancelled()
