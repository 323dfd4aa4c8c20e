"""A storm's part in which nodes turn bad under all workflows, and jobs fail in ways that `retry-on` lists or not."""

import asyncio

from tests.support.simulation.cluster import NODES


def has_bad_nodes(seed):
    return seed % 6 == 5


async def story(world, random):
    keys = {"retry_on": {"exit-codes": [75]}, "secrets": "TOKEN", "LINES": 3}
    for count in (1, random.randint(0, len(NODES))):
        world.cluster.unhealthy = set(NODES[:count])
        await world.post({"blip": keys | {"BLIP": 1}, "bug": keys | {"EXIT": 3}, "good": keys})
        await asyncio.sleep(random.uniform(3, 12))
