"""Holds a request to the operator's policy: who may ask, and what a job may use.

What cannot be counted is over any limit. GitHub shows only 140 characters of a refusal, so each opens with its rule.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from runferry.errors import InputError
from runferry.model.common.globs import S3
from runferry.model.config.policy import (
    Policy,
    RepoConfig,
    allows_actor,
    allows_ref,
    is_workflow_among,
    workflow_file_name,
)
from runferry.model.config.sections import Config
from runferry.model.data.late_values import with_stand_ins
from runferry.model.data.origin import MANUAL, Origin
from runferry.model.data.plan import DEFAULT_TIMEOUT_MINUTES, JobSpec
from runferry.model.data.state import Demand
from runferry.targets.kinds import PolicyKeys, kind_of
from runferry.trust.patterns import image_matches, is_under, reaches_storage

WORKFLOW_RUN = "workflow_run"

# Those that take write access to cause. A list of the dangerous ones would miss what GitHub adds.
DEFAULT_EVENTS = (
    "push",
    "pull_request",
    "merge_group",
    "schedule",
    "workflow_dispatch",
    "repository_dispatch",
    "release",
    "create",
)
NO_IMAGE = "none"  # in `images`: a job may run straight on the node


class Refusal(InputError):
    """A refusal with what was known by then. `origin` is set once the request is authenticated."""

    def __init__(
        self, message: str, origin: Origin | None = None, file: str | None = None, leaves_check: bool = True
    ) -> None:
        super().__init__(message)
        self.origin = origin
        self.file = file
        self.leaves_check = leaves_check  # on the origin's commit, if it has an origin


def broken_rule(rule: str, problem: str, allowed: tuple[str, ...] | None = None) -> InputError:
    """`rule` is a key of the repository's policy."""
    listed = "" if allowed is None else f". Allowed: {', '.join(allowed) or 'none'}"
    return InputError(f"{rule}: {problem}{listed}")


@dataclass(frozen=True)
class Trigger:
    """The run behind a `workflow_run`. If it is one too, GitHub does not say what is behind it."""

    event: str
    workflow_file: str


def check_event(policy: Policy, event: str, workflow_file: str = "") -> None:
    allowed = DEFAULT_EVENTS if policy.events is None else policy.events
    if event == WORKFLOW_RUN:
        _check_workflow_file(policy, workflow_file)
    elif event not in allowed:
        what = f"a person's request (the event {MANUAL})" if event == MANUAL else f"the event {event}"
        raise broken_rule("events", f"{what} is not allowed", allowed)


def check_caller(section: RepoConfig, origin: Origin, trigger: Trigger | None = None) -> None:
    policy = section.policy_for(origin)
    if not origin.approval:
        check_event(policy, origin.event, origin.workflow_ref)
        if origin.fork and not policy.forks:
            raise broken_rule(
                "forks", "a fork caused this run, and forks are not allowed without an approval"
            )
    elif section.rule_for(origin) is None:
        # `events` has no say here, since listing issue_comment there would admit any comment.
        raise broken_rule("rules", "no rule with `when = {fork = true}` admits this commit of a fork")
    if trigger:
        _check_trigger(policy, trigger)
    if not allows_ref(policy.refs, origin.ref):
        ref = origin.ref if origin.ref.startswith("refs/") else "a commit that heads no named branch or tag"
        raise broken_rule("refs", f"{ref} is not allowed", policy.refs)
    if not allows_actor(policy.actors, origin.actor):
        raise broken_rule("actors", f"{origin.actor} is not allowed")


def _check_trigger(policy: Policy, trigger: Trigger) -> None:
    if trigger.event == WORKFLOW_RUN:
        _check_workflow_file(policy, trigger.workflow_file)
    elif trigger.event not in (*DEFAULT_EVENTS, *(policy.events or ())):
        raise broken_rule("events", f"the event {trigger.event}, behind the triggering run, is not allowed")


def _check_workflow_file(policy: Policy, path: str) -> None:
    if not is_workflow_among(policy.workflow_run, path):
        name = workflow_file_name(path)
        raise broken_rule(
            WORKFLOW_RUN, f"{name} may not be triggered by another workflow", policy.workflow_run
        )


def check_job(
    config: Config, policy: Policy, spec: JobSpec, vouched_images: Collection[str] = ()
) -> tuple[JobSpec, Demand]:
    """Return the job with its time limit settled, and what it asks of its target."""
    demand = demand_of(config, spec)
    if _may_shorten_default_time(policy, spec, demand):
        spec = spec.model_copy(update={"timeout_minutes": policy.max_minutes})
        demand = demand_of(config, spec)
    check_demand(config, policy, spec, demand, vouched_images)
    return spec, demand


def demand_of(config: Config, spec: JobSpec) -> Demand:
    """The names that depend on outputs are left out. The job is judged again once those are known."""
    target = config.targets[spec.target or ""]
    demand = kind_of(target).inspect(target, with_stand_ins(spec))
    if not spec.awaited:
        return demand
    other = kind_of(target).inspect(target, with_stand_ins(spec, "2"))
    lists = ((name, getattr(demand, name)) for name in ("images", "partitions", "accounts", "qos"))
    return demand.model_copy(
        update={name: tuple(each for each in names if each in getattr(other, name)) for name, names in lists}
    )


def check_demand(
    config: Config, policy: Policy, spec: JobSpec, demand: Demand, vouched_images: Collection[str]
) -> None:
    if demand.exclusive and not policy.exclusive:
        raise broken_rule(
            "exclusive", f"{_job(spec)} asks for whole nodes with --exclusive, which is not allowed"
        )
    _check_amounts(policy, spec, demand)
    _check_images(policy, spec, demand, vouched_images)
    check_s3(config, policy, [*spec.logs, *spec.artifacts, *spec.evidence], spec.where)
    target = config.targets[spec.target or ""]
    if not target.is_on_login_node(spec):
        _check_place(kind_of(target).POLICY_KEYS, policy, spec, demand)
    elif not policy.login_node:
        who = "this request" if policy.trusted else "an untrusted request"
        raise broken_rule("login_node", f"`login-node` is not granted to {who}, in {_job(spec)}")


def _check_place(applies: PolicyKeys, policy: Policy, spec: JobSpec, demand: Demand) -> None:
    if applies.partitions:
        _check_choice("partitions", "partition", policy.partitions, demand.partitions, spec)
    if applies.accounts:
        _check_choice("accounts", "account", policy.accounts, demand.accounts, spec)
    if applies.qos:
        _check_choice("qos", "QOS", policy.qos, demand.qos, spec)


def check_s3(config: Config, policy: Policy, globs: Iterable[str], where: str) -> None:
    for url in (glob for glob in globs if glob.lower().startswith(S3)):
        if not any(is_under(url, prefix) for prefix in policy.s3_prefixes):
            raise broken_rule("s3_prefixes", f"{url} is not allowed ({where})", policy.s3_prefixes)
        if reaches_storage(url, config.storage):
            raise broken_rule("s3_prefixes", f"{url} reaches into the daemon's own storage ({where})")


def _may_shorten_default_time(policy: Policy, spec: JobSpec, demand: Demand) -> bool:
    """A `run` job that asked for no time gets the limit. A script or manifest may state a time of its own."""
    if (
        policy.max_minutes is None
        or spec.run is None
        or spec.timeout_minutes is not None
        or spec.slurm.get("time")
    ):
        return False
    return demand.minutes == DEFAULT_TIMEOUT_MINUTES > policy.max_minutes


def _check_amounts(policy: Policy, spec: JobSpec, demand: Demand) -> None:
    amounts = (
        ("max_nodes", "nodes", policy.max_nodes, demand.nodes),
        ("max_gpus", "GPUs", policy.max_gpus, demand.gpus),
        ("max_total_gpus", "GPUs", policy.max_total_gpus, demand.gpus),  # or the job would wait for ever
        ("max_minutes", "minutes", policy.max_minutes, demand.minutes),
    )
    for rule, unit, limit, amount in amounts:
        if limit is None or (amount is not None and amount <= limit):
            continue
        hint = ". Set timeout-minutes" if unit == "minutes" and spec.timeout_minutes is None else ""
        if amount is None:
            why = demand.uncountable or "it states no limit"
            raise broken_rule(rule, f"the {unit} of {_job(spec)} cannot be counted: {why}{hint}")
        raise broken_rule(rule, f"{amount:g} {unit} is over the limit of {limit:g}, in {_job(spec)}{hint}")


def _check_images(policy: Policy, spec: JobSpec, demand: Demand, vouched: Collection[str]) -> None:
    if policy.images is None or spec.is_allocation:
        return
    if not (demand.images or spec.awaited) and NO_IMAGE not in policy.images:
        raise broken_rule("images", f"{_job(spec)} names no image", policy.images)
    patterns = [pattern for pattern in policy.images if pattern != NO_IMAGE]
    for image in demand.images:
        if image not in vouched and not any(image_matches(image, pattern) for pattern in patterns):
            raise broken_rule("images", f"{image} is not allowed, in {_job(spec)}", policy.images)


def _check_choice(
    key: str, noun: str, allowed: tuple[str, ...] | None, chosen: tuple[str, ...], spec: JobSpec
) -> None:
    if allowed is None:
        return
    if not (chosen or spec.awaited):  # the scheduler would pick one that nobody here can see
        raise broken_rule(key, f"{_job(spec)} must name its {noun}", allowed)
    for name in chosen:
        if name not in allowed:
            raise broken_rule(key, f"{name} is not allowed, in {_job(spec)}", allowed)


def _job(spec: JobSpec) -> str:
    return f"job {spec.name} ({spec.where})"
