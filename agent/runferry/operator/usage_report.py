"""The reports of `status` over a period: what was used, by whom, and which jobs and tests were flaky."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum

from runferry.model.common.base import Json
from runferry.model.rules.flakiness import JOB, JobResult, PastResults
from runferry.operator.status import VERSION

FIGURES = ("jobs", "node_hours", "gpu_hours", "saved_gpu_hours", "uncounted_jobs")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
LISTED = 50  # jobs, and as many tests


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


def flaky(histories: Iterable[Sequence[JobResult]], since: float, now: float) -> Json:
    jobs: list[Json] = []
    tests: list[Json] = []
    for results in histories:
        for line in _lines(results):
            (tests if "test" in line else jobs).append(line)
    return {
        "version": VERSION,
        "time": now,
        "since": since,
        "jobs": _worst(jobs),
        "tests": _worst(tests),
        "unlisted": max(0, len(jobs) - LISTED) + max(0, len(tests) - LISTED),
    }


def _lines(results: Sequence[JobResult]) -> Iterator[Json]:
    """A failed run costs all its GPU-hours, for each test that failed in it. A run that passed costs none."""
    flakes: defaultdict[str, list[JobResult]] = defaultdict(list)
    for name, result in PastResults(results).flakes():
        flakes[name].append(result)
    for name, runs in flakes.items():
        yield {
            **results[-1].model_dump(include={"repository", "file", "job"}),
            **({} if name == JOB else {"test": name}),
            "flakes": len(runs),
            "runs": len(results),
            "gpu_hours": sum(each.gpu_seconds for each in runs if name in each.failed) / 3600,
        }


def _worst(lines: list[Json]) -> list[Json]:
    return sorted(lines, key=lambda line: (-line["gpu_hours"], -line["flakes"]))[:LISTED]
