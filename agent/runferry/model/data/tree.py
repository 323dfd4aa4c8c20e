"""The files of a commit by their git ids, which tell whether two commits hold the same code."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runferry.model.common.globs import NOT, Globs, fixed_start


class TreeEntry(NamedTuple):
    """A file, folder or submodule, as `git ls-tree` lists it."""

    path: str
    mode: str
    type: str  # blob, tree or commit
    sha: str


@dataclass(frozen=True)
class Tree:
    """A commit's entries. Those of its top folder are always all there, and their ids cover everything below."""

    entries: Sequence[TreeEntry]
    is_deep: bool  # the entries below the top folder are all there too

    def covering(self, globs: Sequence[str]) -> list[TreeEntry]:
        """What must be the same for these files to be. Without globs or a deep list, that is the whole tree."""
        if not (globs and self.is_deep):
            return sorted(entry for entry in self.entries if "/" not in entry.path)
        taken = Globs(globs)
        starts = tuple(fixed_start(glob).removeprefix("./").rstrip("/.") for glob in globs if glob[0] != NOT)
        return sorted(
            entry
            for entry in self.entries
            if (entry.type == "blob" and entry.path.startswith(starts) and taken.matches(entry.path))
            or (entry.type == "commit" and taken.may_match_under(entry.path))
        )
