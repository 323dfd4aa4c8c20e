"""Many running jobs on real Slurm over SSH, a fifth of them writing a line a second. Then 50 more jobs
that end at random moments, and kill -9.

Slurm and its jobs are kept off the daemon's cores, as they are off a login node. --shared-cores 1 lets them on.
"""

import asyncio
import time

from bench.ends import Batch, end_all
from bench.figures import main, show, show_delays
from bench.lab import open_lab
from bench.polling import SETTLE_SECONDS, show_status_calls
from bench.rig import FOREVER, matrix, open_rig
from bench.shown import Verdicts
from tests.support.waiting import until

REQUESTS, ENDING = 10, 50
# `read` waits without starting a process, of which 200 a second would load the machine.
WRITER = """\
mkfifo pause; exec 3<>pause
for ((n = 0; ; n++)); do echo "step $n loss $RANDOM.$RANDOM lr 0.0003 tokens/s $RANDOM"; read -t 1 -u 3 || :; done
"""


async def ends(rig, lab):
    """The time from each job's end to its verdict in GitHub."""
    batch, verdicts = Batch(lab, "ending", ENDING), Verdicts(rig.github)
    posted = await rig.post("ends", {"ending": matrix(ENDING, run=batch.command)})
    await end_all([batch], 30)
    await until(lambda: posted.deployment.state == "success")
    return batch.delays(verdicts.times())


async def restart(rig, lab, writers):
    """All are followed again once Slurm has been asked about them, and every log that grows has been read."""
    rig.daemon.kill()
    await asyncio.sleep(1)
    before, began = rig.stored("log.size"), time.time()
    rig.spawn_daemon()
    await rig.logged("daemon.started", 1)
    # The sweep makes one call, and the observer the other.
    await until(lambda: len(lab.wrappers.calls("squeue", since=began)) >= 2)
    await until(lambda: sum(size > before[job] for job, size in rig.stored("log.size").items()) >= writers)
    return time.time() - began


async def measure(jobs=1000, seconds=60, shared_cores=0):
    each = jobs // REQUESTS
    mix = {"quiet": matrix(each - each // 5, run=FOREVER), "writer": matrix(each // 5, run=WRITER)}
    writers = each // 5 * REQUESTS
    async with open_lab() as lab, open_rig(lab.target(max_jobs=jobs + ENDING), probed=True) as rig:
        await rig.start()
        if not shared_cores:
            lab.keep_apart(rig.daemon.popen.pid)
        began = time.time()
        for number in range(REQUESTS):
            await rig.post(f"r{number}", mix)
        await rig.logged("job.started", jobs)
        await until(lambda: sum(map(bool, rig.stored("log.size").values())) >= writers, seconds=300)
        await asyncio.sleep(SETTLE_SECONDS)
        starting = rig.longest_beat(began)
        usage, _ = await asyncio.gather(rig.usage(seconds), show_status_calls(lab, jobs, seconds))
        title = f"{jobs:,} jobs on Slurm, {writers} writing"
        show(f"{title}: memory", usage.megabytes, "MB", 150)
        show(f"{title}: CPU", usage.core_percent, "% of a core", 10, f"over {seconds} s")
        for when, beat in (
            ("steady", usage.longest),
            (f"in the {usage.began - began:.0f} s of their start", starting),
        ):
            show(
                f"{title}: longest stall of the event loop, {when}", 1000 * beat.stall, "ms", 100, beat.causes
            )
        show_delays(f"{title}: job end to verdict in GitHub", await ends(rig, lab), 2)
        show(f"{title}: restart to all followed again", await restart(rig, lab, writers), "s", 10)


if __name__ == "__main__":
    main(measure)
