"""Where the forms of one source lie in a request's folder."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class SourcePaths:
    """Each archive has one top folder. The three are made only for targets that keep no git store."""

    archive: Path  # a .tar.gz of what is under .git. An earlier release put the files there too

    @property
    def files(self) -> Path:
        """A .tar.gz of the files, for a place that has no git to write them."""
        return self.archive.with_suffix(".files")

    @property
    def indexes(self) -> Path:
        """A .tar.gz of git's index files, which have the sizes of those files."""
        return self.archive.with_suffix(".indexes")

    @property
    def names(self) -> Path:
        """The commit's file names, each ending in NUL."""
        return self.archive.with_suffix(".names")

    @property
    def checkout(self) -> Path:
        """The git repository that all else is made from."""
        return self.archive.with_suffix(".checkout")
