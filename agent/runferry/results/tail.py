"""Turns a log's bytes into the text that a terminal would have been left showing."""

import re
from collections.abc import Iterator
from typing import BinaryIO

MAX_LINE_CHARS = 10_000
_HELD_BYTES = 64 << 10  # kept of each end of a line that goes on and on
_READ_BYTES = 256 << 10

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])")
_COLOUR = re.compile(r"(\x1b\[[0-9;]{0,40}m)")
# Also what `str.splitlines` would take for a line end, and the marks that reorder text on screen.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ufeff]")


def readable(data: bytes, keep_colour: bool = False) -> str:
    """Every LF is kept and none is added, because clients resume by line number."""
    text = data.decode(errors="replace")
    text = coloured(text) if keep_colour else printable(text)
    return "\n".join([_settle(line) for line in text.split("\n")])


def printable(text: str) -> str:
    """Drop colour and control characters, except tab, CR and LF."""
    return _UNPRINTABLE.sub("", _ESCAPE.sub("", text))


def coloured(text: str) -> str:
    """As `printable`, but colour stays. It is the only escape that can do a terminal no harm."""
    parts = _COLOUR.split(text)
    parts[::2] = map(printable, parts[::2])
    return "".join(parts)


def _settle(line: str) -> str:
    if "\r" in line:  # a progress bar: its last drawing is the one that counts
        line = next((drawing for drawing in reversed(line.split("\r")) if printable(drawing).strip()), "")
    if len(line) > MAX_LINE_CHARS:
        line = printable(line)  # colour does not count, and must not be cut in two
    if len(line) > MAX_LINE_CHARS:
        half = MAX_LINE_CHARS // 2 - 50
        return f"{line[:half]} [… a long line was cut here …] {line[-half:]}"
    return line


class LineBuffer:
    """Turns reads that end anywhere into whole lines, in bounded memory however long a line is."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, data: bytes) -> bytes:
        whole, end, rest = (self._unfinished + data).rpartition(b"\n")
        if len(rest) > 2 * _HELD_BYTES:
            rest = rest[:_HELD_BYTES] + rest[-_HELD_BYTES:]
        self._unfinished = rest
        return whole + end

    def flush(self) -> bytes:
        """The last line, if it had no end."""
        return self.feed(b"\n") if self._unfinished else b""


def line_blocks(file: BinaryIO) -> Iterator[bytes]:
    """The rest of a file, in blocks of whole lines."""
    buffer = LineBuffer()
    while data := file.read(_READ_BYTES):
        yield buffer.feed(data)
    yield buffer.flush()
