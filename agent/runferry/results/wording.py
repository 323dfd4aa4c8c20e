"""Figures and states in plain words, the same in every check and result file."""

import re
from collections import Counter
from collections.abc import Iterable

from runferry.model.data.outcome import TestCounts, TestReport
from runferry.model.data.state import Job
from runferry.model.rules.flakiness import rank
from runferry.model.rules.usage import gpu_seconds
from runferry.results.markdown import one_line

LAST_OUTPUT = "Last output: "  # stands for the error where none is sure
_PLACE_ONLY = re.compile(r"\S+:\d+|unknown file")  # as GoogleTest's messages begin
_STANDINGS = {  # the worst first
    "failure": ("❌", "failed"),
    "timed_out": ("⏱️", "timed out"),
    "cancelled": ("🚫", "cancelled"),
    "running": ("🏃", "running"),
    "queued": ("⏳", "queued"),
    "waiting": ("⏳", "waiting"),
    "success": ("✅", "passed"),
    "skipped": ("⏭️", "skipped"),
}
_PHASES = {"submitting": "queued", "ending": "running", "done": "running"}


def standing(job: Job) -> str:
    """Its conclusion, or how far it has come."""
    return job.outcome.conclusion if job.outcome else _PHASES.get(job.phase, job.phase)


def severity(job: Job) -> tuple[bool, int, int]:
    """A sort key that puts failures first, and of those the new ones."""
    return not is_red(job), rank(job.findings.history), list(_STANDINGS).index(standing(job))


def is_red(job: Job) -> bool:
    """Also with `continue-on-error`, where the failure does not count against the request."""
    return standing(job) in ("failure", "timed_out")


def icon(job: Job) -> str:
    return _STANDINGS[standing(job)][0]


def verb(job: Job) -> str:
    return _STANDINGS[standing(job)][1]


def tally(jobs: Iterable[Job]) -> str:
    """Such as "1 failed, 3 passed"."""
    counts = Counter(verb(job) for job in sorted(jobs, key=severity))
    return ", ".join(f"{count:,} {word}" for word, count in counts.items())


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def test_tally(counts: TestCounts) -> str:
    """Such as "1 failed, 2 errors, 30 passed"."""
    parts = [
        (counts.failed, f"{counts.failed:,} failed"),
        (counts.errors, plural(counts.errors, "error")),
        (True, f"{counts.passed:,} passed"),
        (counts.skipped, f"{counts.skipped:,} skipped"),
    ]
    return ", ".join(words for shown, words in parts if shown)


def failed_tests(report: TestReport) -> str:
    """Such as "2 of 30 tests failed: test_a and 1 more". Empty if none did."""
    bad = report.counts.failed + report.counts.errors
    first = f": {one_line(report.failures[0].name, 150)}" if report.failures else ""
    more = f" and {bad - 1:,} more" if first and bad > 1 else ""
    return f"{bad:,} of {plural(report.counts.total, 'test')} failed{first}{more}" if bad else ""


def test_error(report: TestReport) -> str:
    """As `failed_tests`, with the first line of the first one's message. The further lines may be a diff."""
    lines = report.failures[0].message.strip().split("\n") if report.failures else []
    start = next((index for index, line in enumerate(lines) if not _PLACE_ONLY.fullmatch(line)), 0)
    end = start + 1 + (bool(lines) and lines[start].endswith(":"))
    message = one_line(" ".join(lines[start:end]), 150)
    return ": ".join(filter(None, [failed_tests(report), message]))


def with_error(reason: str, error: str) -> str:
    """Why a job ended, in one line. A bare exit code is left out beside an error, to which it adds nothing."""
    if error in reason:
        return reason
    if reason in error:
        return error
    if LAST_OUTPUT in error or "exited with code" not in reason.lower():
        return f"{reason}. {error}"
    is_bare = re.fullmatch(r"(Exited|Container \S+ of pod \S+ exited) with code \d+", reason)
    return error if is_bare else f"{error} ({reason})"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def saved_gpu_hours(job: Job) -> float:
    """For a job that took an earlier pass: the GPU-hours of the run that passed."""
    return (job.demand.gpus or 0) * job.reused_from.run_seconds / 3600 if job.reused_from else 0


def gpu_hours(job: Job, now: float) -> float | None:
    """None where the job's GPUs cannot be counted."""
    return None if job.demand.gpus is None else gpu_seconds(job, now) / 3600
