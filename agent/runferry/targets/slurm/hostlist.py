"""Slurm's short form for a list of nodes."""

import itertools
import math
import re

_HOST = re.compile(r"(?:\[[^\]]*\]|[^,\[\s])+")  # one item of the list, with its ranges


def expand(hostlist: str) -> list[str]:
    """`a[08-10],b` is a08, a09, a10 and b. Only for what Slurm printed, since the result has no bound."""
    names = []
    for host in _HOST.findall(hostlist):
        parts = [_numbers(part) if part[0] == "[" else [part] for part in re.findall(r"\[.*?\]|[^\[]+", host)]
        names += ["".join(choice) for choice in itertools.product(*parts)]
    return names


def count(hostlist: str) -> int:
    """How many nodes it names, without listing them: `a[1-3,5]b[1-2],c` is 9."""
    total = 0
    for host in _HOST.findall(hostlist):
        groups = [re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", group) for group in re.findall(r"\[[^\]]*\]", host)]
        total += math.prod(sum(abs(int(b or a) - int(a)) + 1 for a, b in group) for group in groups)
    return total


def _numbers(ranges: str) -> list[str]:
    return [
        str(number).zfill(len(first))
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges)
        for number in range(int(first), int(last or first) + 1)
    ]
