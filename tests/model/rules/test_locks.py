import pytest

from runferry.model.rules.locks import hand_out
from tests.support.rules import attempt, job, request


@pytest.mark.parametrize(
    "other, origin, must_wait",
    [
        (job("a", "blocked", lock="x"), {}, False),
        (job("a", "ready", lock="x"), {}, True),
        (job("a", "ending", lock="x"), {}, True),
        (job("a", "failed", attempt("failed", stage="ended"), lock="x"), {}, False),
        (job("a", "running", lock="y"), {}, False),
        (job("a", "running", lock="x"), {"trusted": False}, False),
    ],
)
def test_who_holds_a_lock(other, origin, must_wait):
    holder, wanting = request(other, origin=origin), request(job("b", "blocked", lock="x"), number=2)
    [(_, reason)] = hand_out([(wanting, wanting.jobs[0])], [holder, wanting])
    assert bool(reason) == must_wait


def test_the_request_that_was_posted_first_gets_a_free_lock():
    requests = [request(job(f"j{number}", "blocked", lock="x"), number=number) for number in (3, 1, 2)]
    handed = hand_out([(each, each.jobs[0]) for each in requests], requests)
    assert [each.spec.name for each, reason in handed if reason is None] == ["j1"]
