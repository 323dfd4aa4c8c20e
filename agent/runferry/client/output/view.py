"""What the client shows, and its plainest form: one line for each thing that happens."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from runferry.model.protocol.reply import JobReport, Reply
from runferry.results.markdown import one_line
from runferry.results.tail import printable, readable
from runferry.results.wording import duration, with_error

PASSING = ("success", "skipped")


class View:
    """Prints plain lines. The views for a terminal and for a workflow's log build on it."""

    def __init__(self) -> None:
        self._said: dict[str, str] = {}

    def say(self, message: str) -> None:
        self.write(f"runferry: {one_line(message, 4000)}")

    def fail(self, message: str) -> None:
        print(f"runferry: {clean(message)}", file=sys.stderr, flush=True)

    def log(self, job: JobReport, lines: Sequence[str]) -> None:
        """The lines may hold colour, which a file or a pipe does not want."""
        name = one_line(job.name, 100)
        self.write(printable("\n".join(f"{name} | {line}" for line in lines)))

    def update(self, reply: Reply) -> None:
        """Take the latest state of all jobs, which may be ahead of their logs."""

    def job_moved(self, job: JobReport) -> None:
        """Announce how far a job has come, if that is news. `job_ended` announces its end, after the log."""
        words = progress(job)
        if words and self._said.get(job.slug) != words:
            self._said[job.slug] = words
            self.say(f"{job.name}: {words}")

    def job_ended(self, job: JobReport) -> None:
        self.say(f"{job.name}: {verdict(job)}")
        self.explain(job)

    def explain(self, job: JobReport) -> None:
        for line in explanation(job):
            self.say(f"{job.name}: {line}")

    def close(self) -> None:
        """No more logs will come."""

    def write(self, text: str) -> None:
        with suppress(OSError):  # `| head` or a closed terminal must not abandon a running request
            print(text, flush=True)


def clean(text: str) -> str:
    return readable(text.encode(errors="replace"))


def progress(job: JobReport) -> str:
    """How far a job has come, in words. Empty for the phases that pass in a moment."""
    if job.phase in ("submitting", "ending") or (job.phase == "waiting" and not job.waiting_for):
        return ""
    place = f" on {job.target} as {job.native_id}" if job.native_id and job.phase != "waiting" else ""
    again = f", attempt {job.attempts}" if job.attempts > 1 else ""
    why = f": {job.waiting_for}" if job.waiting_for else ""
    return f"{job.phase}{place}{again}{why}"


def verdict(job: JobReport) -> str:
    words = (job.conclusion or job.phase).replace("_", " ")
    took = f" after {duration(job.run_seconds)}" if job.attempts else ""
    if job.cause == "queue_timeout":
        took = f" after waiting {duration(job.queued_seconds)}"
    reason = f": {with_error(job.reason, job.error)}" if job.reason else ""
    tests = f" ({job.tests.passed:,} of {job.tests.total:,} tests passed)" if job.tests else ""
    return f"{words}{took}{reason}{tests}"


def explanation(job: JobReport) -> Iterator[str]:
    if job.conclusion not in PASSING:
        yield from filter(str.strip, job.details.splitlines())
    for case in job.failures:
        yield f"FAILED {case.name}: {case.message}".removesuffix(": ")
    yield from job.notes
