"""The values with which srun starts a job's tasks: those of an ordinary job, or of a step in its allocation.

An allocation is a batch job that runs allocation.sh, so no srun lives on the daemon's host. That runs a step's
batch script on its first node, and only the srun at the script's end takes CPUs and GPUs.
"""

import math
from collections.abc import Iterator

from runferry.model.data.plan import JobSpec
from runferry.targets.interface import Launch
from runferry.targets.launching import HINT
from runferry.targets.shell import SCRIPTS, Piece, Values
from runferry.targets.slurm.sbatch.options import Options

IDLE_SECONDS = 300  # after which an allocation that gets no step ends by itself
LAUNCH_PATIENCE_SECONDS = 300  # for slurmctld or a slurmd to come back, when no task could be started


def pieces(launch: Launch, options: Options) -> Iterator[Piece]:
    spec = launch.spec
    is_alone = options.get("nodes") == options.get("ntasks-per-node") == "1" and "ntasks" not in options
    values: Values = {
        "has_ranks": bool(spec.run) and not spec.launches_once and not is_alone,
        "launches_once": spec.launches_once,
        "cpus_per_task": options.get("cpus-per-task"),
        "launch_hint": HINT,
        "launch_patience": LAUNCH_PATIENCE_SECONDS,
    }
    yield Piece(["slurm/srun.sh", "slurm/launch.sh"], values)
    if spec.is_allocation:
        yield Piece(["slurm/allocation.sh"], {"idle_seconds": IDLE_SECONDS, **_size(spec)})
    elif spec.allocation:
        yield _step(launch)
    if spec.run and is_alone:
        yield Piece(task_scripts=["slurm/one_task.sh"])


def _size(spec: JobSpec) -> Values:
    return {"gpus": spec.gpus_per_node or 0, "megabytes": math.ceil((spec.memory_bytes or 0) / 2**20)}


def _step(launch: Launch) -> Piece:
    spec = launch.spec
    assert spec.allocation is not None
    per_node, minutes = spec.tasks_per_node or 1, spec.timeout_minutes
    tasks = 1 if spec.launches_once else per_node
    cpus = max(spec.cpus_per_node or 0, per_node) if spec.cpus_per_node or not spec.gpus_per_node else None
    values: Values = {
        **_size(spec),
        "signals": "",  # srun answers most by killing the tasks, so none is relayed
        "nodes": spec.nodes or 1,
        "tasks": tasks,  # that its srun starts on each node
        "tasks_per_node": per_node,
        "cpus_per_task": cpus and cpus // tasks,
        "all_gpus": spec.allocation.gpus_per_node,
        "avoid": [",".join(names) for names in launch.avoid],
        "run_seconds": math.ceil(minutes * 60) if minutes else None,
        "allocation": launch.within.mark if launch.within else None,
    }
    nested = {name: SCRIPTS[f"slurm/{name}"] for name in ("nested_srun.sh", "nested_task.sh")}
    return Piece(["slurm/step.sh"], values, ["slurm/step_task.sh"], nested)
