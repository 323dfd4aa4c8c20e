"""A storm's workflows whose jobs share an allocation, and what is judged of allocations alone."""

import asyncio

from runferry.model.data.marks import job_id_of
from tests.support.simulation.cluster import Allocation


def has_allocations(seed):
    return seed % 6 == 5


def use_slurm(world):
    world.config["targets"]["dgx"] = {"kind": "slurm", "workspace": "/ci"}


def _step(random, **keys):
    job = {"allocation": "gpu", "SECONDS": random.choice([0.2, 2, 5]), "LINES": random.randint(0, 6)}
    return job | {"secrets": "TOKEN"} | random.choice([{}, {}, {}, {"EXIT": 3}]) | keys


async def story(world, random):
    """Between `test` and `report` lies a job outside the allocation, so that is requested twice."""
    await asyncio.sleep(random.uniform(0, 5))
    jobs = {
        "build": _step(random, EXIT=0),
        "test": _step(random, needs="build", matrix={"n": [1, 2, 3]}, gpus_per_node=1),
        "setup": _step(random, SETUP=1, SECONDS=0.2, retries=1, retry_on={"exit-codes": [75]}),
        "outside": {"needs": "test", "if": "always"},
        "report": _step(random, needs="outside") | {"if": "always"},
    }
    posted = await world.post(jobs, top={"allocations": {"gpu": {"gpus-per-node": 2}}})
    if random.random() < 0.35:
        await asyncio.sleep(random.uniform(0, 15))
        await posted.withdraw()


def _was_cut_by_cancel(step):
    return step.was_cut and step.ends_at == step.allocation.cancelled_at


def flaws(world, posted, request):
    """Yield the guarantee and the detail of each thing that went wrong with the request's allocations."""
    outlives = "nothing outlives its run"
    marks = {attempt.mark for each in request.allocations for attempt in each.attempts}
    runs = [run for run in world.cluster.runs if isinstance(run, Allocation) and run.mark in marks]
    world.struck["allocation"] += len(runs)
    for job in request.jobs:
        steps = [step for run in runs for step in run.steps if job_id_of(step.mark) == job.id]
        tries = sum(step.has_started or not step.was_cut for step in steps)
        # A step that could not be launched is like one that waited, and each allocation forgives one of those.
        forgiven = len({step.allocation.mark for step in steps if step.fate == "no-launch"})
        if tries - forgiven > job.spec.retries + 1:
            yield "retries holds", f"{job.id} had {tries} attempts"
    for run in runs:
        if run.ends_at == run.idle_at:
            yield outlives, f"{run.mark} was never given back"
        if run.swept:
            yield outlives, f"{run.mark} was swept"
        if run.was_cancelled and not posted.was_cancelled and any(map(_was_cut_by_cancel, run.steps)):
            yield "a verdict always arrives", f"{run.mark} was given back while a step needed it"
