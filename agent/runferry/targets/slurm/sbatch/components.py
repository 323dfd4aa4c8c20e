"""The options that a job is submitted with: the target's defaults, under its script's, under its own keys."""

import math
import operator
import re
from collections.abc import Mapping

from runferry.errors import InputError
from runferry.model.data.plan import DEFAULT_TIMEOUT_MINUTES, JobSpec
from runferry.targets.slurm import hostlist
from runferry.targets.slurm.sbatch.options import Options, cluster_in, from_mapping, from_script

MAX_ARRAY_TASKS = 4_000_001  # Slurm's own ceiling

# sbatch takes one of each group, so a higher level's choice displaces a lower one's.
_ALTERNATIVES = (
    {"mem", "mem-per-cpu", "mem-per-gpu"},
    {"cpus-per-task", "cpus-per-gpu"},
    {"requeue", "no-requeue"},
    {"exclusive", "oversubscribe"},
)
_INHERITED = ("account", "qos", "time")  # by later components, as sbatch does


def components_of(
    target_defaults: Mapping[str, str | int | bool],
    spec: JobSpec,
    default_minutes: float = DEFAULT_TIMEOUT_MINUTES,
) -> list[Options]:
    """The options of each component.

    Only a heterogeneous script has several, and a job's keys change only the first.
    """
    cluster = cluster_in(target_defaults)
    first, *others = from_script(spec.script, cluster) if spec.script else [{}]
    defaults = from_mapping(target_defaults, "the target's `defaults`", cluster)
    options = _stacked(defaults, first)
    options = _stacked(options, from_mapping(spec.slurm, spec.where, cluster))
    options = _stacked(options, _from_keys(spec, options))
    if not spec.script and "ntasks" not in options:
        options = {"nodes": str(hostlist.count(str(options.get("nodelist", ""))) or 1), **options}
        if not {"ntasks-per-socket", "ntasks-per-gpu"} & options.keys():
            options.setdefault("ntasks-per-node", "1")
    if spec.is_allocation:
        options = _stacked(options, _for_steps(options))
    # A job that Slurm requeues would start in its used folder. A retry resets the folder first.
    if spec.continues and not resumes(spec, options):
        options = _stacked(options, {"no-requeue": True})
    options.setdefault("time", f"{default_minutes:.0f}")
    components = [options]
    for own in others:
        inherited = {name: value for name, value in components[-1].items() if name in _INHERITED}
        components.append(_stacked(defaults, inherited, own))
    return components


def resumes(spec: JobSpec, options: Options) -> bool:
    """Whether a requeued job goes on in the folder that it had."""
    return bool(spec.script) or "array" in options


def _stacked(*levels: Options) -> Options:
    options: Options = {}
    for level in levels:
        displaced = set().union(*(group for group in _ALTERNATIVES if any(map(level.get, group))))
        options = {name: value for name, value in options.items() if name not in displaced} | level
    return {name: value for name, value in options.items() if value is not False}


def _for_steps(options: Options) -> Options:
    """For a shared allocation. If it were requeued, its second run would find the steps of the first."""
    own: Options = {"no-requeue": True}
    if (cpus := whole(options.get("mincpus"))) and "ntasks" not in options:
        # Beside a number of tasks, --mincpus only chooses the nodes. The job gets the CPUs of its tasks.
        own["ntasks-per-node"] = str(math.ceil(cpus / (whole(options.get("cpus-per-task")) or 1)))
    return own


def _from_keys(spec: JobSpec, below: Options) -> Options:
    tasks = spec.tasks_per_node or whole(below.get("ntasks-per-node")) or 1
    numbers = {
        "nodes": spec.nodes,
        "ntasks-per-node": spec.tasks_per_node,
        "cpus-per-task": spec.cpus_per_node and max(1, spec.cpus_per_node // tasks),
        "time": spec.timeout_minutes and math.ceil(spec.timeout_minutes),
    }
    options: Options = {name: str(number) for name, number in numbers.items() if number}
    if spec.gpus_per_node is not None:
        options |= _with_gpu_count(below, spec.gpus_per_node, spec.where)
    if spec.memory_bytes:
        options["mem"] = f"{math.ceil(spec.memory_bytes / 2**20)}M"
    return options


def _with_gpu_count(below: Options, count: int, where: str) -> Options:
    """Change only the number. The type stays, and so does the option, which the job's own srun may repeat.

    Only one of --gres=gpu and --gpus-per-node is kept, since Slurm would let the first decide, or refuse the pair.
    """
    resources, per_node = (str(below.get(name, "")).split(",") for name in ("gres", "gpus-per-node"))
    in_gres = [re.sub(r"^[^u]*u[:=]?", "", item, flags=re.IGNORECASE) for item in resources if is_gpu(item)]
    types = {re.sub(r"(^|[:=])[0-9]+$", "", item) for item in (*in_gres, *per_node)} - {""}
    if count and len(types) > 1:
        raise InputError(
            f"{where}: `gpus-per-node` cannot be shared among {' and '.join(sorted(types))} GPUs"
        )
    asked = ":".join([*types, str(count)])
    kept = [item for item in resources if item and not is_gpu(item)]
    if count and in_gres:
        return {"gres": ",".join([f"gpu:{asked}", *kept]), "gpus-per-node": False}
    return {"gres": ",".join(kept) or False, "gpus-per-node": asked if count else False}


def is_gpu(resource: str) -> bool:
    return bool(re.match(r"(gres[:/])?gpu(:|=|$)", resource, re.IGNORECASE))


def whole(value: object) -> int | None:
    """None for anything but plain digits, such as Slurm's `2k`."""
    return int(value) if isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}", value) else None


def array_size(options: Options, where: str) -> int:
    """0 for a job that is no array."""
    if "array" not in options:
        return 0
    ranges = []
    for item in str(options["array"]).partition("%")[0].strip("[]").split(","):
        match = re.fullmatch(r"([0-9]{1,7})(?:-([0-9]{1,7})(?::([1-9][0-9]{0,6}))?)?", item)
        indices = match and range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
        if not indices:
            raise InputError(f"{where}: --array={options['array']} is not a list of indices")
        ranges.append(indices)
    if sum(map(len, ranges)) > MAX_ARRAY_TASKS:
        raise InputError(f"{where}: --array has more than {MAX_ARRAY_TASKS:,} tasks")
    return len(ranges[0]) if len(ranges) == 1 else len(set().union(*ranges))


def minutes_in(time: str) -> float | None:
    """M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. None for no limit, which Slurm also writes as 0."""
    match = re.fullmatch(r"(?:([0-9]{1,6})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", time)
    if not match:
        return None
    numbers = [int(number) for number in match[2].split(":")]
    seconds_each = (3600, 60, 1) if match[1] or len(numbers) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(map(operator.mul, numbers, seconds_each))
    return math.ceil(seconds / 60) or None
