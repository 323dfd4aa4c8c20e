import pytest

from runferry.model.data.state import Check
from runferry.model.rules.superseding import must_wait_for_namesake, superseded
from tests.support.rules import request


def grouped(number, group="main", **origin):
    return request(number=number, settings={"concurrency": group}, origin=origin)


@pytest.mark.parametrize(
    "arrived, other, cancelled",
    [
        (grouped(2), grouped(1), 1),
        (grouped(2), grouped(3), 2),
        (grouped(2), grouped(1, "MAIN"), 1),
        (grouped(2), grouped(1, "other"), None),
        (grouped(2, None), grouped(1, None), None),
        (grouped(2, trusted=False, pull_request=7), grouped(1), None),
        (grouped(2, trusted=False, pull_request=7), grouped(1, trusted=False, pull_request=7), 1),
        (grouped(2, None, run_id=1, run_attempt=2), grouped(1, None), 1),
        (grouped(2, None, run_id=None, event="manual"), grouped(1, None, run_id=None, event="manual"), None),
    ],
)
def test_which_request_gives_way(arrived, other, cancelled):
    assert next((loser.intent.deployment.id for loser, _ in superseded(arrived, [other])), None) == cancelled


@pytest.mark.parametrize(
    "older, waits",
    [(request(), True), (request(check=Check(id=1)), False), (request(origin={"head_sha": "b"}), False)],
)
def test_checks_of_one_name_are_created_in_order(older, waits):
    newer = request(number=2)
    assert must_wait_for_namesake(newer, [older, newer]) == waits
    assert not must_wait_for_namesake(older, [older, newer])
