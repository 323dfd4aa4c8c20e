"""GitHub's rate limits: the hourly quota, the secondary limits, and content creation."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from runferry.sandbox.http.wire import ApiError
from runferry.sandbox.world import ApiCaller, World

MINUTE, HOUR = 60, 3600
READ_POINTS, WRITE_POINTS = 1, 5
SECONDARY = "You have exceeded a secondary rate limit"
TRY_AGAIN = "Please wait a few minutes before you try again."


class QuotaExceededError(ApiError):
    """The hourly quota is used up. GraphQL reports this in a reply of status 200."""


@dataclass(slots=True)
class HourlyQuota:
    """One caller's hourly quota."""

    limit: int = 0
    used: int = 0
    reset: int = 0

    @property
    def remaining(self) -> int:
        return max(0, self.limit - self.used)

    def figures(self) -> dict[str, int]:
        return {"limit": self.limit, "remaining": self.remaining, "used": self.used, "reset": self.reset}


@dataclass(slots=True)
class LimitWindow:
    """What was spent in the last so many seconds."""

    seconds: float
    spent: deque[tuple[float, float]] = field(default_factory=deque)
    total: float = 0

    def wait(self, now: float, cost: float, limit: float) -> float:
        """How long until the cost would fit."""
        while self.spent and self.spent[0][0] + self.seconds <= now:
            self.total -= self.spent.popleft()[1]
        excess = self.total + cost - limit
        if excess <= 0:
            return 0
        for time, earlier_cost in self.spent:
            excess -= earlier_cost
            if excess <= 0:
                return time + self.seconds - now
        return self.seconds

    def spend(self, now: float, cost: float) -> None:
        self.spent.append((now, cost))
        self.total += cost


class Limits:
    """What each caller has spent, and the refusals that follow."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._quotas: defaultdict[tuple[str, str], HourlyQuota] = defaultdict(HourlyQuota)
        self._windows: dict[tuple[str, str], LimitWindow] = {}
        self._in_flight: defaultdict[str, int] = defaultdict(int)
        self.refusals = 0

    def quota(self, caller: ApiCaller, resource: str = "core") -> HourlyQuota:
        options, now = self._world.options, self._world.now()
        quota = self._quotas[caller.budget, resource]
        if now >= quota.reset:
            quota.used, quota.reset = 0, int(now) + HOUR
        quota.limit = {
            "workflow": options.workflow_requests_per_hour,
            "anonymous": options.anonymous_requests_per_hour,
        }.get(caller.kind, options.requests_per_hour)
        return quota

    def headers(self, caller: ApiCaller, resource: str) -> dict[str, str]:
        figures = self.quota(caller, resource).figures() | {"resource": resource}
        return {f"x-ratelimit-{name}": str(value) for name, value in figures.items()}

    def check_quota(self, caller: ApiCaller, resource: str) -> None:
        if self.quota(caller, resource).remaining == 0:
            self.refusals += 1
            message = f"API rate limit exceeded for {caller.budget}."
            raise QuotaExceededError(self._world.options.limit_status, message)

    def spend_points(self, caller: ApiCaller, resource: str, *, write: bool, operations: int = 1) -> None:
        options = self._world.options
        points = WRITE_POINTS if write else READ_POINTS
        cpu = max(
            operations * options.cpu_seconds_per_operation, options.latency_seconds * options.latency_is_cpu
        )
        costs = [("cpu", MINUTE, cpu, options.cpu_seconds_per_minute)]
        if resource == "graphql":
            costs.append(("graphql points", MINUTE, points, options.graphql_points_per_minute))
            costs.append(("graphql cpu", MINUTE, cpu, options.graphql_cpu_seconds_per_minute))
        else:
            costs.append(("points", MINUTE, points, options.rest_points_per_minute))
        self._spend(caller, costs, f"{SECONDARY}. {TRY_AGAIN}")

    def spend_content(self, caller: ApiCaller, kind: str) -> None:
        """`kind` is `content`, `check` (a new check or deployment status) or `update`."""
        options = self._world.options
        counts = kind == "content" or (kind == "check" and options.checks_are_content)
        if counts or options.every_write_is_content:
            costs = [
                ("content a minute", MINUTE, 1.0, float(options.content_per_minute)),
                ("content an hour", HOUR, 1.0, float(options.content_per_hour)),
            ]
            blocked = "and have been temporarily blocked from content creation"
            self._spend(caller, costs, f"{SECONDARY} {blocked}. Please retry your request again later.")

    @contextmanager
    def in_flight(self, caller: ApiCaller) -> Iterator[None]:
        if self._in_flight[caller.budget] >= self._world.options.concurrent_requests:
            raise self._refusal(f"{SECONDARY}. {TRY_AGAIN}", MINUTE)
        self._in_flight[caller.budget] += 1
        try:
            yield
        finally:
            self._in_flight[caller.budget] -= 1

    def _spend(self, caller: ApiCaller, costs: list[tuple[str, int, float, float]], message: str) -> None:
        """Spends in all of the windows or in none. A cost is: window, its seconds, amount, limit."""
        now = self._world.now()
        charges = [
            (self._windows.setdefault((caller.budget, name), LimitWindow(seconds)), cost, limit)
            for name, seconds, cost, limit in costs
        ]
        wait = max(window.wait(now, cost, limit) for window, cost, limit in charges)
        if wait > 0:
            raise self._refusal(message, wait)
        for window, cost, _ in charges:
            window.spend(now, cost)

    def _refusal(self, message: str, wait: float) -> ApiError:
        self.refusals += 1
        options = self._world.options
        headers = {"retry-after": str(math.ceil(wait))} if options.send_retry_after else {}
        return ApiError(options.limit_status, message, headers)
