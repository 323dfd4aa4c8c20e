"""A check that has to be written, and what it should show, given the record."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import BaseModel

from runferry.backoff import Backoff
from runferry.daemon.followup import holds_verdict
from runferry.github.checks import CheckWrite
from runferry.model.data.state import Check, Job, Request
from runferry.model.protocol.reply import Tail, encode_reply, page_name
from runferry.model.rules import progress
from runferry.results import markdown
from runferry.results.check_text import CheckOutput, job_output, summary_output
from runferry.results.tail import readable
from runferry.results.wording import is_red
from runferry.store.spool import Spool

LIVE_TAIL_BYTES = 16_000
FINAL_TAIL_BYTES = 60_000
REPLY_TAIL_BYTES = 200_000  # shared between jobs, before compression
REPLY_TAILS = 100
REJECTIONS_TO_DROP_ANNOTATIONS = 2
REJECTIONS_TO_DROP_DETAILS = 4
PLAIN = {str, int, float, bool, type(None)}
NO_DETAILS = "The details could not be shown here. The daemon's log says why."


@dataclass(eq=False)
class PendingCheck:
    """A check that GitHub may be behind on: a job's, a further page of the reply, or else the summary."""

    request: Request
    job: Job | None = None
    page: int = 0
    text: str = ""  # of a page
    backoff: Backoff = field(default_factory=Backoff.for_github)
    rejections: int = 0  # how often its content was rejected, or could not be rendered
    misses: int = 0  # how often a create that was never answered has been looked for in vain

    @property
    def external_id(self) -> str:
        part = self.job.id if self.job else f"page-{self.page}" if self.page else None
        return f"{self.request.id}/{part}" if part else self.request.id

    @property
    def row(self) -> Request | Job:
        return self.job or self.request

    @property
    def check(self) -> Check:
        return self.request.pages[self.page - 2] if self.page else self.row.check

    @property
    def name(self) -> str:
        summary = self.request.check_name
        if self.job:
            return markdown.one_line(f"{summary.replace(': ', ' / ', 1)} / {self.job.spec.name}", 250)
        return page_name(summary, self.page) if self.page else summary

    @property
    def is_final(self) -> bool:
        if self.job:
            return self.job.phase == "done"
        return self.request.outcome is not None and (self.check.closed or not holds_verdict(self.request))

    def snapshot(self) -> "PendingCheck":
        """A copy that a thread can render while the loops go on changing the record.

        The copy of a job's check holds only that job, since a request can have thousands. A failed job's also
        refers to the others, of which it reads only the specs, and those are never changed in place.
        """
        jobs = [self.job] if self.job else self.request.jobs
        request = _copied(self.request.model_copy(update={"jobs": jobs}))
        if self.job and is_red(self.job):
            request.jobs += [job for job in self.request.jobs if job is not self.job]
        return replace(self, request=request, job=request.jobs[0] if self.job else None)


def checks_of(request: Request) -> list[PendingCheck]:
    """The summary and each job's check."""
    return [PendingCheck(request), *(PendingCheck(request, job) for job in request.jobs)]


@dataclass(frozen=True)
class Rendered:
    """A check's content. A summary whose reply is too long for it also has the text of further pages."""

    write: CheckWrite
    further_pages: tuple[str, ...] = ()


def render(pending: PendingCheck, spool: Spool, now: float) -> Rendered:
    """It reads log tails from disk, so call it in a thread, with a snapshot."""
    request, job, origin, final = pending.request, pending.job, pending.request.origin, pending.is_final
    write = CheckWrite(
        origin.repository, origin.head_sha, pending.name, pending.external_id, CheckOutput("", ""),
        pending.check.node_id, details_url=origin.run_url, completed_at=pending.row.ended_at,
    )  # fmt: skip
    if final and pending.row.outcome:
        write = replace(write, conclusion=pending.row.outcome.conclusion)
    bare = CheckOutput(write.conclusion or "In progress", NO_DETAILS)
    is_bare = pending.rejections >= REJECTIONS_TO_DROP_DETAILS
    if job:
        tail_bytes = FINAL_TAIL_BYTES if final else LIVE_TAIL_BYTES
        output = bare if is_bare else job_output(request, job, _tail(spool, job, tail_bytes).text, now)
        if pending.rejections >= REJECTIONS_TO_DROP_ANNOTATIONS or job.check.annotated or not final:
            output = replace(output, annotations=())
        started_at = next((attempt.started_at for attempt in job.attempts if attempt.started_at), None)
        return Rendered(replace(write, output=output, started=started_at is not None, started_at=started_at))
    if pending.page:
        output = CheckOutput("Data for runferry submit", "See the summary check.", pending.text)
        return Rendered(replace(write, output=output))
    first, *further_pages = encode_reply(request, {} if is_bare else _reply_tails(spool, request), now)
    output = replace(bare if is_bare else summary_output(request, now), text=first)
    # Of checks that share a name the one completed last may count, and a slow cancel can outlast its successor.
    completed_at = request.stopped_at or request.ended_at
    write = replace(write, output=output, started_at=request.intent.admitted_at, completed_at=completed_at)
    return Rendered(write, tuple(further_pages))


def _tail(spool: Spool, job: Job, max_bytes: int) -> Tail:
    raw = spool.tail(job, max_bytes)
    return Tail(raw.first_line, readable(raw.data, keep_colour=True))


def _reply_tails(spool: Spool, request: Request) -> dict[str, Tail]:
    jobs = [job for job in request.jobs if job.log.size]
    jobs.sort(key=lambda job: (not progress.has_failed(job), job.phase == "done"))
    del jobs[REPLY_TAILS:]
    share = REPLY_TAIL_BYTES // max(len(jobs), 1)
    return {job.id: _tail(spool, job, max(share, LIVE_TAIL_BYTES * progress.has_failed(job))) for job in jobs}


def _copied(value: Any) -> Any:
    """A deep copy that shares the immutable parts, such as specs and findings, which are the large ones."""
    if type(value) is list:
        return [*map(_copied, value)]
    if type(value) is dict:
        return {key: item if type(item) in PLAIN else _copied(item) for key, item in value.items()}
    if not isinstance(value, BaseModel) or value.model_config.get("frozen"):
        return value
    row = copy.copy(value)
    vars(row).update(_copied(vars(value)))
    return row
