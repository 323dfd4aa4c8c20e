"""The daemon's log: JSON lines on stderr or in a file, or readable ones on a terminal. Libraries' messages too."""

import logging
import sys
from contextlib import suppress
from pathlib import Path

import structlog
from structlog.typing import EventDict, Processor

from runferry.daemon.process.log_file import LogFile


def configure_logging(level: int = logging.INFO, file: Path | None = None) -> None:
    log_file = LogFile(file) if file else None
    common: list[Processor] = [structlog.processors.add_log_level, structlog.processors.TimeStamper("iso")]
    rendering: list[Processor] = (
        # repr keeps a job's escape sequences from the terminal
        [
            structlog.dev.ConsoleRenderer(
                exception_formatter=structlog.dev.plain_traceback, repr_native_str=True
            )
        ]
        if sys.stderr.isatty() and not file
        else [structlog.processors.format_exc_info, _headline_first, structlog.processors.JSONRenderer()]
    )
    structlog.configure(
        processors=[*common, *rendering],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: log_file or _Stderr(sys.stderr),
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_LibraryHandler()], force=True)
    logging.captureWarnings(True)
    logging.getLogger("py.warnings").setLevel(logging.ERROR)  # deprecations are not the operator's to mind


def _headline_first(_logger: object, _level: str, line: EventDict) -> EventDict:
    """Put the time, level and event first, so that a line can be read without jq."""
    return {key: line[key] for key in ("timestamp", "level", "event")} | dict(line)


class _Stderr(structlog.WriteLogger):
    """Writes to stderr and ignores errors, so that a full disk or closed pipe cannot fail the step that logged."""

    def msg(self, message: str) -> None:
        with suppress(OSError):
            super().msg(message)

    debug = info = warning = error = critical = exception = msg


class _LibraryHandler(logging.Handler):
    """Passes what libraries log with Python's `logging` on to structlog."""

    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().warning(
            "library.warning", library=record.name, message=record.getMessage(), exc_info=record.exc_info
        )
