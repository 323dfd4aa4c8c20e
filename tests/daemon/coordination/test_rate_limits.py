"""GitHub's limits cost no job, whichever way GitHub counts. On virtual time."""

import asyncio

import pytest

from runferry.daemon.process.status_report import troubles
from runferry.daemon.report.content import PendingCheck
from runferry.github.budget import Cost
from runferry.github.transport import CONTENT_NOTICE
from runferry.sandbox.faults import Fault
from runferry.sandbox.http.wire import HttpResponse
from tests.support.simulation.world import simulated


def budget_of(world):
    return world.life.context.api.budgets[world.github.installation().id]


def matrix(count, **keys):
    return {"a": {"matrix": {"n": [*range(count)]}, "fail-fast": False, "checkout": False, **keys}}


async def show_the_limit(world, spent, for_seconds=3000):
    """Start a daemon that GitHub has refused a creation, and that has made `spent` of them in this hour."""
    world.start()
    await asyncio.sleep(1)
    now = asyncio.get_running_loop().time()
    budget_of(world).push_back(Cost(creations=1), "was submitted too quickly", 0, now)
    budget_of(world).spend(Cost(creations=spent), now - 3610 + for_seconds)


@simulated
async def test_no_job_starts_before_its_client_can_know_of_it(world):
    world.start()
    with world.github.faults.outage("POST .*/statuses"):
        posted = await world.post({"a": {}})
        await asyncio.sleep(30)
        assert (len(world.logged("request.admitted")), world.cluster.runs) == (1, [])

    assert (await posted.ended(30)).answer.state == "success"


@simulated
async def test_the_limit_is_learned_from_a_refusal_and_outlasts_a_restart(world):
    world.github.options.content_per_minute = 3
    world.start()
    await world.post(matrix(4))
    await world.until(lambda: world.logged("github.content_limit"))
    await asyncio.sleep(2)
    await world.stop()

    world.start()
    await asyncio.sleep(3)

    assert (
        budget_of(world).content["creations"].is_enforced(asyncio.get_running_loop().time() + 6 * 24 * 3600)
    )
    assert [line["counts"] for line in world.logged("github.content_limit")] == ["creations"]


@simulated
async def test_checks_that_were_created_just_before_a_crash_are_still_counted(world):
    world.github.faults.add(Fault(applied=True, delay=1), on="POST /graphql", times=None)
    world.start()
    posted = await world.post(matrix(5, SECONDS=30))
    await world.until(lambda: len(posted.checks) == 6)
    await world.stop()  # while the reply is on its way

    world.start()
    await asyncio.sleep(0.5)

    assert sum(count for _, count in budget_of(world).content["creations"].hour.spent) == 7  # with the status


@simulated
async def test_under_the_limit_only_failed_jobs_get_checks_and_the_verdict_does_not_wait(world):
    await show_the_limit(world, spent=200)

    posted = await (await world.post({"good": {}, "bad": {"EXIT": 1}})).ended(10)

    assert [check.name.rpartition(" ")[2] for check in posted.checks] == ["ci1", "bad"]


@simulated
async def test_under_the_limit_a_withdrawn_request_costs_no_last_status(world):
    await show_the_limit(world, spent=200)
    posted = await world.post({"a": {"SECONDS": 100}})
    await world.until(lambda: world.cluster.runs)

    await posted.withdraw()

    await world.until(lambda: not world.life.context.record.requests, 200)
    assert (posted.summary.conclusion, posted.answer.state) == ("cancelled", "in_progress")


@pytest.mark.parametrize(("for_seconds", "admitted"), [(600, 1), (3000, 0)])
@simulated
async def test_the_reserve_for_notices_is_lent_only_against_room_that_comes_soon(
    world, for_seconds, admitted
):
    await show_the_limit(world, 470, for_seconds)

    await world.post({"a": {}}, accept_by=world.now() + 300)
    await asyncio.sleep(10)

    assert len(world.logged("request.admitted")) == admitted


@simulated
async def test_requests_without_room_wait_in_order_and_one_status_tells_them_all(world):
    await show_the_limit(world, spent=484, for_seconds=80)
    waiting = []
    for _ in range(3):
        waiting.append(await world.post({"a": {}}, accept_by=world.now() + 300))
        await asyncio.sleep(2)
    await asyncio.sleep(50)

    assert [each.answer and each.answer.description for each in waiting] == [CONTENT_NOTICE, None, None]
    assert len(world.github.requests("list_statuses")) == 3
    assert ["limit on new content" in each.error for each in troubles(world.life.context)] == [True]
    assert not world.cluster.runs
    await waiting[-1].ended(60)
    assert [line["request"] for line in world.logged("request.admitted")] == [each.id for each in waiting]


@simulated
async def test_room_that_comes_just_as_the_client_gives_up_starts_no_job(world):
    await show_the_limit(world, spent=484, for_seconds=55)
    posted = await world.post({"a": {}}, accept_by=world.now() + 60)
    await asyncio.sleep(61)

    await posted.withdraw()

    await world.until(lambda: world.logged("request.withdrawn"), 30)
    assert not world.cluster.runs


@pytest.mark.parametrize("option", ["mutations_for_502", "mutations_carried_out"])
@simulated
async def test_a_batch_that_github_finds_too_large_shrinks(world, option):
    setattr(world.github.options, option, 8)

    posted = await world.run(matrix(10, SECONDS=15))

    assert [check.conclusion for check in posted.checks] == ["success"] * 11
    assert budget_of(world).batch_size(asyncio.get_running_loop().time()) == 5


@pytest.mark.parametrize(
    ("status", "send_retry_after"), [(403, True), (403, False), (429, True), (429, False)]
)
@simulated
async def test_a_limit_is_waited_out_however_it_arrives(world, status, send_retry_after):
    options = world.github.options
    options.limit_status, options.send_retry_after = status, send_retry_after
    world.start()
    posted = await world.post({"a": {"SECONDS": 5}})
    await world.until(lambda: world.cluster.runs)

    options.rest_points_per_minute = 0
    await asyncio.sleep(30)
    options.rest_points_per_minute = 900

    assert ["pause that GitHub asked for" in each.error for each in troubles(world.life.context)] == [True]
    assert (await posted.ended(60)).answer.state == "success"
    assert world.github.limits.refusals <= 2  # the poll, and a call that was already on its way


@simulated
async def test_many_slow_repositories_are_scanned_with_one_query_and_polled_when_it_fails(world):
    github = world.github
    github.options.latency_seconds, github.options.latency_is_cpu = 0.25, True
    repos = [github.add_repository(f"sandbox/r{number}") for number in range(25)]
    world.start()
    await asyncio.sleep(60)  # a 404 counts only once the token is no longer young

    for repo in repos[:3]:
        started = len(world.cluster.runs)
        await world.post({"a": {}}, github.start_job(repo))
        await world.until(lambda started=started: len(world.cluster.runs) > started, 6)
    with github.faults.outage("POST /graphql", status=404):
        await world.post({"a": {}}, github.start_job(repos[-1]))
        await world.until(lambda: len(world.logged("request.admitted")) == 4, 40)

    assert not github.limits.refusals
    assert "scan" in [line["service"] for line in world.logged("outage.started")]


@simulated
async def test_a_proxys_page_in_place_of_every_reply_is_an_outage(world, monkeypatch):
    async def login_page(*_):
        return HttpResponse(200, {"content-type": "text/html"}, b"<html>Please sign in</html>")

    world.start()
    posted = await world.post({"a": {"SECONDS": 5}})
    await world.until(lambda: world.cluster.runs)

    with monkeypatch.context() as patches:
        patches.setattr(world.github, "handle", login_page)
        await asyncio.sleep(60)

    assert (await posted.ended(60)).answer.state == "success"
    started, ended = [line for line in world.events if line.get("service") == "github"]
    assert ("Please sign in" in started["error"], ended["event"]) == (True, "outage.ended")


@simulated
async def test_a_snapshot_does_not_change_with_the_record(world):
    world.start()
    posted = await world.post({"a": {"SECONDS": 5, "LINES": 5}})
    await world.until(lambda: world.cluster.runs)
    request = world.life.context.record.requests[posted.id]
    snapshot = PendingCheck(request).snapshot().request
    before = repr(snapshot)

    await posted.ended()

    assert repr(snapshot) == before != repr(request)


@simulated
async def test_a_refusal_turns_neutral_only_when_its_run_file_later_passes(world):
    async def conclusions_after(jobs, **fields):
        await world.run(jobs, **fields)
        await world.until(lambda: not world.life.context.record.requests)
        return [check.conclusion for check in world.github.checks() if "(refused)" in check.name]

    assert await conclusions_after({"a": {"target": "nowhere"}}) == ["failure"]
    assert await conclusions_after({"a": {"EXIT": 1}}) == ["failure"]
    assert await conclusions_after({"a": {}}, only=("a",)) == ["failure"]
    assert await conclusions_after({"a": {}}) == ["neutral"]
    assert world.github.checks(name="runferry: ci2")[0].conclusion == "failure"
