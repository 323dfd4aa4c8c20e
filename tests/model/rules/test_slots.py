from collections import Counter

import pytest

from runferry.model.config.policy import RepoConfig
from runferry.model.data.state import Choice, Demand
from runferry.model.rules.slots import apply_limits, is_deferred, share_slots
from tests.support.rules import attempt, job, request


def gpus(name, count, stage="ready"):
    return job(name, stage, demand=Demand(gpus=count))


def listed(name, *queued_on):
    """It asks for one GPU on `small`, and for four on `large`."""
    choices = {"small": Choice(demand=Demand(gpus=1)), "large": Choice(demand=Demand(gpus=4))}
    candidates = (attempt(target=target, role="candidate") for target in queued_on)
    return job(name, "ready", *candidates, choices=choices, demand=Demand(gpus=1))


@pytest.mark.parametrize(
    "limit, target, jobs, fitting",
    [
        ({}, "dgx", [gpus("a", 64), gpus("b", 64)], "ab"),
        ({"max_jobs": 2}, "dgx", [gpus("a", 0, "running"), gpus("b", 0), gpus("c", 0)], "b"),
        ({"max_jobs": 1}, "dgx", [gpus("a", 0, "ending"), gpus("b", 0)], "b"),
        ({"max_total_gpus": 4}, "dgx", [gpus("a", 2, "queued"), gpus("big", 4), gpus("small", 1)], ""),
        ({"max_total_gpus": 4}, "dgx", [gpus("a", 4, "queued"), gpus("b", 1), gpus("c", 0)], "c"),
        ({"max_total_gpus": 4}, "dgx", [gpus("a", None)], ""),
        ({"max_jobs": 1}, "large", [listed("a", "small"), listed("b")], "a"),
        ({"max_total_gpus": 4}, "small", [listed("a"), listed("b")], "ab"),
        ({"max_total_gpus": 4}, "large", [listed("a"), listed("b")], "a"),
        ({"max_total_gpus": 4}, "large", [listed("a", "small")], "a"),
        ({"max_total_gpus": 4}, "large", [listed("a", "small"), listed("b", "small")], ""),
        ({"max_total_gpus": 4}, "small", [listed("a", "large"), listed("b")], "a"),
    ],
)
def test_a_repositorys_limits(limit, target, jobs, fitting):
    ready = [each for each in jobs if each.phase == "waiting"]
    found, _ = apply_limits(RepoConfig(targets=(target,), **limit), [request(*jobs)], ready, target)
    assert "".join(each.spec.name for each in found) == fitting


@pytest.mark.parametrize(
    "active, slots, chosen",
    [({}, 0, ""), ({}, 3, "axb"), ({"one": 2}, 3, "xya"), ({}, 9, "axbyc")],
)
def test_a_slot_goes_to_the_repository_with_the_fewest_jobs(active, slots, chosen):
    ready = {"one": [job(name) for name in "abc"], "two": [job(name, ready_at=1) for name in "xy"]}
    assert "".join(each.spec.name for each in share_slots(ready, Counter(active), slots)) == chosen


@pytest.mark.parametrize("not_before, waits", [(100, False), (101, True), (160, True), (3700, False)])
def test_a_clock_that_steps_back_prolongs_no_deferral(not_before, waits):
    assert is_deferred(not_before, 100) == waits
