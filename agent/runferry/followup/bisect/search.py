"""Chooses the next image to try, or says what the runs so far prove. Pure.

Images are numbered by age: 0 is the last verified one, and the highest is the one that failed.
"""

from collections.abc import Sequence
from typing import Literal

from runferry.model.common.base import Value

Result = Literal["good", "bad", "skipped", "missing"]
TRIES_PER_IMAGE = 2  # where the cluster gets in the way
SUSPICIOUS_STREAK = 3


class ImageTrial(Value):
    """The result of running the job on one image."""

    image: int
    result: Result  # skipped: it ran, but says nothing of the image. missing: it could not be run
    reason: str = ""
    request: str = ""  # the id under which the operator finds its log


class Finding(Value):
    """What a bisection that has ended shows."""

    kind: Literal[
        "culprit",  # `bad` is the first bad image
        "range",  # the first bad image comes after `good`, and is `bad` at the latest
        "not_the_image",  # the verified image fails too
        "conflict",  # `bad` both passed and failed
        "unknown",  # the verified image could not be tried
    ]
    good: int = 0
    bad: int = 0
    confirmed: bool = False


def runs(trials: Sequence[ImageTrial]) -> int:
    return sum(trial.result != "missing" for trial in trials)


def next_move(count: int, trials: Sequence[ImageTrial], max_runs: int) -> int | Finding:
    may_run = runs(trials) < max_runs
    passed = {trial.image for trial in trials if trial.result == "good"}
    failed = {trial.image for trial in trials if trial.result == "bad"} | {count - 1}
    if both := passed & failed:
        return Finding(kind="conflict", bad=min(both))
    if 0 in failed:
        return Finding(kind="not_the_image")
    if 0 not in passed:
        return 0 if may_run and _may_try(0, trials) else Finding(kind="unknown")
    good, bad = max(passed), min(failed)
    if bad - good == 1:
        return _confirm(good, bad, count, trials, may_run)
    untried = [image for image in range(good + 1, bad) if _may_try(image, trials)]
    if not (untried and may_run):
        return Finding(kind="range", good=good, bad=bad)
    return min(untried, key=lambda image: (_tries(image, trials), abs(2 * image - good - bad)))


def _confirm(good: int, bad: int, count: int, trials: Sequence[ImageTrial], may_run: bool) -> int | Finding:
    """Ask for one more run before an image is blamed.

    A search alone would blame one for a flaky job or a broken cluster.
    """
    telling = [trial for trial in trials if trial.result in ("good", "bad")]
    seen = [count - 1, *(trial.image for trial in telling)]
    if len(seen) > len(set(seen)):
        return Finding(kind="culprit", good=good, bad=bad, confirmed=True)
    streak = [trial.result for trial in telling[-SUSPICIOUS_STREAK:]] == ["bad"] * SUSPICIOUS_STREAK
    image = good if streak else bad
    return image if may_run and _may_try(image, trials) else Finding(kind="culprit", good=good, bad=bad)


def _tries(image: int, trials: Sequence[ImageTrial]) -> int:
    return sum(trial.image == image for trial in trials)


def _may_try(image: int, trials: Sequence[ImageTrial]) -> bool:
    results = [trial.result for trial in trials if trial.image == image]
    return "missing" not in results and results.count("skipped") < TRIES_PER_IMAGE
