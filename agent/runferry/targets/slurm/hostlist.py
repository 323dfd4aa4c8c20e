"""Slurm's short form for a list of nodes."""

import itertools
import re


def expand(hostlist: str) -> list[str]:
    """`a[08-10],b` is a08, a09, a10 and b. Only for what Slurm printed, since the result has no bound."""
    names = []
    for host in re.findall(r"(?:\[[^\]]*\]|[^,\[\s])+", hostlist):
        parts = [_numbers(part) if part[0] == "[" else [part] for part in re.findall(r"\[.*?\]|[^\[]+", host)]
        names += ["".join(choice) for choice in itertools.product(*parts)]
    return names


def _numbers(ranges: str) -> list[str]:
    return [
        str(number).zfill(len(first))
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges)
        for number in range(int(first), int(last or first) + 1)
    ]
