"""How often a client may read its summary check.

GITHUB_TOKEN's hourly quota is shared by all of a repository's workflows, and clients cannot see each other.
They can all see how much is used, though. So each reads only while the total is under a line that rises
through the hour and ends below half. An unchanged check costs nothing, so a quiet job keeps the fast pace.
"""

from dataclasses import dataclass

from runferry.github.transport import Quota

HOUR = 3600
AT_ONCE = 0.10  # of the quota may be spent when the hour begins,
OVER_THE_HOUR = 0.34  # and this much more as it goes by
RESERVE = 0.20  # with less than this left, nothing is spent on logs
PAUSE_IN_CALLS = 16  # ten clients then take 67 s of response time a minute, of the 90 that GitHub allows
LONGEST_PAUSE = 8
LONGEST_SILENCE = 300  # where other workflows alone keep the total above the line


@dataclass(frozen=True)
class Pace:
    """Seconds between reads, when the quota allows."""

    early: float = 1  # of statuses and check, in a request's first seconds
    late: float = 2  # ten clients then make 600 calls a minute, of the 900 that GitHub allows
    with_storage: float = 15  # of the check, while the log comes from storage

    def between_polls(self, age: float, limits_hit: int, response_seconds: float) -> float:
        """The seconds until the next poll.

        A client that has hit a rate limit is one of many, so it slows down for good.
        """
        late = max(self.late, min(PAUSE_IN_CALLS * response_seconds, LONGEST_PAUSE))
        return (self.early if age < 15 else late) * (1 + min(limits_hit, 7))

    def may_read(self, quota: Quota | None, now: float, waited: float) -> bool:
        if quota is None or now >= quota.reset:
            return True
        if quota.remaining < quota.limit * RESERVE:
            return False
        gone = max(0, 1 - (quota.reset - now) / HOUR)
        line = quota.limit * (AT_ONCE + OVER_THE_HOUR * gone)
        head_start = min(waited / 10, 15)  # so that the client that waited longest goes first
        return quota.limit - quota.remaining < line + head_start or waited >= LONGEST_SILENCE
