"""The owner of a target's watches and streams, which calls start and `serve` outlives."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable

from runferry.event_loop import end_tasks


class Tasks:
    """Owns the target's background tasks, each under a key. Calls start them, and `serve` ends them."""

    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Task[None]] = {}
        self._crashes: asyncio.Queue[BaseException] = asyncio.Queue()
        self._closed = False

    def start(self, key: Hashable, work: Callable[[], Coroutine[None, None, None]]) -> None:
        """Start the work, unless it is running under this key."""
        if key not in self._running and not self._closed:
            self._running[key] = task = asyncio.create_task(work())
            task.add_done_callback(lambda _: self._ended(key, task))

    async def stop(self, chosen: Callable[[Hashable], bool]) -> None:
        await end_tasks(*(task for key, task in self._running.items() if chosen(key)))

    async def own(self) -> None:
        """Run until cancelled, or raise what a task did not handle."""
        self._closed = False
        try:
            raise await self._crashes.get()
        finally:
            self._closed = True
            await self.stop(lambda _: True)

    def _ended(self, key: Hashable, task: asyncio.Task[None]) -> None:
        del self._running[key]
        if not task.cancelled() and (error := task.exception()):
            self._crashes.put_nowait(error)
