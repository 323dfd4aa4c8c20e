"""A job with a list of targets runs on whichever is free, and its commands still run once."""

import asyncio

import pytest

from runferry.targets.interface import Refused
from tests.support.simulation.cluster import Cluster
from tests.support.simulation.world import simulated
from tests.support.stack import stop
from tests.support.waiting import until

BOTH = {"target": ["dgx", "eks"], "LINES": 3}


def second_target(world):
    world.clusters["eks"] = Cluster(world.now)
    world.config["targets"]["eks"] = {"kind": "local"}
    world.policy["targets"].append("eks")
    return world.clusters["eks"]


async def settled(world):
    await world.until(lambda: not world.life.context.record.requests)


@simulated
async def test_a_job_that_starts_on_its_first_target_never_queues_on_the_next(world):
    eks = second_target(world)
    job = (await world.run({"a": BOTH})).jobs["a"]
    assert (job.conclusion, job.target, job.log_lines) == ("success", "dgx", 3)
    assert not eks.by_mark


@simulated
async def test_it_overflows_after_its_minutes_and_the_other_is_cancelled(world):
    eks, world.cluster.queue_seconds = second_target(world), 3600
    world.start()
    posted = await world.post({"a": BOTH | {"overflow_minutes": 0.5}})
    await asyncio.sleep(15)
    assert posted.jobs["a"].waiting_for == "dgx: Resources"

    assert (await posted.ended()).jobs["a"].target == "eks"
    await settled(world)
    [first], [second] = world.cluster.gated, eks.runs
    assert 29 < second.starts_at - first.submitted_at < 35
    assert first.was_cancelled and first.released and not world.cluster.runs


@pytest.mark.parametrize("trouble", ["down", "drained", "refuses"])
@simulated
async def test_it_does_not_wait_for_a_target_that_cannot_take_it(world, trouble):
    second_target(world)
    world.cluster.is_down = trouble == "down"
    world.cluster.answer = Refused("No such partition") if trouble == "refuses" else None
    world.start()
    await asyncio.sleep(5)
    world.life.context.targets["dgx"].drained = "Drained" if trouble == "drained" else None
    assert (await (await world.post({"a": BOTH})).ended(20)).jobs["a"].target == "eks"


@simulated
async def test_a_job_that_every_target_refuses_fails_with_each_reason(world):
    second_target(world).answer, world.cluster.answer = Refused("No quota"), Refused("No such partition")
    job = (await world.run({"a": BOTH})).jobs["a"]
    assert job.conclusion == "failure" and "dgx: No such partition; eks: No quota" in job.reason


async def race(world):
    """Both targets give the job room at the same moment."""
    eks = second_target(world)
    world.cluster.queue_seconds = eks.queue_seconds = 3600
    world.start()
    posted = await world.post({"a": BOTH | {"overflow_minutes": 0.01, "SECONDS": 20}})
    await world.until(lambda: len(world.logged("job.offered")) == 2)
    await asyncio.sleep(2)
    world.cluster.gated[0].gate_at = eks.gated[0].gate_at = world.now()
    return posted, eks


@simulated
async def test_only_one_of_two_that_get_room_runs(world):
    posted, eks = await race(world)
    assert (await posted.ended()).answer.state == "success"
    assert (len(world.cluster.runs + eks.runs), len(world.logged("job.submitted"))) == (1, 1)
    assert [run.was_cancelled for run in world.cluster.gated + eks.gated] == [True]


@simulated
async def test_a_go_ahead_that_comes_too_late_costs_no_retry(world):
    eks = second_target(world)
    world.start()
    posted = await world.post({"a": BOTH | {"retries": 0, "BROKEN": "go_ahead"}})
    await world.until(lambda: world.logged("job.delayed"))
    await world.stop()
    await asyncio.sleep(130)
    world.cluster.gated[0].broken = {}
    world.cluster.take = lambda mark, env, secret, take=world.cluster.take: take(mark, {}, secret)
    eks.is_down = True
    world.start()

    assert (await posted.ended()).answer.state == "success"
    assert (len(world.cluster.gated), len(world.cluster.runs)) == (1, 1)


@simulated
async def test_a_cancel_withdraws_every_candidate(world):
    eks = second_target(world)
    world.cluster.queue_seconds = eks.queue_seconds = 3600
    world.start()
    posted = await world.post({"a": BOTH | {"overflow_minutes": 0.01}})
    await world.until(lambda: len(world.logged("job.offered")) == 2)
    await posted.withdraw()

    await settled(world)
    assert [run.was_cancelled for run in world.cluster.gated + eks.gated] == [True, True]


@simulated
async def test_every_target_of_the_list_must_be_allowed(world):
    second_target(world)
    world.policy["targets"].remove("eks")
    posted = await world.run({"a": BOTH})
    assert posted.answer.state == "error" and "eks" in posted.answer.description


@pytest.mark.kubernetes
@pytest.mark.slurm
async def test_slurm_and_kubernetes_each_wait_for_the_go_ahead(k8s, cluster_folder, stack):
    slurm = {"kind": "slurm", "workspace": str(cluster_folder / "free")}
    full = slurm | {"workspace": str(cluster_folder / "full"), "defaults": {"begin": "now+1hour"}}
    stack.use(dgx=slurm, full=full, eks=k8s.settings())
    await stack.start()
    client = stack.submit(
        """
        jobs:
          to-slurm: {target: [full, dgx], overflow-minutes: 0.02, run: echo ran}
          to-kubernetes: {target: [full, eks], overflow-minutes: 0.02, nodes: 2, run: echo ran}
        """,
    )

    assert (await client.ended()).code == 0
    assert [job["target"] for job in client.jobs.values()] == ["dgx", "eks"]
    assert [link.readlink().name for link in cluster_folder.glob("*/*/attempts/*/go-*")] == ["go"]
    assert len(stack.events("job.offered")) == 4
    await until(lambda: k8s.has_no("Job"))
    await stack.let_objects_go()
    await stop(stack.daemon)
