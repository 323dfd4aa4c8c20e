"""How long a job waited and ran is the scheduler's word, however late the daemon hears it."""

import asyncio

import pytest

from tests.support.simulation.world import simulated

QUEUE_SECONDS = 40


async def start(world, **job):
    world.cluster.queue_seconds = QUEUE_SECONDS
    world.start()
    posted = await world.post({"a": {"SECONDS": 1000, **job}})
    await world.until(lambda: world.logged("job.started"))
    return posted


async def be_down(world, seconds):
    await world.stop()
    await asyncio.sleep(seconds)
    world.start()


async def seconds_waited_and_run(world, posted):
    job = (await posted.ended(3000)).jobs["a"]
    [event] = world.logged("job.finished")
    seconds = (job.queued_seconds, job.run_seconds)
    assert (event["queued_seconds"], event["run_seconds"]) == pytest.approx(seconds, abs=1)
    return seconds


@simulated
async def test_the_time_from_its_end_to_its_verdict_is_no_wait(world):
    posted = await start(world)
    await be_down(world, 1500)

    assert await seconds_waited_and_run(world, posted) == pytest.approx((QUEUE_SECONDS, 1000), abs=2)


@simulated
async def test_the_wait_for_a_retry_counts(world):
    posted = await start(world, retries=1)
    world.cluster.runs[0].fate = "node-fail"
    await world.until(lambda: len(world.logged("job.started")) == 2, 1200)
    await be_down(world, 1500)

    waited, ran = await seconds_waited_and_run(world, posted)
    assert 2 * QUEUE_SECONDS <= waited < 2 * QUEUE_SECONDS + 30 and ran == 2000


@pytest.mark.parametrize("down_seconds", [600, 1200], ids=["still runs", "has ended"])
@simulated
async def test_a_requeued_job_runs_from_its_new_start(world, down_seconds):
    """The simulated scheduler has it in its queue again from second 300 to second 700."""
    posted = await start(world)
    world.cluster.runs[0].fate = "requeue"
    await world.until(lambda: world.logged("job.requeued"))
    await be_down(world, down_seconds)

    assert await seconds_waited_and_run(world, posted) == pytest.approx((QUEUE_SECONDS + 400, 600), abs=15)
