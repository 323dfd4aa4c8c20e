"""The files of a commit by their git ids, which tell whether two commits hold the same code."""

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from runferry.model.common.globs import NOT, Globs, fixed_start

LINK, SUBMODULE = "120000", "160000"
_SHAPE_THE_CHECKOUT = (".gitattributes", ".gitmodules", ".lfsconfig")
# A path like `folder/..`. Where it leads depends on whether the folder is a link too.
_UP_AGAIN = re.compile(r"[^./][^/]*/\.\.(/|$)")


class TreeEntry(NamedTuple):
    """A file, link or submodule, as `git ls-tree -r` lists it."""

    path: str
    mode: str
    sha: str


@dataclass(frozen=True)
class Tree:
    """All entries of a commit."""

    entries: Sequence[TreeEntry]
    links: Mapping[str, str] = field(default_factory=dict)  # by path, the text of each link
    # By path, the GITHUB_* variables that a file names.
    variables: Mapping[str, Collection[str]] = field(default_factory=dict)

    def matching(self, globs: Sequence[str]) -> list[TreeEntry]:
        taken = Globs(globs)
        starts = tuple(fixed_start(glob).removeprefix("./").rstrip("/.") for glob in globs if glob[0] != NOT)
        return [
            entry
            for entry in self.entries
            if (entry.path.startswith(starts) and taken.matches(entry.path))
            or (entry.mode == SUBMODULE and taken.may_match_under(entry.path))
            or (entry.mode == LINK and taken.asks_for(entry.path))
        ]

    def covering(self, globs: Sequence[str]) -> list[TreeEntry]:
        """What must be the same for a job to see the same under these globs. Without any, that is the whole tree."""
        if not globs:
            return list(self.entries)
        taken = Globs(globs)
        paths = {entry.path for entry in self.matching(globs)}
        paths.update(filter(taken.may_match_under, self.links))
        followed: set[str] = set()
        while links := (paths & self.links.keys()) - followed:
            followed |= links
            if any(_UP_AGAIN.search(self.links[link]) for link in links):
                return list(self.entries)
            ends = {
                posixpath.normpath(posixpath.join(posixpath.dirname(link), self.links[link]))
                for link in links
            }
            on_the_way = {way for end in ends for way in _ways_to(end)}
            paths |= {
                path for path, *_ in self.entries if path in on_the_way or not ends.isdisjoint(_ways_to(path))
            }
        folders = {way for path in paths for way in _ways_to(path)}
        paths |= {
            posixpath.normpath(f"{folder}/{name}") for folder in folders for name in _SHAPE_THE_CHECKOUT
        }
        return [entry for entry in self.entries if entry.path in paths]


def _ways_to(path: str) -> list[str]:
    """The path and all folders above it."""
    parts = path.split("/")
    return [".", *("/".join(parts[: length + 1]) for length in range(len(parts)))]
