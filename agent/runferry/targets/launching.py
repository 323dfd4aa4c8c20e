"""What every kind of target says of a `run` job that starts its own tasks with srun or mpirun."""

import re

from runferry.model.data.plan import JobSpec

HINT = (
    "`run` is started once for each task, so an srun or mpirun in it finds no room. "
    "Add `launch: once` to run it one time, on the first node."
)

_LAUNCHER = re.compile(r"^[^#\n]*?(?<![\w.-])(srun|mpirun|mpiexec) (?!.*--overlap)", re.MULTILINE)


def has_several_tasks(spec: JobSpec) -> bool:
    """Whether its keys ask for `run` to be started more than once."""
    return not spec.launches_once and (spec.nodes or 1) * (spec.tasks_per_node or 1) > 1


def launch_notes(spec: JobSpec) -> tuple[str, ...]:
    """Only a note, since the call may be in a branch that is never taken."""
    return (HINT,) if has_several_tasks(spec) and spec.run and _LAUNCHER.search(spec.run.text) else ()
