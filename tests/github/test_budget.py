from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from runferry.github.budget import REMEMBER_SECONDS, Budget, Cost, Priority
from runferry.github.transport import Quota, Response, call_api, proxy_for

CREATE, UPDATE = Cost("graphql", creations=1), Cost("graphql", updates=1)


def fill(budget, priority, seconds):
    """Create checks as fast as the budget allows, and return how many."""
    made = 0
    for now in range(seconds):
        while budget.allows(CREATE, priority, now):
            budget.spend(CREATE, now)
            made += 1
    return made


def test_creations_are_only_spaced_out_until_github_shows_that_it_counts_them():
    assert fill(Budget(), Priority.CHECK, 1) == 20
    assert fill(Budget(), Priority.CHECK, 180) > 500


def test_once_creations_count_the_less_urgent_leave_a_reserve_and_updates_go_on():
    budget = Budget()
    budget.push_back(CREATE, "was submitted too quickly", 60, 0)
    assert not budget.allows(CREATE, Priority.VERDICT, 59)
    assert budget.allows(UPDATE, Priority.TAIL, 59)

    assert fill(budget, Priority.CHECK, 600) == 125
    assert budget.allows(CREATE, Priority.FAILURE, 600)
    assert budget.allows(CREATE, Priority.CHECK, REMEMBER_SECONDS)


def test_slow_replies_space_calls_out_and_stop_polls_before_githubs_90_seconds():
    budget = Budget()
    while budget.allows(Cost(), Priority.POLL, 0):
        budget.spend_time("core", 0.25, 0)

    assert budget.spacing("core", seconds_a_minute=15) == 1
    assert "response time" in budget.obstacle(Cost(), Priority.POLL, 0)
    assert budget.allows(UPDATE, Priority.VERDICT, 0)
    assert budget.allows(Cost(), Priority.POLL, 61)


def test_watching_for_cancels_slows_down_before_polls_have_to_stop():
    budget = Budget()
    for _ in range(300):
        budget.spend_time("core", 0.25, 0)
    usual = budget.watch_seconds(0)
    for _ in range(8):  # about one admission
        budget.spend_time("core", 0.25, 0)

    assert budget.watch_seconds(0) == 3 * usual
    assert budget.allows(Cost(), Priority.POLL, 0)
    assert budget.watch_seconds(61) == usual


def test_tails_slow_down_and_then_stop_as_the_quota_runs_out():
    budget, paces = Budget(), []
    for remaining in (5000, 3000, 2000, 1000):
        budget.learn("graphql", Quota(5000, remaining, 0), resets_at=3000)
        paces.append(budget.turn_seconds(0))

    assert paces == sorted(set(paces))
    assert paces[-1] == 10  # jobs' verdicts wait for these turns too
    assert not budget.allows(UPDATE, Priority.TAIL, 0)
    assert budget.allows(UPDATE, Priority.VERDICT, 0)
    assert budget.allows(UPDATE, Priority.TAIL, 3001)


def test_when_github_pushes_back_everything_waits_and_tails_stay_slower():
    budget = Budget()
    before = budget.turn_seconds(0)

    budget.push_back(UPDATE, "secondary rate limit", 60, 0)

    assert not budget.allows(UPDATE, Priority.VERDICT, 59)
    assert budget.allows(UPDATE, Priority.VERDICT, 60)
    assert budget.turn_seconds(60) > before


SPENT = {"x-ratelimit-limit": "5000", "x-ratelimit-remaining": "0", "x-ratelimit-reset": "1100"}


@pytest.mark.parametrize(
    ("status", "headers", "message", "pause"),
    [
        (403, {"retry-after": "7"} | SPENT, "", 7),
        (403, SPENT, "API rate limit exceeded", 101),
        (429, {}, "", 60),
        (403, {}, "You have exceeded a secondary rate limit", 60),
        (403, {}, "Resource not accessible by integration", None),
    ],
)
def test_a_limit_is_told_from_a_refusal_and_obeyed(status, headers, message, pause):
    response = Response(status, headers, b'{"message": "%s"}' % message.encode())
    assert (response.pause_seconds(1000) if response.is_limited else None) == pause


@pytest.mark.parametrize(
    ("url", "proxy"),
    [
        ("https://api.github.com/app", "http://proxy.invalid:3128"),
        ("https://ghe.internal.invalid/api/v3", None),
        ("http://127.0.0.1:8080/app", None),
    ],
)
def test_the_proxy_is_used_except_where_it_is_ruled_out_and_for_the_sandbox(monkeypatch, url, proxy):
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, "proxy.invalid:3128")
    monkeypatch.setenv("no_proxy", ".internal.invalid")
    assert proxy_for(url) == proxy


@pytest.mark.parametrize(
    ("location", "is_followed"),
    [
        ("https://github.test/repositories/1", True),
        ("https://github.test.invalid/repositories/1", False),
        ("/login", False),
        ("", False),
    ],
)
async def test_a_redirect_is_followed_only_to_a_full_address_on_the_same_host(location, is_followed):
    send = AsyncMock(side_effect=[Response(307, {"location": location}, b""), Response(200, {}, b"{}")])
    response = await call_api(SimpleNamespace(send=send), "GET", "https://github.test/repos/a/b", "token")
    assert response.status == (200 if is_followed else 307)
