"""Many jobs in many repositories, on a simulated target in real time. A fifth write a line a second."""

import asyncio
import time

from bench.figures import main, show
from bench.rig import matrix, open_rig

JOBS_PER_REPOSITORY = 100
HOUR = 3600
MIX = {
    "quiet": matrix(JOBS_PER_REPOSITORY * 4 // 5, run="true", env={"SECONDS": HOUR}),
    "writer": matrix(JOBS_PER_REPOSITORY // 5, run="true", env={"SECONDS": HOUR, "LINES": HOUR}),
}


async def hold(jobs, seconds):
    async with open_rig({"kind": "local", "max_jobs": jobs}, probed=True) as rig:
        rig.env["SIMULATED_TARGET"] = "1"
        repos = rig.add_repositories(jobs // JOBS_PER_REPOSITORY)
        await asyncio.gather(*(rig.post("ci", MIX, repo) for repo in repos))
        began = time.time()
        await rig.start()
        await rig.logged("job.started", jobs)
        await asyncio.sleep(3)
        show(f"{jobs:,} simulated jobs: all running after", time.time() - began, "s")
        return await rig.usage(seconds), rig.github.limits.refusals


async def measure(jobs=10_000, seconds=30):
    few = jobs // 10
    small, _ = await hold(few, seconds)
    large, refusals = await hold(jobs, seconds)
    title = f"{jobs:,} simulated jobs"
    show(f"{title}: memory", large.megabytes, "MB", 400, f"{small.megabytes:.0f} at {few:,}")
    show(f"{title}: CPU", large.core_percent, "% of a core", 50, f"{small.core_percent:.1f} at {few:,}")
    show(f"{title}: CPU for each", large.core_percent / small.core_percent / 10, f"times that at {few:,}", 1)
    note = f"{large.longest.causes}; {1000 * small.longest.stall:.0f} at {few:,}"
    show(f"{title}: longest stall of the event loop", 1000 * large.longest.stall, "ms", note=note)
    show(f"{title}: calls that GitHub refused", refusals, "", 0)


if __name__ == "__main__":
    main(measure)
