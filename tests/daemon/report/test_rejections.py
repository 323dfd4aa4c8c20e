"""GitHub says no, for a while or for good, and no request is dropped or held up by it. On virtual time."""

import asyncio
from dataclasses import replace

import pytest

from runferry.daemon.report import content
from runferry.github.api import YOUNG_SECONDS
from runferry.results.check_text import CheckOutput, job_output
from tests.support.simulation.world import simulated


async def closed(world, seconds=600):
    await world.until(lambda: not world.life.context.record.requests, seconds)


@pytest.mark.parametrize(
    ("route", "status"), [("GET .*/statuses", 401), ("GET .*/statuses", 404), ("GET /app$", 401)]
)
@simulated
async def test_a_passing_rejection_does_not_drop_a_deployment(world, route, status):
    world.github.faults.fail(route, status=status, times=4)

    assert (await world.run({"a": {}})).answer.state == "success"


@simulated
async def test_a_deployment_that_stays_unreadable_is_given_up_in_one_line(world):
    lookups = world.github.faults.fail("GET .*/statuses", status=404, times=None)
    world.start()
    await world.post({"a": {}})

    await world.until(lambda: world.logged("request.refused"), 900)

    assert (len(world.events), lookups.hits < 30) == (1, True)


@pytest.mark.parametrize("route", ["/tarball/", "POST .*/statuses"])
@simulated
async def test_minutes_of_bad_credentials_are_an_outage_and_fail_nothing(world, route):
    world.start()
    posted = await world.post({"a": {}})

    with world.github.faults.outage(route, status=401):
        await asyncio.sleep(240)

    assert (await posted.ended(60)).answer.state == "success"


@simulated
async def test_a_status_that_is_rejected_for_a_minute_is_still_posted(world):
    world.start()
    posted = await world.post({"a": {"SECONDS": 5}})
    await world.until(lambda: posted.answer)

    with world.github.faults.outage("POST .*/statuses", status=404):
        await asyncio.sleep(90)

    assert (await posted.ended(120)).answer.state == "success"


@pytest.mark.parametrize(("status", "days"), [(404, 0), (502, 15)])
@simulated
async def test_a_request_whose_status_can_never_be_posted_closes_in_the_end(world, status, days):
    world.start()
    await world.post({"a": {}})
    await world.until(lambda: world.cluster.runs)
    world.github.faults.fail("POST .*/statuses", status=status, times=None)
    await world.until(lambda: world.logged("request.finished"))

    world.skew = days * 24 * 3600

    await closed(world, 900)


@pytest.mark.parametrize("output", ["job_output", "summary_output"])
@simulated
async def test_a_verdict_whose_text_github_rejects_arrives_without_it(world, monkeypatch, output):
    monkeypatch.setattr(content, output, lambda *_: CheckOutput("Too long", "x" * 70_000))

    posted = await world.run({"a": {"EXIT": 1}})
    await closed(world)

    assert [check.conclusion for check in posted.checks] == ["failure", "failure"]
    assert posted.jobs["a"].exitcode == 1
    assert len(world.logged("check.rejected")) == 1


@simulated
async def test_a_check_that_cannot_be_rendered_gets_its_verdict_and_holds_up_no_other(world, monkeypatch):
    def fail_on_b(request, job, tail, now):
        if job.spec.key == "b":
            raise ValueError("A bug")
        return job_output(request, job, tail, now)

    monkeypatch.setattr(content, "job_output", fail_on_b)

    posted = await world.run({"a": {}, "b": {}})
    await closed(world)

    assert [check.conclusion for check in posted.checks] == ["success"] * 3
    assert [line["request"] for line in world.logged("loop.failed")] == [posted.id]
    world.events.clear()


@simulated
async def test_a_lookup_that_is_rejected_is_logged_once_and_spends_little_quota(world):
    lookups = world.github.faults.fail("GET .*/actions/jobs/", status=404, times=None)
    world.start()
    await asyncio.sleep(YOUNG_SECONDS + 5)

    posted = await world.run({"a": {"SECONDS": 200}})

    assert lookups.hits < 12
    assert [line["request"] for line in world.logged("watch.rejected")] == [posted.id]


@simulated
async def test_a_verdict_arrives_after_the_app_was_removed_and_installed_again(world):
    world.start()
    posted = await world.post({"a": {"SECONDS": 30}})
    await world.until(lambda: world.logged("job.started"))

    world.github.installations["sandbox"] = replace(world.github.installation(), id=987654)
    world.github.expire_tokens()

    assert (await posted.ended(120)).summary.conclusion == "success"


@simulated
async def test_one_owners_rate_limit_keeps_no_other_from_being_served(world):
    world.config["repos"]["other/repo"] = world.policy
    other = world.github.add_repository("other/repo")
    tokens = f"/app/installations/{world.github.installation(other).id}/"
    refusals = world.github.faults.rate_limit(tokens, retry_after=3000, times=None)
    world.start()

    posted = await world.post({"a": {}})

    assert (await posted.ended(30)).answer.state == "success"
    assert not world.logged("repository.missing")
    assert (refusals.hits, [line["seconds"] for line in world.logged("github.limited")]) == (1, [3000])


@simulated
async def test_a_renamed_repository_is_not_forgotten_while_it_cannot_be_listed(world):
    world.config["repos"] = {"sandbox/repo": world.policy}
    await world.run({"a": {}})
    await world.stop()
    world.github.rename(world.github.repo, "renamed")
    world.github.faults.fail("/installation/repositories", status=404)

    assert (await world.run({"a": {}})).answer.state == "success"


@simulated
async def test_a_deployment_that_is_met_twice_gets_no_error_beside_its_verdict(world):
    world.start()
    await asyncio.sleep(15)
    world.github.faults.delay("GET .*/statuses", seconds=120)
    posted = await world.post({"a": {"SECONDS": 100}})
    await asyncio.sleep(2)
    world.github.repo.installed = False
    world.github.faults.fail("GET .*/deployments$", status=404)
    await world.until(lambda: world.logged("repository.missing"))
    world.github.repo.installed = True

    await posted.ended()

    assert [status.state for status in posted.deployment.statuses] == ["in_progress", "success"]
