"""`runferry results`: reads test reports here, with the code that the daemon uses."""

import json
from pathlib import Path
from textwrap import indent
from typing import Annotated

import typer

from runferry.cli.workflow_commands import disable_workflow_commands
from runferry.errors import InputError
from runferry.model.data.plan import TestsSpec
from runferry.results import markdown, wording
from runferry.results.reports.reading import Reading, ReportFile, read_reports


def command(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="JUnit XML, pytest's output, or pytest-reportlog files."),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print the counts and failures as JSON.")] = False,
) -> None:
    """Read test reports as the daemon would.

    Exits with 1 where they would fail a job, and with 2 where one cannot be read.

    Example: runferry results outputs/*.xml
    """
    for path in files:
        if path.exists() and not path.is_file():
            raise InputError(f"Cannot read {path}: it is not a regular file")
    distinct = {path.resolve(): ReportFile(str(path), path) for path in files}
    reading = read_reports(list(distinct.values()), TestsSpec())
    if reading.unreadable:
        raise InputError("\n".join(reading.unreadable))
    print(_as_json(reading) if as_json else disable_workflow_commands(_as_text(reading)))
    if reading.problem:
        raise typer.Exit(1)


def _as_json(reading: Reading) -> str:
    report = reading.report
    cases = report.model_dump(exclude={"counts"}, mode="json")
    return json.dumps(report.counts.model_dump() | cases | {"problem": reading.problem}, indent=2)


def _as_text(reading: Reading) -> str:
    report, counts = reading.report, reading.report.counts
    lines = [
        f"FAILED {markdown.one_line(c.name)}\n{indent(c.message, '    ')}".strip() for c in report.failures
    ]
    lines += [f"FLAKY {markdown.one_line(case.name)}" for case in report.flaky]
    lines.append(f"{wording.plural(counts.total, 'test')}: {wording.test_tally(counts)}")
    if reading.problem and not counts.failed + counts.errors:
        lines.append(reading.problem)
    return "\n".join(lines)
