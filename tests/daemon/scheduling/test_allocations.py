"""Jobs that share an allocation wait in the queue once, and it is held no longer than they can use it."""

import asyncio

import pytest

from runferry.model.rules.allocations import is_needed
from runferry.operator.status import usage
from tests.support.replies import a_job, a_request
from tests.support.simulation.allocations import use_slurm
from tests.support.simulation.cluster import Allocation, Step
from tests.support.simulation.world import simulated

TOP = {"allocations": {"gpu": {"gpus-per-node": 2}}}
STEP = {"allocation": "gpu", "gpus_per_node": 1, "SECONDS": 5}
PIPELINE = {
    "build": STEP,
    "test": STEP | {"needs": "build", "matrix": {"n": [1, 2, 3, 4]}, "fail_fast": False},
    "report": STEP | {"needs": "test", "if": "always"},
}


def runs(world, kind):
    return [run for run in world.cluster.runs if type(run) is kind]


def conclusions(posted):
    return [job.conclusion for job in posted.jobs.values()]


async def start(world, jobs=PIPELINE):
    use_slurm(world)
    world.start()
    return await world.post(jobs, top=TOP)


@simulated
async def test_a_pipeline_queues_once_and_counts_as_its_allocation(world):
    world.cluster.queue_seconds = 60
    world.policy |= {"max_jobs": 1, "max_total_gpus": 2, "images": ["none"]}
    posted = await start(world)
    await asyncio.sleep(20)
    assert posted.jobs["build"].waiting_for == "Allocation gpu: Resources"

    assert conclusions(await posted.ended()) == ["success"] * 6
    [allocation], steps = runs(world, Allocation), runs(world, Step)
    assert len(steps) == 6 and allocation.ends_at - steps[-1].ends_at < 2
    assert len(posted.checks) == 7
    [line] = usage(world.stored(), 0, world.now())["usage"]
    held = allocation.ends_at - allocation.starts_at
    assert (line["jobs"], line["gpu_hours"]) == (1, pytest.approx(2 * held / 3600))


@pytest.mark.parametrize(
    "between, requests",
    [({"SECONDS": 30}, 2), ({"if": False}, 1), (STEP, 1)],
    ids=["outside", "left out", "inside"],
)
@simulated
async def test_it_is_given_back_while_its_jobs_wait_for_something_outside(world, between, requests):
    jobs = {"a": STEP, "b": between | {"needs": "a"}, "c": STEP | {"needs": "b", "if": "always"}}
    assert (await (await start(world, jobs)).ended()).answer.state == "success"
    assert len(runs(world, Allocation)) == requests
    assert all(each.ends_at - each.steps[-1].ends_at < 2 for each in runs(world, Allocation))


@simulated
async def test_it_is_given_back_for_a_lock_outside_it_but_not_for_one_inside(world):
    await start(world, {"other": {"lock": "x", "SECONDS": 60}})
    locked = STEP | {"needs": "a", "lock": "x", "matrix": {"n": [1, 2]}}
    posted = await (await world.post({"a": STEP, "b": locked}, top=TOP)).ended()
    assert conclusions(posted) == ["success"] * 3
    assert [len(each.steps) for each in runs(world, Allocation)] == [1, 2]


async def two_tests_running(world, jobs=PIPELINE):
    posted = await start(world, jobs)
    await world.until(lambda: len(world.logged("job.started")) == 4)
    return posted, runs(world, Allocation)[0]


@simulated
async def test_after_a_lost_node_the_rest_get_a_new_one_at_no_cost_in_retries(world):
    jobs = PIPELINE | {"test": PIPELINE["test"] | {"retries": 0}}
    posted, allocation = await two_tests_running(world, jobs)
    allocation.fail_now()

    await posted.ended()
    assert conclusions(posted) == ["success", "failure", "failure", "success", "success", "success"]
    assert posted.jobs["test (1)"].cause == "cluster"
    assert [each.node for each in runs(world, Allocation)] == ["n1", "n2"]


@simulated
async def test_one_with_a_node_that_turns_bad_gets_no_more_steps_and_is_replaced(world):
    world.cluster.unhealthy = {"n1"}
    posted = await (await start(world)).ended()
    assert conclusions(posted) == ["success"] * 6
    assert [(each.node, len(each.steps)) for each in runs(world, Allocation)] == [("n1", 1), ("n2", 6)]
    assert len(world.logged("node.unhealthy")) == 1


@simulated
async def test_it_is_kept_for_a_retry(world):
    job = STEP | {"BLIP": 1, "retry_on": {"exit-codes": [75]}}
    assert conclusions(await (await start(world, {"a": job})).ended()) == ["success"]
    assert [len(each.steps) for each in runs(world, Allocation)] == [2]


def test_it_is_not_kept_for_a_job_that_waits_behind_a_reused_one():
    outside, reused, step = a_job("a"), a_job("b", "success"), a_job("c", phase="waiting", ready_at=None)
    for job, need in ((reused, "a"), (step, "b")):
        job.spec = job.spec.model_copy(update={"needs": (need,)})
    assert not is_needed(a_request([outside, reused, step]), a_job("gpu"), [step], lambda job: False)


@simulated
async def test_after_someones_scancel_it_is_not_requested_again(world):
    posted, allocation = await two_tests_running(world)
    world.cluster.cancel(allocation)

    assert conclusions(await posted.ended()) == ["success"] + ["cancelled"] * 5
    assert posted.jobs["report"].reason == "Its allocation gpu ended: Cancelled"
    assert len(runs(world, Allocation)) == 1


@simulated
async def test_one_that_keeps_failing_is_given_up(world):
    world.cluster.queue_seconds = 3600
    posted = await start(world, {"a": STEP})
    for number in range(3):
        await world.until(lambda number=number: len(runs(world, Step)) > number)
        runs(world, Allocation)[-1].fail_now()

    job = (await posted.ended()).jobs["a"]
    assert (job.conclusion, job.cause, len(runs(world, Allocation))) == ("failure", "cluster", 3)


@simulated
async def test_a_daemon_that_comes_back_after_the_idle_end_requests_another(world):
    posted = await start(world)
    await world.until(lambda: runs(world, Step))
    await world.stop()
    await asyncio.sleep(400)
    world.start()

    assert conclusions(await posted.ended()) == ["success"] * 6
    assert len(runs(world, Allocation)) == 2


@simulated
async def test_a_job_that_waits_too_long_takes_its_allocation_out_of_the_queue(world):
    world.cluster.queue_seconds = 3600
    posted = await start(world, {"a": STEP | {"queue_timeout_minutes": 0.5}})
    assert (await posted.ended()).jobs["a"].cause == "queue_timeout"
    assert not world.cluster.live()


@simulated
async def test_policy_judges_the_allocation_and_not_only_its_jobs(world):
    world.policy["max_gpus"] = 1
    posted = await (await start(world)).ended()
    assert posted.answer.state == "error" and "allocation gpu" in posted.answer.description


@simulated
async def test_on_another_kind_of_target_its_jobs_are_ordinary_ones(world):
    posted = await world.run(PIPELINE, top=TOP)
    assert conclusions(posted) == ["success"] * 6
    assert "a step of the allocation gpu" in " ".join(posted.jobs["build"].notes)
    assert len(world.cluster.runs) == 6 and not runs(world, Step)
