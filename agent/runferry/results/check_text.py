"""What the checks say. A developer should learn why a job failed from the first screen."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from runferry.model.data.outcome import TestReport
from runferry.model.data.state import Job, Request
from runferry.model.rules.bad_nodes import name_nodes
from runferry.model.rules.flakiness import rank
from runferry.model.rules.progress import ran_nothing
from runferry.model.rules.usage import children_gpu_seconds
from runferry.results import check_sections as sections
from runferry.results import markdown, wording

MAX_ANNOTATIONS = 50  # GitHub's limit for one call
_TITLE_BYTES = 160
_EXPLAINED_JOBS = 10
_JOB_HEADS = ("Job", "Result", "Queued", "Ran", "GPU-hours")
_FOLLOWUP_ICONS = {"pending": "⏳", "done": "✅", "failed": "❌", "skipped": "⏭️"}


@dataclass(frozen=True)
class Annotation:
    """A failed test or an error, shown at its line of the repository."""

    path: str
    line: int
    title: str
    message: str


@dataclass(frozen=True)
class CheckOutput:
    """What one check shows."""

    title: str
    summary: str
    text: str = ""
    annotations: tuple[Annotation, ...] = ()


def job_output(request: Request, job: Job, tail: str, now: float) -> CheckOutput:
    """A job's own check. The log's tail is its `text`, and is nowhere else."""
    measurements = map(sections.measurement_cells, job.findings.measurements)
    summary = [
        _job_headline(job),
        sections.failed_command(job),
        sections.fault(job),
        sections.nodes_of_failure(job),
        "The request goes on (`continue-on-error`)." if _is_tolerated(job) else "",
        sections.origin_of_pass(job),
        sections.evidence(job, 40_000),
        sections.how_to_run_by_hand(request, job) if wording.is_red(job) else "",
        *_test_sections(job.findings.tests),
        markdown.table(sections.MEASUREMENT_HEADS, measurements),
        _job_facts(job, now),
        sections.file_locations(job),
        sections.bullets("Jobs that it submitted", sections.children(job, now)),
        sections.bullets("Earlier attempts", _earlier_attempts(job)),
        sections.bullets("Notes", map(markdown.text, sections.notes(job))),
        markdown.quote_of("Summary written by the job", job.findings.summary),
        sections.how_to_rerun(request) if wording.is_red(job) else "",
        f"Part of {markdown.link(markdown.text(request.check_name), request.check.url)}.",
    ]
    log = markdown.block(tail, markdown.MAX_BYTES - 100, keep_end=True)
    text = f"### End of the log\n\n{log}" if log else ""
    return CheckOutput(
        _job_title(job), markdown.document(summary), text, tuple(islice(_annotations(job), MAX_ANNOTATIONS))
    )


def _job_title(job: Job) -> str:
    title, tests, why = wording.verb(job).capitalize(), job.findings.tests, sections.reason(job)
    if wording.standing(job) == "success":
        passed = wording.plural(tests.counts.passed, "test") if tests else ""
        why = ". ".join(filter(None, [passed, why if job.reused_from or len(job.attempts) > 1 else ""]))
    return markdown.one_line(f"{title}: {why}" if why else title, _TITLE_BYTES)


def _job_headline(job: Job) -> str:
    headline = f"{wording.icon(job)} **{wording.verb(job).capitalize()}**"
    why = sections.reason(job)
    return f"{headline}: {markdown.text(why)}" if why else headline


def _is_tolerated(job: Job) -> bool:
    return job.spec.continue_on_error and wording.is_red(job)


def _test_sections(report: TestReport | None) -> list[str]:
    if report is None:
        return []
    flaky = (f"{markdown.code(case.name, 300)} {markdown.text(case.message, 200)}" for case in report.flaky)
    slowest = (f"{case.seconds:.2f}s {markdown.code(case.name, 300)}" for case in report.slowest)
    return [
        "" if report.failures else f"Tests: {wording.test_tally(report.counts)}.",
        sections.bullets("Flaky tests, which passed on a rerun", flaky),
        sections.bullets("Slowest tests", slowest),
    ]


def _job_facts(job: Job, now: float) -> str:
    attempt = job.attempts[-1] if job.attempts else None
    outcome = job.outcome
    facts = {
        "Target": job.target,
        "Allocation": job.spec.allocation and job.spec.allocation.name,
        "Id": (ran := attempt or job.reused_from) and ran.native_id,
        "Nodes": name_nodes(attempt.nodes) if attempt and attempt.nodes else None,
        "State": (outcome and outcome.state) or (attempt and attempt.state),
        "Exit code": outcome and outcome.exitcode,
        "Attempts": len(job.attempts) if len(job.attempts) > 1 else None,
    }
    cells = {head: markdown.text(str(fact), 200) for head, fact in facts.items() if fact is not None}
    cells.update(zip(_JOB_HEADS[2:], _times(job, now), strict=True))
    return markdown.table(list(cells), [list(cells.values())])


def _times(job: Job, now: float) -> list[str]:
    hours = wording.gpu_hours(job, now)
    return [
        wording.duration(job.queued_seconds(now)),
        wording.duration(job.run_seconds(now)),
        "unknown" if hours is None else f"{hours:.2f}",
    ]


def _earlier_attempts(job: Job) -> Iterator[str]:
    for attempt in job.attempts[:-1]:
        if attempt.outcome:
            yield markdown.text(f"{attempt.native_id or attempt.mark}: {attempt.outcome.reason}", 300)


def _annotations(job: Job) -> Iterator[Annotation]:
    if job.outcome and (place := job.findings.error_place):
        yield Annotation(*place, markdown.one_line(job.spec.name, 255), job.findings.error)
    failures = job.findings.tests.failures if job.outcome and job.findings.tests else ()
    for case in failures:
        if case.file:
            message = markdown.cut(case.message or case.details or "The test failed.", 2000)
            yield Annotation(case.file, case.line or 1, markdown.one_line(case.name, 255), message)


def summary_output(request: Request, now: float) -> CheckOutput:
    """The request's check. Its `text` is left empty for the machine-readable reply."""
    jobs = sorted(request.jobs, key=wording.severity)
    notes = (markdown.text(f"{job.spec.name}: {note}", 400) for job in jobs for note in sections.notes(job))
    # New failures come first. Then jobs without a check of their own, for which only this place can speak.
    failed = sorted(
        filter(wording.is_red, jobs), key=lambda job: (rank(job.findings.history), job.check.url is not None)
    )
    explained = failed[:_EXPLAINED_JOBS]
    has_failed = request.outcome and request.outcome.conclusion == "failure"
    above = markdown.document([_request_headline(request), _causes(explained, len(failed))])
    below = markdown.document(
        [
            markdown.document(_explanations(request, explained), 20_000),
            _measurements(jobs),
            sections.bullets("After the verdict", _followups(request)),
            sections.bullets("Notes", chain(map(markdown.text, request.notes), notes), 4000),
            sections.bullets("Files", _files(jobs), 3000),
            sections.how_to_rerun(request) if has_failed else "",
            _footer(request, now),
        ]
    )
    room = markdown.MAX_BYTES - markdown.size(above) - markdown.size(below) - 10
    table = _table(jobs, {job.id for job in explained}, now, room)
    return CheckOutput(_request_title(request), markdown.document([above, table, below]))


def _request_title(request: Request) -> str:
    jobs = request.jobs
    title = _job_title(jobs[0]) if len(jobs) == 1 else f"{len(jobs):,} jobs: {wording.tally(jobs)}"
    outcome = request.outcome
    if outcome and (
        ran_nothing(request) or (outcome.conclusion != "success" and not any(map(wording.is_red, jobs)))
    ):
        title = outcome.reason or title
    return markdown.one_line(title, _TITLE_BYTES)


def _request_headline(request: Request) -> str:
    """Only what the jobs below do not say themselves."""
    outcome = request.outcome
    if outcome is None:
        return markdown.text(f"Stopping: {request.stop}") if request.stop else ""
    obvious = outcome.conclusion == "success" or (not request.stop and any(map(wording.is_red, request.jobs)))
    reason = "" if obvious else markdown.text(outcome.reason)
    return markdown.document([reason, markdown.block(outcome.details, 2000)])


def _causes(explained: Sequence[Job], failed: int) -> str:
    """One line for each failed job."""
    lines = [
        f"{wording.icon(job)} **{sections.linked_name(job)}**: {markdown.text(sections.reason(job), 300)}"
        for job in explained
    ]
    more = failed - len(explained)
    return markdown.document([*lines, f"… and {more:,} more." if more else ""])


def _explanations(request: Request, explained: Sequence[Job]) -> Iterator[str]:
    for job in explained:
        evidence = sections.evidence(job, min(5000, 12_000 // len(explained)))
        facts = [sections.failed_command(job), sections.fault(job), sections.nodes_of_failure(job)]
        yield markdown.folded(
            f"Why {job.spec.name} {wording.verb(job)}", markdown.document([*facts, evidence])
        )
    if explained and explained[0].check.url is None:
        yield sections.how_to_run_by_hand(request, explained[0])


def _table(jobs: Sequence[Job], explained: Collection[str], now: float, limit: int) -> str:
    """The `explained` jobs have their causes above it. Where not every job fits, the rest are counted by cause."""
    rows = [
        markdown.row([sections.linked_name(job), _result(job, job.id in explained), *_times(job, now)])
        for job in jobs
    ]
    head = markdown.row(_JOB_HEADS) + "\n" + markdown.row("---" for _ in _JOB_HEADS)
    shown = markdown.leading([head, *rows], limit, gap=1)
    if len(shown) > len(rows):
        return "\n".join(shown)
    shown = markdown.leading(shown, limit - 8500, gap=1)
    left_out = jobs[max(0, len(shown) - 1) :]
    groups: dict[str, list[str]] = {}
    for job in left_out:
        groups.setdefault(_result(job), []).append(job.spec.name)
    lines = (
        f"{result} ({wording.plural(len(names), 'job')}): {markdown.text(', '.join(names), 300)}"
        for result, names in groups.items()
    )
    return "\n".join(shown) + "\n\n" + sections.bullets(f"{len(left_out):,} more jobs", lines, 8000)


def _result(job: Job, is_explained: bool = False) -> str:
    title = wording.verb(job).capitalize() if is_explained else markdown.text(_job_title(job))
    allowed = " (allowed)" if _is_tolerated(job) else ""
    return sections.with_history(f"{wording.icon(job)} {title}{allowed}", job.findings.history)


def _measurements(jobs: Sequence[Job]) -> str:
    rows = [
        [markdown.text(job.spec.name, 100), *sections.measurement_cells(measurement)]
        for job in jobs
        for measurement in job.findings.measurements
    ]
    lines = markdown.table(("Job", *sections.MEASUREMENT_HEADS), rows).split("\n")
    shown = markdown.leading(lines, 10_000, gap=1)
    more = f"… and {len(lines) - len(shown):,} more." if len(shown) < len(lines) else ""
    return markdown.document(["\n".join(shown), more])


def _followups(request: Request) -> Iterator[str]:
    for name, followup in request.followups.items():
        words = markdown.link(markdown.text(followup.summary or followup.status, 600), followup.url)
        yield f"{_FOLLOWUP_ICONS[followup.status]} {markdown.text(name)}: {words}"


def _files(jobs: Sequence[Job]) -> Iterator[str]:
    for job in jobs:
        if job.outcome and (place := sections.file_locations(job)):
            yield f"{markdown.text(job.spec.name, 100)}: {place}"


def _footer(request: Request, now: float) -> str:
    hours = sum(wording.gpu_hours(job, now) or 0 for job in request.counted_jobs)
    hours += sum(children_gpu_seconds(job, now) for job in request.jobs if job.spec.allocation) / 3600
    parts = [
        f"Request {markdown.code(request.id)}",
        markdown.code(request.intent.submission.file, 300),
        f"{hours:.2f} GPU-hours",
    ]
    if saved := sum(map(wording.saved_gpu_hours, request.jobs)):
        parts.append(f"{saved:.2f} GPU-hours saved by earlier passes")
    if request.origin.run_url:
        parts.append(markdown.link("workflow run", request.origin.run_url))
    return " · ".join(parts)
