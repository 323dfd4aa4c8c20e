"""Settles which target each job runs on, once it is known which ones there are."""

from collections.abc import Collection

from runferry.errors import InputError
from runferry.model.common.problems import Problems
from runferry.model.common.wording import quoted
from runferry.model.data.plan import JobSpec, Plan


def assign_targets(plan: Plan, allowed: Collection[str]) -> Plan:
    """Fill in a target that was left out, where there is only one. Refuse any that is not allowed."""
    jobs, problems = [], Problems()
    for job in plan.jobs:
        with problems:
            jobs.append(_assigned(job, allowed))
    problems.raise_any()
    return plan.model_copy(update={"jobs": tuple(jobs)})


def _assigned(job: JobSpec, allowed: Collection[str]) -> JobSpec:
    forbidden = [name for name in job.targets if name not in allowed]
    if job.target and not forbidden:
        return job
    names = sorted(set(allowed))
    # A job that is left out never runs, so any target will do.
    if names and (job.left_out or (job.target is None and len(names) == 1)):
        return job.model_copy(update={"target": names[0], "other_targets": ()})
    problem = f"cannot use the target {quoted(forbidden[0])}" if forbidden else "needs a 'target'"
    choices = f"Its choices of targets: {', '.join(names)}." if names else "No targets are configured for it."
    raise InputError(f"{job.where}: the job {quoted(job.name)} {problem}. {choices}")
