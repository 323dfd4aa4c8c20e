"""Regroups the lines of `status --usage`, and writes them as CSV for a spreadsheet."""

import csv
import io
from collections import defaultdict
from enum import StrEnum

from runferry.model.common.base import Json

FIGURES = ("jobs", "node_hours", "gpu_hours", "saved_gpu_hours", "uncounted_jobs")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class Grouping(StrEnum):
    """The columns that tell lines apart."""

    REPOSITORY = "repository"
    ACTOR = "actor"


def grouped(usage: Json, by: Grouping | None) -> Json:
    """One line for each repository or actor. Without `by`, each pair of them keeps its line."""
    if by is None:
        return usage | {"by": list(Grouping)}
    totals: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(int))
    for line in usage["usage"]:
        for name in (name for name in line if name not in list(Grouping)):
            totals[line[by]][name] += line[name]
    lines: list[Json] = [{by: name, **total} for name, total in totals.items()]
    lines.sort(key=lambda line: (-line["gpu_hours"], -line["node_hours"]))
    return usage | {"by": [by], "usage": lines}


def as_csv(usage: Json) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*usage["by"], *FIGURES])
    for line in usage["usage"]:
        names = (_as_text(line[column]) for column in usage["by"])
        writer.writerow([*names, *(round(line.get(column, 0), 4) for column in FIGURES)])
    return text.getvalue()


def _as_text(name: str) -> str:
    """An apostrophe keeps a spreadsheet from running a name as a formula, or reading 007 or 1e5 as a number."""
    return f"'{name}" if name.startswith(FORMULA_STARTS) or name[:1].isdigit() else name
