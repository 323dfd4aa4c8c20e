"""What one installation has spent of GitHub's limits, and which calls it can still afford.

Less urgent calls stop early, which leaves a reserve for verdicts. Nobody knows whether checks and statuses
count against the limit on new content, so it is always counted, but obeyed only after GitHub has refused a write
for that reason.
"""

import math
import statistics
from collections import deque
from dataclasses import dataclass
from enum import Enum
from itertools import takewhile
from typing import Literal

from runferry.github.transport import NOTICE_SECONDS, Quota

Resource = Literal["core", "graphql"]
Write = Literal["creations", "updates"]

CREATIONS_PER_HOUR = 500
MAX_BORROWED = 25  # writes that may be borrowed from the reserve of new content
REMEMBER_SECONDS = 7 * 24 * 3600  # for how long a limit on new content is obeyed after a refusal
LONGEST_CALL_SECONDS = 10  # GitHub ends a call then, so the rest of a longer wait was not its work
TURN_SECONDS = 1.0  # a turn is one write of checks that are not urgent; GitHub advises one write a second
LONGEST_TURN_SECONDS = 10.0  # when the quota has no more room for log tails, jobs' verdicts still take turns
TURN_SECONDS_IF_UPDATES_COUNT = 30.0
BATCH_SIZE = 20  # from about 40 mutations, GitHub is reported to answer 502 after making the writes
SMALLEST_BATCH = 5
SMALL_BATCH_SECONDS = 600

# Of the 90 s of response time that GitHub allows in a minute, each kind of periodic call aims at this many.
POLL_SECONDS_PER_MINUTE = 45
WATCH_SECONDS_PER_MINUTE = 17
TURN_SECONDS_PER_MINUTE = 10


class Priority(Enum):
    """How urgent a call is, given as the share of each limit that may be spent before such calls stop."""

    # The shares are of calls, of response time, and of new content.
    # Response time only estimates GitHub's work, so it never holds back a verdict.
    VERDICT = 0.97, math.inf, 0.99  # a whole request's verdict
    ADMISSION = 0.95, 0.97, 0.92  # taking on a request, or refusing it
    POLL = 0.92, 0.95, 0.0
    FAILURE = 0.8, 0.92, 0.88  # a job's verdict, or a new check for a job that failed
    CHECK = 0.7, 0.88, 0.25  # this share of new content leaves room for 120 requests in the same hour
    TAIL = 0.65, 0.85, 0.2

    def __init__(self, of_calls: float, of_time: float, of_content: float) -> None:
        self.of_calls = of_calls  # the hourly quota, and the points and new content of a minute
        self.of_time = of_time  # the response time of a minute
        self.of_content = of_content  # the new content of an hour


@dataclass(frozen=True)
class Cost:
    """What one call takes from the limits."""

    resource: Resource = "core"
    creations: int = 0
    updates: int = 0

    @property
    def points(self) -> int:
        return 5 if self.creations or self.updates else 1


class Window:
    """What was spent of a limit in the last `seconds`."""

    def __init__(self, limit: int, seconds: float) -> None:
        self._limit = limit
        self._seconds = seconds
        self.spent: deque[tuple[float, float]] = deque()
        self._total = 0.0

    def spend(self, amount: float, now: float) -> None:
        self._forget(now)
        if amount:
            self.spent.append((now, amount))
            self._total += amount

    def room(self, share: float, now: float) -> float:
        self._forget(now)
        return self._limit * share - self._total

    def freed_within(self, seconds: float, now: float) -> float:
        leaving = takewhile(lambda each: each[0] < now + seconds - self._seconds, self.spent)
        return sum(amount for _, amount in leaving)

    def _forget(self, now: float) -> None:
        while self.spent and self.spent[0][0] < now - self._seconds:
            self._total -= self.spent.popleft()[1]


class ContentLimit:
    """GitHub's limit on new content, as it would apply to one kind of write."""

    def __init__(self) -> None:
        self.minute, self.hour = Window(80, 61), Window(CREATIONS_PER_HOUR, 3610)
        self.enforced_until = -math.inf
        self.paused_until = -math.inf

    def is_enforced(self, now: float) -> bool:
        return now < self.enforced_until

    def spend(self, amount: int, now: float) -> None:
        self.minute.spend(amount, now)
        self.hour.spend(amount, now)

    def room_this_hour(self, priority: Priority, now: float) -> float:
        """How many more writes of that priority fit.

        Some room is reserved for telling waiting clients why they wait. Admissions and failures may borrow from
        it, if as many old writes will be over an hour old before those clients must be told again.
        """
        if now < self.paused_until:
            return 0
        if not self.is_enforced(now):
            return math.inf
        room = self.hour.room(priority.of_content, now)
        if priority in (Priority.ADMISSION, Priority.FAILURE):
            room += min(self.hour.freed_within(NOTICE_SECONDS, now), MAX_BORROWED)
        return room

    def room(self, priority: Priority, now: float) -> float:
        this_minute = self.minute.room(priority.of_calls, now) if self.is_enforced(now) else math.inf
        return min(this_minute, self.room_this_hour(priority, now))


class Budget:
    """One installation's account of the limits. `now` is the event loop's time, which never steps."""

    def __init__(self) -> None:
        self.quotas: dict[Resource, Quota] = {}
        # If updates count as content, they share the limit with creations, so that entry counts both.
        self.content: dict[Write, ContentLimit] = {"creations": ContentLimit(), "updates": ContentLimit()}
        self._points = {"core": Window(900, 61), "graphql": Window(2000, 61)}
        self._time, self._graphql_time = Window(90, 60), Window(60, 60)
        self._burst = Window(BATCH_SIZE, 2)  # spaces out the creation of job checks
        self._response_times = {resource: deque([0.0], maxlen=15) for resource in ("core", "graphql")}
        self._paused_until: dict[Resource, float] = {}
        self._resets: dict[Resource, float] = {}
        self._turn_backoff_factor = 1.0
        self._small_batch, self._small_batch_until = BATCH_SIZE, -math.inf

    def obstacle(self, cost: Cost, priority: Priority, now: float) -> str | None:
        """The limit that such a call has to wait for, in words. None if it can be made now."""
        if now < self._paused_until.get(cost.resource, -math.inf):
            return "the end of a pause that GitHub asked for"
        quota = self._current_quota(cost.resource, now)
        if quota and _spare(quota, priority) <= 0:
            return "GitHub's hourly quota"
        if self._points[cost.resource].room(priority.of_calls, now) < cost.points:
            return "GitHub's limit on calls in a minute"
        times = (self._time, self._graphql_time) if cost.resource == "graphql" else (self._time,)
        if any(window.room(priority.of_time, now) <= 0 for window in times):
            return "GitHub's limit on response time in a minute"
        return None if self._fits_content(cost, priority, now) else "GitHub's limit on new content"

    def allows(self, cost: Cost, priority: Priority, now: float) -> bool:
        return self.obstacle(cost, priority, now) is None

    def response_seconds(self, resource: Resource) -> float:
        """How long a call has usually taken of late."""
        return statistics.median_high(self._response_times[resource])

    def spacing(self, resource: Resource, seconds_a_minute: float) -> float:
        """The time from one call to the next that keeps their response time to `seconds_a_minute`."""
        return self.response_seconds(resource) * 60 / seconds_a_minute

    def watch_seconds(self, now: float) -> float:
        """The time between two reads that look for a reason to cancel.

        It is longer while the minute is nearly used up, so that a burst of new requests does not stop the polls.
        """
        is_nearly_used_up = self._time.room(Priority.TAIL.of_time, now) <= 0
        return self.spacing("core", WATCH_SECONDS_PER_MINUTE) * (3 if is_nearly_used_up else 1)

    def turn_seconds(self, now: float) -> float:
        """The time between two writes of checks that can wait, so that they last until the quota resets."""
        if self.content["updates"].is_enforced(now):
            return TURN_SECONDS_IF_UPDATES_COUNT
        seconds = max(
            TURN_SECONDS * self._turn_backoff_factor, self.spacing("graphql", TURN_SECONDS_PER_MINUTE)
        )
        return max(seconds, min(self.seconds_per_spare_call(now), LONGEST_TURN_SECONDS))

    def seconds_per_spare_call(self, now: float) -> float:
        """How far apart GraphQL calls must be for the part of the quota that is not in reserve to last."""
        quota = self._current_quota("graphql", now)
        return (self._resets["graphql"] - now) / max(_spare(quota, Priority.TAIL), 1) if quota else 0

    def batch_size(self, now: float) -> int:
        """How many mutations one call may carry."""
        return self._small_batch if now < self._small_batch_until else BATCH_SIZE

    def shrink_batches(self, failed_size: int, now: float) -> None:
        if failed_size > SMALLEST_BATCH:
            self._small_batch = max(failed_size // 2, SMALLEST_BATCH)
            self._small_batch_until = now + SMALL_BATCH_SECONDS

    def spend(self, cost: Cost, now: float) -> None:
        self._points[cost.resource].spend(cost.points, now)
        self._burst.spend(cost.creations, now)
        self.content["creations"].spend(cost.creations, now)
        self.content["updates"].spend(cost.creations + cost.updates, now)
        if cost.updates:
            self._turn_backoff_factor = max(1.0, self._turn_backoff_factor * 0.99)

    def spend_time(self, resource: Resource, seconds: float, now: float) -> None:
        seconds = min(seconds, LONGEST_CALL_SECONDS)
        self._response_times[resource].append(seconds)
        self._time.spend(seconds, now)
        if resource == "graphql":
            self._graphql_time.spend(seconds, now)

    def learn(self, resource: Resource, quota: Quota, resets_at: float) -> None:
        self.quotas[resource] = quota
        self._resets[resource] = resets_at

    def push_back(self, cost: Cost, message: str, seconds: float, now: float) -> None:
        """Obey a refusal. One about new content stops only the kind of write that was refused."""
        if "content creation" in message or "submitted too quickly" in message:
            refused = self.content["creations" if cost.creations else "updates"]
            refused.paused_until = now + seconds
            refused.enforced_until = self.content["creations"].enforced_until = now + REMEMBER_SECONDS
        else:
            self._paused_until[cost.resource] = now + seconds
            self._turn_backoff_factor = min(self._turn_backoff_factor * 2, 32)

    def _fits_content(self, cost: Cost, priority: Priority, now: float) -> bool:
        if not cost.creations and not cost.updates:
            return True
        if cost.creations and cost.creations > self.content["creations"].room(priority, now):
            return False
        writes = self.content["updates"]
        if priority in (Priority.VERDICT, Priority.ADMISSION):
            return now >= writes.paused_until
        is_spaced = cost.creations <= max(0, self._burst.room(1, now))
        return is_spaced and cost.creations + cost.updates <= writes.room(priority, now)

    def _current_quota(self, resource: Resource, now: float) -> Quota | None:
        return self.quotas[resource] if now < self._resets.get(resource, -math.inf) else None


def _spare(quota: Quota, priority: Priority) -> float:
    """The calls left for that priority. Verdicts may use the whole hourly quota, so shares count from theirs."""
    return quota.remaining - quota.limit * (Priority.VERDICT.of_calls - priority.of_calls)
