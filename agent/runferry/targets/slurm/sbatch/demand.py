"""Counts what a job asks of Slurm, for the operator's limits. In doubt it counts high, or not at all."""

import math
import re
from collections.abc import Callable, Sequence

from runferry.model.data.plan import JobSpec
from runferry.model.data.state import Demand
from runferry.targets.slurm import hostlist
from runferry.targets.slurm.sbatch.components import array_size, is_gpu, minutes_in, whole
from runferry.targets.slurm.sbatch.options import Options


class UncountableError(Exception):
    """An option leaves the number of nodes or GPUs open. The message names it."""


def demand_of(spec: JobSpec, components: Sequence[Options]) -> Demand:
    copies = array_size(components[0], spec.where) or 1
    reasons: list[str] = []

    def total(count: Callable[[Options], int]) -> int | None:
        try:
            return copies * sum(map(count, components))
        except UncountableError as error:
            reasons.append(str(error))
            return None

    nodes, gpus = total(_nodes), total(_gpus)
    limits = {str(options["time"]): minutes_in(str(options["time"])) for options in components}
    reasons += [f"--time={time} sets no limit" for time, minutes in limits.items() if minutes is None]
    longest = None if None in limits.values() else max(filter(None, limits.values()))
    images = [spec.image, *(options.get("container-image") for options in components)]
    return Demand(
        nodes=nodes,
        gpus=gpus,
        minutes=spec.timeout_minutes if spec.timeout_minutes and len(components) == 1 else longest,
        images=tuple(dict.fromkeys(str(image) for image in images if image)),
        partitions=_names(components, "partition"),
        accounts=_names(components, "account"),
        qos=_names(components, "qos"),
        exclusive=any("exclusive" in options for options in components),
        uncountable="; ".join(dict.fromkeys(reasons)),
    )


def _names(components: Sequence[Options], option: str) -> tuple[str, ...]:
    """None at all if any component leaves the choice to Slurm: policy must not judge by the others alone."""
    if not all(option in options for options in components):
        return ()
    lists = (str(options[option]).split(",") for options in components)
    return tuple(dict.fromkeys(name for names in lists for name in names))


def _number(options: Options, name: str, text: str | None = None) -> int:
    number = whole(options[name] if text is None else text)
    if number is None:
        raise UncountableError(f"--{name}={options[name]} is not a plain number")
    return number


def _nodes(options: Options) -> int:
    if "nodefile" in options or "/" in str(options.get("nodelist")):
        raise UncountableError("--nodefile names a file of nodes")
    named = hostlist.count(str(options["nodelist"])) if "nodelist" in options else 0
    if "nodes" in options:
        sizes = re.split("[-,]", str(options["nodes"]).partition(":")[0])
        return max(named, 1, *(_number(options, "nodes", size) for size in sizes))
    if "ntasks" in options and "ntasks-per-node" in options:
        return max(named, math.ceil(_number(options, "ntasks") / (_number(options, "ntasks-per-node") or 1)))
    for name, count in (("ntasks", _number), ("gpus", _listed)):
        if name in options and count(options, name) > 1:
            raise UncountableError(f"--{name} without --nodes leaves the number of nodes to Slurm")
    if "[" in str(options.get("constraint")) or "*" in str(options.get("constraint")):
        raise UncountableError("--constraint asks for a number of nodes")
    return named or 1


def _tasks(options: Options) -> int:
    if "ntasks" in options:
        return _number(options, "ntasks")
    if {"ntasks-per-socket", "ntasks-per-core"} & options.keys() and "ntasks-per-node" not in options:
        raise UncountableError("--gpus-per-task needs --ntasks or --ntasks-per-node to be counted")
    return _nodes(options) * (_number(options, "ntasks-per-node") if "ntasks-per-node" in options else 1)


def _listed(options: Options, name: str) -> int:
    """`4`, `a100:4` or `a100:2,h100:2`."""
    return sum(_number(options, name, item.rpartition(":")[2]) for item in str(options[name]).split(","))


def _in_resources(options: Options, name: str) -> int:
    """`gpu`, `gpu:4`, `gres/gpu:a100=4` and the like, among other resources."""
    total = 0
    for item in str(options.get(name, "")).split(","):
        if re.match(r"(gres[:/])?(mps|shard)\b", item):
            raise UncountableError(f"--{name}={item} asks for a share of a GPU")
        if is_gpu(item):
            last = re.split("[:=]", item)[-1]
            total += 1 if re.match("[A-Za-z]", last) else _number(options, name, last)
    return total


def _gpus(options: Options) -> int:
    def listed(name: str) -> int:
        return _listed(options, name) if name in options else 0

    if "gpus-per-socket" in options:
        raise UncountableError("--gpus-per-socket depends on the nodes' sockets")
    per_node = listed("gpus-per-node") + _in_resources(options, "gres")
    per_task = listed("gpus-per-task") + _in_resources(options, "tres-per-task")
    gpus = max(
        listed("gpus"), per_node and per_node * _nodes(options), per_task and per_task * _tasks(options)
    )
    if "ntasks-per-gpu" in options and "ntasks" in options:
        gpus = max(gpus, math.ceil(_tasks(options) / (_number(options, "ntasks-per-gpu") or 1)))
    if not gpus and options.get("exclusive") not in (None, "user", "mcs"):
        raise UncountableError("--exclusive takes all of a node's GPUs; say how many with `gpus-per-node`")
    return gpus
