"""Tests wait for conditions, never for seconds."""

import asyncio
import inspect
import time
from pathlib import Path


async def until(condition, what="", seconds=60):
    """Return the condition's first true value. The condition may be a coroutine function."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"gave up waiting for {what or inspect.getsource(condition)}"
        await asyncio.sleep(0.05)


async def wait_out(seconds):
    """Only for an event whose length matters, such as a suspension past a time limit."""
    end = time.time() + seconds
    await until(lambda: time.time() > end)


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True
