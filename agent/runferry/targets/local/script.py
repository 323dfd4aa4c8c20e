"""The scripts of a local job."""

import math
import sys
from pathlib import Path
from shlex import join, quote
from typing import NamedTuple

from runferry.errors import InputError
from runferry.model.config.sections import LocalConfig
from runferry.model.data.plan import DEFAULT_TIMEOUT_MINUTES, JobSpec
from runferry.targets.batch.scheduler import BatchSubmission
from runferry.targets.interface import Launch
from runferry.targets.launching import HINT
from runferry.targets.slurm.components import components_of, minutes_in, whole
from runferry.targets.workspace import health
from runferry.targets.workspace.layout import MAIN_LOG, Layout
from runferry.targets.workspace.script import Frame, exports, make_bundle

MAX_TASKS = 256

_AS_IN_SLURM = Path(__file__).with_name("stand_ins.sh").read_text()
_NO_SRUN = r"""mkdir -p "$rf_dir/job/bin" && export PATH="$rf_dir/job/bin:$PATH"
printf '#!/bin/bash\necho runferry: %q >&2; exit 1\n' "$rf_launch_hint" >"$rf_dir/job/bin/srun"
chmod +x "$rf_dir/job/bin/srun"
"""


class JobSize(NamedTuple):
    """How many nodes a local job pretends to have, its tasks on each, and its time limit."""

    nodes: int
    tasks_per_node: int
    minutes: float


def program(name: str) -> list[str]:
    """One of this package's programs, which import nothing of runferry so that they start quickly."""
    return [sys.executable, "-I", "-S", str(Path(__file__).with_name(f"{name}.py"))]


def size_of(spec: JobSpec) -> JobSize:
    """Read the size from the job's keys and, as on Slurm, from its script's #SBATCH lines."""
    options, *others = components_of({}, spec)
    if others or "array" in options:
        raise InputError(f"{spec.where}: an array or a heterogeneous job needs a Slurm target")
    nodes = whole(options.get("nodes")) or 1
    tasks = whole(options.get("ntasks-per-node")) or math.ceil((whole(options.get("ntasks")) or 1) / nodes)
    if nodes * tasks > MAX_TASKS:
        raise InputError(f"{spec.where}: a local target starts at most {MAX_TASKS} tasks for one job")
    minutes = spec.timeout_minutes or minutes_in(str(options["time"])) or DEFAULT_TIMEOUT_MINUTES
    return JobSize(nodes, tasks, minutes)


def make_submission(config: LocalConfig, layout: Layout, launch: Launch) -> BatchSubmission:
    nodes, per_node, minutes = size_of(launch.spec)
    start = f"{join(program('tasks'))} --nodes={nodes} --ntasks-per-node={per_node}"
    command = 'bash "$rf_dir/job/task.sh"'
    prepare = f"unset RUNFERRY_CLAIM\nexport RUNFERRY_NODES={nodes} RUNFERRY_HEAD=127.0.0.1\n"
    stand_ins = ""  # after `setup`, which may put Slurm on the PATH
    if launch.spec.script or launch.spec.launches_once:
        allocation = {
            "SLURM_JOB_NUM_NODES": str(nodes),
            "SLURM_NNODES": str(nodes),
            "SLURM_NTASKS": str(nodes * per_node),
            "SLURM_JOB_NODELIST": ",".join(["localhost"] * nodes),
        }
        stand_ins = f"rf_srun={quote(start)}\n{_AS_IN_SLURM}{exports(allocation)}"
    elif nodes * per_node > 1:
        stand_ins = f"rf_launch_hint={quote(HINT)}\n{_NO_SRUN}"
        command = f'{start} --stop-at-failure --open-mode=append --output="$rf_dir/out/rank-%t.log" {command}'
    frame = Frame(
        identity="rf_id=$RUNFERRY_CLAIM",
        prepare=prepare,
        health_check=health.around_job(config, '"$HOSTNAME"'),
        start=f"{stand_ins}rf_supervise exec {command}",
    )
    folder = layout.attempt(launch.mark)
    supervisor = join([*program("supervisor"), folder, str(minutes * 60)])
    log, claim = quote(f"{folder}/out/{MAIN_LOG}"), quote(f"{folder}/claim")
    bundle = make_bundle(layout, launch, config.setup, frame)
    return BatchSubmission(bundle, f"{supervisor} </dev/null >>{log} 2>&1 && readlink {claim}")
