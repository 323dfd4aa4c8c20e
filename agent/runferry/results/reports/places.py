"""Finds the file and line of a failure among the repository's files, wherever the job had them."""

import posixpath
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from runferry.results.reports.tally import Case

_PLACE = re.compile(r'(?<![\w./+@-])(?P<file>[\w./+@-]{1,300}\.\w{1,6})(?::|\(|", line )(?P<line>\d{1,7})')
_LONG_PATH = re.compile(r"(?<![\w./+@:-])\.{0,2}/[\w./+@-]{1,300}\.\w{1,6}(?=[:(]\d)")
_INSTALLED = re.compile(r"/(?:site|dist)-packages/|/lib/python\d|^/usr/include/")


class RepositoryFiles:
    """The repository's files, indexed by their base names."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._by_name: dict[str, list[str]] = {}
        for path in paths:
            self._by_name.setdefault(posixpath.basename(path), []).append(path)

    def place(self, case: Case) -> tuple[str | None, int | None]:
        """The first line of the failure's text that is in the repository, else where the test begins."""
        if place := self.first_place(f"{case.details or case.output}\n{case.message}"):
            return place
        file = self._find(case.file) if case.file else None
        return file, (case.line or None) if file else None

    def first_place(self, text: str) -> tuple[str, int] | None:
        for found in _PLACE.finditer(text):
            if file := self._find(found["file"]):
                return file, int(found["line"]) or 1
        return None

    def relative(self, text: str) -> str:
        """The text with the repository's files named from its root."""
        return _LONG_PATH.sub(lambda found: self._find(found[0]) or found[0], text)

    def _find(self, file: str) -> str | None:
        file = posixpath.normpath(file)
        known = self._by_name.get(posixpath.basename(file), [])
        if file in known:
            return file
        # An installed library's utils.py is not the one in the repository's root.
        below = [p for p in known if file.endswith(f"/{p}") and ("/" in p or not _INSTALLED.search(file))]
        if below:
            return max(below, key=len)
        above = [path for path in known if path.endswith("/" + file.replace("../", ""))]
        return above[0] if len(above) == 1 else None


@lru_cache(maxsize=2)  # the jobs of a matrix share one list, and tend to fail together
def sources_in(names: Path) -> RepositoryFiles:
    """From a file of names that end in NUL. Without it there are merely no annotations."""
    try:
        return RepositoryFiles(names.read_text(errors="replace").split("\0")[:-1])
    except OSError:
        return RepositoryFiles()
