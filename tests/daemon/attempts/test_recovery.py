"""After a backup is restored, a job with a list of targets and a step run once, as any other job does."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from runferry.store import database
from tests.support.simulation import duplicates
from tests.support.simulation.allocations import use_slurm
from tests.support.simulation.cluster import Allocation, Cluster
from tests.support.simulation.world import simulated
from tests.support.stack import stop
from tests.support.waiting import until

LISTED = {"target": ["dgx", "eks"], "overflow_minutes": 0.5, "SECONDS": 40, "LINES": 3}


def second_target(world, cluster=None):
    world.clusters["eks"] = cluster or Cluster(world.now)
    world.config["targets"]["eks"] = {"kind": "local"}
    world.policy["targets"].append("eks")
    for each in world.clusters.values():
        each.keeps_workspaces = True
    return world.clusters["eks"]


async def restore_later(world, seconds):
    await world.stop()
    await asyncio.sleep(seconds)
    await duplicates.restore(world)


@pytest.mark.parametrize("down_seconds", [0, 100], ids=["still runs", "has ended"])
@pytest.mark.parametrize("ran_on", ["dgx", "eks"])
@pytest.mark.parametrize("clusters", [1, 2])
@simulated
async def test_a_job_with_a_list_is_followed_where_it_got_its_go_ahead(world, clusters, ran_on, down_seconds):
    eks = second_target(world, world.cluster if clusters == 1 else None)
    world.cluster.queue_seconds = 3600
    world.start()
    posted = await world.post({"a": LISTED})
    await world.until(lambda: world.logged("job.offered"))
    await asyncio.sleep(2)
    duplicates.back_up(world)
    world.cluster.queue_seconds = 0.5
    if ran_on == "dgx":
        world.cluster.gated[0].gate_at = world.now()
    await world.until(lambda: world.logged("job.started"))

    await restore_later(world, down_seconds)

    job = (await posted.ended()).jobs["a"]
    assert (job.conclusion, job.target, job.attempts, job.log_lines) == ("success", ran_on, 1, 3)
    assert len({run.mark for run in world.cluster.runs + eks.runs}) == 1


@pytest.mark.parametrize("is_restored", [True, False])
@simulated
async def test_a_silent_target_holds_a_list_back_only_if_the_record_was_restored(world, is_restored):
    eks = second_target(world)
    world.cluster.queue_seconds, eks.queue_seconds = 3600, 0.5 if is_restored else 3600
    world.start()
    posted = await world.post({"a": LISTED})
    await world.until(lambda: world.logged("job.offered"))
    duplicates.back_up(world)
    await asyncio.sleep(45)
    eks.is_down, world.cluster.queue_seconds = True, 0.5
    world.cluster.gated[0].gate_at = world.now() + 5
    await world.stop()
    await duplicates.restore(world) if is_restored else world.start()

    await asyncio.sleep(200)
    assert posted.has_ended != is_restored
    eks.is_down = False
    assert (await posted.ended()).answer.state == "success"
    assert len(world.cluster.runs + eks.runs) == 1


@pytest.mark.parametrize("unanswered", ["leftovers", "find"])
@simulated
async def test_a_restart_during_the_survey_after_a_restore_runs_a_list_only_once(world, unanswered):
    eks = second_target(world)
    world.start()
    posted = await world.post({"first": {"SECONDS": 5, "target": "dgx"}, "a": LISTED | {"needs": "first"}})
    await world.until(lambda: world.logged("job.started"))
    duplicates.back_up(world)
    world.cluster.queue_seconds, eks.queue_seconds = 35, 3600
    await world.until(lambda: len(world.logged("job.started")) == 2 and len(eks.by_mark) == 1)
    await world.stop()
    world.cluster.is_down, eks.queue_seconds = unanswered == "leftovers", 0.5
    world.cluster.runs[-1].broken["find"] = world.now() + 50

    await duplicates.restore(world)
    await world.until(lambda: world.logged("request.restored"))
    await asyncio.sleep(5)
    await world.stop()
    world.cluster.is_down = False
    world.start()

    assert (await posted.ended()).summary.conclusion == "success"
    assert len(world.cluster.runs + eks.runs) == 2


@pytest.mark.parametrize("github", ["answers", "is silent"])
@pytest.mark.parametrize("backed_up", ["first", "build", "outside"])
@pytest.mark.parametrize("stopped", ["outside", "test"])
@simulated
async def test_an_allocation_that_was_requested_again_is_followed(world, backed_up, stopped, github):
    def has_started(name):
        return any(line["job"].startswith(name) for line in world.logged("job.started"))

    use_slurm(world)
    world.cluster.keeps_workspaces = True
    world.start()
    jobs = {
        "first": {"SECONDS": 5},
        "build": {"needs": "first", "allocation": "gpu", "SECONDS": 5},
        "outside": {"needs": "build", "SECONDS": 10},
        "test": {"needs": "outside", "allocation": "gpu", "SECONDS": 100},
    }
    posted = await world.post(jobs, top={"allocations": {"gpu": {}}})
    await world.until(lambda: has_started(backed_up))
    duplicates.back_up(world)
    await world.until(lambda: has_started(stopped))
    await asyncio.sleep(3)

    with world.github.faults.outage("GET .*/statuses" if github == "is silent" else "none", status=502):
        await restore_later(world, 0)
        await asyncio.sleep(60)

    assert [job.conclusion for job in (await posted.ended()).jobs.values()] == ["success"] * 4
    held = [run for run in world.cluster.runs if isinstance(run, Allocation)]
    assert (len(held), len(world.cluster.runs), world.cluster.live()) == (2, 6, [])
    assert len(posted.checks) == 5 and not any(run.swept for run in world.cluster.runs)


@simulated
async def test_the_attempts_that_the_backup_lacks_count_against_retries(world):
    world.cluster.keeps_workspaces = True
    world.start()
    failing = {"needs": "first", "EXIT": 75, "SECONDS": 20, "retry_on": {"exit-codes": [75]}, "retries": 2}
    posted = await world.post({"first": {"SECONDS": 5}, "a": failing})
    await world.until(lambda: world.logged("job.started"))
    duplicates.back_up(world)
    await world.until(lambda: len(world.cluster.runs) == 3)

    await restore_later(world, 0)

    assert ((await posted.ended()).jobs["a"].attempts, len(world.cluster.runs)) == (3, 4)


@simulated
async def test_a_lost_job_keeps_its_lock_until_the_cluster_has_ended_it(world):
    world.config["housekeeping"]["orphan_grace_seconds"] = 3600
    world.start()
    lost = await world.post({"a": {"lock": "x", "SECONDS": 1e5, "BROKEN": "observe"}})
    waiting = await world.post({"b": {"lock": "x"}})
    cancel, world.cluster.cancel = world.cluster.cancel, lambda run: None
    assert (await lost.ended(2000)).jobs["a"].cause == "lost"
    await asyncio.sleep(900)
    assert "is held by" in waiting.jobs["b"].waiting_for

    world.cluster.cancel = cancel
    assert (await waiting.ended(200)).answer.state == "success"
    first, second = world.cluster.runs
    assert first.ends_at <= second.submitted_at


@pytest.mark.kubernetes
@pytest.mark.slurm
async def test_kubernetes_tells_a_restored_daemon_of_a_go_ahead(k8s, cluster_folder, stack):
    full = {"kind": "slurm", "workspace": str(cluster_folder / "ci"), "defaults": {"begin": "now+1hour"}}
    stack.use(full=full, eks=k8s.settings())
    await stack.start()
    client = stack.submit("jobs: {a: {target: [full, eks], overflow-minutes: 0.05, run: echo ran; sleep 10}}")
    await stack.daemon.event("job.offered", on="full")
    backup = sqlite3.connect(":memory:")
    with closing(sqlite3.connect(stack.state_dir / database.FILE_NAME)) as record:
        record.backup(backup)
    await stack.daemon.event("job.started")
    await stack.shown("runferry / ci / a", "ran")

    stack.daemon.kill()
    with closing(sqlite3.connect(stack.state_dir / database.FILE_NAME)) as record:
        backup.backup(record)
    await (await stack.start()).event("request.restored")

    assert (await client.ended()).code == 0, client.output
    assert (client.jobs["a"]["target"], client.log("a")) == ("eks", "ran\n")
    assert len({line["mark"] for line in stack.events("job.submitted")}) == 1
    await until(lambda: k8s.has_no("Job"))
    await stack.let_objects_go()
    await stop(stack.daemon)
