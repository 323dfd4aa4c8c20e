"""The globs with which a run file names a job's files, in its workspace or in S3, on every kind of target."""

import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import PurePosixPath
from typing import NamedTuple

S3 = "s3://"
NOT = "!"
WILDCARD = re.compile(r"[*?\[]")

_TOKEN = re.compile(r"(?<![^/])\*\*(?:/|$)|\[!?[^]/]+\]|.")
_EXPRESSIONS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}

Parts = tuple[str, ...]


class _Rule(NamedTuple):
    """One pattern, split at its slashes, and whether what it matches is taken or excluded."""

    parts: Parts
    takes: bool


class Globs:
    """A set of paths, given by one or more lists of globs. A path is in it if any of the lists takes it.

    `*` stays within a folder and `**` crosses any number. A plain folder's name means all in it. A glob that
    starts with `!` excludes what it matches, and all below that. Within a list, the last match decides.
    """

    def __init__(self, *lists: Sequence[str]) -> None:
        self._lists = [list(_rules_of(globs)) for globs in lists]
        self.patterns = [rule.parts for rules in self._lists for rule in rules if rule.takes]

    def matches(self, path: str) -> bool:
        return self._takes(path, lambda parts: len(parts) in _reached(parts, path))

    def may_match_under(self, path: str) -> bool:
        return self._takes(path, lambda parts: bool(_reached(parts, path)))

    def asks_for(self, path: str) -> bool:
        """Whether it matches, or is a folder that a glob spells out.

        Folders that only a wildcard matches do not count, since the user never named them.
        """
        names = PurePosixPath(path).parts
        return self.matches(path) or self._takes(
            path, lambda parts: fixed_parts(parts)[: len(names)] == names
        )

    def _takes(self, path: str, applies: Callable[[Parts], bool]) -> bool:
        for rules in self._lists:
            for parts, takes in reversed(rules):
                if takes and applies(parts):
                    return True
                if not takes and len(parts) in _reached(parts, path):
                    break
        return False


def as_expressions(globs: Sequence[str]) -> list[str]:
    """The list for a shell script: POSIX extended regular expressions for paths as `find .` prints them.

    Each has `+` before it if it takes, or `-` if it excludes.
    """
    return [
        rf"{'+' if takes else '-'}^\./{''.join(map(_expression, _TOKEN.findall('/'.join(parts))))}$"
        for parts, takes in _rules_of(globs)
    ]


def top_folders(globs: Globs) -> list[str]:
    """Where a shell script looks. Only top folders, since `find` would follow a link on the way to a deeper one."""
    tops = {next(iter(parts), "*") for parts in globs.patterns}
    return ["."] if any(map(WILDCARD.search, tops)) else sorted(f"./{top}" for top in tops)


def fixed_start(glob: str) -> str:
    """The text before the first wildcard."""
    return WILDCARD.split(glob, maxsplit=1)[0]


def fixed_parts(pattern: Parts) -> Parts:
    wild = (index for index, part in enumerate(pattern) if WILDCARD.search(part))
    return pattern[: next(wild, len(pattern))]


def may_overlap(one: Parts, other: Parts) -> bool:
    """Whether a file could match both patterns. Only the fixed beginnings and ends of names and paths are compared."""
    for own, others in ((one, other), (other, one)):
        if own[-1:] == ("**",) and "." in "".join(own[-2:-1]) and own[-2] not in others:
            return False  # such a name is a file's, unless the other pattern goes through it too
    for pairs in (zip(one, other, strict=False), zip(one[::-1], other[::-1], strict=False)):
        if not all(_names_overlap(*names) for names in takewhile(lambda names: "**" not in names, pairs)):
            return False
    shorter, longer = sorted((one, other), key=lambda parts: len(parts) - parts[:-1].count("**"))
    return "**" in shorter or len(shorter) == len(longer) - longer[:-1].count("**")


def _names_overlap(one: str, other: str) -> bool:
    if not (WILDCARD.search(one) and WILDCARD.search(other)):
        return fnmatchcase(one, other) or fnmatchcase(other, one)
    starts = sorted(map(fixed_start, (one, other)))
    ends = sorted(re.split(r"[*?\]]", name)[-1][::-1] for name in (one, other))
    return starts[1].startswith(starts[0]) and ends[1].startswith(ends[0])


def is_s3(glob: str) -> bool:
    return glob.removeprefix(NOT).startswith(S3)


def in_workspace(globs: Sequence[str]) -> list[str]:
    return [glob for glob in globs if not is_s3(glob)]


def in_buckets(globs: Sequence[str]) -> Iterator[tuple[str, Globs]]:
    """Each S3 address to list, with the keys to take there: its own, less what later globs exclude."""
    for index, address in enumerate(globs):
        if address.startswith(S3):
            bucket, _, glob = address.removeprefix(S3).partition("/")
            start = f"{NOT}{S3}{bucket}/"
            excluded = (NOT + later.removeprefix(start) for later in globs[index:] if later.startswith(start))
            yield address, Globs([f"./{glob}", *excluded])


def _rules_of(globs: Sequence[str]) -> Iterator[_Rule]:
    for glob in globs:
        path, takes = PurePosixPath(glob.removeprefix(NOT)), not glob.startswith(NOT)
        if not path.is_absolute() and ".." not in path.parts:
            yield _Rule(path.parts, takes)
            if not takes or fixed_parts(path.parts) == path.parts:
                yield _Rule((*path.parts, "**"), takes)


def _reached(pattern: Parts, path: str) -> set[int]:
    """The places in the pattern at which the path can end. Unlike a regular expression, it never backtracks."""
    places = {0}
    for name in path.split("/"):
        for place, part in enumerate(pattern):
            if part == "**" and place in places:
                places.add(place + 1)
        live = [place for place in places if place < len(pattern)]
        places = {place + 1 for place in live if fnmatchcase(name, pattern[place])}
        places |= {place for place in live if pattern[place] == "**"}
    return places


def _expression(token: str) -> str:
    if token in _EXPRESSIONS:
        return _EXPRESSIONS[token]
    if token.startswith("[!"):
        listed = token[2:-1]
        inner = listed.strip("-")  # after the slash, a dash would make a range
        return f"[^/{inner}]" if inner == listed else f"[^/{inner}-]"
    if token.startswith("[^"):  # in a glob, that is no negation
        return rf"(\^|[{token[2:]})" if token != "[^]" else r"\^"
    if len(token) > 1:
        return token
    return "\\" + token if token in ".^$+(){[|\\" else token
