"""When to try a call to GitHub again. Even a 4xx may pass, but it costs quota, so it is repeated more slowly."""

from dataclasses import dataclass

from runferry.backoff import backoff_seconds
from runferry.event_loop import loop_time
from runferry.github.errors import LimitedError, RejectedError

LONGEST_PAUSE_SECONDS = 10
LONGEST_PAUSE_WHEN_REJECTED = 300
PERSISTENT = 3  # failures that are worth a log line; a 404 just after a create passes sooner
HOPELESS = 11  # rejections, which take about eight minutes


@dataclass(slots=True)
class Retries:
    """The failures of one call so far, and when it is due again. Waiting for a rate limit is no failure."""

    failures: int = 0
    rejections: int = 0
    not_before: float = 0  # event loop time
    is_newly_persistent: bool = False  # true after the one failure that should be logged

    @property
    def is_hopeless(self) -> bool:
        return self.rejections >= HOPELESS

    def failed(self, error: Exception) -> float:
        """Count the error, and return the seconds until the next try."""
        is_failure = not isinstance(error, LimitedError)
        self.failures += is_failure
        self.is_newly_persistent = is_failure and self.failures == PERSISTENT
        if isinstance(error, RejectedError):
            self.rejections += 1
            return self.pause(backoff_seconds(self.rejections, LONGEST_PAUSE_WHEN_REJECTED))
        return self.pause(backoff_seconds(max(self.failures, 1), LONGEST_PAUSE_SECONDS))

    def pause(self, seconds: float) -> float:
        self.not_before = loop_time() + seconds
        return seconds
