"""A scan as a shell script around GNU find, and how its output is read."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from shlex import join
from typing import Literal

from runferry.targets.hosts.interface import Entry, Found, Root
from runferry.targets.shell import with_values

_CACHED_FROM_ROWS = 1000  # shorter listings would only fill the cache with the rows of jobs that have ended
_END_OF_ROOT = "/dev/null"  # given to find after each root. For it, find prints an empty row and flushes
_KINDS: dict[str, Literal["file", "link"]] = {"f": "file", "l": "link"}
_HARMLESS = ("No such file", "Not a directory", "Permission denied", "Too many levels", "name too long")


def find_script(base: str, roots: Sequence[Root], seconds: float, limit: int) -> str:
    finds = [
        _find_command(list(alike))
        for _, alike in groupby(roots, lambda root: (root[1:], root.folder.count("/")))
    ]
    values = {"base": base, "finds": "\n".join(finds), "seconds": f"{seconds:f}"}
    return with_values("hosts/find.sh", rows=limit + len(roots), **values)


def _find_command(roots: Sequence[Root]) -> str:
    """For roots that differ only in their folder."""
    first = roots[0]
    words = ["find", *(path for root in roots for path in (root.folder, _END_OF_ROOT))]
    words += ["-regextype", "posix-extended", "-maxdepth", str(len(first.way) + first.depth)]
    words += ["-path", _END_OF_ROOT, "-printf", r"\0\c", "-o"]
    if first.way:
        folder = "/".join("[^/]+" for _ in first.folder.split("/"))
        names = [re.sub(r"[][\\.*+?^$(){}|]", r"\\\g<0>", name) for name in first.way]
        leading_there = folder + "".join(f"(/{name}" for name in names) + "(/.*)?" + ")?" * len(names)
        words += ["!", "-regex", leading_there, "-prune", "-o"]
        words += ["-regex", "/".join([folder, *names]) + "(/.*)?"]
    words += ["!", "-type", "d", "(", "-type", "l", "-o", "-name", first.name, ")"]
    return join([*words, "-printf", r"%y %s %i %T@ %m %C@ %p\0"])


def read_rows(roots: Sequence[Root], rows: Sequence[bytes]) -> list[Found]:
    """One item for each root that was finished, and one more for what came after them."""
    found, entry = [Found()], _entry if len(rows) < _CACHED_FROM_ROWS else _cached_entry
    for row in rows:
        while row.startswith(b"find: "):  # a complaint is a line before the row that follows it
            line, _, row = row.partition(b"\n")
            _note_complaint(found[-1], roots[len(found) - 1], line.decode(errors="replace"))
        if row:
            found[-1].entries.append(entry(row))
        else:
            found.append(Found())
    return found


def _note_complaint(found: Found, root: Root, line: str) -> None:
    found.is_missing |= line.startswith(f"find: '{root.folder}': No such file")
    if not any(words in line.rpartition(": ")[2] for words in _HARMLESS):
        found.error = line.removeprefix("find: ")


def _entry(row: bytes) -> Entry:
    kind, size, inode, modified, mode, changed, path = os.fsdecode(row).split(" ", 6)
    facts = int(size), int(inode), _nanoseconds(modified), int(mode, 8), _nanoseconds(changed)
    return Entry(path, _KINDS.get(kind, "special"), *facts)


def _nanoseconds(time: str) -> int:
    seconds, _, fraction = time.partition(".")
    return int(seconds) * 10**9 + int(fraction[:9].ljust(9, "0"))


_cached_entry = lru_cache(maxsize=8192)(_entry)  # from one pass over the logs to the next, few rows change
