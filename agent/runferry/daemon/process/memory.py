"""Gives the memory of ended requests back to the system, since a login node is shared.

glibc keeps what a process frees, so the daemon would stay as large as it was at its busiest moment.
"""

import asyncio
import ctypes
import gc
from collections.abc import Iterable

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it


class MemoryReleaser:
    """Frees memory whenever it finds that a request has ended since its last call."""

    def __init__(self) -> None:
        self._open_requests: set[str] = set()

    async def release(self, open_requests: Iterable[str]) -> None:
        before, self._open_requests = self._open_requests, set(open_requests)
        if before <= self._open_requests:
            return
        if not self._open_requests:
            gc.collect()  # closed connections refer to themselves. This stalls the loop, so no job may be open
        if _malloc_trim:
            await asyncio.to_thread(_malloc_trim, 0)
