"""A request's files in storage, as a source that may be missing, out of reach, or fail at any time."""

import asyncio
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import aiohttp

from runferry.client.following.feed import Feed
from runferry.client.following.relay import Relay
from runferry.client.output.view import View
from runferry.errors import InputError, UnavailableError
from runferry.model.protocol.sealing import PrivateKey

RETRY_SECONDS = 15
PATIENCE = 3  # rounds that may fail in a row before the tails take over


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
        return self._link is not None and self._failures < PATIENCE and self._feed.alive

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
                async with asyncio.timeout(RETRY_SECONDS if self._failures >= PATIENCE else seconds):
                    await self._ended.wait()

    async def download(self, folder: Path) -> list[str]:
        """Write the whole logs and artifacts into the folder. Returns a note on whatever is missing."""
        if self._link is None:
            return []
        try:
            return list(await self._feed.download(self._link, folder))
        except UnavailableError as error:
            return [f"whole logs and artifacts could not be fetched from storage: {error}"]

    async def _round(self, link: str, relay: Relay) -> None:
        try:
            async for piece in self._feed.follow(link, relay.must_wait):
                relay.take_lines(piece.slug, piece.first_line, piece.lines)
        except UnavailableError as error:
            self._failures += 1
            if self._failures == PATIENCE:
                self._view.say(f"{error}; showing the ends of logs instead")
        else:
            self._failures = 0
