"""Runs each attempt's part of a call about many attempts in a task of its own, so that none waits for another."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from runferry.errors import describe_error
from runferry.event_loop import end_tasks
from runferry.targets.interface import Failed

AT_ONCE = 32
PATIENCE_SECONDS = 1.5

Item = TypeVar("Item")
Result = TypeVar("Result")


class AttemptTasks:
    """The tasks of one method of the target, by mark.

    The result of one that outlasts its call goes to the next call.
    """

    def __init__(self, wake: Callable[[], None] = lambda: None) -> None:
        """`wake` asks for that next call."""
        self._tasks: dict[str, asyncio.Task[Any]] = {}
        self._wake = wake

    async def run(
        self, items: Mapping[str, Item], work: Callable[[Item], Awaitable[Result]]
    ) -> dict[str, Result | Failed]:
        """Start the work for each item and return the results by mark.

        Slow ones are left out once results stop arriving.
        """
        slots = asyncio.Semaphore(AT_ONCE)
        new = {
            mark: asyncio.create_task(_guarded(mark, slots, partial(work, item)))
            for mark, item in items.items()
            if mark not in self._tasks
        }
        self._tasks |= new
        tasks = {mark: self._tasks[mark] for mark in items}
        waiting = set((new or tasks).values())
        if waiting and len(new) == len(tasks):
            _, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        while waiting:
            done, waiting = await asyncio.wait(waiting, timeout=PATIENCE_SECONDS)
            if not done:
                break
        for mark in new:
            if not new[mark].done():
                new[mark].add_done_callback(lambda _: self._wake())
        ended = {mark: task for mark, task in tasks.items() if task.done()}
        for mark in ended:
            self._tasks.pop(mark, None)
        return {mark: task.result() for mark, task in ended.items() if not task.cancelled()}

    async def stop(self, mark: str | None = None) -> None:
        """End and forget the work for one mark, or for all."""
        marks = self._tasks.keys() & {mark} if mark else list(self._tasks)
        await end_tasks(*map(self._tasks.pop, marks))


async def _guarded(
    mark: str, slots: asyncio.Semaphore, work: Callable[[], Awaitable[Result]]
) -> Result | Failed:
    try:
        async with slots:
            return await work()
    except Exception as error:
        return Failed(describe_error(error, f"kubernetes:{mark}"))
