"""Finds the file and line of a failure among the repository's files, wherever the job had them."""

import posixpath
import re
import tarfile
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from runferry.results.reports.tally import Case

_PLACE = re.compile(r'(?<![\w./+@-])(?P<file>[\w./+@-]{1,300}\.\w{1,6})(?::|", line )(?P<line>\d{1,7})')
_INSTALLED = re.compile(r"/(?:site|dist)-packages/|/lib/python\d|^/usr/include/")


class RepositoryFiles:
    """The repository's files, indexed by their base names."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._by_name: dict[str, list[str]] = {}
        for path in paths:
            self._by_name.setdefault(posixpath.basename(path), []).append(path)

    def place(self, case: Case) -> tuple[str | None, int | None]:
        """The first line of the failure's text that is in the repository, else where the test begins."""
        for file, line in _mentions(case):
            if path := self._find(posixpath.normpath(file)):
                return path, line or None
        return None, None

    def _find(self, file: str) -> str | None:
        known = self._by_name.get(posixpath.basename(file), [])
        if file in known:
            return file
        # An installed library's utils.py is not the one in the repository's root.
        below = [p for p in known if file.endswith(f"/{p}") and ("/" in p or not _INSTALLED.search(file))]
        if below:
            return max(below, key=len)
        above = [path for path in known if path.endswith("/" + file.replace("../", ""))]
        return above[0] if len(above) == 1 else None


def _mentions(case: Case) -> Iterator[tuple[str, int | None]]:
    for found in _PLACE.finditer(f"{case.details}\n{case.message}"):
        yield found["file"], int(found["line"])
    if case.file:
        yield case.file, case.line


@lru_cache(maxsize=2)  # the jobs of a matrix share one tarball, and tend to fail together
def sources_in(tarball: Path) -> RepositoryFiles:
    """The files below the tarball's one top folder. Without it there are merely no annotations."""
    try:
        with tarfile.open(tarball, "r|gz") as archive:
            return RepositoryFiles(member.name.partition("/")[2] for member in archive if member.isfile())
    except (OSError, tarfile.TarError):
        return RepositoryFiles()
