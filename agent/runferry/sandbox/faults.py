"""Faults that a test orders: errors, lost replies, delays and outages."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from runferry.sandbox.http.limits import SECONDARY, TRY_AGAIN
from runferry.sandbox.http.wire import ApiError, HttpRequest


@dataclass(frozen=True, slots=True)
class Fault:
    """What goes wrong with one request."""

    status: int | None = None  # answer with this error
    disconnect: bool = False  # or with none at all
    applied: bool = False  # whether the request takes effect first
    delay: float = 0
    retry_after: int | None = None

    def strike(self) -> None:
        if self.disconnect:
            raise ConnectionResetError("The sandbox dropped the connection")
        if self.status in (403, 429):
            headers = {} if self.retry_after is None else {"retry-after": str(self.retry_after)}
            raise ApiError(self.status, f"{SECONDARY}. {TRY_AGAIN}", headers)
        if self.status:
            raise ApiError(self.status, "Server Error" if self.status >= 500 else "Injected fault")


@dataclass(eq=False, slots=True)
class FaultRule:
    """Which requests get a fault, and how many times."""

    fault: Fault
    on: re.Pattern[str]
    times: int | None
    hits: int = 0


class Faults:
    """The rules that are in force, with a method to order each common fault."""

    def __init__(self) -> None:
        self._rules: list[FaultRule] = []
        self.choose: Callable[[HttpRequest], Fault | None] = lambda request: (
            None
        )  # asked when no rule applies

    def add(self, fault: Fault, on: str = "", times: int | None = 1) -> FaultRule:
        rule = FaultRule(fault, re.compile(on), times)
        self._rules.append(rule)
        return rule

    def fail(self, on: str = "", *, status: int = 502, times: int | None = 1) -> FaultRule:
        return self.add(Fault(status), on, times)

    def lose_reply(self, on: str = "", *, status: int | None = None, times: int | None = 1) -> FaultRule:
        """The request takes effect, and the caller gets that status or a dropped connection."""
        return self.add(Fault(status, disconnect=status is None, applied=True), on, times)

    def rate_limit(
        self, on: str = "", *, status: int = 403, retry_after: int | None = 1, times: int | None = 1
    ) -> FaultRule:
        return self.add(Fault(status, retry_after=retry_after), on, times)

    def delay(self, on: str = "", *, seconds: float, times: int | None = 1) -> FaultRule:
        return self.add(Fault(delay=seconds), on, times)

    @contextmanager
    def outage(self, on: str = "", *, status: int | None = None) -> Iterator[FaultRule]:
        rule = self.add(Fault(status, disconnect=status is None), on, None)
        try:
            yield rule
        finally:
            rule.times = 0

    def clear(self) -> None:
        self._rules = []

    def next_for(self, request: HttpRequest) -> Fault | None:
        for rule in self._rules:
            active = rule.times is None or rule.hits < rule.times
            if active and rule.on.search(f"{request.method} {request.path}"):
                rule.hits += 1
                return rule.fault
        return self.choose(request)
