"""Finds the line of a key in TOML text that is known to be valid, since tomli keeps no positions."""

import re
from collections import Counter
from collections.abc import Iterator

import tomli

KeyPath = tuple[str, ...]

_PART = r"""(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')"""
_KEY = rf"{_PART}(?:[ \t]*\.[ \t]*{_PART})*"
_STATEMENT = re.compile(rf"\s*(?:\[\[?[ \t]*(?P<header>{_KEY})[ \t]*\]\]?|(?P<key>{_KEY})[ \t]*=)")
_VALUE_TOKEN = re.compile(
    r'''"""(?:\\.|[^\\])*?"{3,5}|\'\'\'.*?'{3,5}|"(?:\\.|[^"\\])*"|'[^']*'|#[^\n]*|[\[\]{}\n]''', re.DOTALL
)
_COMMENTS = re.compile(r"(?:\s*#[^\n]*)*")


def dotted(key: KeyPath) -> str:
    """The key as it is written in TOML."""
    parts = (part if re.fullmatch(r"[\w-]+|\[\d+\]", part, re.ASCII) else f'"{part}"' for part in key)
    return ".".join(parts).replace(".[", "[")


def position(index: int) -> str:
    """The part of a key path that names one table of an array of tables. It counts from 1, as people do."""
    return f"[{index + 1}]"


def line_of(key: KeyPath, text: str) -> int:
    """The key's line, else that of the nearest section or inline table around it, else 1."""
    longest, offset = 0, 0
    for found, start in _keys(text):
        shared = min(len(found), len(key))
        if shared > longest and found[:shared] == key[:shared]:
            longest, offset = shared, start
    return text.count("\n", 0, offset) + 1


def with_first_item(text: str, name: str, item: str) -> str:
    """The text with a plain string put first in a top-level list, which may also be missing or a single value."""
    start = next((start for key, start in _keys(text) if key == (name,)), None)
    if start is None:
        return f'{name} = ["{item}"]\n{text}'
    value = _VALUE_TOKEN.search(text, start)
    assert value, "the key holds a string or a list"
    items = f'["{item}", ' if value[0] == "[" else f'["{item}", {value[0]}]'
    return text[: value.start()] + items + text[value.end() :]


def _keys(text: str) -> Iterator[tuple[KeyPath, int]]:
    section: KeyPath = ()
    offset = 0
    arrays: Counter[KeyPath] = Counter()
    while (comments := _COMMENTS.match(text, offset)) and (match := _STATEMENT.match(text, comments.end())):
        offset = match.end()
        if match["header"]:
            section = _parts(match["header"])
            if match[0].endswith("]]"):
                arrays[section] += 1
                section += (position(arrays[section] - 1),)
            yield section, offset
        else:
            yield section + _parts(match["key"]), offset
            offset = _end_of_value(text, offset)


def _parts(key: str) -> KeyPath:
    parts: list[str] = []
    table = tomli.loads(f"[{key}]")
    while table:
        [(name, table)] = table.items()
        parts.append(name)
    return tuple(parts)


def _end_of_value(text: str, start: int) -> int:
    depth = 0
    for token in _VALUE_TOKEN.finditer(text, start):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if token[0] == "\n" and depth == 0:
            return token.end()
    return len(text)
