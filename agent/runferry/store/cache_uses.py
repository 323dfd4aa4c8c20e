"""When each cache was last used: one small file for each, in the state folder. Call all of this in a thread.

The file is also the cache's lock. A submit notes its use after its attempt is in the record, and a removal holds the
lock while it reads the record and moves the cache away. So the removal sees the job, or the job waits for it.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TextIO

from runferry.model.data.origin import Origin


class Use(NamedTuple):
    """The last use of a cache. Its owner is empty if the state folder was lost since."""

    at: float
    repository: str = ""
    scope: str = ""


class CacheUses:
    """Reads, writes and locks those files."""

    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "caches"

    def note(self, name: str, origin: Origin, now: float) -> bool:
        """Record that a job is about to use the cache. Returns False if the cache is being removed just now."""
        with suppress(OSError), self._open(name) as file:  # a full disk must not fail the job
            if not _lock(file, fcntl.LOCK_SH):
                return False
            file.truncate(0)
            print(origin.repository.name, origin.cache_scope, file=file, flush=True)
            os.utime(file.fileno(), (now, now))
        return True

    def last(self, name: str, now: float) -> Use:
        """The cache's last use. One that has no file yet counts as used now."""
        is_new = not (self._folder / name).exists()
        with self._open(name) as file:
            if is_new:
                os.utime(file.fileno(), (now, now))
            file.seek(0)
            return Use(os.fstat(file.fileno()).st_mtime, *file.read().split()[:2])

    def names(self) -> list[str]:
        return sorted(path.name for path in self._folder.glob("*"))

    def lock(self, name: str) -> TextIO | None:
        """Keep jobs off the cache until the result is closed. None if it is locked already."""
        file = self._open(name)
        if _lock(file, fcntl.LOCK_EX):
            return file
        file.close()
        return None

    def forget(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def _open(self, name: str) -> TextIO:
        self._folder.mkdir(exist_ok=True)
        return (self._folder / name).open("a+", encoding="utf-8", errors="replace")


def _lock(file: TextIO, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
