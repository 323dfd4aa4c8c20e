"""A storm in which the record is replaced by an earlier copy, while plain jobs, steps and lists are under way.

Logs and files of the time between are lost, so only runs, verdicts and what is left are judged.
"""

import asyncio
from collections import Counter

from runferry.model.data.marks import job_id_of
from tests.support.simulation import allocations, duplicates
from tests.support.simulation.cluster import Cluster
from tests.support.simulation.guarantees import require

FORMS = ({"target": "dgx"}, {"allocation": "gpu"}, {"target": ["dgx", "eks"], "overflow_minutes": 0.02})


def has_restore(seed):
    return seed % 10 == 6


def _jobs(random):
    jobs = {}
    for number in range(5):
        job = {"SECONDS": random.choice([1, 4, 10]), "EXIT": random.choice([0, 0, 0, 3])}
        job |= FORMS[1] if number == 1 else random.choice(FORMS)
        if number and random.random() < 0.8:
            job |= {"needs": f"j{random.choice([number - 1, number // 2])}", "if": "always"}
        jobs[f"j{number}"] = job
    return jobs


async def story(world):
    random = world.random
    world.rates.pop("slow-cancel", None)  # a candidate that waits for its go-ahead ends at the first signal
    allocations.use_slurm(world)
    world.config["targets"]["eks"] = {"kind": "local"}
    world.policy["targets"].append("eks")
    world.clusters["eks"] = random.choice([world.cluster, Cluster(world.now, world.chance)])
    for cluster in world.clusters.values():
        cluster.keeps_workspaces, cluster.queue_seconds = True, random.choice([0.5, 2, 6])
    rates, world.rates = world.rates, {}  # until both requests are in the record that will be copied
    world.start()
    for _ in range(2):
        await world.post(_jobs(random), top={"allocations": {"gpu": {"target": "dgx"}}})
    await world.until(lambda: all(posted.answer for posted in world.posted))
    world.rates = rates
    await asyncio.sleep(random.uniform(0, 15))
    duplicates.back_up(world)
    await asyncio.sleep(random.uniform(2, 40))
    await world.stop()
    await asyncio.sleep(random.choice([2, 5, 30]))
    await duplicates.restore(world)
    world.struck["restore"] += 1
    await asyncio.sleep(15)


def judge(world):
    clusters = {id(each): each for each in world.clusters.values()}.values()
    every = sorted((run for each in clusters for run in each.runs), key=lambda run: run.submitted_at)
    left = [run.mark for each in clusters for run in each.by_mark.values() if world.now() < run.ends_at]
    require(not left, "nothing outlives its run", f"{left} still run")
    requests, arrives = {request.id: request for request in world.stored()}, "a verdict always arrives"
    for posted in world.posted:
        require(posted.has_ended and requests[posted.id].closed_at, arrives, f"{posted.id} is still open")
        names = Counter(check.name for check in posted.checks)
        require(max(names.values()) == 1, "once", f"there are twins among {names}")
        for job in requests[posted.id].jobs:
            runs = [run for run in every if job_id_of(run.mark) == job.id]
            require(all(run.may_run_again for run in runs[:-1]), "once", f"{job.id} ran {len(runs)} times")
            shown, passed = posted.jobs[job.spec.name].conclusion, bool(runs) and runs[-1].passes
            require(passed or shown != "success", "no false green", f"{job.id} is green")
            require(
                shown != "cancelled" and (shown == "success" or not passed), arrives, f"{job.id} is {shown}"
            )
