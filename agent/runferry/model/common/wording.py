"""How messages about bad input show what the user typed, and what they may have meant."""

import difflib
from collections.abc import Iterable
from itertools import islice

LONGEST_QUOTE = 80
MAX_LISTED = 12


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
