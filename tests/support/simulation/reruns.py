"""A storm's workflow that is attempted again and again, sometimes with other code."""

import asyncio

from tests.support.simulation.handover import hand_over

TOP = {"name": "again", "rerun": "failed"}


def has_reruns(seed):
    return seed % 4 == 2


async def rerun_workflow(world):
    random = world.random
    quick = {"SECONDS": 0.2, "LINES": 2, "secrets": "TOKEN"}
    jobs = {
        "build": quick | {"TESTS": "pass", "tests": "*.xml"},
        "test": quick
        | {"needs": "build", "matrix": {"n": [0, 2]}, "FLAKY": "${{ matrix.n }}", "fail_fast": False},
        "check": quick | {"workspace": "build", "FLAKY": 1},
        "tidy": quick | {"if": "always"},
        "last": quick | {"needs": "tidy"},
    }
    hand_over(jobs, "build", jobs["test"])
    variables = {}
    posted = await world.post(jobs, top=TOP)
    changes = ["nothing", random.choice(["var", "file"])]
    random.shuffle(changes)
    for attempt, change in enumerate(changes, start=2):
        for _ in range(random.choice([5, 40, 40])):  # the short wait supersedes a request that still runs
            if not posted.has_ended:
                await asyncio.sleep(1)
        if change == "var":
            variables = {"CODE": str(attempt)}
        elif change == "file":
            jobs = jobs | {"build": jobs["build"] | {"CODE_OF_BUILD": attempt}}
        posted.was_cancelled = not posted.has_ended
        posted = await world.post(jobs, ci_job=posted.ci_job.run.rerun(), top=TOP, vars=variables)
