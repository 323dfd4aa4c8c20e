"""The retry helper and the keyed tasks, on which every loop of the daemon relies."""

import asyncio
from itertools import pairwise

import pytest

from runferry.backoff import Backoff, retry
from runferry.errors import UnavailableError
from runferry.event_loop import KeyedTasks, loop_time
from runferry.github.transport import LimitedError, RejectedError
from tests.support.simulation.virtual_time import run_on_virtual_time

DOWN, REJECTED, LIMITED = UnavailableError("down"), RejectedError(404, "no"), LimitedError("wait")


@pytest.mark.parametrize(
    ("errors", "backoff", "pauses", "result"),
    [
        ([DOWN, OSError(), DOWN, DOWN], Backoff(longest=2), [0.5, 1, 2, 2], "done"),
        ([DOWN, KeyError()], Backoff(), [0.5], KeyError),
        ([DOWN] * 3, Backoff(max_failures=3), [0.5, 1], UnavailableError),
        ([LIMITED] * 3, Backoff(max_failures=1), [0.5, 1, 2], "done"),
        ([LIMITED] * 3, Backoff.for_github(), [0.5] * 3, "done"),
        ([REJECTED] * 11, Backoff.for_github(), [2**n / 2 for n in range(10)], RejectedError),
    ],
)
def test_each_kind_of_error_is_tried_again_at_its_own_pace(errors, backoff, pauses, result):
    tried_at, slots = [], asyncio.Semaphore(1)

    async def call():
        tried_at.append(loop_time())
        assert slots.locked()
        if len(tried_at) <= len(errors):
            raise errors[len(tried_at) - 1]
        return "done"

    async def story():
        try:
            return await retry(call, backoff=backoff, slots=slots)
        except Exception as error:
            return type(error)

    assert run_on_virtual_time(story()) == result
    assert [later - earlier for earlier, later in pairwise(tried_at)] == pytest.approx(pauses, abs=0.01)


async def test_a_key_has_one_task_and_is_free_the_moment_that_it_ends():
    runs, ended = [], asyncio.Event()

    async def work():
        runs.append(len(runs))
        ended.set()

    async with asyncio.TaskGroup() as group:
        tasks = KeyedTasks(group)
        tasks.start("a", work)
        tasks.start("a", work)
        await ended.wait()
        tasks.start("a", work)
        tasks.start("b", work)
        tasks.cancel("b")
    assert runs == [0, 1] and not tasks.running


async def test_a_crash_reaches_the_owner_which_ends_the_other_tasks():
    async def crash():
        raise KeyError

    tasks = KeyedTasks()
    tasks.start("waits", asyncio.Event().wait)
    tasks.start("crashes", crash)
    waiting = tasks.running["waits"]
    with pytest.raises(KeyError):
        await tasks.own()
    tasks.start("late", crash)
    assert waiting.cancelled() and not tasks.running
