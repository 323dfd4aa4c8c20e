"""How soon the end of a job is known, to runferry and to its peers, with the same job on the same Slurm.

The job waits on a pipe. The benchmark ends each at a random moment, and so knows that moment exactly.
runferry and submitit, the two quick ones, are measured together and with nothing else running.
"""

import asyncio
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

import psutil

from bench.commands import run
from bench.figures import main, p95, show, show_delays
from bench.lab import Wrappers, open_lab
from bench.rig import matrix, open_rig, time_of
from bench.shown import Verdicts
from tests.support.waiting import until

JOB = 'cd "$(dirname "$0")"; exec 3<>"$1.pipe"; echo "$SLURM_JOB_ID $$" >"$1.id"; read -u 3\n'
POLL_SECONDS = 10
FAILING_NODES = ("n2", "n3", "n4")


class Peer(NamedTuple):
    delay: float
    cpu_seconds: float


class Batch:
    """Jobs that end in the same way."""

    def __init__(self, lab, name, count):
        self.lab, self.name, self.count = lab, name, count
        self.folder = lab.open_folder(name)
        self.ended = {}
        (self.folder / "job.sh").write_text(JOB)
        self.command = f"bash {self.folder}/job.sh $MATRIX_N"
        for number in range(count):
            os.mkfifo(self.folder / f"{number}.pipe")
            (self.folder / f"{number}.pipe").chmod(0o666)

    def is_running(self):
        return len(list(self.folder.glob("*.id"))) == self.count

    def end(self, number):
        (self.folder / f"{number}.pipe").write_text("\n")

    def job_id(self, number):
        return (self.folder / f"{number}.id").read_text().split()[0]

    def delays(self, known):
        """`known` has a time for each job, by its name in the run file."""
        return [known[f"{self.name} ({number})"] - at for number, at in self.ended.items()]


class Killed(Batch):
    """kill -9 of all its processes, the outermost first, so that none can leave a marker or a result."""

    def end(self, number):
        inner = psutil.Process(int((self.folder / f"{number}.id").read_text().split()[1]))
        outer = takewhile(lambda process: process.name() != "slurmstepd", inner.parents())
        for process in reversed([inner, *outer]):
            with suppress(psutil.NoSuchProcess):
                process.kill()


class NodeLoss(Batch):
    """Its slurmd is gone, so the job is told nothing, and Slurm marks the node down."""

    def end(self, number):
        node = FAILING_NODES[number]
        os.kill(int((self.lab.folder / f"slurm/run/{node}.pid").read_text()), signal.SIGKILL)
        command = ["scontrol", "update", f"nodename={node}", "state=down", "reason=lost"]
        subprocess.run(command, env=os.environ | self.lab.env, check=True)


async def end_all(batches, seconds):
    async def end_later(batch, number, delay):
        await asyncio.sleep(delay)
        batch.ended[number] = time.time()
        batch.end(number)

    await until(lambda: all(batch.is_running() for batch in batches), seconds=300)
    await asyncio.sleep(2)
    dice = random.Random(0)
    jobs = [(batch, number) for batch in batches for number in range(batch.count)]
    await asyncio.gather(*(end_later(*job, dice.uniform(0, seconds)) for job in jobs))


async def peer(name, batch, what):
    lab, began = batch.lab, time.time()
    wrappers = lab.wrappers if name == "SSH loop" else Wrappers(batch.folder / "wrappers")
    env = os.environ | lab.env | {"PATH": f"{wrappers.folder}:{os.environ['PATH']}"}
    env |= {"HOME": str(batch.folder), "SBATCH_EXCLUDE": ",".join(FAILING_NODES)}
    told = json.loads(
        await run(sys.executable, "-m", "bench.peers", name, batch.folder, str(batch.count), env=env)
    )
    delays = [known - batch.ended[number] for number, known in enumerate(told["known"])]
    show_delays(f"{what} to {name} knowing", delays)
    show_cost(name, told["cpu_seconds"], wrappers, began)
    return Peer(p95(delays), told["cpu_seconds"])


def show_cost(name, cpu_seconds, wrappers, began):
    submits, calls = wrappers.calls("sbatch", since=began), wrappers.status_calls(began)
    note = f"{len(submits)} submits in {submits[-1].ended - submits[0].began:.1f} s, "
    note += f"{len(calls)} status calls in {time.time() - began:.0f} s"
    show(f"  {name} used", cpu_seconds, "s of CPU", note=note)


async def the_quick_ones(jobs, seconds):
    """Returns runferry's p95 to a verdict, and submitit's CPU time."""
    async with open_lab() as lab, open_rig(lab.target()) as rig, asyncio.TaskGroup() as group:
        ours, theirs, verdicts = Batch(lab, "run", jobs), Batch(lab, "submitit", jobs), Verdicts(rig.github)
        await rig.start()
        began = time.time()
        posted = await rig.post("ends", {"run": matrix(jobs, run=ours.command)})
        await until(ours.is_running, seconds=300)
        submitit = group.create_task(peer("submitit", theirs, "Job end"))
        await end_all([ours, theirs], seconds)
        await until(lambda: posted.deployment.state == "success")
        cpu_seconds = sum(psutil.Process(rig.daemon.popen.pid).cpu_times()[:4])
        ids = {ours.job_id(n): f"run ({n})" for n in range(jobs)}
        known = {ids[line["native_id"]]: time_of(line) for line in rig.events("job.ended")}
        show_delays("Job end to the daemon knowing it from Slurm", ours.delays(known), (await submitit).delay)
        show_cost("runferry", cpu_seconds, lab.wrappers, began)
        show_delays("Job end to verdict in GitHub, `run`", ours.delays(verdicts.times()), 2.5)
        return p95(ours.delays(verdicts.times())), submitit.result().cpu_seconds


async def cpu_on_the_same_host(jobs, seconds):
    """The daemon calls Slurm as submitit does, so the time of every command that it starts counts."""
    async with open_lab() as lab, open_rig({"kind": "slurm", "workspace": f"{lab.folder}/work"}) as rig:
        ours = Batch(lab, "run", jobs)
        rig.env |= {
            "SLURM_CONF": lab.env["SLURM_CONF"],
            "PATH": f"{lab.wrappers.folder}:{os.environ['PATH']}",
        }
        await rig.start()
        began = time.time()
        posted = await rig.post("ends", {"run": matrix(jobs, run=ours.command)})
        await end_all([ours], seconds)
        await until(lambda: posted.deployment.state == "success")
        cpu_seconds = sum(psutil.Process(rig.daemon.popen.pid).cpu_times()[:4])
        show_cost("runferry on the same host", cpu_seconds, lab.wrappers, began)
        return cpu_seconds


async def the_slow_ones(jobs, seconds):
    """Returns the better p95."""
    async with open_lab() as lab, asyncio.TaskGroup() as group:
        batches = {"SSH loop": Batch(lab, "ssh", jobs), "PSI/J": Batch(lab, "psij", jobs)}
        peers = [group.create_task(peer(name, batch, "Job end")) for name, batch in batches.items()]
        await end_all(batches.values(), seconds)
        return min(each.delay for each in await asyncio.gather(*peers))


async def other_ends(jobs, seconds):
    async with open_lab() as lab, open_rig(lab.target()) as rig, asyncio.TaskGroup() as group:
        script, node = Batch(lab, "script", jobs), NodeLoss(lab, "node", len(FAILING_NODES))
        killed, theirs = (Killed(lab, name, jobs * 2 // 5) for name in ("killed", "submitit"))
        verdicts, safe = Verdicts(rig.github), {"nodelist": "n1"}
        doomed = {"nodelist": "${{ matrix.node }}", "no-requeue": True}
        on_nodes = {
            "n": [0, 1, 2],
            "include": [{"n": n, "node": name} for n, name in enumerate(FAILING_NODES)],
        }
        run_file = {
            "script": matrix(script.count, script="job.sub", slurm=safe),
            "killed": matrix(killed.count, run=killed.command, slurm=safe),
            "node": matrix(node.count, run=node.command, slurm=doomed, retries=0) | {"matrix": on_nodes},
        }
        await rig.start()
        posted = await rig.post("ends", run_file, files={"job.sub": f"#!/bin/bash\n{script.command}\n"})
        await until(lambda: script.is_running() and killed.is_running() and node.is_running(), seconds=300)
        group.create_task(peer("submitit", theirs, "Job killed"))
        await end_all([killed, theirs, node], seconds)
        # Apart, since their markers would bring forward the query that finds the others.
        await until(lambda: len(verdicts.times()) == killed.count + node.count)
        await end_all([script], seconds)
        await until(lambda: posted.deployment.state == "failure")
        shown = {re.sub(r", n\d", "", name): at for name, at in verdicts.times().items()}  # less the node
        for what, batch in (("`script`", script), ("killed", killed), ("node lost", node)):
            show_delays(f"Job end to verdict in GitHub, {what}", batch.delays(shown), POLL_SECONDS + 3)


async def measure(jobs=50, seconds=30):
    ours, cpu_seconds = await the_quick_ones(jobs, seconds)
    share = await cpu_on_the_same_host(jobs, seconds) / cpu_seconds
    show("runferry's CPU on the same host, as a multiple of submitit's", share, "", 1.5)
    async with asyncio.TaskGroup() as group:
        group.create_task(other_ends(jobs, seconds))
        theirs = await the_slow_ones(jobs, seconds)
    show("runferry's time to a verdict, as a share of the SSH loop's or PSI/J's", ours / theirs, "", 0.2)


if __name__ == "__main__":
    main(measure)
