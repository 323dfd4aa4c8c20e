"""The daemon's log as a file that rotates, for hosts where no journal collects it."""

import atexit
import os
import queue
import threading
from contextlib import suppress
from pathlib import Path

import structlog

from runferry.errors import InputError

MAX_BYTES = 10 * 1024 * 1024
OLD_FILES = 5
WAITING_LINES = 10_000
CLOSE_SECONDS = 2


class LogFile:
    """Takes lines without blocking, and writes them in a thread, since the file may be on NFS.

    The file is opened for each write. So a standby daemon can share it, whichever of the two rotates it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: queue.Queue[str | None] = queue.Queue(WAITING_LINES)  # None ends the thread
        self._lost = 0
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._append("")
        except (PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError) as error:
            raise InputError(f"Cannot write the log file {path}: {error.strerror}") from None
        except OSError:
            pass  # A full disk must not keep the daemon from starting.
        self._writer = threading.Thread(target=self._write_all, name="log", daemon=True)
        self._writer.start()
        atexit.register(self.close)

    def msg(self, message: str) -> None:
        try:
            self._lines.put_nowait(message)
        except queue.Full:
            self._lost += 1

    debug = info = warning = error = critical = exception = msg

    def close(self) -> None:
        """Wait a moment for the lines that are not written yet."""
        with suppress(queue.Full):
            self._lines.put(None, timeout=CLOSE_SECONDS)
        self._writer.join(CLOSE_SECONDS)

    def _write_all(self) -> None:
        while True:
            taken = [self._lines.get(), *(self._lines.get() for _ in range(self._lines.qsize()))]
            self._write([line for line in taken if line is not None])
            if None in taken:
                return

    def _write(self, lines: list[str]) -> None:
        try:
            size = self._append("".join(f"{line}\n" for line in lines))
        except OSError:
            self._lost += len(lines)
            return
        if size >= MAX_BYTES:
            self._rotate()
        if lost := self._lost:
            self._lost -= lost
            structlog.get_logger().warning("logging.lost", lines=lost)

    def _append(self, text: str) -> int:
        """Return the file's new size."""
        with os.fdopen(os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
            file.write(text.encode())
            file.flush()
            return os.fstat(file.fileno()).st_size

    def _rotate(self) -> None:
        paths = [self._path, *(Path(f"{self._path}.{number}") for number in range(1, OLD_FILES + 1))]
        for number in reversed(range(OLD_FILES)):
            with suppress(OSError):  # there may be fewer so far
                paths[number].replace(paths[number + 1])
