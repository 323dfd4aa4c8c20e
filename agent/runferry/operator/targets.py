"""Opens a target for one command, beside the daemon's own connection."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from runferry.event_loop import in_background
from runferry.model.config.sections import Config
from runferry.targets.interface import Site, Target
from runferry.targets.kinds import kind_of


@asynccontextmanager
async def connected(config: Config, name: str) -> AsyncIterator[Target]:
    section = config.targets[name]
    site = Site(name, config.instance, config.state_dir, time.time, lambda: None)
    target = kind_of(section).open_target(section, site)
    async with in_background(target.serve()):
        await asyncio.sleep(0)  # it closes the target's connections only if it has begun
        yield target
