"""From the moment GitHub has a request to the first sbatch, by the number of repositories that are polled."""

import asyncio
import random

from bench.figures import main, show_delays
from bench.lab import open_lab
from bench.rig import open_rig, time_of

TARGETS = {1: 1.5, 5: 1.5, 100: 6}


async def pick_up(repositories, samples):
    dice = random.Random(repositories)
    async with open_lab() as lab, open_rig(lab.target()) as rig:
        repos = rig.add_repositories(repositories)
        await rig.start()
        posted = []
        for number in range(samples):
            await asyncio.sleep(dice.uniform(3, 5))
            posted.append(await rig.post(f"r{number}", {"job": {"run": "true"}}, dice.choice(repos)))
        await rig.logged("job.submitted", samples)
        order = [line["request"] for line in sorted(rig.events("job.submitted"), key=time_of)]
        sbatch = dict(zip(order, lab.wrappers.calls("sbatch"), strict=True))
        delays = [sbatch[each.id].began - each.deployment.created_at for each in posted]
        show_delays(f"Request to sbatch, {repositories} polled", delays, TARGETS[repositories])


async def measure(samples=30):
    async with asyncio.TaskGroup() as group:
        for repositories in TARGETS:
            group.create_task(pick_up(repositories, samples))


if __name__ == "__main__":
    main(measure)
