"""Fetches each request's source once, straight after admission, so that no job waits for GitHub later."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from runferry.backoff import backoff_seconds
from runferry.daemon.parts import Parts
from runferry.errors import InputError, UnavailableError
from runferry.github.errors import RejectedError
from runferry.github.source import download_source
from runferry.model.plan import Checkout
from runferry.model.state import Request

AT_ONCE = 8
AT_ONCE_A_REPOSITORY = 3  # so that one with a huge source holds up no other
TRIES_WHEN_REJECTED = 5


@dataclass
class Source:
    task: asyncio.Task[None] | None = None
    path: Path | None = None
    problem: str = ""  # why it is not there yet
    given_up: bool = False


class Sources:
    def __init__(self, parts: Parts, tasks: asyncio.TaskGroup) -> None:
        self._parts = parts
        self._tasks = tasks
        self._sources: dict[tuple[str, Checkout], Source] = {}
        self._downloads = asyncio.Semaphore(AT_ONCE)
        self._turns: defaultdict[int, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(AT_ONCE_A_REPOSITORY)
        )

    def get(self, request: Request, checkout: Checkout) -> Source:
        """Starts the download the first time that it is asked for."""
        source = self._sources.get((request.id, checkout))
        if source is None:
            source = self._sources[request.id, checkout] = Source()
            source.task = self._tasks.create_task(self._fetch(request, checkout, source))
        return source

    def forget_ended(self) -> None:
        for key, source in list(self._sources.items()):
            request = self._parts.record.requests.get(key[0])
            if (request is None or request.outcome) and source.task:
                source.task.cancel()
                del self._sources[key]

    async def _fetch(self, request: Request, checkout: Checkout, source: Source) -> None:
        parts = self._parts
        path = parts.spool.source_path(request.id, checkout)
        policy = parts.config.policy(request.origin)
        submodules = policy.submodules if policy else ()
        failures = rejections = 0
        while not source.path and not source.given_up:
            try:
                if not await asyncio.to_thread(path.exists):
                    async with self._turns[request.origin.repository.id], self._downloads:
                        await download_source(parts.api, request.origin, checkout, submodules, path)
                source.path = path
            except Exception as error:  # one request's source must not end the daemon
                failures += 1
                rejections += isinstance(error, RejectedError)
                passing = isinstance(error, UnavailableError | OSError) and rejections < TRIES_WHEN_REJECTED
                source.problem, source.given_up = f"Cannot fetch the source: {error}", not passing
                if not isinstance(error, InputError | UnavailableError | OSError):
                    parts.log(request).exception("loop.failed", loop="source")
            if request.id in parts.record.requests:
                parts.record.changed(request)
            if not source.path and not source.given_up:
                await asyncio.sleep(backoff_seconds(failures))
