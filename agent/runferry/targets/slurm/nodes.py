"""What sinfo says of a cluster's nodes, and what their cores mean for an allocation. Pure."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from runferry.model.data.plan import AllocationBody, JobSpec
from runferry.targets.slurm import hostlist
from runferry.targets.slurm.sbatch.components import whole
from runferry.targets.slurm.sbatch.options import Options

SINFO_FORMAT = "%P|%c|%X|%Y|%N"
_ROW = re.compile(r"^([^|*\n]+)(\*?)\|(\d+)\|([1-9]\d*)\|([1-9]\d*)\|(\S+)$", re.MULTILINE | re.ASCII)


class NodeGroup(NamedTuple):
    """Nodes of one partition that are built alike."""

    partition: str
    is_default: bool
    names: list[str]
    cpus: int
    cpus_per_core: int


def read_groups(text: str) -> list[NodeGroup]:
    return [
        NodeGroup(name, bool(star), hostlist.expand(nodes), int(cpus), max(1, int(cpus) // int(x) // int(y)))
        for name, star, cpus, x, y, nodes in _ROW.findall(text)
    ]


def in_whole_cores(spec: JobSpec, options: Options, groups: Sequence[NodeGroup]) -> JobSpec:
    """Slurm gives each step whole cores. So an allocation may need more CPUs than its steps add up to."""
    asked = spec.cpus_per_node or whole(options.get("mincpus"))
    if (
        not isinstance(spec.body, AllocationBody)
        or not asked
        or options.keys() & {"hint", "threads-per-core"}
    ):
        return spec
    named = str(options["partition"]).split(",") if "partition" in options else None
    usable = [each for each in groups if (each.partition in named if named else each.is_default)]
    if not (usable := [each for each in usable if each.cpus >= asked]):
        return spec
    size = max(each.cpus_per_core for each in usable)
    cores = max((math.ceil(cpus / size) * count for cpus, count in spec.body.side_by_side.items()), default=0)
    cpus = max(asked, min(cores * size, *(each.cpus for each in usable)))
    more = {"cpus_per_node": cpus} if spec.cpus_per_node else {"slurm": spec.slurm | {"mincpus": str(cpus)}}
    return spec.model_copy(update=more)
