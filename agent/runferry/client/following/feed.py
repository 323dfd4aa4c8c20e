"""Follows a request's complete logs in storage, then fetches all of its files. Storage may fail at any time."""

import asyncio
import secrets
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

import aiohttp
from pydantic import ValidationError
from yarl import URL

from runferry.client.following.relay import Relay
from runferry.client.output.view import View
from runferry.errors import InputError, UnavailableError
from runferry.model.common.base import Value
from runferry.model.common.files import inside
from runferry.model.protocol.feed import HEARTBEAT_SECONDS, VERSION, Artifact, ArtifactListing, Block, Index
from runferry.model.protocol.sealing import PrivateKey
from runferry.results.tail import LineBuffer, readable

PATIENCE_SECONDS = 4 * HEARTBEAT_SECONDS
_TIMEOUT = aiohttp.ClientTimeout(total=None, connect=15, sock_read=60)
_CHUNK_BYTES = 1 << 20
_ROUND_BYTES = 64 << 20  # of one job in one round, so that a flood does not hide the others or the verdict
_TRIES = 3
_DOWNLOADS_AT_ONCE = 8
MAX_FAILED_ROUNDS = 3  # in a row. Then the reply's tails take over,
RETRY_SECONDS = 15  # and storage is tried only this often

Model = TypeVar("Model", bound=Value)


@dataclass(frozen=True)
class Lines:
    """Consecutive lines of one job's log, with the number of the first."""

    slug: str
    first_line: int  # counted from 0
    lines: list[str]


class _MissingError(UnavailableError):
    """Storage does not have the object."""


class _Position:
    """How far one job's log has been read."""

    def __init__(self) -> None:
        self.offset = 0
        self.line = 0
        self.buffer = LineBuffer()

    def numbered(self, slug: str, whole_lines: bytes) -> Lines:
        first_line, lines = self.line, readable(whole_lines, keep_colour=True).split("\n")[:-1]
        self.line += len(lines)
        return Lines(slug, first_line, lines)


class Feed:
    """Reads one request's index in storage, and the logs and artifacts that it links to."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self.complete = False  # everything is in storage, and `follow` has yielded every line
        self._session = session
        self._index = Index(written_at=0)
        self._etag = ""
        self._positions: dict[str, _Position] = {}
        self._alive_until = time.monotonic() + HEARTBEAT_SECONDS  # less patience, until the first index

    @property
    def alive(self) -> bool:
        """Whether the daemon is still uploading, so that waiting for `complete` makes sense."""
        return time.monotonic() < self._alive_until

    async def follow(self, link: str, must_wait: Callable[[str], bool]) -> AsyncIterator[Lines]:
        """One round: the whole lines that are new. After an UnavailableError the next round resumes.

        The lines of a job whose slug `must_wait` are left for a later round.
        """
        with suppress(_MissingError):  # the index is not written yet, or blocks gave way to the whole log
            await self._refresh(link)
            async for lines in self._new_lines(must_wait):
                yield lines

    async def _new_lines(self, must_wait: Callable[[str], bool]) -> AsyncIterator[Lines]:
        caught_up = True
        for slug, job in self._index.jobs.items():
            if must_wait(slug):
                caught_up = False
                continue
            position = self._positions.setdefault(slug, _Position())
            async for chunk in self._read(job.blocks, position.offset, position.offset + _ROUND_BYTES):
                position.offset += len(chunk)
                self._alive_until = time.monotonic() + PATIENCE_SECONDS
                yield position.numbered(slug, position.buffer.feed(chunk))
            if position.offset < job.size:
                caught_up = False
            elif job.complete and (last_line := position.buffer.flush()):
                yield position.numbered(slug, last_line)
        self.complete = self._index.complete and caught_up

    async def download(self, link: str, out: Path) -> list[str]:
        """Write SLUG/log.txt and SLUG/artifacts/ of each job. Returns a note for whatever is missing."""
        await self._refresh(link)
        notes = []
        files: dict[str, Sequence[Block]] = {}
        for slug, job in self._index.jobs.items():
            if not job.complete:  # the log that was relayed stays, since only that has the job's end
                notes.append(f"{slug}: its log and artifacts are not all in storage yet")
                continue
            files[f"{slug}/log.txt"] = job.blocks
            for file in await self._list_artifacts(job.artifacts) if job.artifacts else ():
                files[f"{slug}/artifacts/{file.path}"] = [Block(start=0, end=file.size, url=file.url)]
        left = iter(files.items())

        async def keep_saving() -> None:
            for name, blocks in left:
                notes.extend(await self._save(out, name, blocks))

        await asyncio.gather(*(keep_saving() for _ in range(_DOWNLOADS_AT_ONCE)))
        return notes

    async def _refresh(self, link: str) -> None:
        async with self._get(link, {"If-None-Match": self._etag} if self._etag else {}) as response:
            if response.status == HTTPStatus.NOT_MODIFIED:
                return
            index = _parse(await response.read(), Index)
        if index.version != VERSION:
            raise UnavailableError(f"the logs in storage have version {index.version}: upgrade this client")
        if index.written_at != self._index.written_at:
            self._alive_until = time.monotonic() + PATIENCE_SECONDS
        self._index, self._etag = index, response.headers.get("ETag", "")

    async def _list_artifacts(self, url: str) -> Sequence[Artifact]:
        async with self._get(url, {}) as response:
            return _parse(await response.read(), ArtifactListing).files

    async def _read(self, blocks: Sequence[Block], offset: int, limit: int) -> AsyncIterator[bytes]:
        for block in blocks:
            end = min(block.end, limit)
            if offset >= end:
                continue
            wanted = {"Range": f"bytes={offset - block.start}-{end - block.start - 1}"}
            async with self._get(block.url, wanted) as response:
                if response.status != HTTPStatus.PARTIAL_CONTENT and offset != block.start:
                    raise UnavailableError("storage ignores requests for part of a file")
                while offset < end:
                    chunk = await response.content.read(min(_CHUNK_BYTES, end - offset))
                    if not chunk:
                        raise UnavailableError("a file in storage is shorter than its index says")
                    offset += len(chunk)
                    yield chunk

    async def _save(self, out: Path, name: str, source: Sequence[Block]) -> list[str]:
        path = inside(out, name)
        if path is None:
            return [f"{name!r} was not written: it would lead out of {out}"]
        # A file cut short must not pass for the whole.
        draft = path.with_name(f".{secrets.token_hex(8)}.part")
        try:
            await asyncio.to_thread(path.parent.mkdir, parents=True, exist_ok=True)
            try:
                await self._fill(draft, source)
                await asyncio.to_thread(draft.replace, path)
            finally:
                await asyncio.to_thread(draft.unlink, missing_ok=True)
        except (OSError, UnavailableError) as error:
            return [f"{name!r} was not written: {error}"]
        return []

    async def _fill(self, path: Path, source: Sequence[Block]) -> None:
        with await asyncio.to_thread(path.open, "xb") as file:
            for tries_left in reversed(range(_TRIES)):
                try:
                    async for chunk in self._read(source, file.tell(), sys.maxsize):
                        await asyncio.to_thread(file.write, chunk)
                    return
                except UnavailableError:
                    if not tries_left:
                        raise

    @asynccontextmanager
    async def _get(self, url: str, headers: dict[str, str]) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a GET to storage. Errors leave out the address, since it opens the files and a CI log may be public."""
        try:
            signed = URL(url, encoded=True)  # normalising it would break the signature
            async with self._session.get(signed, headers=headers, timeout=_TIMEOUT) as response:
                if response.status >= HTTPStatus.BAD_REQUEST:
                    kind = _MissingError if response.status == HTTPStatus.NOT_FOUND else UnavailableError
                    raise kind(f"storage answered {response.status} {response.reason}")
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UnavailableError(f"storage cannot be reached ({type(error).__name__})") from None


def _parse(data: bytes, model: type[Model]) -> Model:
    try:
        return model.model_validate_json(data)
    except ValidationError:
        raise UnavailableError("storage holds an index that cannot be read") from None


class StorageReader:
    """Reads the request's `Feed` for as long as storage answers. Otherwise the reply's log tails take over."""

    def __init__(self, session: aiohttp.ClientSession, key: PrivateKey | None, view: View) -> None:
        self._session = session
        self._key = key
        self._view = view
        self._sealed: str | None = None
        self._link: str | None = None
        self._failures = 0
        self._ended = asyncio.Event()

    @cached_property
    def _feed(self) -> Feed:
        """The feed is made only once there is a link, since its time limit for hearing from the daemon starts then."""
        return Feed(self._session)

    @property
    def usable(self) -> bool:
        return self._link is not None and self._failures < MAX_FAILED_ROUNDS and self._feed.alive

    def take_link(self, sealed: str | None) -> None:
        if sealed is None or sealed == self._sealed:
            return
        if self._key:
            with suppress(InputError):
                self._link = self._key.open(sealed)
        if self._link is None and self._sealed is None:
            self._view.say("storage is open only where the request was submitted; showing the ends of logs")
        self._sealed = sealed

    def request_ended(self) -> None:
        self._ended.set()

    async def relay_to(self, relay: Relay, seconds: float) -> None:
        """Pass new log lines to the relay, until the request has ended and storage has no more."""
        while True:
            ended = self._ended.is_set()
            if self._link:
                await self._round(self._link, relay)
            relay.from_storage = self.usable
            relay.catch_up()
            if ended and (self._feed.complete or not self.usable):
                return
            if ended:
                await asyncio.sleep(seconds)
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(RETRY_SECONDS if self._failures >= MAX_FAILED_ROUNDS else seconds):
                    await self._ended.wait()

    async def download(self, folder: Path) -> list[str]:
        """Write the whole logs and artifacts into the folder. Returns a note on whatever is missing."""
        if self._link is None:
            return []
        try:
            return await self._feed.download(self._link, folder)
        except UnavailableError as error:
            return [f"whole logs and artifacts could not be fetched from storage: {error}"]

    async def _round(self, link: str, relay: Relay) -> None:
        try:
            async for piece in self._feed.follow(link, relay.must_wait):
                relay.take_lines(piece.slug, piece.first_line, piece.lines)
        except UnavailableError as error:
            self._failures += 1
            if self._failures == MAX_FAILED_ROUNDS:
                self._view.say(f"{error}; showing the ends of logs instead")
        else:
            self._failures = 0
