"""Passes each log line on once and in order, whether it came from storage or from a tail in the reply.

A job's lines and verdict wait until those of the jobs that it needs have been shown.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from runferry.client.output.out import OutFolder
from runferry.client.output.view import View
from runferry.model.protocol.reply import JobReport, Reply, Tail
from runferry.results.tail import coloured, printable

STALLED_SECONDS = 2  # an unfinished line that stays the same for this long is worth showing
STALL_SPACING_SECONDS = 60


@dataclass
class _Unfinished:
    """The last line of a running job's log, while it has no end."""

    text: str = ""
    due_at: float = math.inf
    shown_at: float = -math.inf  # of this line or an earlier one


class Relay:
    """Merges the two sources of log lines into one stream for each job."""

    def __init__(
        self, view: View, out: OutFolder | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._view = view
        self._out = out
        self._clock = clock
        self._tails: dict[str, Tail] = {}
        self._jobs: dict[str, JobReport] = {}
        self._shown: dict[str, int] = defaultdict(int)
        self._unfinished: dict[str, _Unfinished] = defaultdict(_Unfinished)
        self._ended: set[str] = set()
        self._awaited: dict[str, set[str]] = {}  # by key: the slugs of the jobs whose end is not yet shown
        self.from_storage = False  # storage will bring every line, so a tail need not skip any
        self.skipped = False

    def take_reply(self, reply: Reply) -> None:
        self._tails = reply.tails
        self._jobs |= {job.slug: job for job in reply.jobs}
        self._awaited = {}  # a crowded reply leaves jobs out, and nothing waits for those
        for job in reply.jobs:
            if job.slug not in self._ended:
                self._awaited.setdefault(job.key, set()).add(job.slug)
        self._view.update(reply)
        self.catch_up()

    def no_more_replies(self) -> None:
        """Stop waiting for the jobs that have not ended, since no word of their end will come."""
        for slugs in self._awaited.values():
            slugs -= {slug for slug in slugs if not self._jobs[slug].done}
        self.catch_up()

    def must_wait(self, slug: str) -> bool:
        job = self._jobs.get(slug)
        return job is not None and any(self._awaited.get(key) for key in job.needs)

    def take_lines(self, slug: str, first_line: int, lines: Sequence[str]) -> None:
        job = self._jobs.get(slug) or JobReport(name=slug, slug=slug)
        missing = first_line - self._shown[slug]
        new = list(lines[max(0, -missing) :])
        if missing > 0:
            self.skipped = True
            new.insert(0, f"[runferry: {_span(self._shown[slug] + 1, first_line)} skipped]")
        if new:
            self._shown[slug] = first_line + len(lines)
            self._view.log(job, new)
            if self._out:
                self._out.append_log(slug, printable("\n".join(new)).split("\n"))

    def catch_up(self) -> None:
        """Show what the last reply adds, and end the jobs whose logs are through."""
        left = list(self._jobs.values())
        while left:  # a job may come before one that it needs
            held = []
            for job in left:
                if job.phase != "waiting" and self.must_wait(job.slug):
                    held.append(job)
                else:
                    self._show(job)
            left = held if len(held) < len(left) else []

    def _show(self, job: JobReport) -> None:
        slug, tail = job.slug, self._tails.get(job.slug)
        if not job.done:
            self._view.job_moved(job)
        if tail and (tail.first_line <= self._shown[slug] or not self.from_storage):
            *lines, unfinished = coloured(tail.text).split("\n")
            plain = printable(unfinished)
            self.take_lines(slug, tail.first_line, [*lines, unfinished] if job.done and plain else lines)
            if not job.done and self._shown[slug] == tail.first_line + len(lines):
                self._mention_stall(job, plain.strip())
        more_to_come = self.from_storage and self._shown[slug] < job.log_lines
        if job.done and slug not in self._ended and not more_to_come:
            self.take_lines(slug, job.log_lines, [])
            self._ended.add(slug)
            self._awaited.get(job.key, set()).discard(slug)
            self._view.job_ended(job)

    def _mention_stall(self, job: JobReport, text: str) -> None:
        """An unfinished line may name the test that hangs. It is shown again as a whole line when it ends."""
        line, now = self._unfinished[job.slug], self._clock()
        if text != line.text:
            line.text, line.due_at = text, max(now + STALLED_SECONDS, line.shown_at + STALL_SPACING_SECONDS)
        elif text and now >= line.due_at:
            line.due_at, line.shown_at = math.inf, now
            self._view.say(f"{job.name}: still at: {text}")


def _span(first: int, last: int) -> str:
    return f"line {first:,}" if first == last else f"lines {first:,} to {last:,}"
