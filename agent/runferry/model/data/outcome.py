"""How a job or a request ended."""

from typing import Literal

from pydantic import JsonValue

from runferry.model.common.base import Value

Conclusion = Literal["success", "failure", "cancelled", "timed_out", "skipped"]
Cause = Literal["job", "cluster", "lost", "queue_timeout"]


class Outcome(Value):
    """The verdict on an attempt, a job or a request, with its cause."""

    conclusion: Conclusion
    cause: Cause | None = None  # None for success, skipped, and cancels that someone asked for
    reason: str = ""  # one line in plain words
    state: str | None = None  # the scheduler's own word
    exitcode: int | None = None
    details: str = ""  # plain text, cause first: container states, events, each node's error


class TestCounts(Value):
    """How many tests ended in each way."""

    total: int = 0
    passed: int = 0
    failed: int = 0
    errors: int = 0
    skipped: int = 0


class FailureHistory(Value):
    """What the default branch's history says of a failure. See model/rules/flakiness.py."""

    kind: Literal["new", "also_failing", "flaky"]
    branch: str
    is_compared: bool = True  # False for one that is new only because the branch has no result for it
    since: str = ""  # for `also_failing`: the first commit of its failures in a row
    flakes: int = 0  # for `flaky`: in how many runs it failed on code that also passed
    runs: int = 0  # of how many


class TestCase(Value):
    """One test that a check lists: a failed, flaky or slow one."""

    name: str
    message: str = ""
    details: str = ""
    file: str | None = None  # set only where it is a path in the repository
    line: int | None = None
    seconds: float | None = None
    history: FailureHistory | None = None


class TestReport(Value):
    """What a job's test reports say. The counts cover every test, but the lists are cut to what a check can show."""

    counts: TestCounts = TestCounts()
    failures: tuple[TestCase, ...] = ()
    flaky: tuple[TestCase, ...] = ()
    slowest: tuple[TestCase, ...] = ()


class Measurement(Value):
    """One gated metric of a job, beside its baseline."""

    tag: str
    better: Literal["higher", "lower"]
    baseline: float | None
    value: float | None  # None where it is missing or not finite
    problem: str | None = None  # why the gate failed
    trend: tuple[float, ...] = ()  # earlier runs, oldest first


class Findings(Value):
    """What was read from a job's files and log after it ended."""

    tests: TestReport | None = None
    measurements: tuple[Measurement, ...] = ()
    new_baseline: dict[str, JsonValue] | None = None
    error: str = ""  # one line: the error that ended the job, with its rank
    failed_command: str = ""  # the line of `run` that failed
    first_error: str = ""  # the log lines around that error
    error_place: tuple[str, int] | None = None  # its file and line in the repository
    artifacts: dict[str, int] = {}  # path -> bytes, of the files that were collected
    outputs: dict[str, str] = {}
    refused_outputs: tuple[str, ...] = ()  # the names of those that held a secret
    summary: str = ""  # the job's own Markdown, from $GITHUB_STEP_SUMMARY
    image_id: str | None = None  # what the name of its image stood for, if the job found that out
    workspace: str | None = None  # its folder, in its target's words, if that outlasts the job
    why_no_workspace: str | None = None
    holds_own_path: bool = False  # its artifacts name a job's folder, as a CMake build does
    used_shared: bool = False  # RUNFERRY_SHARED was not empty when it ended
    handover_problem: str | None = None  # why jobs that need its artifacts or outputs cannot have them all
    kept_on: str | None = None  # the target whose jobs download its artifacts without the daemon's copy
    is_copy_due: bool = False  # the daemon has still to fetch the artifacts, and to fill in `artifacts`
    unpublished: str | None = None  # why a file that `publish` names was not collected
    notes: tuple[str, ...] = ()  # caps that were hit, links that were not followed
    history: FailureHistory | None = None  # for a job that failed by its own fault
    problem: str | None = None  # why the job fails, whatever the scheduler said
