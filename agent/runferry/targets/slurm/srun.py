"""The values with which srun starts a job's tasks: those of an ordinary job, or of a step in its allocation.

An allocation is a batch job that runs allocation.sh, so no srun lives on the daemon's host. That runs a step's
batch script on its first node, and only the srun at the script's end takes CPUs and GPUs.
"""

import math

from runferry.model.data.plan import JobSpec
from runferry.targets.interface import Launch
from runferry.targets.launching import HINT
from runferry.targets.shell import SCRIPTS, Piece, Values
from runferry.targets.slurm.sbatch.options import Options

IDLE_SECONDS = 300  # after which an allocation that gets no step ends by itself


def pieces(launch: Launch, options: Options) -> list[Piece]:
    spec = launch.spec
    is_alone = options.get("nodes") == options.get("ntasks-per-node") == "1" and "ntasks" not in options
    values: Values = {
        "has_ranks": bool(spec.run) and not spec.launches_once and not is_alone,
        "launches_once": spec.launches_once,
        "cpus_per_task": options.get("cpus-per-task"),
        "launch_hint": HINT,
    }
    common = Piece(["slurm/srun.sh"], values)
    if spec.is_allocation:
        return [common, Piece(["slurm/allocation.sh"], {"idle_seconds": IDLE_SECONDS})]
    return [common, _step(spec, launch)] if spec.allocation else [common]


def _step(spec: JobSpec, launch: Launch) -> Piece:
    """One that names no CPUs gets those that go with its GPUs."""
    assert spec.allocation is not None
    nodes, gpus, minutes = spec.nodes or 1, spec.gpus_per_node, spec.timeout_minutes
    tasks = 1 if spec.launches_once else spec.tasks_per_node or 1
    cpus = spec.cpus_per_node or (None if gpus else spec.tasks_per_node or 1)
    options = [f"--job-name={spec.slug}", f"--nodes={nodes}", f"--ntasks={nodes * tasks}"]
    options += [f"--ntasks-per-node={tasks}", f"--gpus-per-node={gpus}" if gpus else "--gres=none"]
    options.append(f"--mem={math.ceil((spec.memory_bytes or 0) / 2**20)}M")  # with 0 it reserves none
    if minutes and minutes != spec.allocation.timeout_minutes:
        options.append(f"--time={math.ceil(minutes)}")
    values: Values = {
        "signals": "",  # srun answers most by killing the tasks, so none is relayed
        "nodes": nodes,
        "tasks": tasks,
        "cpus_per_task": cpus and max(1, cpus // tasks),
        "gpus": gpus,
        "all_gpus": spec.allocation.gpus_per_node,
        "avoid": [",".join(names) for names in launch.avoid],
        "step_options": options,
    }
    return Piece(["slurm/step.sh"], values, ["slurm/step_task.sh"], {"placed.sh": SCRIPTS["slurm/placed.sh"]})
