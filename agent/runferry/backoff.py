"""Pauses that grow while something keeps failing. Every retry in runferry takes its pause from here."""

import asyncio
from dataclasses import dataclass

from runferry.event_loop import loop_time

LONGEST_SECONDS = 30


def backoff_seconds(failures: int, longest: float = LONGEST_SECONDS) -> float:
    """Half a second after the first failure, and twice as long after each further one."""
    return min(0.5 * 2.0 ** min(failures - 1, 20), longest)


@dataclass(slots=True)
class Backoff:
    """A run of failures of one thing, and when it may be tried again. Times are the event loop's."""

    longest: float = LONGEST_SECONDS
    failures: int = 0
    first_failed_at: float = 0
    not_before: float = 0

    @property
    def is_due(self) -> bool:
        return loop_time() >= self.not_before

    @property
    def failing_seconds(self) -> float:
        return loop_time() - self.first_failed_at if self.failures else 0

    def failed(self) -> float:
        """Count a failure, and return the seconds until the next try."""
        if not self.failures:
            self.first_failed_at = loop_time()
        self.failures += 1
        seconds = backoff_seconds(self.failures, self.longest)
        self.not_before = loop_time() + seconds
        return seconds

    async def wait(self) -> None:
        """Count a failure, and sleep until the next try."""
        await asyncio.sleep(self.failed())

    def worked(self) -> None:
        self.failures, self.not_before = 0, 0
