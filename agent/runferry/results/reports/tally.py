"""Counts test cases as they stream past, and keeps only the few that a check can show."""

import heapq
from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

from runferry.model.data.outcome import TestCounts

Status = Literal["passed", "skipped", "failed", "errors"]
STATUSES: tuple[Status, ...] = ("passed", "skipped", "failed", "errors")  # the later one wins
BAD = ("failed", "errors")

MAX_FAILURES = 100
MAX_FLAKY = 20
MAX_SLOWEST = 10
MAX_CASES = 1_000_000  # in one file
TEXT_CHARS = 8000  # kept of each end of a failure's text


class ReportError(Exception):
    """A file cannot be trusted to tell how its tests went. The message says why, without naming the file."""


class NotAReportError(ReportError):
    """Nothing in the file comes from a test runner."""


@dataclass(slots=True)
class Case:
    """One test, as a report gives it."""

    name: str
    status: Status = "passed"
    message: str = ""
    details: str = ""
    output: str = ""  # what it printed, which stands in for missing details
    file: str | None = None  # as the report gives it
    line: int | None = None
    seconds: float = 0
    flaky: bool = False


def worse(one: Status, other: Status) -> Status:
    return max(one, other, key=STATUSES.index)


def both_ends(text: str) -> str:
    return text if len(text) <= 2 * TEXT_CHARS else f"{text[:TEXT_CHARS]}\n…\n{text[-TEXT_CHARS:]}"


class Tally:
    """The counts of all cases so far, with the first failures, the first flaky tests and the slowest."""

    def __init__(self) -> None:
        self.statuses: Counter[Status] = Counter()
        self.failures: list[Case] = []
        self.flaky: list[Case] = []
        self._slowest: list[tuple[float, str]] = []
        self._seen: dict[int, Status] = {}  # by a hash of the name, which is far smaller than the name

    @property
    def counts(self) -> TestCounts:
        return TestCounts(total=self.statuses.total(), **{name: self.statuses[name] for name in STATUSES})

    @property
    def bad(self) -> int:
        return self.statuses["failed"] + self.statuses["errors"]

    @property
    def slowest(self) -> list[Case]:
        return [Case(name, seconds=seconds) for seconds, name in sorted(self._slowest, reverse=True)]

    def add(self, case: Case) -> None:
        self.statuses[case.status] += 1
        self.show(case)

    def show(self, case: Case) -> None:
        """List a case without counting it."""
        if case.status in BAD and len(self.failures) < MAX_FAILURES:
            self.failures.append(case)
        if case.flaky and case.status == "passed" and len(self.flaky) < MAX_FLAKY:
            self.flaky.append(case)
        if case.seconds >= 0.01:
            push = heapq.heappush if len(self._slowest) < MAX_SLOWEST else heapq.heappushpop
            push(self._slowest, (case.seconds, case.name))

    def begin_run(self) -> None:
        """From here on, a name that was seen before is another test: another node's, say."""
        self._seen.clear()

    def earlier(self, name: str) -> Status | None:
        return self._seen.get(hash(name))

    def settle(self, case: Case) -> None:
        """Add a case in the place of this run's earlier one of the same name."""
        if earlier := self.earlier(case.name):
            self.statuses[earlier] -= 1
            case = self._take_over(case, earlier)
        elif len(self._seen) >= MAX_CASES:
            raise ReportError(f"it holds more than {MAX_CASES:,} tests")
        self._seen[hash(case.name)] = case.status
        self.add(case)

    def _take_over(self, case: Case, earlier: Status) -> Case:
        """The first failure's text is kept: it is the cause, where a teardown's error is a consequence."""
        self._slowest = sorted(entry for entry in self._slowest if entry[1] != case.name)
        shown = self.failures if earlier in BAD else self.flaky
        for index in reversed(range(len(shown))):
            if shown[index].name == case.name:
                first = shown.pop(index)
                if earlier in BAD:
                    return replace(first, status=case.status, flaky=case.flaky)
                break
        return case
