"""How much one job's trouble delays a neighbour's submit, log and verdict, on Slurm over SSH.

Each figure is the neighbour's delay under that trouble less its median delay alone.
"""

import statistics
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from bench.figures import main, show
from bench.lab import open_lab
from bench.rig import open_rig
from tests.support import neighbours
from tests.support.file_faults import small_disk
from tests.support.s3 import Bucket

TARGET_SECONDS = 2
STATE_DISK_MB = 600


@asynccontextmanager
async def started(lab, name, state_megabytes=None):
    target = lab.target(workspace=f"{lab.env['LAB_HOME']}/{name}")
    async with AsyncExitStack() as stack:
        rig = await stack.enter_async_context(open_rig(target))
        if state_megabytes:
            rig.state_dir.mkdir()
            stack.enter_context(small_disk(rig.state_dir, state_megabytes << 10))
            rig.state_dir.chmod(0o700)
            rig.config["housekeeping"] = {"min_free_mb": state_megabytes // 6}
        scene = await stack.enter_async_context(neighbours.open_scene(rig, target, lab.open_folder(name)))
        await rig.start()
        yield scene


@asynccontextmanager
async def large_artifacts(scene):
    bucket = Bucket()
    try:
        async with neighbours.large_artifacts(scene, bucket):
            yield
    finally:
        bucket.remove()


async def measure(only="", passing_jobs=200):
    troubles = {
        "upload": ("100 MB uploaded at 20 Mbit/s", neighbours.slow_upload),
        "files": ("`logs` matches 110,000 files", neighbours.many_log_files),
        "folders": ("A folder hangs, another fails", neighbours.dead_folders),
        "secret": ("A secret in a locked folder", neighbours.locked_secret),
        "artifacts": ("4 x 500 MB of artifacts at 200 Mbit/s", large_artifacts),
        "logs": (f"2 x 400 MB of log on a {STATE_DISK_MB} MB disk", neighbours.flooded_logs),
        "lease": ("A link in the lease folder", neighbours.link_in_the_lease),
        "passed": (
            f"{passing_jobs} passed jobs of 20 MB",
            partial(neighbours.many_passed_jobs, jobs=passing_jobs),
        ),
    }
    async with open_lab() as lab:
        async with started(lab, "alone") as scene:
            samples = [await scene.neighbour() for _ in range(3)]
        alone = neighbours.Delays(*map(statistics.median, zip(*samples, strict=True)))
        for name in only.split(",") if only else troubles:
            title, trouble = troubles[name]
            async with started(lab, name, STATE_DISK_MB if name == "logs" else None) as scene, trouble(scene):
                delays = await scene.neighbour()
                for what, delay, usual in zip(delays._fields, delays, alone, strict=True):
                    note = f"{delay:.2f} s, against {usual:.2f} s alone"
                    show(f"{title}: neighbour's {what} is later by", delay - usual, "s", TARGET_SECONDS, note)


if __name__ == "__main__":
    main(measure)
