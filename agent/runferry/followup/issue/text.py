"""What the failure issue says, with each node's own error from a log that interleaves ranks, pods or files."""

import io
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from runferry.followup.conditions import failed_jobs
from runferry.followup.issue.streak import Streak, run_url
from runferry.model.data.state import Job, Request
from runferry.model.rules.flakiness import rank
from runferry.results import check_sections as sections
from runferry.results import markdown, wording
from runferry.results.failure import find_failure
from runferry.store.spool import Spool

BODY_BYTES = 60_000  # leaves room for the marker
EXPLAINED_JOBS = 10
SEARCHED_BYTES = 16 * 2**20  # at the log's end
KEPT_LINES = 2000  # of each stream

NodeErrors = dict[str, list[str]]
"""Each error, with the streams that show it."""


def failure_body(request: Request, streak: Streak, errors: Mapping[str, NodeErrors]) -> str:
    """`errors` are by job id."""
    jobs = failed_jobs(request)
    explained = jobs[:EXPLAINED_JOBS]
    others = (
        f"{sections.linked_name(job)}: {markdown.text(sections.reason(job), 200)}"
        for job in jobs[EXPLAINED_JOBS:]
    )
    parts = [
        f"{_subject(request)} has been failing since {markdown.link(streak.since, streak.since_url)} "
        f"({wording.plural(streak.failures, 'run')} in a row).",
        f"Latest: {_run(request)}. Jobs: {wording.tally(request.jobs)}.",
        "" if jobs or not request.outcome else markdown.text(request.outcome.reason),
        sections.bullets("Failing tests", _failing_tests(jobs), 12_000),
        *(_explanation(job, errors.get(job.id, {}), 40_000 // len(explained)) for job in explained),
        sections.bullets("More failed jobs", others),
        "runferry rewrites this text after each failure, and closes the issue when the run passes again.",
    ]
    return markdown.document(parts, BODY_BYTES)


def passing_comment(request: Request) -> str:
    return f"✅ {_subject(request)} passes again: {_run(request)}."


def _subject(request: Request) -> str:
    return f"{markdown.code(request.intent.submission.file)} on {markdown.code(request.origin.branch or '')}"


def _run(request: Request) -> str:
    origin = request.origin
    commit = markdown.link(markdown.code(origin.sha[:7]), f"{origin.repository.html_url}/commit/{origin.sha}")
    check = markdown.link(markdown.text(request.check_name), request.check.url)
    return f"{markdown.link('workflow run', run_url(request))} at {commit}, check {check}"


def _failing_tests(jobs: list[Job]) -> Iterator[str]:
    cases = [(job, case) for job in jobs if job.findings.tests for case in job.findings.tests.failures]
    for job, case in sorted(cases, key=lambda pair: rank(pair[1].history)):
        yield sections.with_history(
            f"{markdown.code(case.name, 300)} in {markdown.text(job.spec.name, 100)}", case.history
        )


def _explanation(job: Job, errors: NodeErrors, limit: int) -> str:
    """No links into storage: an issue outlives them."""
    gates = (sections.measurement_cells(each) for each in job.findings.measurements if each.problem)
    parts = [
        f"### {wording.icon(job)} {sections.linked_name(job)}",
        f"{markdown.text(sections.reason(job))} {sections.fault(job)}".strip(),
        markdown.table(sections.MEASUREMENT_HEADS, gates),
        sections.evidence(job, limit // 2),
    ]
    share = max(500, limit // 2 // (len(errors) or 1) - 250)
    for error, streams in errors.items():
        parts.append(f"Error in {markdown.code(', '.join(streams), 200)}:\n\n{markdown.block(error, share)}")
    return markdown.document(parts, limit)


def node_errors(spool: Spool, job: Job) -> NodeErrors:
    """Each node's error in the log of the job's last attempt. It reads the spool, so call it in a thread."""
    if len(job.log.streams) < 2 or not job.attempts:
        return {}
    with suppress(FileNotFoundError), spool.log_path(job).open("rb") as log:
        log.seek(max(job.attempts[-1].log_start, job.log.size - SEARCHED_BYTES))
        return errors_by_stream(io.BytesIO(log.read(SEARCHED_BYTES)), job.log.streams)
    return {}


def errors_by_stream(lines: Iterable[bytes], streams: Iterable[str]) -> NodeErrors:
    kept: dict[bytes, deque[bytes]] = {f"[{name}".encode(): deque(maxlen=KEPT_LINES) for name in streams}
    for line in lines:
        start, _, rest = line.partition(b"] ")
        if start in kept:
            kept[start].append(rest)
    errors: NodeErrors = {}
    for start, own in sorted(kept.items()):
        found = find_failure(io.BytesIO(b"".join(own)))
        if found.error and wording.LAST_OUTPUT not in found.error:
            errors.setdefault(found.excerpt, []).append(start[1:].decode())
    return errors
