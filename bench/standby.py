"""From `kill -9` of a daemon until its standby submits a job, while jobs run on Slurm."""

import signal
import time
from collections import Counter

from bench.figures import main, show
from bench.lab import open_lab
from bench.rig import matrix, open_rig, time_of
from tests.support import login_node
from tests.support.stack import RUNFERRY

TARGET_SECONDS = 60


async def take_over(lab, place, program, jobs):
    folder = lab.open_folder(place.replace(" ", "-"))
    script = f"echo $MATRIX_N >>{folder}/runs; until [ -e {folder}/gate ]; do sleep 1; done"
    async with open_rig(lab.target()) as rig:
        first = await rig.start()
        await rig.post("running", {"job": matrix(jobs, run=script, checkout=False)})
        await rig.logged("job.started", jobs)
        standby = rig.spawn_daemon(program, ["--standby"])
        await standby.event("daemon.standing_by")

        first.signal(signal.SIGKILL)
        killed_at = time.time()
        await rig.post("new", {"job": {"run": "true", "checkout": False}})
        await rig.logged("job.submitted", 1)
        seconds = time_of(standby.events("job.submitted")[0]) - killed_at
        (folder / "gate").touch()
        await rig.logged("request.finished", 2)

        passed = sum(line["conclusion"] == "success" for line in rig.events("job.finished"))
        repeated = sum(count > 1 for count in Counter((folder / "runs").read_text().split()).values())
    show(f"kill -9 to the first submit of a standby on {place}", seconds, "s", TARGET_SECONDS)
    show(f"Jobs that were lost or ran twice, of {jobs + 1}", jobs + 1 - passed + repeated, at_most=0)


async def measure(jobs=4):
    async with open_lab() as lab:
        await take_over(lab, "the same host", RUNFERRY, jobs)
        await take_over(lab, "another host with no shared locks", login_node.program("login2"), jobs)


if __name__ == "__main__":
    main(measure)
