"""Finds the error that ended one process, in the lines that it printed.

The search starts at the end, since an early error may have been handled. The last error often only reports
an earlier one, as `make` does for a compiler. So the search goes on for as far as such a line reaches back.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from runferry.results import markdown

HANDLED_AFTER_LINES = 50  # an error that more ordinary lines follow did not end the process
_BEFORE, _AFTER, _TRACEBACK_LINES = 3, 3, 24
_SHOWN_BYTES = 4000
_TRACEBACK = "Traceback (most recent call last)"


class Clarity(IntEnum):
    """How much a line says about the cause. The clearest comes first."""

    CAUSE = 0
    SYMPTOM = 1
    CONSEQUENCE = 2


@dataclass(frozen=True)
class _Kind:
    """One family of error messages."""

    clarity: Clarity
    reach: int | None  # how many ordinary lines may lie between it and an earlier error that explains it
    pattern: str


_EXCEPTION = _Kind(Clarity.CAUSE, None, r"^(E +)?[\w.]+(Error|Exception|Interrupt|Exit)(:|$)|^Exception:")
_BUILD = _Kind(
    Clarity.CAUSE,
    5,  # the first of a compiler's errors causes the others
    r"^\S+(:\d+|\(\d+\)): (fatal )?error\b|undefined reference to|\bld: cannot find|^error\[E\d+\]|^CMake Error",
)
_KINDS = (  # the first that matches counts
    _Kind(  # another rank, or a child process, has failed
        Clarity.CONSEQUENCE,
        HANDLED_AFTER_LINES,
        r"ChildFailedError|CalledProcessError|failed \(exitcode: |[Cc]onnection (reset|closed) by (remote )?peer"
        r"|remote process exited|ncclRemoteError|collective operation timeout|BrokenPipeError|^collect2: error",
    ),
    _Kind(Clarity.CONSEQUENCE, 2000, r"^g?make(\[\d+\])?: \*\*\* (\[|Waiting)|^ninja: build stopped"),
    _BUILD,
    _Kind(Clarity.CAUSE, 0, r"^FAILED \S+\.py\b|^ERROR \S+\.py\S* - "),  # pytest's summary
    _EXCEPTION,
    _Kind(
        Clarity.CAUSE,
        None,
        r"^ +what\(\): |Assertion .* failed|Check failed:|^panic: |panicked at|^g?make(\[\d+\])?: \*\*\* "
        r"|CUDA error|CUDA_ERROR_|Cuda failure|NCCL (error|failure)|nccl\w+Error|uncorrectable ECC|Sanitizer: "
        r"|[Oo]ut of memory|RESOURCE_EXHAUSTED|oom[-_]kill|No space left on device|Disk quota exceeded"
        r"|command not found|: not found$|error while loading shared libraries|syntax error near|unbound variable"
        r"|(?i:\b(loss|gradients?)\b.{0,20}\bnan\b|\bnan (loss|gradients?|detected)\b)",
    ),
    _Kind(
        Clarity.SYMPTOM,
        1,
        r"Segmentation fault|Bus error|Illegal instruction|Floating point exception|\d (Aborted|Killed)\b"
        r"|^(Aborted|Killed)\b|Fatal Python error|terminate called|Signal \d+ \(SIG(?!TERM)|exited on signal"
        r"|MPI_Abort|MPI_ABORT was invoked|Fatal error in \w*MPI",
    ),
    _Kind(
        Clarity.SYMPTOM,
        2,
        r"(?i:\b(error|fatal): )|\b(ERROR|FATAL|FAILED|CRITICAL)\b|NCCL WARN|No such file|Permission denied",
    ),
)
_PATTERNS = [(kind, re.compile(kind.pattern)) for kind in _KINDS]
# Lines that are neither errors nor a sign that the process went on: warnings, rules, and launchers' reports.
_ASIDE = re.compile(
    r"NCCL INFO|Unable to register cu\w+ factory|Warning: |WARNING|(^|\] |\[)W\d{3,4} |^[-=_!*]{3,}|^= "
    r"|^srun: |^slurmstepd\S*: error: \*\*\*|^runferry: |^wandb: |^Failures:$|^Root Cause |^\[\d+\]:$|^\S+ FAILED$"
    r"|^This typically refers|^Please see the FAQ|^Terminated$|^Traceback \("
)
_FRAME = re.compile(r' +File ".*", line \d+')
_NAMED = re.compile(r"[A-Za-z_][\w.]*(: |$)")
_FAILED_IMPORT = re.compile(r"(Import|ModuleNotFound)Error")


@dataclass(frozen=True)
class ErrorLine:
    """A line that reports an error, by its index."""

    index: int
    clarity: Clarity


def final_error(lines: Sequence[str], patience: int = HANDLED_AFTER_LINES) -> ErrorLine | None:
    """`patience` is the most ordinary lines that may follow the error."""
    best, reach, between = None, patience, 0
    for index in reversed(range(len(lines))):
        line = lines[index]
        kind = _kind_of(lines, index)
        if kind is None:
            between += _is_ordinary(line)
            if between > reach:
                break
        elif between and _FAILED_IMPORT.match(line):  # programs often try an import, report it and go on
            break
        else:
            if best is None or kind.clarity <= best.clarity:
                best = ErrorLine(index, kind.clarity)
            if kind.reach is None:
                break
            reach, between = kind.reach, 0
    return best


def last_output(lines: Sequence[str]) -> str:
    return next((line for line in reversed(lines) if line.strip() and not _ASIDE.search(line)), "")


def excerpt(lines: Sequence[str], index: int) -> str:
    """The lines around an error. Of a long traceback the middle is left out."""
    start = index
    while start and lines[start - 1].startswith(" "):
        start -= 1
    start = start - 1 if start and _TRACEBACK in lines[start - 1] else index
    shown = list(lines[max(0, start - _BEFORE) : index + 1 + _AFTER])
    if len(shown) > _TRACEBACK_LINES + 2 * _BEFORE:
        shown[2 * _BEFORE : -_TRACEBACK_LINES] = ["  …"]
    text = "\n".join(markdown.cut(line, 400) for line in shown).strip("\n")
    return markdown.last_lines(text, _SHOWN_BYTES)


def _kind_of(lines: Sequence[str], index: int) -> _Kind | None:
    line = lines[index]
    above = lines[max(0, index - 3) : index]
    is_below_frame = any(map(_FRAME.match, above)) and above[-1].startswith(" ")
    if _ASIDE.search(line) or _FRAME.match(line) or (is_below_frame and line.startswith("    ")):
        return None  # a traceback quotes source code, which may hold any words
    known = next((kind for kind, pattern in _PATTERNS if pattern.search(line)), None)
    if is_below_frame and _NAMED.match(line) and not (known and known.clarity == Clarity.CONSEQUENCE):
        return _EXCEPTION  # whatever its class is called
    return known


def _is_ordinary(line: str) -> bool:
    """Indented lines are not: they continue a message, as a stack or a quoted source line does."""
    return bool(line[:1].strip()) and not _ASIDE.search(line)
