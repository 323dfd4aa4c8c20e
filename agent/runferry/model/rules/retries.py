"""Which failures are tried again, and what a job's verdict says of earlier attempts. Pure."""

from runferry.model.data.outcome import Outcome
from runferry.model.data.state import Job
from runferry.model.rules.bad_nodes import name_nodes
from runferry.model.rules.progress import is_clusters_fault


def should_retry(job: Job, outcome: Outcome) -> bool:
    was_cancelled = job.stop is not None and not is_clusters_fault(job.stop)
    was_retried = bool(job.found_attempts) and outcome.conclusion != "success"  # before a backup was restored
    return not was_cancelled and (was_retried or (is_clusters_fault(outcome) and has_retry_left(job)))


def has_retry_left(job: Job) -> bool:
    """A step that was still waiting when its allocation ended has lost nothing, so each allocation forgives one."""
    waited_in = {
        each.within.mark
        for each in job.attempts
        if each.within and each.started_at is None and each.outcome and each.outcome.cause != "job"
    }
    return len(job.attempts) - len(waited_in) <= job.spec.retries


def may_retry_on(job: Job, outcome: Outcome) -> bool:
    """Whether the job's `retry-on` has a say about this failure."""
    is_own = (outcome.conclusion, outcome.cause) == ("failure", "job")
    return is_own and job.stop is None and has_retry_left(job)


def not_retried(outcome: Outcome, why: str) -> Outcome:
    return outcome.model_copy(update={"reason": f"{outcome.reason}. It is not tried again, since {why}"})


def with_attempts(job: Job, verdict: Outcome) -> Outcome:
    """A pass on a retry says so. So does a health check that no node passed, since the check may be at fault."""
    count = len(job.attempts)
    if count < 2:
        return verdict
    if verdict.conclusion == "success" and (before := job.attempts[-2].outcome):
        reason = f"On attempt {count}. Attempt {count - 1} ended: {before.reason}"
    elif verdict.cause == "cluster" and all(attempt.unhealthy for attempt in job.attempts):
        nodes = name_nodes(sorted({node for attempt in job.attempts for node in attempt.unhealthy}))
        reason = (
            f"The health check failed in all {count} attempts, on {nodes}. The operator should look at those "
            f"nodes, and at the target's health_check. {next(iter(job.attempts[-1].unhealthy.values()))}"
        )
    else:
        return verdict
    return verdict.model_copy(update={"reason": reason})
