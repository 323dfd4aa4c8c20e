"""The half of a policy that says what a job may use. What cannot be counted is over any limit."""

from collections.abc import Collection, Iterable

from runferry.model.common.globs import S3
from runferry.model.config.policy import Policy
from runferry.model.config.sections import Config
from runferry.model.data.outputs import with_stand_ins
from runferry.model.data.plan import DEFAULT_TIMEOUT_MINUTES, JobSpec
from runferry.model.data.state import Demand
from runferry.targets.kinds import kind_of
from runferry.trust.exposure import targets_of_own_user
from runferry.trust.patterns import image_matches, is_under, reaches_storage
from runferry.trust.refusal import broken_rule

NO_IMAGE = "none"  # in `images`: a job may run straight on the node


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
    """Images that depend on outputs are left out. The job is judged again once those are known."""
    target = config.targets[spec.target or ""]
    demand = kind_of(target).inspect(target, with_stand_ins(spec))
    if not spec.awaited:
        return demand
    with_others = kind_of(target).inspect(target, with_stand_ins(spec, "2")).images
    return demand.model_copy(update={"images": tuple(each for each in demand.images if each in with_others)})


def check_demand(
    config: Config, policy: Policy, spec: JobSpec, demand: Demand, vouched_images: Collection[str]
) -> None:
    if not policy.trusted and spec.target in targets_of_own_user(config):
        problem = f"an untrusted request may not use {spec.target}, whose jobs run as the daemon's user"
        raise broken_rule("trusted", problem)
    if demand.exclusive and not policy.exclusive:
        raise broken_rule(
            "exclusive", f"{_job(spec)} asks for whole nodes with --exclusive, which is not allowed"
        )
    _check_amounts(policy, spec, demand)
    _check_images(policy, spec, demand, vouched_images)
    applies = kind_of(config.targets[spec.target or ""]).POLICY_KEYS
    if applies.partitions:
        _check_choice("partitions", "partition", policy.partitions, demand.partitions, spec)
    if applies.accounts:
        _check_choice("accounts", "account", policy.accounts, demand.accounts, spec)
    if applies.qos:
        _check_choice("qos", "QOS", policy.qos, demand.qos, spec)
    check_s3(config, policy, [*spec.logs, *spec.artifacts, *spec.evidence], spec.where)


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
    if not chosen:  # the scheduler would pick one that nobody here can see
        raise broken_rule(key, f"{_job(spec)} must name its {noun}", allowed)
    for name in chosen:
        if name not in allowed:
            raise broken_rule(key, f"{name} is not allowed, in {_job(spec)}", allowed)


def _job(spec: JobSpec) -> str:
    return f"job {spec.name} ({spec.where})"
