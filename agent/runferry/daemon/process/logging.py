"""The daemon's log: JSON lines on stderr or in a file, or readable ones on a terminal. Libraries' messages too."""

import atexit
import logging
import os
import queue
import sys
from contextlib import suppress
from functools import partial
from io import TextIOWrapper
from logging.handlers import QueueHandler, QueueListener, RotatingFileHandler
from pathlib import Path

import structlog
from structlog.dev import ConsoleRenderer, plain_traceback
from structlog.processors import JSONRenderer, TimeStamper, add_log_level, format_exc_info
from structlog.typing import EventDict, Processor

from runferry.errors import InputError

MAX_BYTES = 10 * 1024 * 1024
OLD_FILES = 5
MAX_WAITING_LINES = 10_000


def configure_logging(level: int = logging.INFO, file: Path | None = None) -> None:
    logging.raiseExceptions = False  # a full disk or a closed pipe must not fail the code that logged
    output = logging.Logger("runferry")
    output.addHandler(_in_a_thread(LogFile(file)) if file else logging.StreamHandler())
    rendering: list[Processor]
    if sys.stderr.isatty() and not file:  # repr keeps a job's escape sequences from the terminal
        rendering = [ConsoleRenderer(exception_formatter=plain_traceback, repr_native_str=True)]
    else:
        rendering = [format_exc_info, _headline_first, JSONRenderer()]
    structlog.configure(
        processors=[add_log_level, TimeStamper("iso"), *rendering],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: output,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_LibraryHandler()], force=True)
    logging.captureWarnings(True)
    logging.getLogger("py.warnings").setLevel(logging.ERROR)  # deprecations are not the operator's to mind


def _headline_first(_logger: object, _level: str, line: EventDict) -> EventDict:
    """Put the time, level and event first, so that a line can be read without jq."""
    return {key: line[key] for key in ("timestamp", "level", "event")} | dict(line)


def _in_a_thread(file: "LogFile") -> logging.Handler:
    """Takes lines without blocking, since the file may be on NFS."""
    handler = QueueHandler(queue.Queue(MAX_WAITING_LINES))
    handler.handleError = file.handleError  # type: ignore[method-assign]
    listener = QueueListener(handler.queue, file)
    listener.start()
    atexit.register(listener.stop)
    return handler


class LogFile(RotatingFileHandler):
    """A private file that is opened for each line. So a standby daemon can share it, whichever rotates it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, maxBytes=MAX_BYTES, backupCount=OLD_FILES, delay=True)
        self._lost = 0
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._open().close()
        except (PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError) as error:
            raise InputError(f"Cannot write the log file {path}: {error.strerror}") from None
        except OSError:
            pass  # A full disk must not keep the daemon from starting.

    def emit(self, record: logging.LogRecord) -> None:
        lost = self._lost
        super().emit(record)
        with suppress(OSError):
            self.close()
        if lost and lost == self._lost:
            self._lost -= lost
            structlog.get_logger().warning("logging.lost", lines=lost)

    def handleError(self, record: logging.LogRecord) -> None:
        self._lost += 1

    def _open(self) -> TextIOWrapper:
        return open(self.baseFilename, "a", encoding="utf-8", opener=partial(os.open, mode=0o600))


class _LibraryHandler(logging.Handler):
    """Passes what libraries log with Python's `logging` on to structlog."""

    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().warning(
            "library.warning", library=record.name, message=record.getMessage(), exc_info=record.exc_info
        )
