"""Errors that reach a person, sorted by who can fix them. Each has its exit code and no traceback."""

from typing import Any, Literal


class RunferryError(Exception):
    """An error that is printed as a message, with no traceback."""

    exit_code = 3


class InputError(RunferryError):
    """Bad usage, file or config, or a refused request. The message says where and why."""

    exit_code = 2


class UnavailableError(RunferryError):
    """Something that runferry depends on gave no usable answer. Trying again later may work."""

    kind: Literal["failure", "rejection", "limit"] = "failure"  # each is tried again at its own pace


class DiskError(UnavailableError):
    """The daemon's own state folder cannot be written: most likely its disk or quota is full."""


class RecordError(DiskError):
    """The record was deleted or is corrupt. The message gives the remedy."""


Transient = UnavailableError | OSError
"""The errors that may pass by themselves."""


def describe_error(error: Exception, loop: str, bound_log: Any = None) -> str:
    """The words for a job's check. A bug's traceback is logged, and it is only named: it may quote a secret."""
    if isinstance(error, RunferryError | OSError):
        return str(error)
    import structlog  # the client starts faster without it

    (bound_log or structlog.get_logger()).error("loop.failed", loop=loop, exc_info=error)
    return f"An error in runferry ({type(error).__name__}); see the daemon's log"
