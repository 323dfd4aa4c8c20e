import pytest

from runferry.model.rules import progress
from runferry.model.rules.progress import Skip, Start, Wait
from tests.support.rules import OUTCOMES, attempt, job, request


@pytest.mark.parametrize(
    "need, condition, action",
    [
        ("running", "always", Wait),
        ("passed", "success", Start),
        ("passed", "failure", Skip),
        ("failed", "success", Skip),
        ("failed", "failure", Start),
        ("timed out", "failure", Start),
        ("cancelled", "success", Skip),
        ("cancelled", "failure", Skip),
        ("cancelled", "always", Start),
        ("skipped", "success", Skip),
    ],
)
@pytest.mark.parametrize("needs", ["a", "reused"])
def test_if_looks_at_everything_upstream(need, condition, action, needs):
    jobs = job("a", need), job("reused", "passed", needs=("a",))
    [(_, found)] = progress.next_actions(
        request(*jobs, job("b", "blocked", needs=(needs,), condition=condition))
    )
    assert isinstance(found, action)


def test_a_failure_that_may_continue_counts_as_a_pass():
    jobs = job("a", "failed", continue_on_error=True), job("b", "blocked", needs=("a",))
    assert [action for _, action in progress.next_actions(request(*jobs))] == [Start()]


@pytest.mark.parametrize("first, starts", [("blocked", 2), ("ready", 1), ("ending", 1), ("failed", 2)])
def test_max_parallel_counts_the_jobs_that_were_let_through(first, starts):
    stages = (first, "blocked", "blocked", "blocked")
    jobs = (job(f"a{n}", stage, key="a", max_parallel=2) for n, stage in enumerate(stages))
    assert [action for _, action in progress.next_actions(request(*jobs))].count(Start()) == starts


@pytest.mark.parametrize("stage, starts", [("admitted", False), ("accepted", False), ("owned", True)])
def test_nothing_starts_before_the_request_is_this_daemons(stage, starts):
    assert bool(list(progress.next_actions(request(job("a", "blocked"), stage=stage)))) == starts


@pytest.mark.parametrize(
    "sibling, fail_fast, stopped",
    [("failed", True, ["ready", "running"]), ("failed", False, []), ("cancelled", True, [])],
)
def test_fail_fast_stops_the_unfinished_jobs_of_the_same_matrix(sibling, fail_fast, stopped):
    jobs = [
        job(stage, stage, key="a", fail_fast=fail_fast) for stage in (sibling, "ready", "running", "ending")
    ]
    assert [each.spec.name for each, _ in progress.stops(request(*jobs, job("other")))] == stopped


@pytest.mark.parametrize(
    "said, stop, counts",
    [
        ("failed", None, "failed"),
        ("cancelled", "timed out", "timed out"),
        ("passed", "cancelled", "passed"),
        ("failed", "cancelled", "failed"),
        ("node failed", "cancelled", "cancelled"),
        ("passed", "node failed", "node failed"),
        ("passed", "timed out", "timed out"),
    ],
)
def test_an_attempt_that_runferry_stopped_ends_for_that_reason(said, stop, counts):
    outcome = progress.attempt_outcome(job("a", "ending", attempt(said), stop=OUTCOMES.get(stop)))
    assert (outcome.conclusion, outcome.cause) == (OUTCOMES[counts].conclusion, OUTCOMES[counts].cause)


@pytest.mark.parametrize(
    "stages, stop, conclusion",
    [
        (["passed", "ending"], None, None),
        (["passed", "skipped"], None, "success"),
        (["skipped"], None, "success"),
        (["passed", "cancelled"], None, "cancelled"),
        (["lost", "cancelled"], None, "failure"),
        (["passed"], "Withdrawn", "cancelled"),
    ],
)
def test_a_requests_verdict(stages, stop, conclusion):
    verdict = progress.request_verdict(request(*(job(stage, stage) for stage in stages), stop=stop))
    assert (verdict and verdict.conclusion) == conclusion


@pytest.mark.parametrize(
    "ran, now, is_late", [(0, 60, False), (0, 61, True), (100, 160, False), (100, 161, True)]
)
def test_the_queue_limit_does_not_count_run_time(ran, now, is_late):
    waiting = job("a", "ready", attempt("node failed", ended_at=1 + ran), queue_timeout_minutes=1)
    assert bool(progress.queue_timeout(waiting, now)) == is_late
