"""The scripts of a shared allocation and of its steps.

The allocation is a batch job that runs launcher.sh, so no srun lives on the daemon's host. A step has the
batch script of an ordinary attempt. The launcher runs that on the allocation's first node, and only the srun
at its end takes CPUs and GPUs. So a step has its copy of the repository ready by the time that there is room.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from shlex import quote

from runferry.model.data.plan import JobSpec
from runferry.targets.batch.scheduler import BatchSubmission
from runferry.targets.workspace.layout import Layout
from runferry.targets.workspace.script import Bundle, Frame

IDLE_SECONDS = 300

_LAUNCHER, _STEP, _HEAD = (
    Path(__file__).with_name(name).read_text() for name in ("launcher.sh", "step.sh", "step_head.sh")
)
_PLACED = """\
#!/bin/sh
# srun runs this once the step has its CPUs and GPUs.
echo "$SLURM_STEP_ID" >"${0%/*}/step"
if [ "$SLURM_JOB_NODELIST" = "$SLURMD_NODENAME" ]; then
    echo "$SLURMD_NODENAME"
else # Slurm 22.05 has not yet set SLURM_STEP_NODELIST
    timeout 5 squeue --noheader --steps="$SLURM_JOB_ID.$SLURM_STEP_ID" --format=%N | xargs -r scontrol show hostnames
fi >"${0%/*}/nodes" 2>/dev/null
: >"${0%/*}/../out/started.0.0"
"""


def allocation_frame(frame: Frame) -> Frame:
    """It has no login, since each step makes its own."""
    return replace(frame, prepare="", start=f"{_LAUNCHER}rf_supervise rf_launch_steps {IDLE_SECONDS}")


def step_frame(frame: Frame, spec: JobSpec, avoid: Sequence[Sequence[str]]) -> Frame:
    """Signals are not relayed, since srun answers most by killing the tasks."""
    nodes = spec.nodes or 1
    before = f"{_STEP}export RUNFERRY_NODES={nodes}\n" + "rf_list_addresses\n" * (nodes > 1)
    before += "".join(f"rf_avoid_nodes {quote(','.join(names))}\n" for names in avoid)
    return replace(
        frame,
        identity=f"{frame.identity}\nrf_signals= rf_starts_later=1",
        start=before + frame.start,
        in_task=_HEAD if nodes > 1 else "RUNFERRY_HEAD=$(uname -n)\n",
    )


def srun_options(spec: JobSpec) -> list[str]:
    """Shell words that ask for the step's share. One that names no CPUs gets those that go with its GPUs."""
    assert spec.allocation is not None
    nodes, gpus, minutes = spec.nodes or 1, spec.gpus_per_node, spec.timeout_minutes
    tasks = 1 if spec.launches_once else spec.tasks_per_node or 1
    if spec.cpus_per_node or not gpus:
        cpus = str(max(1, (spec.cpus_per_node or spec.tasks_per_node or 1) // tasks))
    else:
        share = f"rf_cpus * {gpus} / {spec.allocation.gpus_per_node} / {tasks}"
        cpus = f"$(({share} ? {share} : 1))"
    return [
        '--quiet --exact --prolog="$rf_dir/job/placed.sh" ${rf_exclude:+"--exclude=$rf_exclude"}',
        f"--job-name={quote(spec.slug)} --nodes={nodes} --ntasks={nodes * tasks} --ntasks-per-node={tasks}",
        f"--cpus-per-task={cpus}",
        f"--gpus-per-node={gpus}" if gpus else "--gres=none",
        f"--mem={math.ceil((spec.memory_bytes or 0) / 2**20)}M",  # with 0 it may use all, and reserves none
        *([f"--time={math.ceil(minutes)}"] if minutes and minutes != spec.allocation.timeout_minutes else []),
    ]


def step_submission(layout: Layout, bundle: Bundle) -> BatchSubmission:
    """Its command leaves the step's mark where the launcher looks, and prints the id as sbatch would."""
    launch = bundle.launch
    bundle = replace(bundle, files={**bundle.files, "placed.sh": _PLACED})
    if launch.within is None:
        return BatchSubmission(bundle, "# The launcher of its allocation runs this script.")
    folder = quote(layout.steps(launch.within.mark))
    entry = f'{folder}/"$(date +%s%N)".{launch.mark}'
    return BatchSubmission(
        bundle, f"mkdir -p {folder} && : >{entry} && echo {quote(launch.within.native_id)}"
    )
