"""Reads a job's test reports, whatever their formats, and says whether they allow a success."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from runferry.model.data.outcome import TestCase, TestReport
from runferry.model.data.plan import TestsSpec
from runferry.results import markdown, wording
from runferry.results.error_lines import Output
from runferry.results.reports.junit import read_junit
from runferry.results.reports.places import RepositoryFiles
from runferry.results.reports.pytest_text import read_pytest_text
from runferry.results.reports.reportlog import read_reportlog
from runferry.results.reports.tally import Case, NotAReportError, ReportError, Tally
from runferry.results.tail import printable

MAX_XML_BYTES = 1 << 30
_XML = re.compile(r"\s*<(?:\?xml|!--|!DOCTYPE|testsuite)")
_REPORTLOG = re.compile(r'\s*\{.*"(?:\$report_type|nodeid)"')
_EMPTY_MESSAGES = ("", "Failed", "collection failure", "test failure")
_PYTEST_CAUSE = re.compile(r"(?:^E(?:  .*)?(?:\n|\Z))+", re.MULTILINE)
_AFTER_TRACEBACK = re.compile(r"\sE {3}")
_DETAILED_FAILURES = 20  # all of it is stored with the job, so later failures keep only their messages


@dataclass(frozen=True)
class ReportFile:
    """One file to read test results from."""

    name: str
    path: Path
    optional: bool = False  # it merely lay beside the reports, and may be something else
    log_start: int | None = None  # it is the job's own log, and this attempt's part begins here


@dataclass(frozen=True)
class Reading:
    """What all of a job's reports say together."""

    report: TestReport
    problem: str | None  # why the job must not succeed
    unreadable: tuple[str, ...]  # for each such file, its name and the cause


def read_reports(
    files: Sequence[ReportFile],
    spec: TestsSpec,
    sources: Callable[[], RepositoryFiles] = RepositoryFiles,
    mask: Callable[[str], str] = str,
) -> Reading:
    """Blocks. `sources` is called only if a test failed. `mask` is for secrets that a format had escaped."""
    tally = Tally()
    unreadable = []
    read = without_tests = 0
    for file in files:
        before = tally.statuses.total()
        try:
            _read(file, tally)
        except (ReportError, OSError) as error:
            if file.optional and isinstance(error, NotAReportError):
                continue
            cause = error.strerror if isinstance(error, OSError) else error
            unreadable.append(f"Cannot read {file.name}: {cause}")
        else:
            without_tests += file.log_start is None and tally.statuses.total() == before
        read += file.log_start is None
    report = _report(tally, sources() if tally.failures else RepositoryFiles(), mask)
    problem = _problem(report, spec, read - without_tests, without_tests, unreadable)
    return Reading(report, problem, tuple(unreadable))


def _read(file: ReportFile, tally: Tally) -> None:
    tally.begin_run()
    with file.path.open("rb") as stream:
        if file.log_start is not None:
            stream.seek(file.log_start)
            read_pytest_text(stream, tally)
            return
        reader = _reader_for(stream.read(4096).decode("utf-8-sig", "replace"))
        if reader is read_junit and file.path.stat().st_size > MAX_XML_BYTES:
            raise ReportError(f"it is larger than {MAX_XML_BYTES >> 30} GiB")
        stream.seek(0)
        reader(stream, tally)


def _reader_for(head: str) -> Callable[[BinaryIO, Tally], None]:
    if not head:
        raise NotAReportError("it is empty")
    if _XML.match(head):
        return read_junit
    return read_reportlog if _REPORTLOG.match(head) else read_pytest_text


def _problem(
    report: TestReport, spec: TestsSpec, files: int, without_tests: int, unreadable: Sequence[str]
) -> str | None:
    counts = report.counts
    ran = counts.total - counts.skipped
    problems = [problem for problem in (wording.failed_tests(report), *unreadable[:1]) if problem]
    globs = ", ".join(spec.files)
    if spec.files and files < spec.min_files and (counts.total or not without_tests):
        few = f"Only {wording.plural(files, 'test report')} of {spec.min_files} (min-files) found in {globs}"
        few += f", not counting {without_tests:,} with no tests" if without_tests else ""
        problems.append(few if files or without_tests else f"No test report matches {globs}")
    if problems:
        return "; ".join(problems)
    if not counts.total:
        return "No tests ran"
    if not counts.passed and spec.min_tests:
        return f"No test passed: all {counts.total:,} were skipped"
    if ran < spec.min_tests:
        return f"Only {wording.plural(ran, 'test')} ran, of at least {spec.min_tests:,} (min-tests)"
    return None


def _plain(text: str) -> str:
    """XML cannot hold the escape character, so pytest spells it out in front of each colour code."""
    return printable(text.replace("#x1B[", "\x1b["))


def _report(tally: Tally, sources: RepositoryFiles, mask: Callable[[str], str]) -> TestReport:
    def shown(case: Case, detailed: bool = False) -> TestCase:
        file, line = sources.place(case)
        details = mask(_plain(case.details or case.output))
        message = _message(mask(_plain(case.message)), details, is_output=not case.details)
        return TestCase(
            name=markdown.cut(mask(_plain(case.name)), 500),
            message=markdown.cut(sources.relative(message), 1000 if detailed else 300),
            details=markdown.last_lines(details, 3000) if detailed else "",
            file=file,
            line=line,
            seconds=case.seconds or None,
        )

    return TestReport(
        counts=tally.counts,
        failures=tuple(shown(case, index < _DETAILED_FAILURES) for index, case in enumerate(tally.failures)),
        flaky=tuple(map(shown, tally.flaky)),
        slowest=tuple(map(shown, tally.slowest)),
    )


def _message(message: str, details: str, is_output: bool) -> str:
    """Some tools leave the message empty, and old pytest fills it with the whole traceback."""
    if cause := _AFTER_TRACEBACK.search(message):
        return message[cause.end() :].replace("\nE   ", "\n").strip()
    if message.strip() not in _EMPTY_MESSAGES:
        return message.strip()
    if causes := _PYTEST_CAUSE.findall(details):
        return "\n".join(line[1:].strip() for line in causes[-1].strip().split("\n"))
    if error := Output([line[:1000] for line in details.split("\n")]).final_error():
        return error.text
    if is_output:  # whose last lines may be harmless
        return ""
    lines = filter(None, map(str.strip, details.split("\n")))
    telling = [line for line in lines if not line.startswith(("===", "---"))]
    return "\n".join(telling[-5:]).strip() or message
