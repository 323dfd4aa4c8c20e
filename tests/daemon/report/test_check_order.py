"""Of the checks that share a name, branch protection heeds the latest. It must be the newest request's."""

import asyncio

from runferry.github.budget import Cost
from tests.support.simulation.world import simulated

SAME = {"top": {"name": "ci"}, "detach": True}


def use_up_the_content_limit(world, for_seconds):
    budget = world.life.context.api.budgets[world.github.installation().id]
    now = asyncio.get_running_loop().time()
    budget.push_back(Cost(creations=1), "was submitted too quickly", for_seconds, now)


def conclusions(world):
    return [check.conclusion for check in world.github.checks(name="runferry: ci")]


@simulated
async def test_a_summary_that_was_held_back_is_not_written_over_a_newer_red(world):
    world.start()
    await asyncio.sleep(1)
    with world.github.faults.outage("POST /graphql", status=422):
        older = await world.post({"a": {}}, **SAME)
        await asyncio.sleep(70)

    await world.run({"a": {"EXIT": 1}}, ci_job=older.ci_job.run.rerun(), **SAME)
    await older.ended()

    assert conclusions(world) == ["cancelled", "failure"]


@simulated
async def test_an_older_attempt_that_is_admitted_late_does_not_run(world):
    older = world.github.start_job()
    await world.run({"a": {"EXIT": 1}}, ci_job=older.run.rerun(), **SAME)
    await world.until(lambda: not world.life.context.record.requests)
    late = world.github.start_job()
    late.oidc_token = older.oidc_token

    refused = await world.run({"a": {}}, ci_job=late, **SAME)

    assert (refused.answer.state, conclusions(world)) == ("error", ["failure"])
    assert "Attempt 2" in refused.answer.description


@simulated
async def test_a_summary_that_may_not_be_created_yet_holds_up_no_other_verdict(world):
    world.start()
    longer = await world.post({"a": {"SECONDS": 30}})
    await world.until(lambda: longer.answer and len(longer.checks) == 2)
    await world.post({"a": {}})
    world.github.faults.fail("POST /graphql")
    await world.until(lambda: len(world.logged("request.admitted")) == 2)
    use_up_the_content_limit(world, for_seconds=3000)

    await world.until(lambda: longer.summary.conclusion == "success", 60)


@simulated
async def test_an_attempt_that_is_slow_to_cancel_does_not_complete_after_its_successor(world):
    world.start()
    older = await world.post({"a": {"SECONDS": 100}}, **SAME)
    await world.until(lambda: world.logged("job.started"))
    world.cluster.chance = lambda fault: fault == "slow-cancel"
    newer = await world.run({"a": {"SECONDS": 2}}, ci_job=older.ci_job.run.rerun(), **SAME)
    await older.ended()

    assert older.summary.concluded_at > newer.summary.concluded_at
    assert older.summary.completed_at < newer.summary.completed_at


@simulated
async def test_a_suffix_lets_one_workflow_run_send_a_run_file_twice(world):
    world.start()
    same = {"ci_job": world.github.start_job(), "top": {"name": "ci", "concurrency": "main"}}
    both = [await world.post({"a": {"SECONDS": 10}}, name_suffix=each, **same) for each in ("x", "y\nz")]
    summaries = [(await posted.ended()).summary for posted in both]
    assert [(each.name, each.conclusion) for each in summaries] == [
        ("runferry: ci (x)", "success"),
        ("runferry: ci (y z)", "success"),
    ]
