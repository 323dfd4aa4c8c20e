"""Who gets a target's free slots, within what each repository may hold over all targets. Pure decisions.

Counts come from the record each time, never from a counter beside it.
"""

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from runferry.model.config.policy import RepoConfig
from runferry.model.data.state import Demand, Job, Request
from runferry.model.rules.progress import ON_CLUSTER

LONGEST_DEFERRAL_SECONDS = 60
MAX_JOBS = "max_jobs"
KEYS = (MAX_JOBS, "max_total_gpus")


@dataclass
class _Limit:
    """One key of the section or of a rule, with what the jobs under it hold."""

    key: str
    most: int
    held: float = 0  # by jobs that clusters have
    promised: float = 0  # to waiting jobs that were let through
    is_reached: bool = False  # a job waits for it, so later ones do too, or small jobs would starve it

    def share(self, demands: Sequence[Demand]) -> float:
        """What one job takes of this limit. Only one of its candidates will run, so the largest counts.

        GPUs that cannot be counted, in a job from before the limit, are over any limit.
        """
        if self.key == MAX_JOBS:
            return bool(demands)
        return max((math.inf if each.gpus is None else each.gpus for each in demands), default=0)

    def cost(self, job: Job, target: str) -> float:
        """What a submit to this target adds to the job's share."""
        held, wanted = _held_by(job), job.choices[target].demand if job.choices else job.demand
        return self.share([*held, wanted]) - self.share(held)

    def reason(self, repository: str) -> str:
        if self.key == MAX_JOBS:
            return f"{repository} has as many jobs running as its max_jobs allows"
        return f"{repository} may hold {self.most} GPUs at once (max_total_gpus), and earlier jobs have them"


def apply_limits(
    section: RepoConfig | None, requests: Sequence[Request], ready: Sequence[Job], target: str
) -> tuple[list[Job], dict[str, str]]:
    """Of one repository's ready jobs, in order: those that fit, and by id, why others must wait.

    `requests` are its open ones. A job that only waits behind those that fit is in neither.
    """
    if section is None or not any(
        getattr(each, key) is not None for each in (section, *section.rules) for key in KEYS
    ):
        return list(ready), {}
    limits = _limits_by_request(section, requests)
    fitting, waiting = [], {}
    for job in ready:
        costs = [(limit, cost) for limit in limits[job.request_id] if (cost := limit.cost(job, target))]
        reached = next(
            (limit for limit, cost in costs if limit.is_reached or limit.held + cost > limit.most), None
        )
        if reached:
            reached.is_reached = True
            waiting[job.id] = reached.reason(requests[0].origin.repository.name)
            continue
        if all(limit.held + limit.promised + cost <= limit.most for limit, cost in costs):
            fitting.append(job)
        for limit, cost in costs:  # also if it does not fit, so that it keeps its place
            limit.promised += cost
    return fitting, waiting


def _held_by(job: Job) -> list[Demand]:
    return (
        [job.demand]
        if job.phase in ON_CLUSTER
        else [job.choices[each.target].demand for each in job.candidates]
    )


def _limits_by_request(section: RepoConfig, requests: Iterable[Request]) -> dict[str, list[_Limit]]:
    """Requests share a limit if the same table gives it: their rule, or else the section."""
    shared: dict[tuple[str, int], _Limit] = {}
    limits = defaultdict(list)
    for request in requests:
        rule = section.rule_for(request.origin)
        for key in KEYS:
            table = rule if rule and rule.gives(key) else section
            if (most := getattr(table, key)) is not None:
                limit = shared.setdefault((key, id(table)), _Limit(key, most))
                limit.held += sum(limit.share(_held_by(job)) for job in request.counted_jobs)
                limits[request.id].append(limit)
    return limits


def share_slots(ready: Mapping[str, Sequence[Job]], active: Counter[str], slots: int) -> list[Job]:
    """Each slot goes to the repository with the fewest jobs on the target, or else to the job that waited longest.

    Both mappings are by repository: the jobs that its own limits let through, in order, and its jobs on this target.
    """
    lines = {name: deque(jobs[:slots]) for name, jobs in ready.items()}
    turns = [(active[name], line[0].ready_at or 0, name) for name, line in lines.items() if line]
    heapq.heapify(turns)
    chosen: list[Job] = []
    while turns and len(chosen) < slots:
        count, _, name = heapq.heappop(turns)
        line = lines[name]
        chosen.append(line.popleft())
        if line:
            heapq.heappush(turns, (count + 1, line[0].ready_at or 0, name))
    return chosen


def deferral_seconds(job: Job, poll_seconds: float) -> float:
    """How long a job pauses after a scheduler has said "later"."""
    return min(poll_seconds * (job.submits - 1) / 2 + 0.5, LONGEST_DEFERRAL_SECONDS)


def is_deferred(not_before: float, now: float) -> bool:
    """A time that is further off than any pause comes from a clock that has stepped back."""
    return 0 < not_before - now <= LONGEST_DEFERRAL_SECONDS
