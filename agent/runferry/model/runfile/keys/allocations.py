"""`allocations`: nodes that several jobs share, and the refusal of a job that cannot fit the one it names."""

from collections.abc import Mapping, Sequence
from typing import Any

from runferry.errors import InputError
from runferry.model.common.wording import Problems, quoted, suggestion
from runferry.model.common.yaml import Node, Table
from runferry.model.data.plan import DEFAULT_TIMEOUT_MINUTES, Allocation, JobSpec
from runferry.model.runfile.keys.defaults import over_defaults
from runferry.model.runfile.keys.job import JOB
from runferry.model.runfile.outline import KEY
from runferry.model.runfile.syntax.scope import Scope
from runferry.model.runfile.syntax.shapes import LINE, Key, Section, only_keys, table_node

_LIKE_A_JOBS = ("nodes", "gpus-per-node", "cpus-per-node", "memory", "timeout-minutes", "slurm")
_FROM_DEFAULTS = ("target", "slurm")  # the other defaults say what one job needs
_SEEN_BY_POLICY = ("partition", "account", "qos", "time")

ALLOCATION = Section(
    {
        "target": Key(LINE, "Where its jobs run. Default: the repository's only target."),
        **{name: JOB.keys[name] for name in _LIKE_A_JOBS},
    },
    hints={name: JOB.hints[name] for name in ("gpus", "cpus", "timeout", "time", "partition", "account")},
)

Declared = Mapping[str, dict[str, Any]]  # each allocation's fields, by its name


def read_allocations(node: Node | None, defaults: Table | None, scope: Scope) -> Declared:
    if node is None:
        return {}
    table, declared, problems = table_node(node, "allocations"), {}, Problems()
    inherited = defaults and only_keys(defaults, [key for key in defaults.keys if key in _FROM_DEFAULTS])
    for name, entry in table.entries.items():
        with problems:
            if not KEY.fullmatch(name):
                raise table.keys[name].error(
                    f"the allocation's name {quoted(name)} must be up to 100 letters, digits, _ and -."
                )
            declared[name] = ALLOCATION.read(
                over_defaults(table_node(entry, name), inherited, scope), scope, name
            )
    problems.raise_any()
    return declared


def join_allocations(jobs: Sequence[JobSpec], declared: Declared) -> list[JobSpec]:
    """Give each job that names an allocation all of it, and its target."""
    steps: dict[str, list[JobSpec]] = {}
    problems = Problems()
    for job in jobs:
        if job.allocation:
            steps.setdefault(job.allocation.name, []).append(job)
    joined: dict[str, JobSpec] = {}
    for name, its_jobs in steps.items():
        with problems:
            if name not in declared:
                raise InputError(
                    f"{its_jobs[0].where}: 'allocation' names {quoted(name)}, which is not under "
                    f"'allocations'.{suggestion(name, declared)}"
                )
            fields = dict(declared[name])
            target = fields.pop("target", None)
            allocation = _with_enough_cpus(Allocation(name=name, **fields), its_jobs)
            slurm = {key: value for key, value in allocation.slurm.items() if key in _SEEN_BY_POLICY}
            for job in its_jobs:
                _check_fit(job, allocation)
                joined[job.id] = job.model_copy(
                    update={"allocation": allocation, "target": target, "slurm": slurm}
                )
    problems.raise_any()
    return [joined.get(job.id, job) for job in jobs]


def _cpus(job: JobSpec) -> int:
    return max(job.cpus_per_node or 1, job.tasks_per_node or 1)


def _with_enough_cpus(allocation: Allocation, jobs: Sequence[JobSpec]) -> Allocation:
    """Slurm gives one CPU a node to a job that names none, on which only one step would run at a time."""
    gpus, most = allocation.gpus_per_node or 0, allocation.cpus_per_node
    counts: dict[int, int] = {}
    for job in jobs:
        cpus, count = _cpus(job), gpus // job.gpus_per_node if job.gpus_per_node else 1
        counts[cpus] = max(counts.get(cpus, 1), min(count, most // cpus) if most else count)
    least = {} if most else {"mincpus": str(max(cpus * count for cpus, count in counts.items()))}
    return allocation.model_copy(update={"slurm": {**least, **allocation.slurm}, "side_by_side": counts})


def _check_fit(job: JobSpec, allocation: Allocation) -> None:
    minutes = allocation.timeout_minutes or (None if "time" in allocation.slurm else DEFAULT_TIMEOUT_MINUTES)
    amounts = (
        ("nodes", job.nodes, allocation.nodes or 1, 1, ""),
        ("gpus-per-node", job.gpus_per_node, allocation.gpus_per_node or 0, 1, ""),
        ("cpus-per-node", _cpus(job), allocation.cpus_per_node, 1, ""),
        ("memory", job.memory_bytes, allocation.memory_bytes or 0, 2**30, "G"),
        ("timeout-minutes", job.timeout_minutes, minutes, 1, ""),
    )
    for key, asked, most, scale, unit in amounts:
        if asked and most is not None and asked > most:
            has = f"{most / scale:g}{unit}" if most else "none"
            raise InputError(
                f"{job.where}: the job {quoted(job.name)} cannot fit the allocation {quoted(allocation.name)}: "
                f"it needs {key}: {asked / scale:g}{unit}, and the allocation has {has}."
            )
