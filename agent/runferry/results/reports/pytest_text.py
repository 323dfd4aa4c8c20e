"""What pytest prints, at any verbosity, with whatever a launcher puts before each line.

The totals on a session's last line give the counts, and the lines that name tests give the rest.
Where there are more names than totals, as after a kill or a `grep`, the names are counted.
"""

import re
from collections import Counter
from typing import BinaryIO

from runferry.results.reports.tally import (
    BAD,
    MAX_FAILURES,
    STATUSES,
    Case,
    NotAReportError,
    ReportError,
    Status,
    Tally,
    both_ends,
    worse,
)
from runferry.results.tail import line_blocks, readable

_WORDS: dict[str, Status] = {
    **dict.fromkeys(("passed", "xpass", "xpassed"), "passed"),
    **dict.fromkeys(("skipped", "xfail", "xfailed"), "skipped"),
    **dict.fromkeys(("error", "errors"), "errors"),
    "failed": "failed",
}
_VERDICT = r"(?P<verdict>PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS|RERUN)"
_FILE = r"(?:[\w./+@-]+\.(?:py|pyx|rst|txt|md|ya?ml|ipynb))"
_TEST = rf"(?<![\w./+@:-])(?P<name>{_FILE}?::[^\s\[]+(?:\[.*?\])?)"
_VERDICT_FIRST = re.compile(rf"\b{_VERDICT} {_TEST}(?: - (?P<message>.*)|\s*$| +<- | +\[ *\d+%\])")
_VERDICT_LAST = re.compile(rf"{_TEST}(?: <- \S+)? +{_VERDICT}(?= \(| +\[ *\d|\s*$| +\d[\d. hmsu]*[ms]$)")
_BROKEN_FILE = re.compile(rf"\b(?P<verdict>ERROR) (?P<name>{_FILE})(?: - (?P<message>.*)|\s*$)")
_DURATION = re.compile(rf"\b(?P<seconds>\d+\.\d+)s call +{_TEST}\s*$")
_HEADING = re.compile(r"(?<!\S)_+ (?!_ )(?:ERROR (?P<phase>at \w+ of|collecting) )?(?P<title>\S.*?) _+$")
_BANNER = re.compile(r"(?<!=)={3,} (?P<title>\w.*?) ={3,}")
_MPI_TAG = re.compile(r"^\[\d+,\d+\]<std(?:out|err)>:")
_LINE_CHARS = 2000

# A launcher's prefix may come before pytest's own text, but not a word: "Attempt 1 failed in 0.50s".
_TOTALS = re.compile(
    r"(?<![\w,])(?<![a-z,] )(?P<totals>(?:\d{1,9} [a-z ]{4,24}, ){0,15}\d{1,9} [a-z ]{4,24}|no tests ran)"
    r" in \d+\.\d+(?:s| seconds)(?: \([\w:, ]+\))?(?P<border> =+)?$"
)
_TOTAL_WORDS = re.compile(r"\b(?:x?passed|x?failed|skipped|errors?|warnings?|deselected|no tests ran)\b")
_DEATH = r"Fatal\ Python|Killed|Segmentation|Aborted|Terminated|slurmstepd|===+\ test|[^\s.]\S*:\ line\ \d+:\ +\d+\ "
# Other programs print dots too, so they count only in pytest's layout, with a failure, or before a death.
_MARKS = re.compile(
    rf"""(?<!\S) (?<![a-z]\ ) (?:
        (?=.{{30}}) [.FEsxXRu,-]+ (?=\ +\[\ *\d+%\]$)
      | (?=\S*[FE]) [FEsxXR]* \. [.FEsxXR]* $
      | [FEsxXR]* \. [.FEsxXR]* (?={_DEATH})
    )""",
    re.VERBOSE,
)
# A far quicker search, which spares most lines.
_LAST_MARKS = re.compile(rf"\.[FEsxXRu,-]*(?: +\[|$|{_DEATH})")
_COUNTED_MARKS = ".FEsxX"
_INTERRUPTION = re.compile(r"INTERNALERROR>|!!! (?:KeyboardInterrupt|_pytest\.outcomes\.Exit|Interrupted)")
_NO_START = re.compile(
    r"ERROR: (?:file or directory not found: |not found: \S+::|usage: \S*(?:pytest|__main__)).*"
    r"|ImportError while loading conftest.*"
)
_MARK_CLUES = (b"%]", b"..", b".F\n", b"F.\n", b"m.\x1b", b"Fatal", b"Killed")

_RESULT_CLUES = (b" passed", b" failed", b" error", b" skipped")
# Blocks with none of these are passed over.
_CLUES = (*_MARK_CLUES, b"===", b"!!!", b"ERROR", b"conftest", b"no tests ran", b"::", *_RESULT_CLUES)


def read_pytest_text(file: BinaryIO, tally: Tally) -> None:
    reader = _PytestReader()
    for block in line_blocks(file):
        if reader.part or any(clue in block for clue in _CLUES):
            for line in readable(block).split("\n"):
                reader.take(_MPI_TAG.sub("", line[:_LINE_CHARS]).rstrip())
    reader.finish(tally)


class _PytestReader:
    """Takes pytest's output line by line, and adds its totals and named tests to the tally at the end."""

    def __init__(self) -> None:
        self.part = ""  # the title of the banner above, in the report that ends a session
        self._named = Tally()
        self._totals: Counter[Status] = Counter()
        self._sessions = Sessions()
        self._reran: dict[str, None] = {}
        self._slow: list[Case] = []
        self._teardown_errors = 0
        self._failed_twice: set[str] = set()  # in the test and in its teardown
        self._tracebacks: list[Case] = []  # named by their headings
        self._traceback: Case | None = None
        self._prefix = ""

    def take(self, line: str) -> None:
        if (totals := self._sessions.end(line)) is not None:
            self._take_totals(totals)
            return
        self._sessions.watch(line)
        if "===" in line and (banner := _BANNER.search(line)):
            if banner["title"] == "test session starts":
                self._sessions.begin()
            known = ("FAILURES", "ERRORS", "short test summary info")
            self.part, self._traceback = banner["title"] if banner["title"] in known else "", None
            return
        if self.part in ("FAILURES", "ERRORS"):
            self._take_traceback(line)
        if "::" in line:
            self._take_test(line)
        elif self.part.startswith("short") and (broken := _BROKEN_FILE.search(line)):
            self._take_verdict(broken)

    def _take_totals(self, by_word: Counter[str]) -> None:
        totals: Counter[Status] = Counter()
        for word, status in _WORDS.items():
            totals[status] += by_word[word]
        # pytest counts a test whose teardown broke twice: by its own result, and as an error.
        twice = min(len(self._failed_twice), self._teardown_errors)
        self._totals += totals - Counter({"failed": twice, "passed": self._teardown_errors - twice})
        self.part, self._traceback, self._teardown_errors, self._failed_twice = "", None, 0, set()

    def _take_traceback(self, line: str) -> None:
        if line.endswith("_") and (heading := _HEADING.search(line)):
            self._teardown_errors += heading["phase"] == "at teardown of"
            self._traceback, self._prefix = Case(heading["title"]), line[: heading.start()]
            if len(self._tracebacks) < 2 * MAX_FAILURES:
                self._tracebacks.append(self._traceback)
        elif self._traceback and line.startswith(self._prefix):
            if "--- Captured " in line:
                self._traceback = None
            else:
                self._traceback.details = both_ends(f"{self._traceback.details}{line[len(self._prefix) :]}\n")

    def _take_test(self, line: str) -> None:
        if found := _VERDICT_FIRST.search(line) or _VERDICT_LAST.search(line):
            self._take_verdict(found)
        elif (timed := _DURATION.search(line)) and len(self._slow) < 1000:
            self._slow.append(Case(timed["name"], seconds=float(timed["seconds"])))

    def _take_verdict(self, found: re.Match[str]) -> None:
        name, verdict = found["name"], found["verdict"].lower()
        if verdict == "rerun":
            if len(self._reran) < 10_000:
                self._reran[name] = None
            return
        status, earlier = _WORDS[verdict], self._named.earlier(name)
        if {status, earlier} == set(BAD):
            self._failed_twice.add(name)
        if earlier != status:
            self._named.settle(Case(name, worse(status, earlier or "passed"), file=name.partition("::")[0]))
        if status in BAD and (message := found.groupdict().get("message")):
            for case in self._named.failures:
                if case.name == name:
                    case.message = case.message or message

    def finish(self, tally: Tally) -> None:
        named, totals = self._named.statuses, self._totals
        if not (self._sessions.seen or named):
            raise NotAReportError("it holds no JUnit XML, pytest output or pytest-reportlog lines in UTF-8")
        tally.statuses.update({status: max(named[status], totals[status]) for status in STATUSES})
        flaky = [Case(name, flaky=True) for name in self._reran if self._named.earlier(name) not in BAD]
        for case in (*self._failures(), *flaky, *self._slow):
            tally.show(case)
        self._sessions.require_finished(any_failed=bool(totals["failed"] + totals["errors"]))

    def _failures(self) -> list[Case]:
        for case in self._named.failures:
            title = (case.name.partition("::")[2] or case.name).replace("::", ".")
            matching = [each for each in self._tracebacks if each.name.replace("::", ".") == title]
            own = [each for each in matching if f"{case.file}:" in each.details] or matching
            if own:
                case.details = own[-1].details.strip("\n")  # errors are printed before failures
                case.message = "" if "\nE  " in f"\n{case.details}" else case.message  # that one was clipped
        # With `-rN` and no `-v`, only the headings name the tests.
        return self._named.failures or [
            Case(each.name, "failed", details=each.details.strip("\n")) for each in self._tracebacks
        ]


class Sessions:
    """Tells whether every pytest session ran to its end.

    Sessions follow one another or interleave, so beginnings and ends are counted rather than paired. A
    session begins with a banner or, under `-q`, with nothing but the marks of its tests, such as `..F.`.
    """

    def __init__(self) -> None:
        self._open = 0  # sessions that began with a banner and have not ended
        self._marks = 0  # marks in sessions without a banner, which no totals have accounted for yet
        self._ended = False
        self._interrupted = False
        self._no_start = ""

    @property
    def seen(self) -> bool:
        return bool(self._ended or self._open or self._marks or self._no_start)

    def begin(self) -> None:
        self._open += 1

    def end(self, line: str) -> Counter[str] | None:
        """If this is a session's last line: its totals, by the last word of each."""
        found = " in " in line and _TOTALS.search(line)
        if not (found and _TOTAL_WORDS.search(found["totals"])):
            return None
        totals: Counter[str] = Counter()
        for number, words in re.findall(r"(\d+) ([a-z ]+)", found["totals"]):
            if words != "subtests passed":
                totals[words.rpartition(" ")[2]] += int(number)
        if found["border"] and self._open:
            self._open -= 1
        else:
            uncounted = sum(totals[word] for word in ("deselected", "warning", "warnings", "rerun"))
            self._marks = max(0, self._marks - totals.total() + uncounted)
        self._ended = True
        return totals

    def watch(self, line: str) -> None:
        if not self._open and _LAST_MARKS.search(line) and (marks := _MARKS.search(line)):
            self._marks += sum(map(marks[0].count, _COUNTED_MARKS))
        if "ERROR" in line or "!!!" in line or "conftest" in line:
            self._interrupted = self._interrupted or bool(_INTERRUPTION.search(line))
            if not self._no_start and (found := _NO_START.search(line)):
                self._no_start = found[0][:200]

    def require_finished(self, any_failed: bool) -> None:
        if self._no_start:
            raise ReportError(f"pytest could not start ({self._no_start})")
        if self._open or self._marks:
            raise ReportError("it is cut short: a pytest session did not finish")
        if self._interrupted and not any_failed:
            raise ReportError("pytest was interrupted")
