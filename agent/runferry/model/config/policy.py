"""A repository's section of the config, and which of its rules applies to a request.

Other code asks `Config.policy(origin)`, and never reads a key from the section itself.
"""

import re
from fnmatch import fnmatchcase

from pydantic import Field, field_validator

from runferry.model.common.base import ConfigSection
from runferry.model.data.origin import MANUAL, Origin

NEVER_FOR_UNTRUSTED = ("secrets", "login_node", "badges", "issues", "publish", "promote", "bisect")
NOT_INHERITED_BY_UNTRUSTED = ("submodules", "s3_prefixes")  # these read private data with the daemon's access


class Policy(ConfigSection):
    """What a request may do. `None` means no restriction."""

    targets: tuple[str, ...]
    events: tuple[str, ...] | None = None  # None: those that take write access to cause, less `manual`
    workflow_run: tuple[str, ...] = ()  # the workflow files that may be triggered by `workflow_run`
    forks: bool = False  # admits runs that a fork caused, without an approval. They are untrusted
    trusted: bool = True
    refs: tuple[str, ...] | None = None
    actors: tuple[str, ...] | None = None
    images: tuple[str, ...] | None = None
    partitions: tuple[str, ...] | None = None
    accounts: tuple[str, ...] | None = None
    qos: tuple[str, ...] | None = None
    exclusive: bool = True  # whether a Slurm job may ask for whole nodes
    login_node: bool = False  # whether a job may run on a Slurm target's login node
    secrets: tuple[str, ...] = ()  # names under [secrets]
    max_nodes: int | None = Field(default=None, gt=0)
    max_gpus: int | None = Field(default=None, ge=0)
    max_minutes: float | None = Field(default=None, gt=0)
    max_jobs: int | None = Field(default=None, gt=0)
    max_total_gpus: int | None = Field(default=None, ge=0)  # held at once
    submodules: tuple[str, ...] = ()  # the owner's private repositories that `checkout` may read
    s3_prefixes: tuple[str, ...] = ()  # where `tests` and `artifacts` may point
    open_links: bool | None = None  # show links into storage in checks; None: if the repository is private
    badges: bool = False
    issues: bool = False
    publish: tuple[str, ...] = ()  # names under [destinations]
    promote: tuple[str, ...] = ()  # image repositories that it may tag
    bisect: bool = False

    @field_validator("s3_prefixes")
    @classmethod
    def _are_s3_addresses(cls, prefixes: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"s3://[^/*?\[]+(/[^*?\[]*)?", prefix) for prefix in prefixes):
            raise ValueError("each is s3://BUCKET or s3://BUCKET/FOLDER, without wildcards")
        return prefixes

    @field_validator("events")
    @classmethod
    def _leave_out_workflow_run(cls, events: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if "workflow_run" in (events or ()):
            raise ValueError('workflow_run is allowed for each workflow file: workflow_run = ["nightly.yml"]')
        return events


class RuleCondition(ConfigSection):
    """A rule's `when`. Every part that is given must hold."""

    refs: tuple[str, ...] | None = None
    events: tuple[str, ...] | None = None
    workflows: tuple[str, ...] | None = None  # file names
    actors: tuple[str, ...] | None = None
    fork: bool | None = None

    def matches(self, origin: Origin) -> bool:
        if origin.approval and not self.fork:  # only a rule that names forks admits their code
            return False
        return (
            self.fork in (None, origin.fork)
            and allows_ref(self.refs, origin.ref)
            and allows_actor(self.actors, origin.actor)
            and (self.events is None or origin.event in self.events)
            and (self.workflows is None or is_workflow_among(self.workflows, origin.workflow_ref))
        )


class Rule(Policy):
    """Overrides the keys that it gives, for the requests that its `when` matches."""

    when: RuleCondition
    targets: tuple[str, ...] = ()

    def gives(self, key: str) -> bool:
        return key in self.model_fields_set

    def applies_to(self, origin: Origin) -> bool:
        """A person sends a run file from their own disk, so what a rule grants to a ref is not theirs unasked."""
        names_manual = MANUAL in (*(self.when.events or ()), *(self.events or ()))
        if origin.event == MANUAL and self.when.refs is not None and self.trusted and not names_manual:
            return False
        return self.when.matches(origin)


class RepoConfig(Policy):
    """The section of one repository, or of `owner/*`: a policy, and the rules that override it."""

    rules: tuple[Rule, ...] = ()

    def rule_for(self, origin: Origin) -> Rule | None:
        return next((rule for rule in self.rules if rule.applies_to(origin)), None)

    def policy_for(self, origin: Origin) -> Policy:
        """The policy for a request. One that was admitted as untrusted stays so, whatever the config has become."""
        return self.policy_under(self.rule_for(origin), origin.trusted and not origin.fork)

    def policy_under(self, rule: Rule | None, may_be_trusted: bool = True) -> Policy:
        values = {
            key: getattr(rule if rule and rule.gives(key) else self, key) for key in Policy.model_fields
        }
        values["trusted"] &= may_be_trusted and not (rule and rule.when.fork)
        if not values["trusted"]:
            inherited = (
                key for key in NOT_INHERITED_BY_UNTRUSTED if self.trusted and not (rule and rule.gives(key))
            )
            for key in (*NEVER_FOR_UNTRUSTED, *inherited):
                del values[key]
        return Policy.model_construct(**values)

    def all_policies(self) -> list[Policy]:
        return [self.policy_under(rule) for rule in (None, *self.rules)]


def allows_ref(patterns: tuple[str, ...] | None, ref: str) -> bool:
    """A pattern is a glob of branch names, or of full refs if it starts with `refs/`."""
    full = (pattern if pattern.startswith("refs/") else f"refs/heads/{pattern}" for pattern in patterns or ())
    return patterns is None or any(fnmatchcase(ref, pattern) for pattern in full)


def allows_actor(logins: tuple[str, ...] | None, actor: str) -> bool:
    return logins is None or actor.lower() in map(str.lower, logins)


def is_workflow_among(files: tuple[str, ...], workflow: str) -> bool:
    return workflow_file_name(workflow) in map(workflow_file_name, files)


def workflow_file_name(path: str) -> str:
    return path.partition("@")[0].rpartition("/")[2]  # all workflows lie in one folder
