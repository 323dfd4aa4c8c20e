import pytest

from runferry.model.rules import retries
from tests.support.rules import OUTCOMES, attempt, job


def attempts_until_it_stops(ending, allocation=lambda number: None, started=True):
    """Of a job with `retries: 1` and a `retry-on` that always matches."""
    failing = job("a", "ending", retries=1)
    for number in range(1, 10):
        failing.all_attempts.append(attempt(ending, allocation(number), started))
        if not (
            retries.should_retry(failing, OUTCOMES[ending]) or retries.may_retry_on(failing, OUTCOMES[ending])
        ):
            return number
    return None


@pytest.mark.parametrize(
    "ending, count",
    [("passed", 1), ("failed", 2), ("node failed", 2), ("timed out", 1), ("lost", 1), ("cancelled", 1)],
)
@pytest.mark.parametrize("allocation", [lambda _: None, lambda _: "same", str], ids=["job", "step", "moved"])
def test_a_job_and_a_step_get_the_same_number_of_runs(ending, count, allocation):
    assert attempts_until_it_stops(ending, allocation) == count


@pytest.mark.parametrize("ending, count", [("failed", 2), ("node failed", 3)])
def test_a_step_that_never_starts_in_its_allocation_is_not_retried_without_end(ending, count):
    assert attempts_until_it_stops(ending, lambda _: "same", started=False) == count


def test_a_step_that_only_waited_in_allocations_that_failed_keeps_its_retries():
    waited = [attempt("node failed", mark, started=False) for mark in "xyz"]
    assert retries.should_retry(job("a", "ending", *waited, retries=0), OUTCOMES["node failed"])


@pytest.mark.parametrize("stop, is_retried", [("cancelled", False), ("node failed", True)])
def test_a_cancelled_job_is_not_retried(stop, is_retried):
    stopped = job("a", "ending", attempt("node failed"), stop=OUTCOMES[stop])
    assert retries.should_retry(stopped, OUTCOMES["node failed"]) == is_retried


def test_a_withdrawn_candidate_costs_no_retry():
    listed = job("a", "ending", attempt("failed", role="withdrawn"), attempt("node failed"), retries=1)
    assert retries.should_retry(listed, OUTCOMES["node failed"])
