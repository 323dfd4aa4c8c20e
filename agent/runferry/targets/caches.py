"""The folder that holds a target's caches, for housekeeping. It needs only a POSIX shell, on a host or in a pod."""

import re
from collections.abc import Awaitable, Callable
from shlex import quote
from uuid import uuid4

from runferry.errors import UnavailableError
from runferry.model.rules.caches import NAME_PATTERN

QUICK_SECONDS, SLOW_SECONDS = 45, 1800

RunScript = Callable[[str, float], Awaitable[str]]
"""Runs a script within a time, and returns its output. Raises UnavailableError if it fails."""


class CacheFolder:
    """Lists, measures and removes caches. It does not know which of them are in use."""

    def __init__(self, path: str, shell: RunScript) -> None:
        self._enter = f"[ -d {quote(path)} ] || exit 0; cd {quote(path)} || exit\n"
        self._shell = shell

    async def names(self) -> list[str]:
        listing = await self._shell(self._enter + "ls", QUICK_SECONDS)
        return [name for name in listing.split("\n") if re.fullmatch(NAME_PATTERN, name)]

    async def size(self, name: str) -> int:
        """In bytes. `du` complains of files that a running job removes meanwhile, so only its total counts."""
        said = await self._shell(f"{self._enter}du -sk ./{quote(name)} 2>/dev/null; :", SLOW_SECONDS)
        if not (total := re.match(r"\s*(\d+)", said)):
            raise UnavailableError(f"Could not measure the cache {name}")
        return int(total[1]) * 1024

    async def move_away(self, name: str) -> None:
        """One rename, so that no job ever finds half a cache. `purge` frees the room."""
        move = f"mkdir -p .removed && mv ./{quote(name)} .removed/{uuid4().hex}"
        await self._shell(f"{self._enter}[ ! -e ./{quote(name)} ] || {{ {move}; }}", QUICK_SECONDS)

    async def purge(self) -> None:
        """Jobs leave read-only folders, as Go and Bazel do."""
        remove = "rm -rf .removed/*"
        script = f"{remove} 2>/dev/null || {{ chmod -R u+rwX .removed; {remove}; }}"
        await self._shell(self._enter + script, SLOW_SECONDS)
