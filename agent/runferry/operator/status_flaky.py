"""`status --flaky`: the jobs and tests that have both failed and passed on the same code, the dearest first."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from runferry.model.common.base import Json
from runferry.model.rules.flakiness import JOB, JobResult, PastResults
from runferry.operator.status import VERSION

LISTED = 50  # jobs, and as many tests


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
