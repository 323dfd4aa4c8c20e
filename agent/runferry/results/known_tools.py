"""The table of tools, known_tools.toml: regular expressions for what each tool prints.

Unless a key says otherwise, its patterns are searched in one line, without that line's indentation and margin.
"""

import re
import tomllib
from functools import cache
from pathlib import Path

from runferry.model.common.base import ConfigSection

Patterns = tuple[str, ...]


class Tool(ConfigSection):
    """One table. A line that several keys match counts for the first of them, in this order."""

    totals: Patterns = ()  # a test runner's last word, that tests failed
    ignored: Patterns = ()  # neither an error nor a sign that the program went on
    victims: Patterns = ()  # it failed because another process did
    wrappers: Patterns = ()  # it only reports that something inside it failed
    diagnostics: Patterns = ()  # errors that come in a series, of which the first counts, as a compiler's do
    errors: Patterns = ()  # the error that ends a program
    crashes: Patterns = ()  # a signal or an abort, which the line before it may explain
    hints: Patterns = ()  # it reads like an error, but counts only close to the end

    failed_test: re.Pattern[str] | None = None  # has the group `test`, and perhaps `how` or `message`
    test_output: re.Pattern[str] | None = None  # begins the output of the group `test`, and ends any other's
    test_message: re.Pattern[str] | None = None  # an error only in a failed test's output
    words: dict[str, str] = {}  # a plainer word for each value of `failed_test`'s group `how`

    aborts: Patterns = ()  # the crashes that a victim's line can explain, since the program chose to end
    headings: Patterns = ()  # a line, LF and the next line, if the next one says what the error is
    boxes: Patterns = ()  # the rule above and below a message
    margins: Patterns = ()  # what a tool puts before each line that it passes on
    trims: Patterns = ()  # left out of the line that a check leads with
    ranks: Patterns = ()  # its one group is the rank that failed first. It may span lines
    proxies: Patterns = ()  # shows that srun's tasks are a launcher's helpers, and not the ranks
    stops: Patterns = ()  # the job was told to stop, so what follows is no cause
    time_limits: Patterns = ()  # the same, but only in a job that timed out: a script may outlive its step


@cache
def all_tools() -> list[Tool]:
    tables = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return [Tool(**table) for table in tables.values()]


@cache
def any_of(key: str) -> re.Pattern[str]:
    """One pattern for this key of all tools."""
    return re.compile("|".join(pattern for tool in all_tools() for pattern in getattr(tool, key)))
