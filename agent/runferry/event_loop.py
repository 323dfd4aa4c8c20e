"""What all code on the event loop needs: its time, an end to tasks, and ways not to block it."""

import asyncio
import sys
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

CHUNK_BYTES = 256 * 1024
SLICE = 50

T = TypeVar("T")


def loop_time() -> float:
    """For waits and deadlines. Unlike the clock it never steps, but it means nothing after a restart."""
    return asyncio.get_running_loop().time()


async def end_tasks(*tasks: asyncio.Task[Any]) -> None:
    """Cancel them, and return once they have ended. What they raised is the caller's to look at."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class Turns:
    """Lets a few tasks work at once. A turn ends after a second even if its work goes on, so none can hog it."""

    def __init__(self, at_once: int, seconds: float = 1) -> None:
        self._free = asyncio.Semaphore(at_once)
        self._seconds = seconds

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        await self._free.acquire()
        with ExitStack() as turn:
            turn.callback(self._free.release)
            turn.callback(asyncio.get_running_loop().call_later(self._seconds, turn.close).cancel)
            yield


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """For a pass over all jobs: other tasks get a turn between slices of it."""
    for count, item in enumerate(items, start=1):
        yield item
        if count % SLICE == 0:
            await asyncio.sleep(0)


async def read_chunks(path: Path, offset: int = 0, size: int = sys.maxsize) -> AsyncIterator[bytes]:
    with await asyncio.to_thread(path.open, "rb") as file:
        file.seek(offset)
        while size and (chunk := await asyncio.to_thread(file.read, min(size, CHUNK_BYTES))):
            size -= len(chunk)
            yield chunk
