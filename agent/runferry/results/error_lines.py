"""Finds the error that ended one process, in the lines that it printed.

The search starts at the end, since an early error may have been handled. The last error often only reports an
earlier one, so it gives way: a wrapper's to the error inside it, a crash to the message before it, and a test
runner's totals to its first failed test. All that is particular to a tool is in known_tools.toml.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from runferry.results import markdown
from runferry.results.known_tools import Tool, all_tools, any_of

HANDLED_AFTER_LINES = 50  # an error that more ordinary lines follow did not end the process
WALKED_LINES = 2000
_BEFORE, _AFTER, _TRACEBACK_LINES, _LAST_LINES = 3, 3, 24, 12
_SHOWN_BYTES = 4000
_CONTINUED_LINES = 4
_WRAPPED_CHARS = 60  # a line of prose that is this long and has no full stop goes on in the next

_FRAME = re.compile(r' +File ".*", line \d+')
_NAMED = re.compile(r"[A-Za-z_][\w.]*(: |$)")
_FAILED_IMPORT = re.compile(r"(Import|ModuleNotFound)Error")
_PROSE = re.compile(r"[A-Za-z]\S*( +[^\s\d]\S*){3} ")


class Clarity(IntEnum):
    """How much a line says about the cause. The clearest comes first."""

    CAUSE = 0
    SYMPTOM = 1
    CONSEQUENCE = 2


@dataclass(frozen=True)
class _Role:
    """What the lines under one key of the table mean. Both distances count ordinary lines."""

    clarity: Clarity
    looks_back: int | None  # how far before it an error may be that explains it. None: it needs no explaining
    counts_for: int = HANDLED_AFTER_LINES  # if more lines follow it, the program went on


_ROLES = {  # in the order in which they are tried
    "totals": _Role(Clarity.CONSEQUENCE, WALKED_LINES),
    "ignored": None,
    "victims": _Role(Clarity.CONSEQUENCE, HANDLED_AFTER_LINES),
    "wrappers": _Role(Clarity.CONSEQUENCE, WALKED_LINES),  # a parallel build goes on long after an error
    "diagnostics": _Role(Clarity.CAUSE, 5, WALKED_LINES),
    "errors": _Role(Clarity.CAUSE, None),
    "crashes": _Role(Clarity.SYMPTOM, 2),
    "hints": _Role(Clarity.SYMPTOM, 2, 5),
}


@dataclass(frozen=True)
class ErrorLine:
    """An error: the index of its line, and what a check says of it."""

    index: int
    clarity: Clarity
    text: str


class Output:
    """The lines of one process or test."""

    def __init__(self, lines: Sequence[str]) -> None:
        margin = re.compile(rf"^(\s*)(?:{any_of('margins').pattern})+")
        self._printed = lines
        self._lines = [margin.sub(r"\1", line).rstrip() for line in lines]
        self._box_starts = self._indent_boxes()
        self._searched: list[Tool] = []  # the test runners whose failed tests were looked for already

    def final_error(self, patience: int = HANDLED_AFTER_LINES) -> ErrorLine | None:
        """`patience` is the most ordinary lines that may follow the error."""
        found, found_key, reach, between = 0, "", patience, 0
        for index in range(len(self._lines))[: -WALKED_LINES - 1 : -1]:
            # This far back only a diagnostic counts, and one search is much quicker than all of them.
            is_near = between <= HANDLED_AFTER_LINES or any_of("diagnostics").search(
                self._lines[index].lstrip()
            )
            key = self._key_of(index) if is_near else ""
            role = _ROLES.get(key)
            if not role or between > role.counts_for:
                between += key != "ignored" and bool(self._lines[index][:1].strip())  # indented: it continues
                if between > reach:
                    break
                continue
            if between and _FAILED_IMPORT.match(self._lines[index]):
                break  # programs often try an import, report it and go on
            if key == "totals" and found_key in ("", "wrappers", "hints") and (test := self._test(index)):
                return test
            if found_key == "diagnostics" != key:
                continue
            # Ranks that share a stream interleave, so a victim may be printed before the crash that it follows from.
            if (found_key, key) == ("crashes", "victims") and not any_of("aborts").search(self._lines[found]):
                continue
            if key not in ("wrappers", "totals") or found_key in ("", "wrappers", "totals"):
                found, found_key = index, key
            if role.looks_back is None:
                break
            reach, between = role.looks_back, 0
        role = _ROLES.get(found_key)
        return ErrorLine(found, role.clarity, self._sentence(found)) if role else None

    def last_line(self) -> str:
        lines = (line.strip() for line in reversed(self._lines[-WALKED_LINES:]))
        return next((line for line in lines if line and not any_of("ignored").search(line)), "")

    def excerpt(self, error: ErrorLine | None) -> str:
        """The lines around an error, or else the last ones. Of a long traceback the middle is left out."""
        lines = self._printed
        shown = list(lines[-_LAST_LINES:])
        if error:
            start = error.index
            while start and self._lines[start - 1].startswith(" "):
                start -= 1
            start = start - 1 if start and "Traceback (" in lines[start - 1] else error.index
            shown = list(lines[max(0, start - _BEFORE) : error.index + 1 + _AFTER])
        if len(shown) > _TRACEBACK_LINES + 2 * _BEFORE:
            shown[2 * _BEFORE : -_TRACEBACK_LINES] = ["  …"]
        text = "\n".join(markdown.cut(line, 400) for line in shown).strip("\n")
        return markdown.last_lines(text, _SHOWN_BYTES)

    def near(self, error: ErrorLine) -> str:
        """The lines that may say where in the source an error is, the nearest first."""
        indexes = (error.index + offset for offset in (0, 1, -1, -2, -3, -4))
        is_placed = error.clarity == Clarity.CAUSE
        return "\n".join(self._lines[i] for i in indexes if is_placed and 0 <= i < len(self._lines))

    def _indent_boxes(self) -> set[int]:
        """Make each box one message, which its first line speaks for. Returns the indexes of those lines."""
        lines, starts, is_rule = self._lines, set(), any_of("boxes").match
        rules = [index for index, line in enumerate(lines) if is_rule(line)]
        for top, bottom in zip(rules[::2], rules[1::2], strict=False):
            if _PROSE.match(lines[top + 1]):
                starts.add(top + 1)
                is_warning = any_of("ignored").search(lines[top + 1])
                lines[top + 2 : bottom] = (
                    "" if is_warning else f" {line}" for line in lines[top + 2 : bottom]
                )
        return starts

    def _key_of(self, index: int) -> str:
        """The key of the table that matches the line, or "" for ordinary output."""
        line = self._lines[index]
        text = line.lstrip()
        above = self._lines[max(0, index - 3) : index]
        frame = next((each for each in reversed(above) if _FRAME.match(each)), None)
        if not text or _FRAME.match(line) or (frame and _indent(line) > _indent(frame)):
            return "ignored"  # a traceback quotes source code, which may hold any words
        key = next((key for key in _ROLES if any_of(key).search(text)), "")
        ends_traceback = frame and _indent(line) < _indent(frame) <= _indent(above[-1])
        if ends_traceback and key in ("", "hints") and _NAMED.match(text):
            return "errors"  # whatever its class is called
        return key or ("hints" if index in self._box_starts else "")

    def _sentence(self, index: int) -> str:
        """An error's line. A heading gives way to its first item, and a wrapped sentence is joined."""
        parts = [self._lines[index].strip()]
        is_prose = index in self._box_starts
        for line in map(str.strip, self._lines[index + 1 : index + 1 + _CONTINUED_LINES]):
            last = parts[-1]
            if not line or any_of("ignored").search(line) or _FRAME.match(f" {line}"):
                is_prose = False
                continue
            if last.endswith(":") or any_of("headings").search(f"{last}\n{line}"):
                parts[-1], is_prose = last.removesuffix(":") + ":", True
            elif not is_prose or len(last) < _WRAPPED_CHARS or ". " in f"{last} ":
                break
            parts.append(line)
        return any_of("trims").sub("", " ".join(parts)).strip()

    def _test(self, totals: int) -> ErrorLine | None:
        """The first failed test of the runner that printed these totals, with the error in its own output."""
        said = self._lines[totals].lstrip()
        tool = next(tool for tool in all_tools() if any(re.search(each, said) for each in tool.totals))
        if not tool.failed_test or tool in self._searched:
            return None
        self._searched.append(tool)
        lines = [line.lstrip() for line in self._lines]
        failures = enumerate(map(tool.failed_test.search, lines))
        index, failure = next((each for each in failures if each[1]), (0, None))
        if not failure:
            return None
        facts = failure.groupdict()
        own = list(_output_of_test(tool, facts["test"], lines))
        error = Output([self._lines[each] for each in own]).final_error()
        messages = [each for each in own if tool.test_message and tool.test_message.search(lines[each])]
        if error and error.clarity != Clarity.CONSEQUENCE:
            index, message = own[error.index], error.text
        elif messages:
            index, message = messages[-1], self._sentence(messages[-1])
        else:
            message = facts.get("message") or ""
        how = facts.get("how") or ""
        why = ": ".join(filter(None, [tool.words.get(how, how), message]))
        return ErrorLine(
            index, Clarity.CAUSE, f"{facts['test']}: {why}" if why else f"{facts['test']} failed"
        )


def _output_of_test(tool: Tool, name: str, lines: Sequence[str]) -> Iterator[int]:
    """The indexes of its lines. The name above them may lack the file, and join a class with a dot."""
    is_its_own = False
    for index, line in enumerate(lines):
        if tool.test_output and (found := tool.test_output.search(line)):
            is_its_own = found["test"] in (name, name.partition("::")[2].replace("::", ".", 1))
        elif is_its_own:
            yield index


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
