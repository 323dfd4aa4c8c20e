"""Replaces secrets in a stream of output with `***`, however the stream is cut into reads.

Output that ends as a secret begins is held back. It is handed to the caller as a reference into the
secret, not as bytes, so that it can be stored and picked up after a restart. Secrets that overlap share one mask.
"""

import base64
import html
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from urllib.parse import quote, quote_plus

MASK = b"***"
Held = tuple[int, int]  # which form of which secret, and how much of it

SHORTEST_DERIVED = 4  # masking a line such as `{` would ruin the log and hide nothing
SHORTEST_CUT_OFF = 8  # output that ends this far into a secret was cut while printing it
BASE64_COLUMNS = 76
GENERATIONS = 1 << 16
# The second number of `Held` is the bytes held, plus this much for each of them that a written mask covers.
LENGTHS = 1 << 32
KEPT_GENERATIONS = 8  # for streams whose output was held back just as a value was added
# Lines that many files of a kind share. Masking them would hide nothing, and would damage those other files.
_COMMON_LINE = re.compile(
    r"""
    -----(BEGIN|END)\ [A-Z0-9\ ]+-----                       # PEM
    | \[[\w\ .-]+\]                                          # a section of an INI file
    | (-\ )?"?[\w.-]+"?:\ ?[{\[]?                            # a key whose value is in the next lines
    | (apiVersion:\ v1 | kind:\ Config | preferences:\ \{\})  # a kubeconfig
    | "type":\ "service_account",? | "\w+":\ "(https://[\w.]+\.google(apis)?\.com/[\w/]*|googleapis\.com)",?
    """,
    re.VERBOSE,
)
_COLOUR = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\(B)")

COMMAND = b"::add-mask::"
MAX_VALUE_BYTES = 64 * 1024

_MARGIN = rb"(?<![^\r\n])[ \t]*(?:\d+: +)?"  # `srun --label` puts the rank first
_LINE = re.compile(rb"(%s%s)([^\r\n]*)" % (_MARGIN, COMMAND))
_LAST_LINE = re.compile(_MARGIN + rb"(:[^\r\n]*)")
_ESCAPES = (("%0D", "\r"), ("%0A", "\n"), ("%25", "%"))


class Masker:
    """Hides one set of secrets, in every form in which programs commonly print them."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self._values = frozenset(values)
        forms = {form.encode(errors="replace") for value in self._values for form in _forms(value)}
        # A stored `held` has an index into this list, so the order must not change between releases.
        self._forms = sorted(forms, key=lambda form: (-len(form), form))
        # Part of each index: one stored before the secrets changed must not select, and so reveal, another.
        self._generation = zlib.crc32(b"\n".join(self._forms)) % GENERATIONS
        self._forms_by_generation = {self._generation: self._forms}

    def including(self, values: Iterable[str]) -> "Masker":
        """A masker that also hides these values.

        After a rotation, earlier jobs hold the old value and later ones the new.
        """
        all_values = self._values.union(values)
        if all_values == self._values:
            return self
        wider = Masker(all_values)
        recent = list(self._forms_by_generation.items())[-KEPT_GENERATIONS:]
        wider._forms_by_generation = dict(recent) | wider._forms_by_generation
        return wider

    def feed(self, data: bytes, held: Held | None) -> tuple[bytes, Held | None]:
        """Return what is safe to write, and the `held` to pass with the stream's next read."""
        recalled, position = self._recall(held)
        data = recalled + data
        if not self._forms:
            return data, None
        if b"\x1b" in data:
            data = self._uncover(data)
        beginnings = self._beginnings(data)
        hold = min(beginnings, default=len(data))  # the next read may complete a match that starts here
        pieces = []
        for start, end in self._matches(data, hold):
            if start >= position:
                pieces.append(data[position:start])
            if end > position:
                position = end
        pieces.append(data[position:hold])
        if hold == len(data):
            return MASK.join(pieces), None
        length = max(0, position - hold) * LENGTHS + len(data) - hold
        return MASK.join(pieces), (beginnings[hold] * GENERATIONS + self._generation, length)

    def flush(self, held: Held | None) -> bytes:
        """What was held back, now that the stream has ended."""
        rest, covered = self._recall(held)
        if len(rest) >= SHORTEST_CUT_OFF:
            return b"" if covered else MASK
        return self._mask(b"", held)

    def mask_text(self, text: str) -> str:
        return self._mask(text.encode(errors="replace")).decode(errors="replace")

    def _mask(self, last: bytes, held: Held | None = None) -> bytes:
        return self.feed(last + b"\n", held)[0][:-1]  # no form holds a line end, so nothing is held

    def _recall(self, held: Held | None) -> tuple[bytes, int]:
        """The held bytes, and how many of them are also the end of a secret that is masked already."""
        if held is None:
            return b"", 0
        index, generation = divmod(held[0], GENERATIONS)
        covered, length = divmod(held[1], LENGTHS)
        forms = self._forms_by_generation.get(generation, [])
        return (forms[index][:length], covered) if index < len(forms) else (MASK, 0)

    def _uncover(self, data: bytes) -> bytes:
        """Take the colour out of lines in which it splits a secret, as `grep --color` does."""
        plain = _COLOUR.sub(b"", data)
        present = [form for form in self._forms if form in plain]
        if not present:
            return data
        lines = zip(data.split(b"\n"), plain.split(b"\n"), strict=True)
        return b"\n".join(
            bare if any(bare.count(form) > line.count(form) for form in present) else line
            for line, bare in lines
        )

    def _matches(self, data: bytes, before: int) -> list[tuple[int, int]]:
        """The start and end of each match that starts before this place, in order. They may overlap."""
        spans = []
        for form in [form for form in self._forms if form in data]:
            size, start = len(form), data.find(form)
            while 0 <= start < before:
                end = start + size
                spans.append((start, end))
                start = data.find(form, start + 1)
                # In a run such as `0000`, skip to the last match that overlaps this one.
                if 0 < start < end:
                    start = data.rfind(form, start, min(end, before) + size - 1)
        return sorted(spans, key=itemgetter(0))

    def _beginnings(self, data: bytes) -> dict[int, int]:
        """Each place from which the rest of the data is the start of a form, with that form's index."""
        last_line = data.rfind(b"\n") + 1
        found = {}
        for index, form in enumerate(self._forms):
            start = data.find(form[:1], max(last_line, len(data) - len(form) + 1))
            while start != -1:
                if form.startswith(data[start:]):
                    found[start] = index
                start = data.find(form[:1], start + 1)
        return found


def _forms(value: str) -> set[str]:
    """The ways in which programs commonly print a value, each within one line."""
    lines = {line.strip() for line in value.splitlines()} - {""}
    if not lines:
        return set()
    own_lines = {line for line in lines if not _COMMON_LINE.fullmatch(line)}
    derived = own_lines | set(_encodings(value)) | set(_encodings(value.strip()))
    forms = {form for form in derived if len(form) >= SHORTEST_DERIVED and "\n" not in form}
    return forms | lines if len(lines) == 1 else forms


def _encodings(value: str) -> Iterator[str]:
    raw = value.encode(errors="replace")
    yield from (quote(raw), quote(raw, safe=""), quote_plus(raw))
    yield from (json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1])
    yield value.replace("'", "'\\''")  # as `set -x` quotes it
    as_text = html.escape(value, quote=False)  # as test reports hold it
    yield from (as_text, as_text.replace('"', "&quot;"), html.escape(value))
    yield base64.b64encode(raw).decode()
    for offset in range(3):
        inner = _base64_within(raw, offset)
        yield from (inner, inner.replace("+", "-").replace("/", "_"))
    wrapped = _base64_within(raw, 0)
    yield from (wrapped[at : at + BASE64_COLUMNS] for at in range(0, len(wrapped), BASE64_COLUMNS))


def _base64_within(raw: bytes, offset: int) -> str:
    """The characters that depend on the value alone, within a longer text such as `user:password`."""
    encoded = base64.b64encode(bytes(offset) + raw).decode()
    first, last = (offset * 8 + 5) // 6, (offset + len(raw)) * 8 // 6
    return encoded[first:last]


@dataclass(frozen=True)
class MaskCommands:
    """One read of a stream, with the values of its commands taken out."""

    output: bytes
    values: list[str]
    withheld: bytes  # a last line that is, or may become, a command. It goes before the stream's next read


def take_commands(data: bytes, is_last: bool = False) -> MaskCommands:
    """Find the lines `::add-mask::VALUE`, with which a job names a secret as it would in Actions."""
    withheld = b""
    last = _LAST_LINE.fullmatch(data, max(data.rfind(b"\n"), data.rfind(b"\r")) + 1)
    if last and not is_last and COMMAND.startswith(last[1][: len(COMMAND)]):
        data, withheld = data[: last.start(1)], last[1][: len(COMMAND) + MAX_VALUE_BYTES]
    if COMMAND not in data:  # far quicker than a regular expression
        return MaskCommands(data, [], withheld)
    values = [_unescaped(value[:MAX_VALUE_BYTES]) for _, value in _LINE.findall(data) if value.strip()]
    return MaskCommands(_LINE.sub(rb"\1" + MASK, data), values, withheld)


def _unescaped(value: bytes) -> str:
    text = value.decode(errors="replace")
    for escape, character in _ESCAPES:
        text = text.replace(escape, character)
    return text.strip()
