"""Storage in a folder, served on loopback. `try` hands it in, so that all works as it does with S3."""

import asyncio
import hashlib
import hmac
import secrets
import shutil
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import quote

from aiohttp import web

from runferry.errors import UnavailableError
from runferry.event_loop import read_chunks
from runferry.store.storage import BINARY, Link, Stored

_LINK_SECONDS = 7 * 86400


class FolderStorage:
    """A `Storage` that lasts as long as its process.

    Files are named by a hash, so no key can lead out of the folder.
    """

    def __init__(self, folder: Path) -> None:
        self.base_url = ""
        self._folder = folder
        self._stored: dict[str, Stored] = {}
        self._content_types: dict[str, str] = {}
        self._secret = secrets.token_bytes(32)  # a login node has other users, who can reach loopback too

    async def put(self, key: str, data: bytes, content_type: str = BINARY) -> None:
        await self._write(key, content_type, lambda path: path.write_bytes(data))

    async def put_file(self, key: str, path: Path, content_type: str = BINARY) -> None:
        await self._write(key, content_type, lambda copy: shutil.copyfile(path, copy))

    async def _write(self, key: str, content_type: str, fill: Callable[[Path], object]) -> None:
        def write() -> int:
            draft = self._folder / f"{secrets.token_hex(8)}.draft"
            fill(draft)
            return draft.replace(self._path(key)).stat().st_size

        try:
            size = await asyncio.to_thread(write)
        except OSError as error:
            raise UnavailableError(f"Cannot store {key} in {self._folder}: {error.strerror}") from error
        self._stored[key] = Stored(key, size, time.time())
        self._content_types[key] = content_type

    async def link(self, key: str) -> Link:
        return Link(f"{self.address(key)}?signature={self._sign(key)}", _LINK_SECONDS)

    def address(self, key: str) -> str:
        return f"{self.base_url}/{quote(key)}"

    async def list(self, prefix: str) -> AsyncIterator[Stored]:
        for key, stored in sorted(self._stored.items()):
            if key.startswith(prefix):
                yield stored

    def read(self, key: str) -> AsyncIterator[bytes]:
        return read_chunks(self._path(key))

    async def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._stored.pop(key, None)
            self._content_types.pop(key, None)
            await asyncio.to_thread(self._path(key).unlink, missing_ok=True)

    async def answer(self, request: web.Request) -> web.StreamResponse:
        key = request.match_info["key"]
        if not hmac.compare_digest(request.query.get("signature", "").encode(), self._sign(key).encode()):
            raise web.HTTPForbidden
        if key not in self._stored:
            raise web.HTTPNotFound
        return web.FileResponse(self._path(key), headers={"Content-Type": self._content_types[key]})

    def _path(self, key: str) -> Path:
        return self._folder / hashlib.sha256(key.encode()).hexdigest()

    def _sign(self, key: str) -> str:
        return hmac.new(self._secret, key.encode(), "sha256").hexdigest()[:32]


@asynccontextmanager
async def open_folder_storage(folder: Path) -> AsyncIterator[FolderStorage]:
    await asyncio.to_thread(folder.mkdir, mode=0o700, parents=True, exist_ok=True)
    storage = FolderStorage(folder)
    app = web.Application()
    app.router.add_get("/{key:(?s:.+)}", storage.answer)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        storage.base_url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        yield storage
    finally:
        await runner.cleanup()
