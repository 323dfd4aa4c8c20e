"""What the daemon does for jobs that submit jobs, and for those on the login node, on the simulated cluster."""

import json

import pytest

from runferry.model.data.children import Child
from runferry.operator import status
from tests.support.simulation.allocations import use_slurm
from tests.support.simulation.world import simulated


@simulated
async def test_an_allocation_is_given_back_while_its_step_waits_for_children(world):
    use_slurm(world)
    posted = await world.run(
        {"a": {"allocation": "gpu", "CHILDREN": "200:0"}}, top={"allocations": {"gpu": {}}}
    )
    allocation, step = world.cluster.runs
    assert posted.jobs["a"].conclusion == "success" and world.now() > step.starts_at + 200
    assert allocation.ends_at < step.ends_at + 15


@simulated
async def test_a_failed_script_is_retried_only_after_its_children_have_ended(world):
    posted = await world.run({"a": {"BLIP": 1, "CHILDREN": "30:0", "retry_on": {"exit-codes": [75]}}})
    first, second = world.cluster.runs
    assert first.children[0].cancelled_at < second.submitted_at
    assert posted.jobs["a"].conclusion == "success"


@simulated
async def test_usage_counts_children_and_not_the_wait_for_them(world):
    await world.run({"a": {"SECONDS": 3.6, "gpus_per_node": 1, "CHILDREN": "36:0"}})
    [request] = world.stored()
    attempt = request.jobs[0].attempts[0]
    attempt.children = (Child(**dict(attempt.children[0]) | {"nodes": 2, "gpus": 16}),)
    [line] = status.usage([request], 0, world.now())["usage"]
    assert (line["node_hours"], line["gpu_hours"]) == pytest.approx((0.021, 0.161), rel=1e-3)


@simulated
async def test_only_so_many_jobs_run_on_the_login_node_and_others_pass_them(world):
    use_slurm(world)
    world.config["targets"]["dgx"]["max_login_node_jobs"] = 2
    world.config["repos"]["sandbox/*"] |= {"login_node": True}
    world.start()
    fetch = {"login_node": True, "SECONDS": 20, "matrix": {"n": [1, 2, 3, 4, 5]}}
    posted = await world.post({"fetch": fetch, "other": {"OTHER": 1}})
    await world.until(lambda: "max_login_node_jobs" in json.dumps([each.summary for each in posted.checks]))
    assert (await posted.ended()).summary.conclusion == "success"
    [other] = [run for run in world.cluster.runs if "OTHER" in run.env]
    runs = [run for run in world.cluster.runs if run is not other]
    at_once = [sum(each.submitted_at <= run.submitted_at < each.ends_at for each in runs) for run in runs]
    assert (len(runs), max(at_once)) == (5, 2) and other.ends_at < runs[0].ends_at
