"""The folder that holds a target's caches, for housekeeping. It needs only a POSIX shell, on a host or in a pod."""

import re
from collections.abc import Awaitable, Callable
from shlex import join
from uuid import uuid4

from runferry.errors import UnavailableError
from runferry.model.rules.caches import NAME_PATTERN
from runferry.targets.shell import with_values

QUICK_SECONDS, SLOW_SECONDS = 45, 1800

RunScript = Callable[[str, float], Awaitable[str]]
"""Runs a script within a time, and returns its output. Raises UnavailableError if it fails."""


class CacheFolder:
    """Lists, measures and removes caches. It does not know which of them are in use."""

    def __init__(self, path: str, shell: RunScript) -> None:
        self._functions = with_values("caches.sh", caches=path)
        self._shell = shell

    async def _run(self, seconds: float, *command: str) -> str:
        return await self._shell(self._functions + join(command), seconds)

    async def names(self) -> list[str]:
        listing = await self._run(QUICK_SECONDS, "ls")
        return [name for name in listing.split("\n") if re.fullmatch(NAME_PATTERN, name)]

    async def size(self, name: str) -> int:
        """In bytes."""
        if not (total := re.match(r"\s*(\d+)", await self._run(SLOW_SECONDS, "measure", name))):
            raise UnavailableError(f"Could not measure the cache {name}")
        return int(total[1]) * 1024

    async def move_away(self, name: str) -> None:
        """`purge` frees the room."""
        await self._run(QUICK_SECONDS, "move_away", name, uuid4().hex)

    async def purge(self) -> None:
        await self._run(SLOW_SECONDS, "purge")
