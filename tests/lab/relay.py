"""Relays connections from one loopback port to another, as over a long wire.

relay.py OWN_PORT SERVER_PORT ROUND_TRIP_SECONDS
"""

import asyncio
import contextlib
import sys
import time

MAX_CHUNKS_UNDER_WAY = 1024


async def take(reader, wire, delay):
    with contextlib.suppress(OSError):
        while data := await reader.read(1 << 20):
            await wire.put((time.monotonic() + delay, data))
    await wire.put((time.monotonic() + delay, b""))


async def copy(reader, writer, delay):
    """Each chunk is delayed by itself, so the delay does not limit the bandwidth."""
    wire = asyncio.Queue(MAX_CHUNKS_UNDER_WAY)
    taking = asyncio.create_task(take(reader, wire, delay))
    with contextlib.suppress(OSError):
        while True:
            due, data = await wire.get()
            await asyncio.sleep(due - time.monotonic())
            if not data:
                break
            writer.write(data)
            await writer.drain()
    writer.close()
    taking.cancel()


async def main(own_port, server_port, delay):
    async def relay(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            server_reader, server_writer = await asyncio.open_connection("127.0.0.1", server_port)
            await asyncio.gather(copy(reader, server_writer, delay), copy(server_reader, writer, delay))

    server = await asyncio.start_server(relay, "127.0.0.1", own_port)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]) / 2))
