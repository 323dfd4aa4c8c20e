"""How often the scheduler is asked about running jobs while nothing changes."""

import asyncio
import re
import time

from bench.figures import main, show
from bench.lab import open_lab
from bench.rig import FOREVER, matrix, open_rig

# One squeue each; none falls into the daemon's first five minutes, where the window lies.
SWEEPS_PER_HOUR = 12
SETTLE_SECONDS = 5


async def queries_seen_by_slurm(lab):
    counts = re.findall(r"REQUEST_JOB_\w*INFO\w*\s.*count:(\d+)", await lab.slurm("sdiag"))
    return sum(map(int, counts))


async def show_status_calls(lab, jobs, seconds):
    began, before = time.time(), await queries_seen_by_slurm(lab)
    await asyncio.sleep(seconds)
    calls, seen = lab.wrappers.status_calls(began), await queries_seen_by_slurm(lab) - before
    rate = 3600 * (len(calls) - 1) / (calls[-1].began - calls[0].began)
    note = f"{len(calls)} in {seconds} s, {seen} by sdiag; the sweep adds {SWEEPS_PER_HOUR}"
    show(f"Status calls, {jobs:,} running", rate, "an hour", 360 - SWEEPS_PER_HOUR, note)


async def hold(jobs, seconds):
    async with open_lab() as lab, open_rig(lab.target(max_jobs=jobs)) as rig:
        await rig.start()
        await rig.post("steady", {"job": matrix(jobs, run=FOREVER)})
        await rig.logged("job.started", jobs)
        await asyncio.sleep(SETTLE_SECONDS)
        await show_status_calls(lab, jobs, seconds)


async def measure(jobs=100, seconds=240):
    async with asyncio.TaskGroup() as group:
        for count in (1, jobs):
            group.create_task(hold(count, seconds))


if __name__ == "__main__":
    main(measure)
