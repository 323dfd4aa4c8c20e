"""Two stories in which the record is not the whole truth: a second daemon, and a restored copy."""

import asyncio
import shutil

from tests.support.simulation.cluster import Cluster, SimulatedTarget
from tests.support.simulation.world import Life


def start_second_daemon(world):
    """It has the same App and queue, but its own state folder and workspace, so no lease keeps it off."""
    cluster = world.clusters.setdefault("second", Cluster(world.now, world.chance))
    config = world.config | {"state_dir": world.folder / "second"}
    return Life(world, config, lambda _, site: SimulatedTarget(cluster, site))


async def keep_second_daemon(world):
    while True:
        life = start_second_daemon(world)
        try:
            await asyncio.wait([life.task])
        finally:
            life.kill()
            await asyncio.wait([life.task])
        await asyncio.sleep(1)


def back_up(world):
    shutil.copytree(world.folder / "state", world.folder / "backup")


async def restore(world):
    await world.stop()
    shutil.rmtree(world.folder / "state")
    (world.folder / "backup").rename(world.folder / "state")
    world.start()
