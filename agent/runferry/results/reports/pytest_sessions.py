"""Tells from pytest's output whether every session in it ran to its end.

Sessions follow one another or interleave, so beginnings and ends are counted rather than paired. A
session begins with a banner or, under `-q`, with nothing but the marks of its tests, such as `..F.`.
"""

import re
from collections import Counter

from runferry.results.reports.tally import ReportError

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
CLUES = (*_MARK_CLUES, b"===", b"!!!", b"ERROR", b"conftest", b"no tests ran")


class Sessions:
    """Counts the beginnings and ends of pytest sessions, line by line."""

    def __init__(self) -> None:
        self._open = 0  # of those with a banner
        self._marks = 0  # of those without, less the tests that their last lines account for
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
