"""How soon a hung torchrun job on two nodes gives its GPUs back, beyond its `silence-minutes`."""

import asyncio
import time

from bench.figures import main, show_delays
from bench.lab import open_lab
from bench.rig import open_rig
from tests.support import workloads
from tests.support.waiting import until

TARGET_SECONDS = 30
RUN = """\
torchrun --nnodes 2 --node-rank "$RUNFERRY_NODE_RANK" --master-addr "$RUNFERRY_HEAD" \\
    --master-port "$RUNFERRY_PORT" train.py hang
"""


async def measure(silence_minutes=1.0, runs=3):
    delays = []
    async with open_lab() as lab:
        folder = lab.open_folder("workspace")
        async with open_rig(lab.target(workspace=str(folder), setup=workloads.setup("torch"))) as rig:
            rig.commit(workloads.FILES)
            await rig.start()
            job = {"nodes": 2, "gpus-per-node": 8, "silence-minutes": silence_minutes}
            for number in range(runs):
                await rig.post(
                    f"hang{number}", {f"train{number}": job | {"run": workloads.UNTIL_READY + RUN}}
                )
                [ready] = await until(lambda: [*folder.glob(f"*/attempts/*train{number}*/work/ready")])  # noqa: B023
                hung_at = ready.stat().st_mtime
                while await lab.slurm("squeue", "--noheader"):  # it lists a job until its nodes are free
                    await asyncio.sleep(0.25)
                delays.append(time.time() - hung_at - 60 * silence_minutes)
                await rig.logged("job.finished", number + 1)
            assert {event["conclusion"] for event in rig.events("job.finished")} == {"timed_out"}
    show_delays("End of `silence-minutes` to the GPUs being free", delays, TARGET_SECONDS)


if __name__ == "__main__":
    main(measure)
