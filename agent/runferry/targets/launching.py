"""What every kind of target says of a `run` job that starts its own tasks with srun or mpirun."""

import re

from runferry.model.data.plan import JobSpec

HINT = (
    "`run` is started once for each task, so an srun or mpirun in it finds no room. "
    "Add `launch: once` to run it one time, on the first node."
)

_LAUNCHER = re.compile(r"^[^#\n]*?(?<![\w.-])(srun|mpirun|mpiexec) (?!.*--overlap)", re.MULTILINE)
_TOO_FEW_TASKS = re.compile(r"not enough slots available|the number of tasks per node configured in SLURM")


def failure_notes(spec: JobSpec, error: str) -> tuple[str, ...]:
    """Which key to set, where Open MPI or Lightning has refused to start more processes than the job has tasks."""
    is_refusal = spec.run and _TOO_FEW_TASKS.search(error)
    return ("Set `tasks-per-node` to the number of processes on each node.",) if is_refusal else ()


def launch_notes(spec: JobSpec) -> tuple[str, ...]:
    """Only a note, since the call may be in a branch that is never taken."""
    has_several_tasks = not spec.launches_once and (spec.nodes or 1) * (spec.tasks_per_node or 1) > 1
    return (HINT,) if has_several_tasks and spec.run and _LAUNCHER.search(spec.run.text) else ()
