"""GitHub refuses a new installation token for its first seconds, and that must fail nothing."""

import asyncio

import pytest

from tests.support.simulation.world import simulated


@pytest.mark.parametrize("status", [401, 403, 404])
@simulated
async def test_a_pull_request_outlasts_the_lag_of_a_token_that_replaces_a_revoked_one(world, status):
    github = world.github
    world.start()
    await asyncio.sleep(60)
    github.options.token_lag_seconds, github.options.token_lag_status = 30, status
    github.faults.delay("GET .*/actions/runs/", seconds=1)
    posted = await world.post({"a": {}}, github.start_job(pull=github.open_pull()))
    await world.until(lambda: github.requests("list_statuses"))
    github.expire_tokens()

    assert (await posted.ended(120)).answer.state == "success"
    assert status in {each.status for each in github.requests("get_run")}
    assert not world.logged("outage.started")


@simulated
async def test_the_hourly_renewal_meets_no_lag(world):
    options = world.github.options
    options.installation_token_seconds = 400
    world.start()
    await asyncio.sleep(10)
    options.token_lag_seconds = 40
    await asyncio.sleep(160)

    assert len(world.github.requests("create_token")) == 2
    assert {each.status for each in world.github.requests()} <= {200, 201, 304}


@simulated
async def test_a_refusal_counts_once_the_token_has_grown_up(world):
    world.github.faults.fail("GET .*/actions/runs/", status=404, times=None)
    posted = await world.run({"a": {}}, ci_job=world.github.start_job(pull=world.github.open_pull()))

    assert "has no workflow run" in posted.answer.description
    assert len(world.github.requests("get_run")) < 15


@simulated
async def test_a_made_up_trigger_is_refused_once_the_token_has_grown_up(world):
    world.policy["workflow_run"] = ["perf.yml"]
    ci_job = world.github.start_job(event="workflow_run", workflow=".github/workflows/perf.yml")
    posted = await world.run({"a": {}}, ci_job=ci_job, triggering_run_id=1)

    assert ("has no workflow run 1" in posted.answer.description, world.cluster.runs) == (True, [])
