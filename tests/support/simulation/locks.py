"""A storm's workflows that compete for two locks. A job's LOCK tells the judge which one it has."""

import asyncio


def has_locks(seed):
    return seed % 4 == 3


def _locked(random, **keys):
    lock = random.choice("xxy")
    return {
        "lock": lock,
        "LOCK": lock,
        "SECONDS": random.choice([1, 4]),
        "EXIT": random.choice([0, 0, 3]),
    } | keys


async def story(world, random):
    posted = []
    for _ in range(2):
        await asyncio.sleep(random.uniform(0, 5))
        jobs = {
            "build": _locked(random, matrix={"n": [1, 2]}),
            "soak": _locked(random, needs="build") | {"if": "${{ vars.FULL }}"},
            "tidy": _locked(random, needs="soak") | {"if": "always"},
        }
        posted.append(await world.post(jobs, top={"vars": {"FULL": random.choice(["true", "false"])}}))
    if random.random() < 0.5:
        await asyncio.sleep(random.uniform(0, 10))
        await random.choice(posted).withdraw()
