"""What all code on the event loop needs: its time, owners for its tasks and processes, and ways not to block it."""

import asyncio
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

CHUNK_BYTES = 256 * 1024
SLICE = 50

T = TypeVar("T")


def loop_time() -> float:
    """For waits and deadlines. Unlike the clock it never steps, but it means nothing after a restart."""
    return asyncio.get_running_loop().time()


async def end_tasks(*tasks: asyncio.Future[Any]) -> None:
    """Cancel them, and return once they have ended. What they raised is the caller's to look at."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@asynccontextmanager
async def in_background(work: Awaitable[T]) -> AsyncIterator[asyncio.Future[T]]:
    """A task that ends with the block, at the latest. What it raised is the block's to look at."""
    task = asyncio.ensure_future(work)
    try:
        yield task
    finally:
        await end_tasks(task)


class KeyedTasks(Generic[T]):
    """Background tasks, at most one for each key.

    Their owner ends them, and raises what they did not handle. It is `group`, or else whoever calls `own`.
    """

    def __init__(self, group: asyncio.TaskGroup | None = None) -> None:
        self.running: dict[T, asyncio.Task[None]] = {}
        self._group = group
        self._crashes: asyncio.Queue[Exception] = asyncio.Queue()
        self._is_closed = False

    def start(self, key: T, work: Callable[[], Awaitable[object]]) -> None:
        """Start the work, unless it is running under this key."""
        if key not in self.running and not self._is_closed:
            self.running[key] = (self._group or asyncio).create_task(self._run(key, work))

    def cancel(self, key: T) -> None:
        if task := self.running.pop(key, None):
            task.cancel()

    async def stop(self, chosen: Callable[[T], bool] = lambda _: True) -> None:
        """Cancel the tasks of the chosen keys, and return once they have ended."""
        await end_tasks(*[self.running.pop(key) for key in list(self.running) if chosen(key)])

    async def own(self) -> None:
        """Run until cancelled, or until a task has crashed."""
        self._is_closed = False
        try:
            raise await self._crashes.get()
        finally:
            self._is_closed = True
            await self.stop()

    async def _run(self, key: T, work: Callable[[], Awaitable[object]]) -> None:
        task = asyncio.current_task()
        try:
            await work()
        except Exception as error:
            if self._group:
                raise
            self._crashes.put_nowait(error)
        finally:  # a callback would free the key a moment later, and a start in between would be lost
            if self.running.get(key) is task:
                del self.running[key]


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


class SharedLock:
    """Any number of tasks can share it, or one can have it alone. Those who share it go first."""

    def __init__(self) -> None:
        self._entry = asyncio.Lock()
        self._sharers = 0
        self._one_left = asyncio.Event()

    @asynccontextmanager
    async def shared(self) -> AsyncIterator[None]:
        async with self._entry:
            self._sharers += 1
        try:
            yield
        finally:
            self._sharers -= 1
            self._one_left.set()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        while True:
            async with self._entry:
                if not self._sharers:
                    yield
                    return
                self._one_left.clear()
            await self._one_left.wait()


@asynccontextmanager
async def child_process(
    words: Sequence[str], unstartable: Callable[[OSError], Exception], **options: Any
) -> AsyncIterator[Process]:
    """A process with pipes. If the block ends first, the process is killed with all that it has started."""
    pipes: dict[str, Any] = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE}
    start = asyncio.create_subprocess_exec(*words, start_new_session=True, **(pipes | options))
    starting = asyncio.ensure_future(start)
    try:
        try:
            # If the start is cancelled, asyncio kills only the process, and waits for ever for its children.
            process = await asyncio.shield(starting)
        except OSError as error:
            raise unstartable(error) from error
        yield process
    finally:
        with suppress(OSError):  # it never started, or has just ended
            if (process := await starting).returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                await process.communicate()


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


async def one_chunk(data: bytes) -> AsyncIterator[bytes]:
    yield data
