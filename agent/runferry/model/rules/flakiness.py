"""Whether a failure is new, also on the default branch, or flaky. Pure decisions over a job's results there."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from runferry.model.common.base import Value
from runferry.model.data.outcome import FailureHistory, Findings
from runferry.model.rules.pass_keys import digest

JOB = ""  # stands for the job as a whole, where a test's name is expected
MAX_NAME = 300
_KINDS = ("new", "flaky", "also_failing")  # in the order in which failures are shown


class JobResult(Value):
    """One verdict of a job. Tests that passed are only counted, which keeps it small."""

    repository: str
    file: str  # the run file
    job: str
    run: int = 0  # the workflow run's id, which orders results
    code: str = ""  # equal for runs of the same code
    gpu_seconds: float = 0
    failed: dict[str, str] = {}  # JOB and the failed tests, each with the commit since which it has failed
    retried: tuple[str, ...] = ()  # those that failed and then passed within this run
    tests: int = 0  # how many ran; 0 also if not all that failed are named


def short_name(test: str) -> str:
    """A test's name as the history has it: never JOB, and not long."""
    name = test.encode(errors="replace").decode() or "?"
    return name if len(name) <= MAX_NAME else f"{name[: MAX_NAME - 10]}… {digest(name)[:8]}"


class PastResults:
    """The results of one job, oldest first."""

    def __init__(self, results: Sequence[JobResult]) -> None:
        self._results = results
        self._by_code: defaultdict[str, list[JobResult]] = defaultdict(list)
        for result in results:
            self._by_code[result.code].append(result)

    def latest(self, name: str) -> JobResult | None:
        """The last result that tells how it went. A job that crashed before its tests says nothing of them."""
        telling = (
            each
            for each in reversed(self._results)
            if name in each.failed or JOB not in each.failed or each.tests
        )
        return next(telling, None)

    def is_flake(self, name: str, result: JobResult) -> bool:
        """Whether it failed in this result, on code on which it has also passed."""
        if name not in result.failed:
            return name in result.retried
        # A run with fewer tests may have stopped before it reached this one.
        return any(
            name not in other.failed and (JOB not in other.failed or 0 < result.tests <= other.tests)
            for other in self._by_code.get(result.code, ())
        )

    def flakes(self) -> Iterator[tuple[str, JobResult]]:
        for result in self._results:
            yield from (
                (name, result) for name in (*result.failed, *result.retried) if self.is_flake(name, result)
            )

    def history_of(self, name: str, now: JobResult, branch: str) -> FailureHistory:
        """For a failure in `now`, which is not among the results. A test that now always fails is not flaky."""
        latest = self.latest(name)
        if latest and name in latest.failed and not self.is_flake(name, latest):
            return FailureHistory(kind="also_failing", branch=branch, since=latest.failed[name])
        counted = [*self._results, now] if self.is_flake(name, now) else self._results
        if flakes := sum(self.is_flake(name, each) for each in counted):
            return FailureHistory(kind="flaky", branch=branch, flakes=flakes, runs=len(counted))
        return FailureHistory(kind="new", branch=branch, is_compared=latest is not None)


def rank(history: FailureHistory | None) -> int:
    """A sort key that puts new failures first."""
    return _KINDS.index(history.kind) if history else len(_KINDS)


def with_histories(findings: Findings, past: PastResults, now: JobResult, branch: str) -> Findings:
    """A job whose tests failed gets the history of the first, so that a known failure never hides a new one."""
    report = findings.tests
    if not (report and report.failures):
        return findings.model_copy(update={"history": past.history_of(JOB, now, branch)})
    cases = [
        case.model_copy(update={"history": past.history_of(short_name(case.name), now, branch)})
        for case in report.failures
    ]
    cases.sort(key=lambda case: rank(case.history))
    history = cases[0].history
    if not now.tests and rank(history):  # those that the report does not list may be new
        history = None
    report = report.model_copy(update={"failures": tuple(cases)})
    return findings.model_copy(update={"tests": report, "history": history})
