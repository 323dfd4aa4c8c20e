"""The one YAML reader: bounded, with a line for every value, and scalars kept as they were typed.

It builds its own nodes from the parser's events, so no tag is ever acted on, and a limit is met
before the memory is spent. What a scalar means is the caller's decision: see `to_data`.
"""

import json
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import JsonValue
from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError, YAMLWarning
from ruamel.yaml.reader import ReaderError

from runferry.errors import InputError
from runferry.model.common.wording import quoted

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_NODES = 30_000  # with aliases written out
MAX_EXPANDED_CHARACTERS = 4 * 1024 * 1024

NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}
_JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]{0,17})(\.[0-9]{1,17})?")
NOT_TEXT = re.compile("[\0\ud800-\udfff]")

warnings.filterwarnings("ignore", category=YAMLWarning)


@dataclass(frozen=True, slots=True)
class Located:
    """A place in a file, for messages."""

    file: str
    line: int

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}"

    def error(self, message: str) -> InputError:
        return InputError(f"{self.where}: {message}")

    def within(self, text: str, offset: int) -> "Located":
        """The place of one character of a text that starts here."""
        return Located(self.file, self.line + text.count("\n", 0, offset))


@dataclass(frozen=True, slots=True)
class Scalar(Located):
    """A single value, as it was typed."""

    text: str
    plain: bool  # written without quotes, so it may stand for a number, a boolean or null

    @property
    def is_null(self) -> bool:
        return self.plain and self.text in NULLS


@dataclass(frozen=True, slots=True)
class Items(Located):
    """A list."""

    items: list["Node"]


@dataclass(frozen=True, slots=True)
class Table(Located):
    """A mapping."""

    entries: dict[str, "Node"]
    keys: dict[str, Scalar]  # where each key stands


Node = Scalar | Items | Table


def read_documents(text: str, file: str) -> list[Node]:
    """Every document that is not empty. Merge keys (`<<`) are applied. Raises only InputError."""
    if len(text) > MAX_BYTES:
        raise InputError(f"{file}: is larger than the limit of {MAX_BYTES // 1024} KiB.")
    documents = _Builder(_events(text, file), file).documents()
    return [node for node in documents if not (isinstance(node, Scalar) and node.is_null)]


def as_typed(scalar: Scalar) -> JsonValue:
    """A number or boolean only where JSON spells it the same: `8` and `true`, but not `3.10` or `007`."""
    if scalar.is_null:
        return None
    if scalar.plain and _JSON_SCALAR.fullmatch(scalar.text):
        value: JsonValue = json.loads(scalar.text)
        if json.dumps(value) == scalar.text:
            return value
    return scalar.text


def to_data(node: Node, scalar: Callable[[Scalar], JsonValue] = as_typed) -> JsonValue:
    """Plain data that shares nothing, even where the file used an alias."""
    if isinstance(node, Table):
        return {key: to_data(value, scalar) for key, value in node.entries.items()}
    if isinstance(node, Items):
        return [to_data(item, scalar) for item in node.items]
    return scalar(node)


def _events(text: str, file: str) -> Iterator[Any]:
    line = 1
    try:
        for event in YAML(typ="safe", pure=True).parse(text if text.endswith("\n") else text + "\n"):
            line = event.end_mark.line + 1
            yield event
    except MarkedYAMLError as error:
        raise _syntax_error(error, text, file) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(
            f"{file}:{line}: YAML does not allow the character U+{error.character:04X}."
        ) from None
    except (YAMLError, AssertionError, ValueError, OverflowError) as error:  # as for %YAML 1.3, "\UFFFFFFFF"
        raise InputError(f"{file}:{line}: not valid YAML: {quoted(str(error))}.") from None


def _syntax_error(error: MarkedYAMLError, text: str, file: str) -> InputError:
    lines = text.rstrip("\n").split("\n")
    mark = error.problem_mark or error.context_mark
    number = min(mark.line + 1, len(lines))
    message = f"not valid YAML: {error.problem}"
    if error.context and error.context_mark:
        message += f" ({error.context} that starts in line {error.context_mark.line + 1})"
    source = lines[number - 1]
    if "\t" in source:
        message += ". The line has a tab: use spaces"
    elif spaced := [n for n in (number, number - 1) if n and "\xa0" in lines[n - 1]]:
        message += f". Line {spaced[0]} has a no-break space: use plain spaces"
    elif source.startswith("```"):
        message += ". This is a Markdown fence: remove it"
    elif "${{" in source and "flow" in (error.context or ""):
        message += '. Inside [ ] or { }, an expression needs quotes: "${{ ... }}"'
    return InputError(f"{file}:{number}: {message}.")


@dataclass(frozen=True)
class _Anchored:
    """A node that has an anchor, with the size that each alias of it adds to the document."""

    node: Node
    nodes: int
    characters: int
    height: int


class _Builder:
    """Builds nodes from the parser's events, and counts them against the limits."""

    def __init__(self, stream: Iterator[Any], file: str) -> None:
        self._stream = stream
        self._file = file
        self._anchors: dict[str, _Anchored] = {}
        self._nodes = 0
        self._characters = 0
        self._deepest = 0

    def documents(self) -> Iterator[Node]:
        for event in self._stream:
            if isinstance(event, events.DocumentStartEvent):
                self._anchors.clear()
                yield self._node(next(self._stream), 1)

    def _node(self, event: Any, depth: int) -> Node:
        at = Located(self._file, event.start_mark.line + 1)
        if isinstance(event, events.AliasEvent):
            return self._alias(event.anchor, at, depth)
        nodes, characters, deepest = self._nodes, self._characters, self._deepest
        self._deepest = 0
        self._count(at, 1, len(getattr(event, "value", "")), depth)
        node = self._content(event, at, depth)
        if event.anchor:
            size = (self._nodes - nodes, self._characters - characters, self._deepest - depth)
            self._anchors[event.anchor] = _Anchored(node, *size)
        self._deepest = max(deepest, self._deepest)
        return node

    def _alias(self, name: str, at: Located, depth: int) -> Node:
        anchored = self._anchors.get(name)
        if anchored is None:
            raise at.error(
                f"the alias {quoted('*' + name)} has no anchor before it. If it is text, quote it."
            )
        self._count(at, anchored.nodes, anchored.characters, depth + anchored.height)
        return anchored.node

    def _count(self, at: Located, nodes: int, characters: int, depth: int) -> None:
        self._nodes += nodes
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise at.error(f"nested deeper than the limit of {MAX_DEPTH} levels.")
        if self._nodes > MAX_NODES or self._characters > MAX_EXPANDED_CHARACTERS:
            limits = f"{MAX_NODES:,} values and {MAX_EXPANDED_CHARACTERS >> 20} MiB"
            raise at.error(f"the file is past the limit of {limits}, counting what aliases stand for.")

    def _content(self, event: Any, at: Located, depth: int) -> Node:
        tag = event.tag
        if tag is not None and tag not in _CORE_TAGS:
            raise at.error(f"the YAML tag {quoted(tag)} is not supported. If it is text, quote it.")
        if isinstance(event, events.SequenceStartEvent):
            return Items(at.file, at.line, list(self._children(depth)))
        if isinstance(event, events.MappingStartEvent):
            return self._table(at, depth)
        if NOT_TEXT.search(event.value):
            raise at.error("an escape here stands for NUL or half a surrogate pair, which is not text.")
        plain = not tag.endswith(":str") if tag else not event.style
        first_line = at.line + 1 if event.style in ("|", ">") else at.line
        return Scalar(at.file, first_line, event.value, plain)

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._stream), events.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _table(self, at: Located, depth: int) -> Table:
        table = Table(at.file, at.line, {}, {})
        children = self._children(depth)
        for key, value in zip(children, children, strict=True):
            if not isinstance(key, Scalar):
                raise key.error("a key must be plain text. A value that starts with { or [ needs quotes.")
            if key.text in table.keys:
                first = table.keys[key.text].line
                raise key.error(f"the key {quoted(key.text)} is given twice; the first is in line {first}.")
            is_blank = isinstance(value, Scalar) and value.plain and not value.text
            # The parser places a missing value at the next token, which may be lines away.
            table.entries[key.text] = Scalar(at.file, key.line, "", True) if is_blank else value
            table.keys[key.text] = key
        if "<<" in table.keys and table.keys["<<"].plain:
            _merge(table)
        return table


def _merge(table: Table) -> None:
    key, merged = table.keys.pop("<<"), table.entries.pop("<<")
    for source in merged.items if isinstance(merged, Items) else [merged]:
        if not isinstance(source, Table):
            raise key.error("'<<' takes a mapping, or a list of mappings.")
        for name, value in source.entries.items():
            table.entries.setdefault(name, value)
            table.keys.setdefault(name, source.keys[name])
