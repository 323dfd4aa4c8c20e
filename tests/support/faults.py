"""Faults that a test orders from the sandbox: errors, lost replies, delays and outages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from runferry.sandbox.faults import Fault, Faults
from runferry.sandbox.http.wire import HttpRequest


@dataclass(eq=False, slots=True)
class FaultRule:
    """Which requests get a fault, and how many times."""

    fault: Fault
    on: re.Pattern[str]
    times: int | None
    hits: int = 0


class OrderedFaults(Faults):
    """The rules that are in force, with a method to order each common fault."""

    def __init__(self) -> None:
        self._rules: list[FaultRule] = []
        super().__init__()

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
        return super().next_for(request)
