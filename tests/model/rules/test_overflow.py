import pytest

from runferry.model.data.state import Choice, Demand
from runferry.model.rules import overflow
from tests.support.rules import attempt, job


def listed(*attempts, refused=""):
    choices = {name: Choice(demand=Demand(), refusal="No" if name in refused else None) for name in "abc"}
    return job("j", "ready", *attempts, choices=choices, overflow_minutes=1, ready_at=1000)


@pytest.mark.parametrize(
    "waiting, unusable, seconds, targets",
    [
        (listed(), "", 59, "a"),
        (listed(), "", 60, "ab"),
        (listed(), "", 120, "abc"),
        (listed(), "", -500, "a"),
        (listed(), "a", 0, "ab"),
        (listed(refused="a"), "", 60, "bc"),
        (listed(attempt(target="a", role="candidate")), "", 60, "b"),
        (listed(attempt(target="a", role="withdrawn")), "", 0, "a"),
    ],
)
def test_where_a_job_may_queue(waiting, unusable, seconds, targets):
    found = (
        name
        for name in "abc"
        if overflow.may_queue_on(waiting, name, 1000 + seconds, lambda n: n not in unusable)
    )
    assert "".join(found) == targets


@pytest.mark.parametrize(
    "waiting, fails", [(job(), False), (listed(refused="ab"), False), (listed(refused="abc"), True)]
)
def test_a_job_fails_only_if_every_target_has_refused_it(waiting, fails):
    assert bool(overflow.refused_everywhere(waiting)) == fails
