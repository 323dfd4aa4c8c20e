"""One seeded story: requests arrive and are cancelled while everything fails at random, and then it clears.

python -m tests.support.simulation.storm FIRST [LAST]    runs those seeds; a single one also prints the daemon's log
"""

import asyncio
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from random import Random

from runferry.model.config.sections import Config
from runferry.model.data.marks import make_mark
from runferry.sandbox.faults import Fault
from tests.support.forks import admit_forks
from tests.support.simulation import allocations, bad_nodes, children, forks, locks, names, restores, reuse
from tests.support.simulation.cluster import Cluster
from tests.support.simulation.guarantees import Judge
from tests.support.simulation.handover import hand_over
from tests.support.simulation.reruns import has_reruns, rerun_workflow
from tests.support.simulation.world import simulate

STORM_SECONDS = 40
STORIES = (  # each with the test of which seeds have it
    (locks.has_locks, locks.story),
    (allocations.has_allocations, allocations.story),
    (reuse.has_reuse, reuse.story),
    (names.has_names, names.story),
    (bad_nodes.has_bad_nodes, bad_nodes.story),
    (children.has_children, children.story),
)
RATES = {  # the highest; each seed has some of these faults, at some share of this
    "crash": 0.01,
    "silence": 0.2,
    "lost-answer": 0.2,
    "left-out": 0.3,
    "submit-timeout": 0.5,
    "submit-limit": 0.3,
    "node-fail": 0.4,
    "preempt": 0.4,
    "no-launch": 0.4,
    "requeue": 0.4,
    "vanish": 0.15,
    "slow-cancel": 1.0,
    "broken-job": 0.3,
    "never-released": 0.05,
    "keep-artifacts": 0.5,
    "slow-source": 0.4,
    "split-line": 0.5,
    "github-5xx": 0.2,
    "github-4xx": 0.1,
    "github-lost-reply": 0.3,
    "github-limit": 0.03,
    "expired-token": 0.05,
    "clock-step": 0.2,
}


def _jobs(random):
    jobs = {}
    for number in range(random.randint(1, 3)):
        job = {"SECONDS": random.choice([0.2, 3, 8, 15]), "LINES": random.randint(0, 12), "secrets": "TOKEN"}
        job |= random.choice([{}, {}, {"EXIT": 3}, {"TESTS": "pass"}, {"TESTS": "fail"}])
        if "TESTS" in job:
            job["tests"] = "*.xml"
        if number and random.random() < 0.5:
            job |= {"needs": f"j{number - 1}", "if": random.choice(["success", "always"])}
        if random.random() < 0.25:
            job["matrix"] = {"n": [1, 2]}
        if job.get("if") == "success":
            hand_over(jobs, job["needs"], job)
        jobs[f"j{number}"] = job
    return jobs


def github_fault(world, request):
    if "x-spared" in request.headers:
        return None
    if world.chance("expired-token"):
        world.github.expire_tokens()
    if world.chance("github-5xx"):
        return Fault(502)
    if world.chance("github-4xx"):
        return Fault(world.random.choice([401, 404]))
    if world.chance("github-lost-reply"):
        return Fault(disconnect=True, applied=True, delay=world.random.choice([0, 2]))
    return Fault(403, retry_after=5) if world.chance("github-limit") else None


async def _workflow(world, repository=None, **keys):
    random = world.random
    await asyncio.sleep(random.uniform(0, 15))
    jobs = {key: job | keys for key, job in _jobs(random).items()}
    posted = await world.post(jobs, repository and world.github.start_job(repository))
    if random.random() < 0.35:
        await asyncio.sleep(random.choice([0, 0.5, 1, 4, 9]))
        if random.random() < 0.5:
            await posted.withdraw()
        else:
            posted.was_cancelled = True
            posted.ci_job.end()


def has_race(seed):
    return seed % 5 == 2


def _add_second_target(world):
    """Only one repository may use it, so that the others need not name their target."""
    world.clusters["eks"] = Cluster(world.now, world.chance)
    world.cluster.queue_seconds = world.random.choice([0.5, 1, 3])
    world.config["targets"]["eks"] = {"kind": "local"}
    world.config["repos"]["sandbox/racing"] = {"targets": ["dgx", "eks"], "secrets": ["TOKEN"]}
    return world.github.add_repository("sandbox/racing")


def has_fork(seed):
    return seed % 3 == 1


def _choose_faults(world):
    random, options = world.random, world.github.options
    world.rates = {name: rate * random.random() for name, rate in RATES.items() if random.random() < 0.6}
    options.list_lag_seconds, options.check_lag_seconds = random.choice([0, 2]), random.choice([0, 1])
    options.newest_first, options.status_bumps_deployment = random.random() < 0.7, random.random() < 0.7
    options.payload_as_string = random.random() < 0.5
    world.github.faults.choose = lambda request: github_fault(world, request)


async def restore_storm(world, seed):
    _choose_faults(world)
    await restores.story(world)
    world.rates = {}
    await _calm(world, [run for each in world.clusters.values() for run in each.by_mark.values()])
    restores.judge(world)
    return +world.struck


async def storm(world, seed):
    random, judge = world.random, Judge(world)
    _choose_faults(world)
    world.config["housekeeping"] = {"orphan_grace_seconds": 4}
    orphan = make_mark(Config.model_validate(world.config).instance, "forgotten", 1)
    for mark in (orphan, "someone-elses"):
        world.cluster.take(mark, {"SECONDS": 1e6}).fate = "own"
    if has_fork(seed):
        admit_forks(world)
    if allocations.has_allocations(seed):
        allocations.use_slurm(world)
    racing = has_race(seed) and _add_second_target(world)

    world.start()
    async with asyncio.TaskGroup() as workflows:
        if has_fork(seed):
            workflows.create_task(forks.story(world, Random(seed)))
        for _ in range(random.randint(1, 3)):
            workflows.create_task(_workflow(world))
        for is_in, story in STORIES:
            if is_in(seed):
                workflows.create_task(story(world, Random(seed)))
        if racing:
            workflows.create_task(_workflow(world, racing, target=["dgx", "eks"], overflow_minutes=0.005))
        if has_reruns(seed):
            workflows.create_task(rerun_workflow(world))
        for _ in range(STORM_SECONDS // 5):
            await asyncio.sleep(5)
            if world.chance("clock-step"):
                world.skew = random.uniform(-50, 50)
    world.rates = {}
    await _calm(world, [world.cluster.by_mark[orphan]])
    judge.judge()
    return +world.struck


async def _calm(world, orphans):
    """Wait until nothing is left to happen, or for so long that nothing more will."""

    def is_quiet():
        context = world.life.context
        answered = all(posted.has_ended or posted.was_cancelled for posted in world.posted)
        swept = all(world.now() > run.ends_at for run in orphans)
        return answered and swept and context and not world.life.is_dead and not context.record.requests

    quiet_for = 0
    for _ in range(900):
        await asyncio.sleep(1)
        quiet_for = quiet_for + 1 if is_quiet() else 0
        if quiet_for == 12:
            return


def run_seed(seed, log=None):
    """Returns how often each fault struck."""

    async def story(world):
        try:
            return await (restore_storm if restores.has_restore(seed) else storm)(world, seed)
        finally:
            if log is not None:
                log.extend(world.events)

    try:
        return simulate(story, seed, Random(seed))
    except Exception as error:
        error.add_note(f"Replay it with: python -m tests.support.simulation.storm {seed}")
        raise


def _try_seed(seed):
    try:
        return run_seed(seed)
    except Exception as error:
        print(f"seed {seed} failed: {error!r:.600}", flush=True)
        return Counter(failed=1)


def main(first, last=None):
    if last is None:
        log = []
        try:
            return print(run_seed(first, log))
        finally:
            print(*log, sep="\n")
    with ProcessPoolExecutor() as pool:
        struck = sum(pool.map(_try_seed, range(first, last + 1), chunksize=10), Counter())
    failed = struck.pop("failed", 0)
    print(f"faults: {dict(struck)}\nseeds: {last + 1 - first - failed} passed, {failed} failed")
    return sys.exit(failed > 0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
