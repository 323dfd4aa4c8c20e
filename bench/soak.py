"""Jobs on real Slurm and Kubernetes, while the daemon is killed and every server is stopped and brought back.

First a storm, with kills and outages. Then waves with the same outages and no kill. The first five are a
warm-up, which fills the daemon's caches. Over the next 14, which have 2,016 jobs, it should not grow.
A third of all jobs are on Kubernetes. It starts its own Slurm and S3, and needs the lab's Kubernetes,
whose API server it restarts: run nothing else on that meanwhile.
`--log FILE` keeps the daemon's log.
"""

import asyncio
import os
import random
import signal
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from subprocess import CalledProcessError

import psutil

from bench.commands import run
from bench.figures import main, show
from bench.lab import open_lab, open_namespace
from bench.rig import open_rig
from bench.soak_work import REQUEST_SIZE, Work
from tests.support.lab import LAB, ROOT, lab_env
from tests.support.s3 import Bucket
from tests.support.stack import stop
from tests.support.waiting import until

OUTAGE_SECONDS = 12
WAVE_SIZE = 6 * REQUEST_SIZE
WARM_UP_WAVES = 5
PATIENCE_SECONDS = 400
FAULTS = {
    "twice": "jobs run twice",
    "verdict": "wrong or missing verdicts",
    "log": "logs with a line lost or doubled",
}
GROWTH = {"memory": ("MB", 10), "thousand objects": ("", 20), "tasks": ("", 2), "open files": ("", 3)}


def say(text):
    print(f"{time.strftime('%T')} {text}", flush=True)


class Outages:
    def __init__(self, lab, rig):
        self._lab, self._rig = lab, rig
        self._all = {name: partial(self._slurm, name) for name in ("slurmctld", "slurmdbd", "sshd")}
        self._all |= {"storage": self._storage, "GitHub": partial(rig.stop_github, OUTAGE_SECONDS)}
        self._all |= {"the API server": self._api_server}

    async def each(self, dice, pause):
        """In a random order. They overlap if `pause` is shorter than an outage."""
        async with asyncio.TaskGroup() as group:
            for name in dice.sample(sorted(self._all), len(self._all)):
                await asyncio.sleep(pause)
                say(f"stopping {name}")
                group.create_task(self._all[name]())

    async def _slurm(self, name):
        server = psutil.Process(int((self._lab.folder / f"slurm/run/{name}.pid").read_text()))
        if name == "sshd":
            for session in [server, *server.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    session.kill()
        else:
            server.terminate()
        await asyncio.sleep(OUTAGE_SECONDS)
        await until(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)
        await self._lab.script("slurm", "start", name)

    async def _storage(self):
        os.kill(int((self._lab.folder / "s3/minio.pid").read_text()), signal.SIGKILL)
        await asyncio.sleep(OUTAGE_SECONDS)
        await start_storage(self._lab)

    async def _api_server(self):
        """It starts again by itself, so it is killed until the time is over."""
        for _ in range(OUTAGE_SECONDS // 3):
            with suppress(CalledProcessError):
                await run(
                    "bash", ROOT / "tests/lab/k8s-lab.sh", "restart", LAB / "kubernetes", "kube-apiserver"
                )
            await asyncio.sleep(2)


async def start_storage(lab):
    installed = f"{LAB}/s3/conda/bin:{os.environ['PATH']}"
    await lab.script("s3", "up", LAB_S3_SECRET="soak-secret", PATH=installed)


async def post_until_taken(work, **keys):
    """As `submit` does while GitHub is down."""
    while True:
        with suppress(OSError):
            return await work.post(**keys)
        await asyncio.sleep(1)


async def storm(rig, work, outages, dice, requests, kills):
    seconds = 3.5 * kills

    async def kill():
        for _ in range(kills):
            await asyncio.sleep(dice.uniform(0, 4))
            rig.daemon.kill()
            rig.spawn_daemon()
            if dice.random() < 0.9:  # otherwise it may be killed while it starts
                await rig.logged("daemon.started", 1)

    async def abandon():
        request = await post_until_taken(work, hangs=True)
        await until(lambda: request.deployment.state, seconds=PATIENCE_SECONDS)
        await asyncio.sleep(dice.uniform(0, 20))
        request.ci_job.end()

    async with asyncio.TaskGroup() as group:
        group.create_task(kill())
        group.create_task(outages.each(dice, seconds / 7))
        for number in range(requests):
            group.create_task(abandon() if number % 6 == 2 else post_until_taken(work))
            await asyncio.sleep(seconds / requests)


async def at_rest(rig, work):
    """The daemon's size, once every request has its verdict and is in storage."""
    await until(lambda: not work.unanswered(), "every request's verdict", PATIENCE_SECONDS)
    await until(lambda: all(rig.stored("uploaded").values()), "the uploads", PATIENCE_SECONDS)
    process, began, files = psutil.Process(rig.daemon.popen.pid), time.time(), []
    for _ in range(8):
        await asyncio.sleep(0.5)
        files.append(process.num_fds())
    tasks = min(int(beat.tasks) for beat in rig.beats(began))
    size = {"memory": rig.megabytes("VmRSS"), "tasks": tasks, "open files": min(files)}
    size["thousand objects"] = min(beat.blocks for beat in rig.beats(began)) / 1000
    say(f"{len(work.jobs)} jobs done; " + ", ".join(f"{name} {value:.0f}" for name, value in size.items()))
    return size


async def run_waves(rig, work, outages, dice, count):
    sizes, half = [], count // 2
    for wave in range(count):
        await post_until_taken(work, size=WAVE_SIZE)
        if wave % half == 1:
            await outages.each(dice, 3)
        sizes.append(await at_rest(rig, work))
    for name, (unit, allowed) in GROWTH.items():
        values = [size[name] for size in sizes]
        # Medians of three waves, since idle connections come and go.
        growth = median(values[-3:]) - median(values[WARM_UP_WAVES - 2 : WARM_UP_WAVES + 1])
        note = "after each wave: " + ", ".join(f"{value:.0f}" for value in values)
        show(
            f"Growth of {name} over {(count - 1 - WARM_UP_WAVES) * WAVE_SIZE:,} jobs",
            growth,
            unit,
            allowed,
            note,
        )


async def judge(rig, lab, k8s, work, bucket):
    faults = await asyncio.to_thread(list, work.faults(bucket))
    for kind, what in faults[:20]:
        say(f"{kind}: {what}")
    for kind, words in FAULTS.items():
        show(f"Of {len(work.jobs)} jobs, {words}", sum(each == kind for each, _ in faults), "", 0)
    await stop(rig.daemon)
    with suppress(AssertionError):
        await until(k8s.is_as_before, seconds=30)
    left = [
        *(await lab.slurm("squeue", "--noheader")).splitlines(),
        *await k8s.list("Job"),
        *await k8s.list("Pod"),
    ]
    show("Orphans", len(left), "", 0)


async def soak(lab, k8s, rig, requests, kills, waves, seed):
    await start_storage(lab)
    bucket, notes = Bucket(lab_env("s3", lab.folder)), lab.open_folder("notes")
    bucket.serve(rig)
    rig.use(slurm=lab.target(), kubernetes=k8s.settings(max_jobs=48, allow=[f"host-path:{notes}"]))
    work, outages, dice = Work(rig, notes, seed), Outages(lab, rig), random.Random(seed)
    await rig.start()
    await storm(rig, work, outages, dice, requests, kills)
    await at_rest(rig, work)
    await run_waves(rig, work, outages, dice, waves)
    await judge(rig, lab, k8s, work, bucket)
    refused = f"GitHub refused {rig.github.limits.refusals} calls"
    show("Kills of the daemon", len(rig.daemons) - 1, note=refused)


async def measure(jobs=504, kills=50, waves=20, seed=1, log=os.devnull):
    async with open_lab() as lab, open_namespace() as k8s, open_rig(lab.target(), probed=True) as rig:
        try:
            await soak(lab, k8s, rig, jobs // REQUEST_SIZE, kills, waves, seed)
        finally:
            Path(log).write_text("".join(daemon.stderr for daemon in rig.daemons))


if __name__ == "__main__":
    main(measure)
