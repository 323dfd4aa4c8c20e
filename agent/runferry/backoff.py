"""Trying again, with pauses that grow. Every retry in runferry takes its pause from here."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from types import UnionType
from typing import TypeVar

from runferry.errors import Transient, UnavailableError
from runferry.event_loop import loop_time

LONGEST_SECONDS = 30
PERSISTENT = 3  # failures that are worth a log line; a 404 just after a create passes sooner

T = TypeVar("T")


def backoff_seconds(failures: int, longest: float = LONGEST_SECONDS) -> float:
    """Half a second after the first failure, and twice as long after each further one."""
    return min(0.5 * 2.0 ** min(failures - 1, 20), longest)


@dataclass(slots=True)
class Backoff:
    """A run of failures of one thing, and when it may be tried again. Times are the event loop's."""

    longest: float = LONGEST_SECONDS
    longest_at_limit: float = LONGEST_SECONDS
    longest_after_rejection: float = LONGEST_SECONDS
    max_failures: float = math.inf
    max_rejections: float = math.inf
    failures: int = 0
    rejections: int = 0  # they count as failures too
    limits: int = 0  # waiting for a rate limit is no failure
    first_failed_at: float = 0
    not_before: float = 0
    is_newly_persistent: bool = False  # true after the one failure that should be logged

    @classmethod
    def for_github(cls, longest_at_limit: float = 0.5) -> "Backoff":
        """For a call that a client waits for. Even a 4xx may pass, but it costs quota, so it is repeated slowly."""
        return cls(10, longest_at_limit, 300, max_rejections=11)  # those take about eight minutes

    @property
    def is_due(self) -> bool:
        return loop_time() >= self.not_before

    @property
    def is_hopeless(self) -> bool:
        return self.failures >= self.max_failures or self.rejections >= self.max_rejections

    @property
    def failing_seconds(self) -> float:
        return loop_time() - self.first_failed_at if self.failures else 0

    def failed(self, error: Exception | None = None) -> float:
        """Count the error, and return the seconds until the next try."""
        kind = error.kind if isinstance(error, UnavailableError) else "failure"
        self.is_newly_persistent = kind != "limit" and self.failures + 1 == PERSISTENT
        if kind == "limit":
            self.limits += 1
            return self.pause(backoff_seconds(self.limits, self.longest_at_limit))
        if not self.failures:
            self.first_failed_at = loop_time()
        self.failures += 1
        if kind == "rejection":
            self.rejections += 1
            return self.pause(backoff_seconds(self.rejections, self.longest_after_rejection))
        return self.pause(backoff_seconds(self.failures, self.longest))

    async def wait(self) -> None:
        await asyncio.sleep(self.failed())

    def pause(self, seconds: float) -> float:
        self.not_before = loop_time() + seconds
        return seconds

    def worked(self) -> None:
        self.failures = self.rejections = self.limits = 0
        self.not_before = 0


async def retry(
    call: Callable[[], Awaitable[T]],
    on_failure: Callable[[Exception, Backoff], object] = lambda *_: None,
    backoff: Backoff | None = None,
    errors: type[Exception] | UnionType = Transient,
    slots: AbstractAsyncContextManager[object] | None = None,
) -> T:
    """Repeat the call while it raises one of `errors`. Each try holds one of `slots`, and the pauses do not.

    The error is raised once it is hopeless. `on_failure` hears of all others, and may raise to give up.
    """
    backoff = backoff or Backoff()
    while True:
        try:
            async with slots or nullcontext():
                return await call()
        except Exception as error:
            seconds = backoff.failed(error)
            if not isinstance(error, errors) or backoff.is_hopeless:
                raise
            on_failure(error, backoff)
        await asyncio.sleep(seconds)
