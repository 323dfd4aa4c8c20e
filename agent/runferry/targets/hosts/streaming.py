"""Runs a script whose input and output flow while it runs, in a process here or over SSH."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

from runferry.event_loop import in_background

# The script comes first on stdin, since it may hold secrets.
READ_SCRIPT = 'read -r size && LC_ALL=C read -r -N "$size" script && eval "$script"'

Sink = Callable[[bytes], Awaitable[None]]


async def stream_through(process: Any, script: str, stdin: AsyncIterator[bytes], stdout: Sink) -> bytes:
    """`process`, of asyncio or asyncssh, runs READ_SCRIPT. Returns its stderr once its output has ended."""

    async def send() -> None:
        with suppress(ConnectionError):
            text = os.fsencode(script)
            process.stdin.write(b"%d\n%s" % (len(text), text))
            async for data in stdin:
                process.stdin.write(data)
                await process.stdin.drain()
            process.stdin.write_eof()

    async with in_background(send()):
        while data := await process.stdout.read(1 << 16):
            await stdout(data)
        return bytes(await process.stderr.read(1 << 16))
