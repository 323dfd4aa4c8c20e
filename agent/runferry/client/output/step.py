"""What a workflow step leaves for later steps and for the run's page: outputs and a summary."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from runferry.client.caller import Environment
from runferry.client.output.view import PASSING
from runferry.model.data.outcome import TestCounts
from runferry.model.protocol.reply import JobReport, Reply
from runferry.results import markdown
from runferry.results.wording import duration, test_tally, with_error

SUMMARY_BYTES = 900_000  # GitHub drops a summary above 1 MiB


def set_outputs(env: Environment, outputs: Mapping[str, object]) -> None:
    lines = [f"{name}={markdown.one_line(str(value), 4096)}\n" for name, value in outputs.items()]
    _append(env.get("GITHUB_OUTPUT"), "".join(lines))


def report(env: Environment, reply: Reply, check_url: str | None, result_file: Path | None) -> None:
    reports = [job.tests.model_dump() for job in reply.jobs if job.tests]
    totals = {f"tests-{name}": sum(counts[name] for counts in reports) for name in TestCounts.model_fields}
    outputs = {"conclusion": reply.conclusion, "check-url": check_url, "result-file": result_file}
    set_outputs(env, {name: value or "" for name, value in outputs.items()} | totals)
    # As ASCII, JSON is one printable line already, and every value must stay exactly as it is.
    _append(env.get("GITHUB_OUTPUT"), f"outputs={json.dumps(reply.outputs)}\n")
    summary = markdown.document(_sections(reply, check_url), SUMMARY_BYTES)
    _append(env.get("GITHUB_STEP_SUMMARY"), summary + "\n")


def _sections(reply: Reply, check_url: str | None) -> Iterator[str]:
    state = (reply.conclusion or "still running").replace("_", " ")
    yield f"### {markdown.text(reply.name or 'runferry')}: {markdown.text(state)}"
    yield markdown.text(reply.reason, 4000)
    yield from map(markdown.text, reply.notes)
    if check_url:
        yield f"Request {markdown.code(reply.request)}: see {markdown.link('its check', check_url)}."
    jobs = sorted(reply.jobs, key=lambda job: job.conclusion in PASSING)
    yield markdown.table(["Job", "Result", "Tests", "Queued", "Ran", "Why"], map(_row, jobs))
    failures = [
        (markdown.text(job.name), markdown.text(case.name), markdown.text(case.message))
        for job in jobs
        for case in job.failures
    ]
    yield markdown.table(["Job", "Failed test", "Message"], failures[:100])
    for job in jobs:
        yield markdown.quote_of(f"Summary written by the job {markdown.text(job.name, 200)}", job.summary)


def _row(job: JobReport) -> list[str]:
    cells = [
        job.name,
        (job.conclusion or job.phase).replace("_", " "),
        test_tally(job.tests) if job.tests else "",
        duration(job.queued_seconds),
        duration(job.run_seconds),
        with_error(job.reason, job.error) or job.waiting_for,
    ]
    return [markdown.text(cell, 200) for cell in cells]


def _append(path: str | None, text: str) -> None:
    if path:
        with suppress(OSError), Path(path).open("a", encoding="utf-8") as file:  # the verdict matters more
            file.write(text)
