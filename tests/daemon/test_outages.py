"""One thing being down, or slow, or rationed stalls nothing else. On virtual time."""

import asyncio

import pytest

from runferry.daemon.process.status_report import troubles
from runferry.errors import RunferryError
from runferry.model.config.sections import Config
from runferry.model.data.marks import make_mark
from tests.support.simulation.cluster import Cluster
from tests.support.simulation.world import simulated


@simulated
async def test_jobs_go_on_while_github_is_down_and_the_outage_is_two_lines(world):
    world.start()
    posted = await world.post({"a": {"SECONDS": 10}, "b": {"needs": "a"}})
    await world.until(lambda: world.logged("job.started"))

    with world.github.faults.outage():
        await world.until(lambda: world.logged("request.finished"))
        await asyncio.sleep(300)
    await posted.ended(60)

    assert posted.summary.conclusion == "success"
    lines = [line["event"] for line in world.events if line.get("service") == "github"]
    assert lines == ["outage.started", "outage.ended"]


@simulated
async def test_a_dead_cluster_stalls_no_other_target_and_its_jobs_say_why_they_wait(world):
    world.clusters["eks"] = Cluster(world.now)
    world.config["targets"]["eks"] = {"kind": "local"}
    world.policy["targets"].append("eks")
    world.cluster.is_down = True
    world.start()
    await asyncio.sleep(2)
    stalled = await world.post({"a": {"target": "dgx"}})

    assert (await world.run({"a": {"target": "eks"}})).summary.conclusion == "success"
    assert "does not answer" in stalled.jobs["a"].waiting_for
    world.cluster.is_down = False
    assert (await stalled.ended()).summary.conclusion == "success"


@simulated
async def test_a_silent_scheduler_gives_no_verdict(world):
    world.start()
    posted = await world.post({"a": {"SECONDS": 5}})
    await world.until(lambda: world.logged("job.started"))
    world.cluster.chance = lambda fault: fault == "left-out"
    await asyncio.sleep(200)
    assert posted.summary.status == "in_progress"

    world.cluster.chance = lambda fault: False

    assert (await posted.ended()).summary.conclusion == "success"


@simulated
async def test_the_installation_token_is_renewed_before_it_expires(world):
    world.github.options.installation_token_seconds = 320

    await world.run({"a": {"SECONDS": 100}})

    assert sum(each.path.endswith("/access_tokens") for each in world.github.requests()) > 2
    assert 401 not in {each.status for each in world.github.requests()}


@simulated
async def test_the_source_is_downloaded_once_for_a_request(world):
    await world.run({"a": {"matrix": {"n": [1, 2, 3]}}, "b": {"needs": "a"}})

    assert sum("/tarball/" in each.path for each in world.github.requests()) == 1


@simulated
async def test_a_source_that_cannot_be_had_fails_the_job_with_the_cause(world):
    world.github.faults.fail("/tarball/", status=404, times=None)

    job = (await world.run({"a": {}})).jobs["a"]

    assert (job.conclusion, "Cannot fetch the source" in job.reason, world.cluster.runs) == (
        "failure",
        True,
        [],
    )


@simulated
async def test_a_second_daemon_of_the_same_app_and_queue_refuses_to_start(world):
    world.cluster.lease = ("login2:/state", world.now() + 100)
    await world.post({"a": {}})
    world.start()

    with pytest.raises(RunferryError, match="login2:/state"):
        await world.until(lambda: False, 5)
    assert not world.github.requests(caller="installation")


@simulated
async def test_the_sweep_waits_out_its_grace_and_never_acts_on_a_failed_lookup(world):
    instance = Config.model_validate(world.config).instance
    orphan = world.cluster.take(make_mark(instance, "forgotten", 1), {"SECONDS": 1e6})
    other = world.cluster.take(make_mark("0ther1d0", "forgotten", 1), {"SECONDS": 1e6})
    world.start()
    await asyncio.sleep(15)
    world.cluster.is_down = True
    await asyncio.sleep(100)
    assert not orphan.was_cancelled

    world.cluster.is_down = False

    await world.until(lambda: orphan.was_cancelled)
    assert not other.was_cancelled


@simulated
async def test_a_check_that_a_stale_list_made_twice_is_not_left_open(world):
    world.github.options.list_lag_seconds = 10
    world.github.faults.lose_reply("POST /graphql")

    posted = await world.run({"a": {"SECONDS": 20}})

    await world.until(lambda: not world.life.context.record.requests)
    twin, summary = [check for check in posted.checks if check.external_id == posted.id]
    assert (twin.conclusion, summary.conclusion) == ("cancelled", "success")
    assert twin.completed_at < summary.completed_at


@pytest.mark.slow
@simulated
async def test_busy_logs_stay_inside_githubs_limits(world):
    world.github.options.checks_are_content = False
    world.start()
    posted = await world.post({"a": {"SECONDS": 70, "LINES": 20, "matrix": {"n": [*range(85)]}}})

    await posted.ended()

    assert not world.github.limits.refusals
    assert [check.conclusion for check in posted.checks] == ["success"] * 86


@pytest.mark.slow
@simulated
async def test_when_every_write_counts_as_content_tails_back_off_and_all_verdicts_are_shown(world):
    world.github.options.every_write_is_content = True
    world.start()
    posted = await world.post({"a": {"SECONDS": 200, "LINES": 100, "matrix": {"n": [*range(60)]}}})

    await posted.ended(400)

    assert [job.conclusion for job in posted.jobs.values()] == ["success"] * 60
    assert 0 < len(world.logged("github.limited")) < 5


@simulated
async def test_a_reply_too_long_for_one_check_is_paged_before_the_summary_completes(world, monkeypatch):
    monkeypatch.setattr("runferry.model.protocol.reply.RECORDS_ROOM", 100)

    posted = await world.run({"a": {"matrix": {"n": [1, 2, 3]}}})

    [page] = [check for check in posted.checks if "page 2" in check.name]
    assert page.concluded_at <= posted.summary.concluded_at
    assert "runferry-page" in page.text


@simulated
async def test_an_issuer_that_cannot_be_reached_shows_in_the_status_and_requests_wait(world):
    world.start()
    with world.github.faults.outage("/_services/token/"):
        posted = await world.post({"a": {}})
        await world.until(lambda: world.logged("outage.started"))
        assert [each.service for each in troubles(world.life.context)] == ["oidc"]

    assert (await posted.ended()).answer.state == "success"
    assert not troubles(world.life.context)


@simulated
async def test_a_job_can_be_logged_after_its_request_has_closed(world):
    posted = await world.run({"a": {}})
    await world.until(lambda: not world.life.context.record.requests)
    [job] = world.stored()[0].jobs

    world.life.context.log(job).info("late")

    assert [(line["request"], line["job"]) for line in world.logged("late")] == [(posted.id, job.id)]
