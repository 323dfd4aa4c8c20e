"""Time in the queue, on a Slurm that holds every submit for a while.

The pipeline is a build, then one-GPU tests, then a report. It runs in a shared allocation, as one hand-packed
sbatch script, and through a runner that calls `sbatch --wait` for each job. Before that, with nothing held, a
job that lists two targets finds the first one full.
"""

import asyncio
import json
import os
import time

from bench.commands import run
from bench.figures import main, show
from bench.lab import open_lab
from bench.rig import matrix, open_rig
from tests.support import posting
from tests.support.waiting import until

NODES, GPUS_PER_NODE = 2, 8
PACKED = """\
#!/bin/bash
unset SLURM_GPUS_PER_NODE SLURM_NTASKS_PER_NODE
sleep {seconds}
for _ in $(seq {tests}); do srun --quiet --exact -N1 -n1 -c2 --gpus-per-node=1 sleep {seconds} & done
wait
date +%s.%N >{ended}
"""


async def time_in(file, seconds):
    return float(await until(lambda: file.exists() and file.read_text(), str(file), seconds))


async def overflow(lab, rig, folder, minutes):
    """Seconds from the request to the first command of its job."""
    fill = ["sbatch", "--parsable", "--nodelist=n4", f"--gpus-per-node={GPUS_PER_NODE}", "--output=/dev/null"]
    filler = (await lab.slurm(*fill, "--wrap", f"date +%s >{folder}/filled; sleep 3600")).strip()
    await time_in(folder / "filled", 60)
    job = {"target": ["full", "cluster"], "overflow-minutes": minutes, "gpus-per-node": 1}
    began = time.time()
    await rig.post("overflow", {"smoke": job | {"run": f"date +%s.%N >{folder}/started"}})
    started = await time_in(folder / "started", 60 * minutes + 120)
    await rig.completed("runferry: overflow")
    await lab.slurm("scancel", filler)
    return started - began


async def held_seconds(lab, job_id):
    """By Slurm's own account, in whole seconds."""

    async def elapsed():
        row = await lab.slurm("sacct", "-nXP", "-j", job_id, "--format=State,ElapsedRaw")
        return row.startswith(("COMPLETED", "CANCELLED")) and row.strip().rpartition("|")[2]

    return int(await until(elapsed))


async def in_an_allocation(lab, rig, tests, seconds, patience):
    step = {"allocation": "gpu", "run": f"sleep {seconds}"}
    run_file = {
        "name": "pipeline",
        "allocations": {"gpu": {"target": "cluster", "nodes": NODES, "gpus-per-node": GPUS_PER_NODE}},
        "jobs": {
            "build": step,
            "test": matrix(tests, needs="build", **step) | {"gpus-per-node": 1},
            "report": step | {"needs": "test", "run": "true"},
        },
    }
    began = time.time()
    await rig.post("pipeline", {}, files={posting.RUN_FILE: json.dumps(run_file)})
    await until(lambda: (check := rig.check("runferry: pipeline")) and check.conclusion, seconds=patience)
    check = rig.check("runferry: pipeline")
    assert check.conclusion == "success", check.summary
    [job_id] = [event["native_id"] for event in rig.events("job.submitted") if "allocation" in event]
    return check.updated_at - began, await held_seconds(lab, job_id)


async def hand_packed(lab, sbatch, folder, tests, seconds, patience):
    """Its verdict counts as known the moment that its last command runs."""
    (folder / "packed.sh").write_text(PACKED.format(tests=tests, seconds=seconds, ended=folder / "ended"))
    size = [f"--nodes={NODES}", f"--gpus-per-node={GPUS_PER_NODE}", f"--ntasks-per-node={GPUS_PER_NODE}"]
    size.append("--cpus-per-task=2")  # whole cores, or half of its GPUs would idle
    began = time.time()
    job_id = (await sbatch("--parsable", *size, folder / "packed.sh")).strip()
    return await time_in(folder / "ended", patience) - began, await held_seconds(lab, job_id)


async def through_a_runner(sbatch, tests, seconds):
    """With a runner for every job, and no time lost between GitHub and the runners."""
    began = time.time()
    await sbatch("--wait", "--wrap", f"sleep {seconds}")
    await asyncio.gather(*(sbatch("--wait", "--gpus=1", "--wrap", f"sleep {seconds}") for _ in range(tests)))
    await sbatch("--wait", "--wrap", "true")
    return time.time() - began


async def measure(hold_seconds=60, tests=20, job_seconds=5, overflow_minutes=0.1):
    async with open_lab() as lab, open_rig(lab.target()) as rig:
        folder, wrapper = lab.open_folder("queue"), lab.wrappers.folder / "sbatch"
        full = lab.target(workspace=f"{lab.env['LAB_HOME']}/full", defaults={"nodelist": "n4"})
        rig.use(cluster=lab.target(), full=full)
        await rig.start()
        started = await overflow(lab, rig, folder, overflow_minutes)
        show("Start of a job whose first target is full", started, "s", 60 * overflow_minutes + 5)

        wrapper.write_text(f'#!/bin/sh\nexec /usr/bin/sbatch --begin=now+{hold_seconds} "$@"\n')
        env, patience = {"PATH": os.defpath, "SLURM_CONF": lab.env["SLURM_CONF"]}, hold_seconds + 300

        def sbatch(*arguments):
            return run(wrapper, "--output=/dev/null", *arguments, env=env)

        async def one_then_the_other():
            """The script is submitted so much later that the two do not compete for this machine's cores."""
            ours = asyncio.create_task(in_an_allocation(lab, rig, tests, job_seconds, patience))
            await asyncio.sleep(6 * job_seconds)
            return await hand_packed(lab, sbatch, folder, tests, job_seconds, patience), await ours

        ((limit, limit_held), (verdict, held)), runner = await asyncio.gather(
            one_then_the_other(), through_a_runner(sbatch, tests, job_seconds)
        )
    show(
        "Verdict, as a share of a runner's time",
        verdict / runner,
        "",
        0.5,
        f"{verdict:.1f} s, {runner:.1f} s",
    )
    show("Verdict, after a hand-packed script's", verdict - limit, "s", 6, f"{verdict:.1f} s, {limit:.1f} s")
    show("GPUs held, beyond a hand-packed script's", held - limit_held, "s", 6, f"{held} s, {limit_held} s")


if __name__ == "__main__":
    main(measure)
