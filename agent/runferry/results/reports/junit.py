"""JUnit XML as real tools write it. It is streamed, and its cases are counted.

A suite's totals are believed only where it has no cases, or where they claim a failure that no case explains.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO
from xml.parsers import expat

from runferry.results.reports.tally import BAD, Case, ReportError, Status, Tally, both_ends, worse

MAX_TAG_BYTES = 16 << 20  # the parser starts an unfinished tag over at each read
MAX_DEPTH = 200
_READ_BYTES = 256 << 10
_RESULTS: dict[str, Status] = {"failure": "failed", "error": "errors", "skipped": "skipped"}
_PYTEST_NAMES = ("pytest", "pytest tests")  # of its suite, which users may rename, and of its root
_RERUNS = ("flakyFailure", "flakyError", "rerunFailure", "rerunError", "rerun")
_OWN_COUNTS = {"tests", "skipped", "failures", "errors"}  # ReTestItems counts each case's assertions
_MAY_FAIL = "TEST_CASE tagged with !mayfail"  # Catch2 writes this before an expected failure
_STATUS_WORDS: dict[str, Status] = {
    **dict.fromkeys(("disabled", "notrun", "skipped", "suppressed", "ignored"), "skipped"),
    **dict.fromkeys(("fail", "failed", "failure"), "failed"),
    **dict.fromkeys(("error", "errored", "interrupted", "cancelled"), "errors"),
}
# XML allows no control character, but many tools copy a test's coloured output into their report as it is.
_COLOUR = rb"(?:\[[0-9;]{0,40}[A-Za-z])?"
_RAW_COLOUR = re.compile(rb"\x1b" + _COLOUR)
_ESCAPED_CONTROL = re.compile(
    rb"&#(?:(?:0{0,4}27|x0{0,4}1[bB]);%s|0{0,4}(?:[0-8]|1[124-9]|2\d|3[01]);|x0{0,4}(?:[0-8bcefBCEF]|1[\da-fA-F]);)"
    % _COLOUR
)
_RAW_CONTROLS = bytes(set(range(1, 32)) - set(b"\t\n\r"))  # a NUL is a sign of damage, and stays an error
_CODE_START = re.compile(rb"[&\x1b]")
_CODE_BYTES = 64  # no code above is longer
_CUT_SHORT = {
    expat.errors.codes[message]
    for message in (
        expat.errors.XML_ERROR_NO_ELEMENTS,
        expat.errors.XML_ERROR_UNCLOSED_TOKEN,
        expat.errors.XML_ERROR_UNCLOSED_CDATA_SECTION,
        expat.errors.XML_ERROR_PARTIAL_CHAR,
    )
}


@dataclass
class _Suite:
    """A `testsuite` or `testsuites` element whose end has not been read yet."""

    attributes: dict[str, str]
    is_pytest: bool
    bad_before: int  # the tally's failures and errors when it began
    explained: int = 0  # failures and reruns that its cases show, itself or further down
    filled: bool = False  # it holds cases, itself or further down
    unique_names: bool = False  # its runner never gives two tests one name
    output: str = ""
    without_text: Case | None = None  # a failure that has no text of its own

    @property
    def is_round(self) -> bool:
        """ReFrame writes each round of retries as a suite, so its suites together are one run."""
        return self.attributes.get("package") == "reframe"


def read_junit(file: BinaryIO, tally: Tally) -> None:
    reader = _JunitReader(tally)
    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler = reader.start
    parser.EndElementHandler = reader.end
    parser.CharacterDataHandler = reader.characters
    parser.EntityDeclHandler = _refuse_entities
    parsed = 0
    try:
        for data in _without_control_codes(file):
            parser.Parse(data, False)
            parsed += len(data)
            if parsed - parser.CurrentByteIndex > MAX_TAG_BYTES:
                raise ReportError(f"one tag is longer than {MAX_TAG_BYTES >> 20} MiB")
        parser.Parse(b"", True)
    except expat.ExpatError as error:
        what = "is cut short" if error.code in _CUT_SHORT else "is not well-formed"
        hint = ": a stray < or &, a NUL, or bytes that are not UTF-8"
        is_odd_byte = error.code == expat.errors.codes[expat.errors.XML_ERROR_INVALID_TOKEN]
        raise ReportError(f"the XML {what} ({error}){hint if is_odd_byte else ''}") from None
    except (LookupError, ValueError) as error:
        raise ReportError(f"its encoding cannot be read ({error})") from None


def _without_control_codes(file: BinaryIO) -> Iterator[bytes]:
    held = b""  # what may be the start of a code that the next read completes
    while data := held + (new := file.read(_READ_BYTES)):
        start = _CODE_START.search(data, max(0, len(data) - _CODE_BYTES)) if new else None
        data, held = (data[: start.start()], data[start.start() :]) if start else (data, b"")
        yield _ESCAPED_CONTROL.sub(b"", _RAW_COLOUR.sub(b"", data)).translate(None, _RAW_CONTROLS)


def _refuse_entities(*_: object) -> None:
    raise ReportError("it declares XML entities, which are not expanded")


class _JunitReader:
    """Takes the XML parser's events, and adds each test case to the tally."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._path: list[str] = []
        self._suites: list[_Suite] = []
        self._case: Case | None = None
        self._case_depth = 0
        self._not_run_by_ctest = False
        self._may_fail = False
        self._output = ""
        self._text: str | None = None  # None while the text that passes is of no interest

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        self._check_place(tag)
        self._path.append(tag)
        if tag == "testcase":
            self._end_case()  # some tools nest cases
            self._begin_case(attributes)
        elif tag in ("testsuite", "testsuites"):
            self._begin_suite(attributes)
        elif tag in _RESULTS or tag in _RERUNS:
            self._begin_result(tag, attributes)
        elif tag in ("system-out", "system-err"):
            self._text = "" if self._case is None or self._case.status in BAD else None
        elif tag == "property" and attributes.get("name") == "go.version":
            self._suites[-1].unique_names = True

    def characters(self, data: str) -> None:
        if self._text is not None:
            self._text = both_ends(self._text + data)

    def end(self, tag: str) -> None:
        self._path.pop()
        if self._text is not None and (tag in _RESULTS or tag.startswith("system-")):
            self._keep_text(tag, self._text.strip())
            self._text = None
        if self._case and len(self._path) < self._case_depth:
            self._end_case()
        if tag in ("testsuite", "testsuites"):
            self._end_suite(self._suites.pop())

    def _check_place(self, tag: str) -> None:
        if not self._path and tag not in ("testsuite", "testsuites"):
            raise ReportError(f"it is XML, but not JUnit's: its root is <{tag[:50]}>")
        if len(self._path) >= MAX_DEPTH:
            raise ReportError(f"it is nested more than {MAX_DEPTH} deep")

    def _begin_suite(self, attributes: dict[str, str]) -> None:
        below_pytest = bool(self._suites) and self._suites[-1].is_pytest
        suite = _Suite(attributes, below_pytest or attributes.get("name") in _PYTEST_NAMES, self._tally.bad)
        suite.unique_names = suite.is_round
        self._suites.append(suite)
        if not suite.is_round or attributes.get("id") == "0":
            self._tally.begin_run()

    def _begin_case(self, attributes: dict[str, str]) -> None:
        suite = self._suites[-1]
        suite.filled = True
        name, group = (both_ends(attributes.get(key, "")) for key in ("name", "classname"))
        # When pytest is interrupted, it writes nothing but the time of the test that it was in.
        if suite.is_pytest and attributes.keys() <= {"time"}:
            raise ReportError("pytest was interrupted")
        dotted = f"{group}.{name}" if group and group not in name else name or "(unnamed)"
        case = Case(_pytest_id(group, name) if suite.is_pytest and group else dotted)
        for key in ("status", "result"):
            if key in attributes:
                case.status = worse(case.status, _STATUS_WORDS.get(attributes[key].lower(), "passed"))
        if attributes.keys() >= _OWN_COUNTS:
            suite.unique_names = True
            if 0 < _number(attributes["skipped"]) >= _number(attributes["tests"]):
                case.status = worse(case.status, "skipped")
        case.seconds, case.file = _number(attributes.get("time")), attributes.get("file")
        if "line" in attributes:
            case.line = int(_number(attributes["line"])) + suite.is_pytest  # pytest counts from 0
        self._case, self._case_depth, self._output = case, len(self._path), ""
        self._not_run_by_ctest, self._may_fail = attributes.get("status") == "notrun" and name == group, False

    def _begin_result(self, tag: str, attributes: dict[str, str]) -> None:
        message = both_ends(attributes.get("message", ""))
        if self._case is None:
            if _RESULTS.get(tag) not in BAD:
                return
            self._begin_case({"name": self._suites[-1].attributes.get("name", "")})  # the suite itself broke
        assert self._case
        case = self._case
        if tag in _RERUNS:
            case.flaky, case.message = True, case.message or message
            self._suites[-1].explained += 1
        elif tag == "skipped":
            # CTest calls every test that it did not run skipped. It fails the run unless the test asked for that.
            broken = self._not_run_by_ctest and not message.startswith(("SKIP", "Disabled"))
            self._may_fail = message == _MAY_FAIL
            case.status = worse(case.status, "errors" if broken else "skipped")
            case.message = case.message or (message if broken else "")
        elif not self._may_fail:
            case.message = (case.message if case.status in BAD else "") or message
            case.status = worse(case.status, _RESULTS[tag])
            self._text = ""

    def _keep_text(self, tag: str, text: str) -> None:
        if self._case is None:
            self._suites[-1].output = both_ends(f"{self._suites[-1].output}\n{text}")
        elif tag in _RESULTS:
            self._case.details = both_ends(f"{self._case.details}\n{text}".strip())
        else:
            self._output = both_ends(f"{self._output}\n{text}".strip())

    def _end_case(self) -> None:
        case, suite, tally = self._case, self._suites[-1], self._tally
        if case is None:
            return
        self._case = None
        case.output = self._output
        if case.status in BAD:
            suite.explained += 1
            suite.without_text = suite.without_text if case.details or case.output else case
        if not (suite.is_pytest or suite.unique_names):
            tally.add(case)  # a repeated name may be another test, and its pass must not hide a failure
            return
        if earlier := tally.earlier(case.name):
            # pytest writes a try that was rerun as a pass, and a teardown's error as a case of its own.
            case.flaky = suite.is_pytest or earlier in BAD
            suite.explained += suite.is_pytest
            if suite.is_pytest or case.status != "passed":
                case.status = worse(earlier, case.status)
        tally.settle(case)

    def _end_suite(self, suite: _Suite) -> None:
        if suite.without_text:
            suite.without_text.output = suite.output.strip()  # Bazel attaches the test's log to the suite
        if not suite.filled:
            self._count_totals(suite)
        elif self._tally.bad == suite.bad_before:
            self._count_unexplained(suite)
        if suite.filled and self._suites:
            self._suites[-1].filled = True
            self._suites[-1].explained += suite.explained
        if not suite.is_round:
            self._tally.begin_run()

    def _count_unexplained(self, suite: _Suite) -> None:
        """Add an error for a failure that only the totals know of, such as a crash outside any test."""
        failed, errors = (int(_number(suite.attributes.get(key))) for key in ("failures", "errors"))
        if failed + errors > suite.explained:
            name = both_ends(suite.attributes.get("name") or "(unnamed)")
            message = (
                f'The report says failures="{failed}" errors="{errors}", which its cases do not explain.'
            )
            self._tally.add(Case(name, "errors", message, suite.output.strip()))

    def _count_totals(self, suite: _Suite) -> None:
        total, failed, errors, *left_out = (
            int(_number(suite.attributes.get(key)))
            for key in ("tests", "failures", "errors", "skipped", "disabled")
        )
        skipped = sum(left_out)
        passed = max(0, total - failed - errors - skipped)
        self._tally.statuses.update(
            {"passed": passed, "skipped": skipped, "failed": failed, "errors": errors}
        )
        suite.filled = bool(total or failed or errors)
        if failed or errors:
            name = suite.attributes.get("name") or "(unnamed)"
            self._tally.show(Case(name, "failed", "The report has totals only.", suite.output.strip()))


def _pytest_id(classname: str, name: str) -> str:
    """The name that pytest takes as an argument. Its report joins folders, module and classes with dots."""
    parts, classes = classname.split("."), [name]
    while len(parts) > 1 and parts[-1][:1].isupper():
        classes.insert(0, parts.pop())
    return "::".join([f"{'/'.join(parts)}.py", *classes])


def _number(text: str | None) -> float:
    try:
        number = float((text or "0").replace(",", ""))  # Surefire groups thousands
    except ValueError:
        return 0
    return number if math.isfinite(number) and number > 0 else 0
