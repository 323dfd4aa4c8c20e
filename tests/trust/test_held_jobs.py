"""What a repository may hold at once, and what a new policy does to jobs that still wait."""

import pytest

from tests.support.simulation.world import simulated

SLURM = {"kind": "slurm", "workspace": "/nfs"}


def gpus_held(world):
    return sum(int(run.env["GPUS"]) for run in world.cluster.live())


def job(gpus, seconds=20):
    return {"GPUS": gpus, "SECONDS": seconds} | ({"gpus_per_node": gpus} if gpus else {})


async def reconfigure(world, change):
    await world.stop()
    change(world)
    world.start()


@simulated
async def test_gpus_are_capped_over_all_targets_and_a_large_job_keeps_its_place(world):
    world.clusters["other"] = world.cluster
    world.config["targets"] = {"dgx": SLURM, "other": SLURM}
    world.policy |= {"targets": ["dgx", "other"], "max_total_gpus": 8}
    world.start()
    first = await world.post({"a": job(4) | {"target": "other"}})
    await world.until(world.cluster.live)
    sizes = {"large": 8, "small": 2, "cpu": 0, "small2": 2}
    second = await world.post({name: job(gpus) | {"target": "dgx"} for name, gpus in sizes.items()})
    await world.until(lambda: second.summary and "may hold 8 GPUs at once" in second.summary.summary, 15)

    seen = []
    await world.until(lambda: seen.append(gpus_held(world)) or second.has_ended)
    assert [run.env["GPUS"] for run in world.cluster.runs] == ["4", "0", "8", "2", "2"]
    assert max(seen) == 8 and first.summary.conclusion == second.summary.conclusion == "success"


@simulated
async def test_a_rules_own_limit_counts_apart_and_an_inherited_one_together(world):
    rules = [{"when": {"refs": ["nightly"]}, "max_jobs": 3}, {"when": {"refs": ["topic"]}, "max_gpus": 1}]
    world.policy |= {"max_jobs": 2, "rules": rules}
    world.start()
    posted = []
    for ref in ("main", "topic", "nightly"):
        jobs = {name: {"SECONDS": 100} for name in "abcd"}
        posted.append(await world.post(jobs, world.github.start_job(ref=ref)))
        await world.until(lambda: posted[-1].summary and "max_jobs allows" in posted[-1].summary.summary, 15)
    assert [run.env["GITHUB_REF_NAME"] for run in world.cluster.live()] == ["main"] * 2 + ["nightly"] * 3


TIGHTENINGS = {
    "repos: sandbox/repo is not listed": lambda world: world.config["repos"].clear(),
    "refs: refs/heads/main is not allowed": lambda world: world.policy.update(refs=["release"]),
    "max_gpus: 4 GPUs is over the limit of 2": lambda world: world.policy.update(max_gpus=2),
    "max_minutes: 360 minutes is over": lambda world: world.policy.update(max_minutes=5),
    "targets: dgx is not allowed": lambda world: world.policy.update(targets=[]),
    "trusted: ": lambda world: world.policy.update(rules=[{"when": {}, "trusted": False}]),
}


@pytest.mark.parametrize("reason", TIGHTENINGS)
@simulated
async def test_a_tightened_policy_ends_waiting_jobs_and_leaves_the_running_one(world, reason):
    world.config["targets"]["dgx"] = SLURM
    world.policy["max_jobs"] = 1
    world.start()
    jobs = {name: job(4, 20) for name in "abcde"} | {"last": job(4) | {"needs": "a"}}
    posted = await world.post(jobs)
    await world.until(world.cluster.live)

    await reconfigure(world, TIGHTENINGS[reason])
    await world.until(lambda: len(world.logged("job.finished")) == 5, 10)
    await posted.ended()

    running, *waiting = posted.jobs.values()
    assert (running.conclusion, posted.summary.conclusion, len(world.cluster.runs)) == (
        "success",
        "cancelled",
        1,
    )
    assert all(f"The operator's policy has changed. {reason}" in each.reason for each in waiting)


@simulated
async def test_a_retry_is_judged_by_the_new_policy_too(world):
    world.start()
    posted = await world.post({"a": {"SECONDS": 20}})
    await world.until(world.cluster.live)
    world.cluster.runs[0].fate = "node-fail"
    await reconfigure(world, lambda world: world.policy.update(actors=["ada"]))
    await posted.ended()
    assert "actors: octocat is not allowed" in posted.jobs["a"].reason and len(world.cluster.runs) == 1
