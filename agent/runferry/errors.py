"""Errors that reach a person, sorted by who can fix them. Each has its exit code and no traceback."""


class RunferryError(Exception):
    """An error that is printed as a message, with no traceback."""

    exit_code = 3


class InputError(RunferryError):
    """Bad usage, file or config, or a refused request. The message says where and why."""

    exit_code = 2


class UnavailableError(RunferryError):
    """Something that runferry depends on gave no usable answer. Trying again later may work."""


class DiskError(UnavailableError):
    """The daemon's own state folder cannot be written: most likely its disk or quota is full."""


class RecordError(DiskError):
    """The record was deleted or is corrupt. The message gives the remedy."""


def describe_bug(error: Exception) -> str:
    """What a user is told of an unexpected error, whose own text may hold anything."""
    return f"An error in runferry ({type(error).__name__}); see the daemon's log"
