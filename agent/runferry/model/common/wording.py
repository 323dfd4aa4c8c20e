"""Messages about bad input: how they show what the user typed, and how one run collects them all."""

import difflib
from collections.abc import Iterable
from itertools import islice
from types import TracebackType

from runferry.errors import InputError

LONGEST_QUOTE = 80
MAX_LISTED = 12
MAX_PROBLEMS = 30


def quoted(text: str) -> str:
    """Short, on one line, and with invisible characters spelled out."""
    return repr(text if len(text) <= LONGEST_QUOTE else text[:LONGEST_QUOTE] + "...")


def escaped(name: str) -> str:
    """A file's name, with what is not printable spelled out."""
    return name if name.isprintable() else ascii(name)[1:-1]


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, else lists some. It starts with a space, or is empty."""
    by_lower_case = {name.lower(): name for name in islice(known, 2000)}
    nearest = difflib.get_close_matches(word[:LONGEST_QUOTE].lower(), by_lower_case, n=1)
    if nearest:
        return f" Did you mean {quoted(by_lower_case[nearest[0]])}?"
    names = list(by_lower_case.values())
    listed = ", ".join(quoted(name) for name in names[:MAX_LISTED])
    return f" Known: {listed}{', ...' if len(names) > MAX_LISTED else '.'}" if names else ""


class FatalInputError(InputError):
    """An error after which it is useless or too costly to read on."""


class InputErrors(InputError):
    """Several errors, one on each line."""

    def __init__(self, messages: list[str]) -> None:
        more = ["There may be more errors."] if len(messages) >= MAX_PROBLEMS else []
        super().__init__("\n".join(messages[:MAX_PROBLEMS] + more))
        self.messages = messages


class Problems:
    """A block under `with problems:` ends at its first InputError, which is kept for `raise_any`.

    After MAX_PROBLEMS errors, counting repeats, they are raised at once, which bounds the work.
    """

    def __init__(self) -> None:
        self._messages: list[str] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, InputError) or isinstance(error, FatalInputError):
            return False
        self.add(error)
        return True

    def add(self, error: InputError) -> None:
        self._messages += error.messages if isinstance(error, InputErrors) else [str(error)]
        if len(self._messages) >= MAX_PROBLEMS:
            self.raise_any()

    def raise_any(self) -> None:
        if self._messages:
            raise InputErrors(list(dict.fromkeys(self._messages))) from None
