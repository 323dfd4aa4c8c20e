"""From an authenticated submission to jobs that the policy allows. Pure, so that bisection can rerun it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from runferry.errors import InputError
from runferry.model.config.policy import Policy, RepoConfig
from runferry.model.config.sections import Config
from runferry.model.data.origin import MANUAL, Origin
from runferry.model.data.plan import Allocation, JobSpec, Settings
from runferry.model.data.state import Choice, Demand, Followup, Job
from runferry.model.data.submission import Submission
from runferry.model.rules import allocations
from runferry.model.runfile.plan import assign_targets, make_plan
from runferry.results.metrics import check_baselines
from runferry.targets.kinds import KINDS_WITH_ALLOCATIONS
from runferry.trust.exposure import why_closed_to_untrusted
from runferry.trust.patterns import repository_matches
from runferry.trust.policy import (
    DEFAULT_EVENTS,
    WORKFLOW_RUN,
    broken_rule,
    check_caller,
    check_demand,
    check_job,
    check_s3,
    demand_of,
)

_FOLLOWUPS = {  # a followup's name: the policy's key that grants it, and its key in the run file
    "badge": ("badges", "badge"),
    "issue": ("issues", "on-failure: issue"),
    "bisect": ("bisect", "on-failure: bisect"),
    "promote": ("promote", "on-success: promote"),
    "publish": ("publish", "publish"),
}


@dataclass(frozen=True)
class Checked:
    """A plan that the policy allows."""

    settings: Settings
    jobs: list[Job]
    followups: dict[str, Followup]  # those that are settled already


def plan_checked(
    config: Config,
    submission: Submission,
    origin: Origin,
    overrides: Mapping[str, str] | None = None,
    vouched_images: Collection[str] = (),
    default_target: str | None = None,
) -> Checked:
    """Raises InputError. `overrides` replace vars; `vouched_images` are digests of images that passed."""
    section = listed_section(config, origin.repository.name)
    policy = section.policy_for(origin)
    submission = submission.model_copy(update={"vars": {**submission.vars, **(overrides or {})}})
    plan = make_plan(submission, origin.context())
    check_baselines(plan)
    try:
        plan = assign_targets(plan, config.targets.keys() & policy.targets, default_target)
    except InputError as error:
        raise broken_rule("targets", str(error)) from None
    targets = {name for spec in plan.jobs if not spec.left_out for name in spec.targets}
    for name in () if policy.trusted else sorted(targets):
        if reason := why_closed_to_untrusted(config, name, {}):
            raise broken_rule("trusted", reason)
    jobs = [_checked_job(config, policy, submission.id, spec, vouched_images) for spec in plan.jobs]
    skipped = dict(_skipped_followups(section, plan.settings, submission, origin))
    settings = plan.settings.model_copy(update=dict.fromkeys(skipped))
    followups = {name: Followup(status="skipped", summary=reason) for name, reason in skipped.items()}
    check_s3(config, policy, settings.publish.files if settings.publish else (), submission.file)
    return Checked(settings, jobs, followups)


def _checked_job(
    config: Config, policy: Policy, request_id: str, spec: JobSpec, vouched_images: Collection[str]
) -> Job:
    """The policy must allow the job on each of its targets."""
    if spec.left_out:
        return Job(request_id=request_id, spec=spec, demand=Demand(nodes=0))
    if asked := spec.allocation:
        spec = _checked_step(config, policy, spec, asked)
    spec, demand = check_job(config, policy, spec, vouched_images)
    if asked and not spec.allocation:
        note = f"On Slurm it would be a step of the allocation {asked.name}. Here it is a job of its own."
        demand = demand.model_copy(update={"notes": (*demand.notes, note)})
    choices = {
        name: Choice(demand=check_job(config, policy, spec.on(name), vouched_images)[1])
        for name in (spec.targets if spec.other_targets else ())
    }
    return Job(request_id=request_id, spec=spec, demand=demand, choices=choices)


def _checked_step(config: Config, policy: Policy, spec: JobSpec, allocation: Allocation) -> JobSpec:
    """The policy must allow the whole allocation, and may shorten its time. The target's defaults go to that."""
    if config.targets[spec.target or ""].kind not in KINDS_WITH_ALLOCATIONS:
        return spec.model_copy(update={"allocation": None, "slurm": {}})
    minutes = check_job(config, policy, allocations.spec_of(spec, ""))[0].timeout_minutes
    settled = {
        "allocation": allocation.model_copy(update={"timeout_minutes": minutes}),
        "timeout_minutes": spec.timeout_minutes or minutes,
        "nodes": spec.nodes or 1,
        "tasks_per_node": spec.tasks_per_node or 1,
        "gpus_per_node": spec.gpus_per_node or 0,
    }
    return spec.model_copy(update=settled)


def check_with_outputs(config: Config, origin: Origin, job: Job, spec: JobSpec) -> Job:
    """Judge a job's `spec` now that it holds the outputs of its needs. Raises InputError."""
    check_again(config, origin, job)  # which vouches for the images that were known at admission
    policy = listed_section(config, origin.repository.name).policy_for(origin)
    return _checked_job(config, policy, job.request_id, spec, job.images)


def check_again(config: Config, origin: Origin, job: Job) -> None:
    """Raises InputError if this config would not admit a job that an earlier one did."""
    section = listed_section(config, origin.repository.name)
    policy = section.policy_for(origin)
    check_caller(section, origin)
    if origin.trusted and not policy.trusted:
        raise broken_rule("trusted", "the request was admitted as trusted, and no longer is")
    for name in job.spec.targets:
        if name not in config.targets.keys() & policy.targets:
            raise broken_rule("targets", f"{name} is not allowed", policy.targets)
        _check_demand_again(config, policy, job.spec.on(name))
    if job.spec.allocation:
        _check_demand_again(config, policy, allocations.spec_of(job.spec, job.request_id))


def _check_demand_again(config: Config, policy: Policy, spec: JobSpec) -> None:
    demand = demand_of(config, spec)
    # The daemon may have pinned an allowed tag to its digest, and the record does not keep that tag.
    pinned = [
        image
        for image in demand.images
        if "@" in image and any(repository_matches(image, pattern) for pattern in policy.images or ())
    ]
    check_demand(config, policy, spec, demand, pinned)


def listed_section(config: Config, repository: str) -> RepoConfig:
    section = config.repo_section(repository)
    if section is None:
        raise InputError(f"repos: {repository} is not listed in the daemon's config")
    return section


def _why_never_promote(submission: Submission, origin: Origin) -> str | None:
    if origin.event == MANUAL:
        return "A person's request"
    if origin.fork or origin.event not in (*DEFAULT_EVENTS, WORKFLOW_RUN):
        return "A run that a stranger can cause"
    return "A request for only some jobs" if submission.only else None


def _skipped_followups(
    section: RepoConfig, settings: Settings, submission: Submission, origin: Origin
) -> Iterator[tuple[str, str]]:
    """The followups that this request may not take, each with the reason.

    One run file serves pull requests and nightlies, so a followup that only another rule grants is skipped. One that no
    rule grants is refused whatever its `when` says, so that it shows in the pull request and not in the night.
    """
    policy = section.policy_for(origin)
    for name, (grant, key) in _FOLLOWUPS.items():
        if getattr(settings, name) is None:
            continue
        if not policy.trusted:
            yield name, "An untrusted request gets no followups"
        elif name == "promote" and (reason := _why_never_promote(submission, origin)):
            yield name, f"{reason} never promotes an image"
        elif _grants(policy, grant, settings):
            continue
        elif any(_grants(other, grant, settings) for other in section.all_policies()):
            yield name, f"The operator grants `{grant}` only to other runs of this repository"
        elif name == "publish" and settings.publish:
            raise broken_rule(grant, f"the destination {settings.publish.to} is not granted", policy.publish)
        else:
            raise broken_rule(grant, f"the run file has `{key}`, which is not granted to this repository")


def _grants(policy: Policy, grant: str, settings: Settings) -> bool:
    """Which images `promote` may tag is judged when they are pinned."""
    if grant == "publish" and settings.publish:
        return any(fnmatchcase(settings.publish.to, name) for name in policy.publish)
    return bool(getattr(policy, grant))
