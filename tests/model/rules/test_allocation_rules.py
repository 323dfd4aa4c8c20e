import pytest

from runferry.model.rules import allocations
from tests.support.rules import attempt, job, request


@pytest.mark.parametrize(
    "need, step, stop, is_needed",
    [
        ("passed", "ready", None, True),
        ("passed", "running", None, True),
        ("passed", "running", "Withdrawn", False),
        ("passed", "blocked", None, True),
        ("running", "blocked", None, False),
        ("passed", "ending", None, False),
        ("passed", "failed", None, False),
    ],
)
def test_an_allocation_is_held_only_while_a_step_can_use_it(need, step, stop, is_needed):
    jobs = job("outside", need), job("step", step, *[attempt()] * (step == "running"), needs=("outside",))
    held = job("gpu", "running", attempt())
    assert allocations.is_needed(request(*jobs, stop=stop), held, jobs[1:], lambda _: False) == is_needed


@pytest.mark.parametrize(
    "endings, retries, conclusion",
    [
        ([], 0, None),
        (["skipped"] * 9, 0, None),
        (["node failed", "lost"], 0, None),
        (["node failed"] * 3, 0, "failure"),
        (["node failed"] * 3, 3, None),
        (["failed"], 3, "failure"),
        (["timed out"], 3, "timed_out"),
    ],
)
def test_when_an_allocation_is_not_requested_again(endings, retries, conclusion):
    ended = [job("gpu", ending, attempt(ending)) for ending in endings]
    outcome = allocations.outcome_without_retry(ended, [job(retries=retries)])
    assert (outcome and outcome.conclusion) == conclusion
