import asyncio
import os
import select

from runferry.event_loop import SharedLock, child_process


def next_bytes(fifo: int) -> bytes:
    """Blocks the event loop, so that nothing on it moves meanwhile."""
    assert select.select([fifo], [], [], 20)[0]
    return os.read(fifo, 100)


async def test_a_cancel_while_a_process_starts_ends_its_children_too(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    fifo = os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK)
    script = "(echo started >&3; exec sleep 30) 3>fifo & wait"

    async def run():
        async with child_process(["bash", "-c", script], lambda error: error, cwd=tmp_path):
            raise AssertionError("The cancel came too late")

    task = asyncio.create_task(run())
    for _ in range(2):  # the process exists, but its pipes are not connected yet
        await asyncio.sleep(0)
    assert next_bytes(fifo) == b"started\n"
    task.cancel()
    await asyncio.wait([task], timeout=20)

    assert task.cancelled()
    assert next_bytes(fifo) == b""  # nobody has it open any more
    os.close(fifo)


async def test_a_shared_lock_is_had_alone_only_between_those_who_share_it():
    lock, holders, tasks = SharedLock(), set(), []
    leave = {name: asyncio.Event() for name in ("first", "alone", "second", "late")}

    async def hold(name):
        async with lock.alone() if name == "alone" else lock.shared():
            holders.add(name)
            await leave[name].wait()
            holders.remove(name)

    async def settled():
        for _ in range(10):
            await asyncio.sleep(0)
        return holders

    tasks += [asyncio.create_task(hold(name)) for name in ("first", "alone", "second")]
    assert await settled() == {"first", "second"}
    leave["first"].set()
    assert await settled() == {"second"}
    leave["second"].set()
    assert await settled() == {"alone"}
    tasks.append(asyncio.create_task(hold("late")))
    assert await settled() == {"alone"}
    leave["alone"].set()
    assert await settled() == {"late"}
    leave["late"].set()
    await asyncio.gather(*tasks)
