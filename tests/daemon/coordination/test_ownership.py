"""Neither a second daemon nor a restored record runs a job twice, or takes back GitHub's word."""

import asyncio
from collections import Counter
from random import Random

import pytest

from runferry.daemon.coordination import ownership
from runferry.daemon.core import transitions
from runferry.errors import UnavailableError
from runferry.event_loop import end_tasks
from runferry.model.data.marks import job_id_of
from tests.support.simulation import duplicates
from tests.support.simulation.cluster import SimulatedTarget
from tests.support.simulation.storm import RATES, github_fault
from tests.support.simulation.world import simulate, simulated
from tests.support.stack import Stack

CHAIN = {"a": {"SECONDS": 5}, "b": {"needs": "a", "SECONDS": 5}, "c": {"needs": "b", "SECONDS": 20}}


def most_runs(world):
    runs = [run for cluster in world.clusters.values() for run in cluster.runs if not run.may_run_again]
    return max(Counter(job_id_of(run.mark) for run in runs).values(), default=0)


def latest_summary(posted):
    return [check for check in posted.checks if check.name.startswith("runferry: ")][-1]


async def two_daemons(world, requests):
    world.start()
    await asyncio.sleep(0.75 * 4)  # so that both poll at the same moment
    second = asyncio.create_task(duplicates.keep_second_daemon(world))
    await asyncio.sleep(3)
    for _ in range(requests):
        await world.post({"a": {}})
        await asyncio.sleep(4.1)
    return second


@simulated
async def test_of_two_daemons_one_stands_back_and_takes_over_when_the_other_is_gone(world):
    second = await two_daemons(world, 9)
    for posted in world.posted:
        assert (await posted.ended()).answer.state == "success"
        assert latest_summary(posted).conclusion == "success"
    assert most_runs(world) == 1 and len(world.clusters["second"].runs) == 9
    [line] = world.logged("outage.started")
    winner = world.posted[0].deployment.statuses[0].description.partition(" by daemon ")[2]
    assert f"Daemon {winner} serves this queue too" in line["error"]
    assert all(check.status == "completed" for check in world.github.checks(world.github.repo))

    await end_tasks(second)
    assert (await (await world.post({"a": {}})).ended(60)).answer.state == "success"
    assert world.logged("outage.ended")


@simulated
async def test_without_the_look_at_the_first_status_a_job_would_run_twice(world, monkeypatch):
    monkeypatch.setattr(ownership.Ownership, "_ask", lambda *_: asyncio.sleep(0))
    second = await two_daemons(world, 2)
    await end_tasks(second)
    assert most_runs(world) == 2


async def back_up_and_go_on(world, finished):
    world.start()
    posted = await world.post(CHAIN)
    await world.until(lambda: world.logged("job.started"))
    duplicates.back_up(world)
    await world.until(lambda: len(world.logged("job.finished")) == finished)
    await asyncio.sleep(5)
    return posted


@simulated
async def test_githubs_verdict_stands_after_a_restore(world):
    posted = await (await back_up_and_go_on(world, finished=3)).ended()
    shown = [(check.name, check.conclusion, check.summary) for check in posted.checks]

    await duplicates.restore(world)
    await world.until(lambda: world.logged("request.given_up") and not world.life.context.record.requests)

    assert [(check.name, check.conclusion, check.summary) for check in posted.checks] == shown
    assert (len(world.cluster.runs), posted.answer.state) == (3, "success")


@pytest.mark.parametrize("witness", ["GitHub", "the target"])
@simulated
async def test_an_open_request_goes_on_after_a_restore_and_nothing_runs_again(world, witness):
    world.cluster.keeps_workspaces = witness == "the target"
    posted = await back_up_and_go_on(world, finished=2)

    if witness == "GitHub":
        await duplicates.restore(world)
    else:
        with world.github.faults.outage("GET .*/statuses", status=502):
            await duplicates.restore(world)
            await asyncio.sleep(60)

    assert (await posted.ended()).summary.conclusion == "success"
    assert len(world.cluster.runs) == 3
    assert max(Counter(check.name for check in posted.checks).values()) == 1


@simulated
async def test_a_daemon_that_wakes_from_a_long_stop_asks_github_before_it_writes(world):
    world.start()
    posted = await world.post({"a": {"SECONDS": 100}})
    await world.until(lambda: world.logged("job.started"))
    context = world.life.context
    repository = context.record.requests[posted.id].origin.repository
    await ownership.queue.post_status(context.api, repository, posted.deployment.id, "error", "Lost")

    asyncio.get_running_loop()._skipping.time += 300
    await world.until(lambda: not context.record.requests)

    assert posted.answer.state == "error" and posted.summary.conclusion is None


async def give_up_and_close(world, posted):
    context = world.life.context
    transitions.give_up_request(context, context.record.requests[posted.id], "Another daemon answered first")
    await world.until(lambda: not context.record.requests)


@simulated
async def test_log_lines_that_are_stored_after_their_request_was_given_up_stop_no_check(world, monkeypatch):
    is_storing, may_store, to_thread = asyncio.Event(), asyncio.Event(), asyncio.to_thread

    async def slow_disk(work, *arguments, **keywords):
        if "LogReader._spool" in getattr(work, "__qualname__", ""):
            is_storing.set()
            await may_store.wait()
        return await to_thread(work, *arguments, **keywords)

    monkeypatch.setattr(asyncio, "to_thread", slow_disk)
    world.start()
    posted = await world.post({"a": {"SECONDS": 100, "LINES": 100}})
    await world.until(is_storing.is_set)

    await give_up_and_close(world, posted)
    may_store.set()

    assert (await world.run({"a": {}})).summary.conclusion == "success"


@simulated
async def test_a_copy_that_fails_after_its_request_was_given_up_does_not_end_the_daemon(world, monkeypatch):
    async def no_answer(*_):
        raise UnavailableError("No answer")

    world.cluster.keeps = True
    monkeypatch.setattr(SimulatedTarget, "collect", no_answer)
    world.start()
    build = {"BUILT": "{mark}", "artifacts": "built"}
    posted = await world.post(
        {"build": build, "test": {"needs": "build", "download": "build", "SECONDS": 100}}
    )
    await world.until(lambda: world.logged("job.finished"))

    await give_up_and_close(world, posted)
    await asyncio.sleep(60)

    assert (await world.run({"a": {}})).summary.conclusion == "success"


@pytest.mark.slow
@pytest.mark.parametrize("story", ["second daemon", "restore"])
@pytest.mark.parametrize("seed", range(6))
def test_no_job_runs_twice_in_a_storm(story, seed):
    async def storm(world):
        random = world.random
        world.rates = {name: rate * random.random() for name, rate in RATES.items() if random.random() < 0.5}
        world.github.faults.choose = lambda request: github_fault(world, request)
        world.github.options.list_lag_seconds = random.choice([0, 2])
        world.cluster.keeps_workspaces = True
        if story == "restore":
            world.start()
            await world.post(CHAIN)
            await asyncio.sleep(random.uniform(2, 12))
            duplicates.back_up(world)
            await asyncio.sleep(random.uniform(5, 40))
            await duplicates.restore(world)
            others = []
        else:
            others = [await two_daemons(world, 4)]
        await asyncio.sleep(20)
        world.rates = {}
        for posted in world.posted:
            await posted.ended(900)
        await end_tasks(*others)
        assert most_runs(world) <= 1

    simulate(storm, seed, Random(seed))


@pytest.mark.slurm
async def test_two_daemons_on_one_slurm_take_no_job_of_the_other_for_a_lost_one(
    stack, cluster_folder, tmp_path
):
    second = Stack(stack.github, tmp_path / "second")
    second.sealing_key = stack.sealing_key
    (second.folder / "sealing.key").write_bytes((stack.folder / "sealing.key").read_bytes())
    for each in (stack, second):
        each.use(
            dgx={"kind": "slurm", "workspace": str(cluster_folder / each.folder.name), "poll_seconds": 2}
        )
        each.config["housekeeping"] = {"orphan_grace_seconds": 1}
    try:
        await stack.start()
        client = stack.submit(f"jobs: {{a: {{run: 'until [ -e {cluster_folder}/go ]; do sleep 0.1; done'}}}}")
        await stack.daemon.event("job.started")
        await (await second.start()).event("outage.started", service="daemon")
        assert not (await second.operate("sweep")).code
        (cluster_folder / "go").touch()

        assert (await client.ended()).code == 0, client.output
        assert not second.events("request.lost")
    finally:
        await second.close()
