"""The kinds of target. A new one is a package with a `kind` module, a line here and a section in the config."""

import importlib
from typing import Any, NamedTuple, Protocol, cast

from runferry.model.config.sections import TargetConfig
from runferry.model.data.plan import JobSpec
from runferry.model.data.state import Demand
from runferry.targets.interface import Launch, Site, Target

KINDS = {
    "kubernetes": "runferry.targets.kubernetes.kind",
    "local": "runferry.targets.local.kind",
    "slurm": "runferry.targets.slurm.kind",
}
KINDS_WITH_ALLOCATIONS = ("slurm",)  # on the others, a job that names an allocation is an ordinary one
KINDS_WITH_COPIED_WORKSPACES = ("kubernetes",)  # on the others, jobs continue in the very same folder


class PolicyKeys(NamedTuple):
    """Which of a repository's policy keys apply to a kind. All others apply to every kind.

    There are no defaults, so each kind must decide. Where a key applies and is set, a job whose `Demand`
    names no such thing is refused.
    """

    partitions: bool
    accounts: bool
    qos: bool


class Kind(Protocol):
    """What a kind's module offers. Only `open_target` may import a cluster's library, since those are slow to load."""

    POLICY_KEYS: PolicyKeys

    def inspect(self, config: Any, spec: JobSpec) -> Demand:
        """Raise InputError, with `spec.where`, if the job cannot or may not run on this target."""

    def preview(self, config: Any, launch: Launch) -> str:
        """The sbatch script or manifest that `submit` would send, without the values of secrets.

        Files that only `check --full` shows come last, each after a line that starts with "# ---- ".
        """

    def open_target(self, config: Any, site: Site) -> Target:
        """Contacts nothing yet."""


def kind_of(config: TargetConfig) -> Kind:
    return cast(Kind, importlib.import_module(KINDS[config.kind]))
