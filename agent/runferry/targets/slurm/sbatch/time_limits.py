"""Fits the time limit of a job that names none to what the cluster allows.

Slurm holds back or refuses a job that asks for too much. To ask for nothing would give the job the
partition's default, which may be a few minutes, or no limit at all.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from runferry.model.data.plan import DEFAULT_TIMEOUT_MINUTES
from runferry.targets.slurm.sbatch.components import minutes_in
from runferry.targets.slurm.sbatch.options import Options

QOS_FORMAT = "Name,MaxWall"
ASSOCIATION_FORMAT = "Account,Partition,DefaultQOS,QOS,MaxWall"


@dataclass(frozen=True)
class TimeLimits:
    """The longest times that a cluster's partitions, QOS and associations allow."""

    partitions: dict[str, dict[str, str]] = field(default_factory=dict)  # scontrol's fields, by name
    qos: dict[str, str] = field(default_factory=dict)
    associations: Sequence[Sequence[str]] = ()  # the job user's, in ASSOCIATION_FORMAT

    def default_minutes(self, components: Sequence[Options]) -> float:
        """Of several partitions the most generous counts, since the job can run there."""
        allowed = [
            max((self._allowed(options, name) for name in self.partitions_of(options)), default=None)
            for options in components
        ]
        return min([DEFAULT_TIMEOUT_MINUTES, *filter(None, allowed)])

    def partitions_of(self, options: Options) -> list[str]:
        if "partition" in options:
            return str(options["partition"]).split(",")
        return [name for name, fields in self.partitions.items() if fields.get("Default") == "YES"]

    def _allowed(self, options: Options, name: str) -> float:
        """Slurm takes the first limit that is set: of the partition's QOS, the job's QOS, or the association."""
        partition = self.partitions.get(name, {})
        own = [
            (default_qos or only_qos, wall)
            for account, in_partition, default_qos, only_qos, wall in self.associations
            if account == options.get("account", account) and in_partition in ("", name)
        ]
        walls = [
            self.qos.get(partition.get("QoS", "")) or self.qos.get(str(options.get("qos", qos))) or wall
            for qos, wall in own or [("", "")]
        ]
        return min(_minutes(partition.get("MaxTime", "")), max(map(_minutes, walls)))


def _minutes(time: str) -> float:
    return minutes_in(time) or DEFAULT_TIMEOUT_MINUTES


def read_time_limits(text: str) -> TimeLimits:
    """From `scontrol show partition` and the two lists of `sacctmgr`, which differ in their number of fields."""
    lines = text.splitlines()
    partitions = [
        dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines if line.startswith("PartitionName=")
    ]
    rows = [line.split("|") for line in lines]
    return TimeLimits(
        {fields["PartitionName"]: fields for fields in partitions},
        {row[0]: row[1] for row in rows if len(row) == len(QOS_FORMAT.split(","))},
        [row for row in rows if len(row) == len(ASSOCIATION_FORMAT.split(","))],
    )
