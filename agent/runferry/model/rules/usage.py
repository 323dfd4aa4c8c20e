"""What jobs have used: what they asked for, times their run time. Retries count."""

from runferry.model.data.children import Child
from runferry.model.data.state import Demand, Job


def own_seconds(job: Job, now: float, since: float = 0) -> float:
    """For how long it held its own nodes, which it gives back while it waits for its children."""
    total = 0.0
    for attempt in job.attempts:
        ended_at = attempt.ended_at or now
        left_at = attempt.script_end.at if attempt.script_end else ended_at
        total += max(0, min(attempt.run_seconds(now) - (ended_at - left_at), left_at - since))
    return total


def gpu_seconds(job: Job, now: float) -> float:
    return (job.demand.gpus or 0) * own_seconds(job, now) + children_gpu_seconds(job, now)


def current_demand(job: Job) -> Demand:
    """While a job runs, its running children count with it, and in its place once its own commands have ended."""
    if job.phase != "running":
        return job.demand
    own = Demand(nodes=0, gpus=0) if job.attempts[-1].script_end else job.demand
    running = [each for each in job.attempts[-1].children if each.started_at and not each.ended_at]
    return Demand(
        nodes=None if own.nodes is None else own.nodes + sum(each.nodes for each in running),
        gpus=None if own.gpus is None else own.gpus + sum(each.gpus for each in running),
    )


def children_gpu_seconds(job: Job, now: float, since: float = 0) -> float:
    return sum(child.gpus * seconds for child, seconds in _children(job, now, since))


def children_node_seconds(job: Job, now: float, since: float) -> float:
    return sum(child.nodes * seconds for child, seconds in _children(job, now, since))


def _children(job: Job, now: float, since: float) -> list[tuple[Child, float]]:
    """Each child with its run time. That stops when its attempt ends, since a lost one's may never be seen to end."""
    return [
        (child, child.run_seconds(each.ended_at or now, since))
        for each in job.attempts
        for child in each.children
    ]
