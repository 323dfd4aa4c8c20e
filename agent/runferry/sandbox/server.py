"""Puts a sandbox on loopback."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakSet

from aiohttp import web

from runferry.sandbox.core import Sandbox
from runferry.sandbox.http.wire import LargeResponse

HOST = "127.0.0.1"
REQUEST_BYTES = 25 * 1024 * 1024


@asynccontextmanager
async def serve(
    sandbox: Sandbox, *, port: int = 0, tls: ssl.SSLContext | None = None, hostname: str = HOST
) -> AsyncIterator[Sandbox]:
    """Serves until the block ends, and sets `sandbox.url`. `hostname` is the name in its URLs."""
    connections: WeakSet[asyncio.Task[None]] = WeakSet()

    async def answer(request: web.BaseRequest) -> web.StreamResponse:
        connections.add(request.task)
        try:
            body = await request.clone(client_max_size=REQUEST_BYTES).read()
            response = await sandbox.handle(request.method, request.raw_path, request.headers, body)
        except ConnectionResetError:  # the client has gone, or a fault says so
            if request.transport:
                request.transport.abort()
            return web.Response()
        content = response.file if isinstance(response, LargeResponse) else response.body
        return web.Response(status=response.status, headers=response.headers, body=content)

    runner = web.ServerRunner(web.Server(answer, access_log=None), shutdown_timeout=0.1)
    with socket.create_server((HOST, port), backlog=1024) as listener:
        sandbox.url = f"{'https' if tls else 'http'}://{hostname}:{listener.getsockname()[1]}"
        sandbox.offload = asyncio.to_thread
        await runner.setup()
        try:
            await web.SockSite(runner, listener, ssl_context=tls, backlog=1024).start()
            yield sandbox
        finally:
            await runner.cleanup()
            for task in connections:  # those whose client gave up on a delayed answer
                task.cancel()
            await asyncio.gather(*connections, return_exceptions=True)
