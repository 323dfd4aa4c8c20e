"""How soon a cancel ends the jobs that a job has submitted, on real Slurm over SSH with 100 ms round trips."""

import asyncio
import json
import signal
import time

from bench.figures import main, show
from bench.lab import open_lab
from bench.rig import FOREVER, open_rig
from tests.support.waiting import until

PLACES = {"an ordinary job": {}, "a job on the login node": {"login-node": True}}


async def measure(children=50):
    script = f"for n in $(seq {children}); do sbatch --output=/dev/null --wrap '{FOREVER}'; done; {FOREVER}"
    async with open_lab() as lab, open_rig(lab.target(distant=True)) as rig:

        async def states():
            await asyncio.sleep(0.05)
            return (await lab.slurm("squeue", "--noheader", "--name=wrap", "--format=%T")).split()

        async def all_run():
            return await states() == ["RUNNING"] * children

        async def none_is_left():
            return not await states()

        rig.policy["login_node"] = True
        await rig.start()
        for place, keys in PLACES.items():
            client = rig.submit(json.dumps({"jobs": {"driver": {"run": script, **keys}}}))
            await until(all_run, seconds=300)
            began = time.time()
            client.signal(signal.SIGTERM)
            await until(none_is_left)
            show(
                f"SIGTERM to `submit`, to the end of {children} children of {place}",
                time.time() - began,
                "s",
                5,
            )
            await client.ended()


if __name__ == "__main__":
    main(measure)
