"""The pieces of Markdown that a job's check, the summary check and the failure issue have in common."""

import shlex
from collections.abc import Iterable, Sequence

from runferry.model.data.outcome import FailureHistory, Measurement, TestCase, TestReport
from runferry.model.data.state import Job, Request
from runferry.model.rules.bad_nodes import name_nodes
from runferry.model.rules.needs import Needs
from runferry.results import markdown, wording

_BARS = "▁▂▃▄▅▆▇█"
_TREND_POINTS = 12
_COMMAND_BYTES = 4000
_FAULTS = {
    "cluster": "The fault is the cluster's, not the job's.",
    "lost": "The job was lost, so its result is unknown.",
    "queue_timeout": "It waited in the queue for too long.",
}
LOG_LABEL = "Complete log"
ARTIFACTS_LABEL = "Artifacts"
MEASUREMENT_HEADS = ("Metric", "Baseline", "Value", "Change", "Trend", "Gate")


def linked_name(job: Job) -> str:
    return markdown.link(markdown.text(job.spec.name, 150), job.check.url)


def reason(job: Job) -> str:
    """One line of plain text: why it ended as it did, or what it waits for."""
    if job.outcome:
        return wording.with_error(job.outcome.reason, job.findings.error)
    if job.stop:
        return f"Stopping: {job.stop.reason}"
    return job.waiting_for if wording.standing(job) != "running" else ""


def fault(job: Job) -> str:
    """Whose fault a failure is, as Markdown: the cluster's, or else what the default branch's history says."""
    return _FAULTS.get(job.outcome.cause or "", history_label(job.findings.history)) if job.outcome else ""


def nodes_of_failure(job: Job) -> str:
    nodes = job.attempts[-1].nodes if job.attempts and wording.is_red(job) else ()
    return markdown.text(f"It ran on {name_nodes(nodes)}.") if nodes else ""


def history_label(history: FailureHistory | None) -> str:
    """A failure's history (new, flaky or also failing) as one line of Markdown, which also fits a table's cell."""
    if history is None:
        return ""
    branch = markdown.text(history.branch, 100)
    if history.kind == "also_failing":
        return f"**also failing on {branch}** since {markdown.code(history.since[:7])}"
    if history.kind == "flaky":
        return f"**flaky**: failed {history.flakes:,} of {wording.plural(history.runs, 'run')} on code that also passed"
    return "**new**" if history.is_compared else f"**new** ({branch} has no earlier result)"


def with_history(text: str, history: FailureHistory | None) -> str:
    return f"{text} · {history_label(history)}" if history else text


def origin_of_pass(job: Job) -> str:
    if (source := job.reused_from) is None:
        return ""
    where = markdown.link(f"request {markdown.code(source.request_id)}", source.url)
    return f"It did not run again: its tests, log and files are those of {where}."


def how_to_rerun(request: Request) -> str:
    """GitHub's "Re-run" on an App's check only sends a webhook, and the daemon has none."""
    if not request.origin.run_url:
        return 'To run it again, use `runferry submit`. GitHub\'s "Re-run" on this check does nothing.'
    run = markdown.link("the workflow run", request.origin.run_url)
    # The workflow job of a detached request has passed, so GitHub does not count it as failed.
    button = "Re-run all jobs" if request.intent.submission.detach else "Re-run failed jobs"
    saving = " Jobs that passed here are carried over." if request.intent.settings.rerun == "failed" else ""
    return (
        f'To run it again, open {run} and choose **{button}**.{saving} "Re-run" on this check does nothing.'
    )


def failed_command(job: Job) -> str:
    """The line of `run` that failed, unless the job's reason names it already."""
    command = job.findings.failed_command
    return "" if command in reason(job) else markdown.text(command)


def how_to_run_by_hand(request: Request, job: Job) -> str:
    """`--only` also runs the jobs upstream, so the command names their secrets too."""
    submission = request.intent.submission
    jobs = [job, *Needs(request.jobs).upstream(job)]
    secrets = dict.fromkeys(name for each in jobs for name in each.spec.secrets)
    words = ["runferry", "try", submission.file, "--only", job.spec.slug, "--target", job.target, "--keep"]
    words += (word for name in secrets for word in ("--secret", name))
    command, values = shlex.join(words), submission.vars
    with_values = shlex.join(
        [*words, *(word for pair in values.items() for word in ("--var", "=".join(pair)))]
    )
    # Anyone can read a public repository's checks, and a workflow may have passed in what its own log hides.
    shows_values = request.origin.repository.private and markdown.size(with_values) <= _COMMAND_BYTES
    by_name = command + "".join(f' --var "{name}=${name}"' for name in values)
    return (
        f"To run this job by hand, check out {markdown.code(request.origin.sha[:12])}"
        f"{', set the variables of its vars,' if values and not shows_values else ''} and use this command. "
        "Add `--config FILE` to use a cluster, and `--shell` for a shell in place of its commands.\n\n"
        + markdown.block(with_values if shows_values else by_name)
    )


def evidence(job: Job, limit: int) -> str:
    """Why a job did not succeed: the scheduler's details, then failed tests or else the log's error."""
    if job.outcome is None or job.outcome.conclusion == "success":
        return ""
    findings = job.findings
    sections = [markdown.block(job.outcome.details, limit // 4)]
    if findings.problem and findings.problem not in job.outcome.reason:
        listed_below = wording.failed_tests(findings.tests) if findings.tests else ""
        sections.append(markdown.text(findings.problem.replace(listed_below, "").strip("; ")))
    if findings.first_error:
        room = limit // 3 if findings.tests else limit - sum(markdown.size(s) + 2 for s in sections) - 30
        sections.append("From the log:\n\n" + markdown.block(findings.first_error, room, keep_end=True))
    if findings.tests:
        sections.append(_failures(findings.tests, limit - sum(markdown.size(s) + 2 for s in sections) - 2))
    return markdown.document(sections, limit)


def _failures(report: TestReport, limit: int) -> str:
    """Names and messages of many tests are worth more than tracebacks of a few, so each gets a share."""
    if not report.failures:
        return ""
    share = min(4000, max(300, limit // len(report.failures) - 300))
    shown = markdown.leading((_failure(case, share) for case in report.failures), limit - 100)
    hidden = report.counts.failed + report.counts.errors - len(shown)
    counts = f"Tests: {wording.test_tally(report.counts)}."
    return "\n\n".join([counts, *shown, *([f"… and {hidden:,} more."] if hidden > 0 else [])])


def _failure(case: TestCase, limit: int) -> str:
    place = f" at {markdown.code(f'{case.file}:{case.line or 1}', 200)}" if case.file else ""
    sections = [
        with_history(f"❌ {markdown.code(case.name, 300)}{place}", case.history),
        markdown.block(case.message, min(limit, 1000)),
    ]
    room = limit - markdown.size(sections[1])
    if room > 300 and case.details.strip() not in case.message:
        sections.append(markdown.folded("Details", markdown.block(case.details, room - 100, keep_end=True)))
    return markdown.document(sections)


def measurement_cells(measurement: Measurement) -> list[str]:
    baseline, value = measurement.baseline, measurement.value
    change = f"{(value - baseline) / abs(baseline):+.1%}" if baseline and value is not None else ""
    return [
        f"{markdown.text(measurement.tag, 100)} ({measurement.better} is better)",
        "none" if baseline is None else f"{baseline:.5g}",
        "none" if value is None else f"{value:.5g}",
        change,
        _sparkline([*measurement.trend, *([] if value is None else [value])][-_TREND_POINTS:]),
        f"❌ {markdown.text(measurement.problem, 200)}" if measurement.problem else "✅",
    ]


def _sparkline(values: Sequence[float]) -> str:
    if len(values) < 2:
        return ""
    low, span = min(values), max(values) - min(values)
    levels = [(value - low) / span if span else 0.5 for value in values]
    return "".join(_BARS[round(level * (len(_BARS) - 1))] for level in levels)


def bullets(heading: str, items: Iterable[str], limit: int = 4000) -> str:
    """A headed list of items that are Markdown already, or nothing if there are none."""
    lines = [f"- {item}" for item in items]
    shown = markdown.leading(lines, limit, gap=1)
    if len(shown) < len(lines):
        shown.append(f"- … and {len(lines) - len(shown):,} more")
    return "\n".join([f"### {heading}", "", *shown]) if lines else ""


def children(job: Job, now: float) -> Iterable[str]:
    """Those that did not succeed come first, since a long list is cut."""
    submitted = job.attempts[-1].children if job.attempts else ()
    for child in sorted(submitted, key=lambda child: child.has_passed):
        time = f", {wording.duration(child.run_seconds(job.ended_at or now))}" if child.started_at else ""
        gpus = f" on {wording.plural(child.gpus, 'GPU')}" if child.gpus and time else ""
        yield markdown.text(f"{child.id} {child.name}: {child.state}{time}{gpus}")


def notes(job: Job) -> list[str]:
    return [*filter(None, [job.why_not_reused]), *job.demand.notes, *job.findings.notes]


def file_locations(job: Job) -> str:
    """Links to an ended job's files, and where they lie on the cluster."""
    ran = job.attempts[-1] if job.attempts else job.reused_from
    links = dict(job.links) if job.outcome and ran else {}
    if not job.findings.artifacts:
        links.pop(ARTIFACTS_LABEL, None)
    places = [markdown.link(markdown.text(label), url) for label, url in links.items()]
    if ran and ran.location:
        places.append(f"Files on {markdown.text(job.target)}: {markdown.code(ran.location)}")
    return " · ".join(places)
