"""When a shared allocation is requested and given back, and what its end means for its jobs. Pure decisions.

An allocation is a job of its request that no check shows. Its **steps** are the jobs that name it. They are
submitted into it, and the scheduler packs them. Each time that it is requested, it is a new such job.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from runferry.model.data.outcome import Outcome
from runferry.model.data.plan import AllocationBody, JobSpec
from runferry.model.data.state import Attempt, Job, Request, Within
from runferry.model.rules.needs import Needs, place_of
from runferry.model.rules.progress import ON_CLUSTER
from runferry.model.rules.resets import is_in_folder
from runferry.model.rules.retries import may_retry_on
from runferry.model.runfile.naming import job_id

GIVEN_BACK = Outcome(conclusion="skipped", reason="None of its jobs can start now")
MAX_FAULTS = 2  # after which it is requested again, unless one of its jobs allows more `retries`


def spec_of(step: JobSpec, request_id: str, number: int = 1) -> JobSpec:
    """The job that holds the nodes for this step and its like."""
    allocation = step.allocation
    assert allocation is not None
    own_id = job_id(f"{request_id} allocation {number}", allocation.name)
    return JobSpec(
        id=own_id,
        key=allocation.name,
        name=f"allocation {allocation.name}",
        slug=own_id,
        where=step.where,
        target=step.target,
        body=AllocationBody(side_by_side=allocation.side_by_side),
        retries=0,
        queue_timeout_minutes=1e9,  # its steps have limits of their own, and it goes when they do
        checkout=step.checkout,  # so that it holds no nodes while the source is on its way
        **allocation.model_dump(exclude={"name", "side_by_side"}),
    )


def steps_by_allocation(request: Request) -> dict[str, list[Job]]:
    steps = defaultdict(list)
    for job in request.jobs:
        if job.spec.allocation:
            steps[job.spec.allocation.name].append(job)
    return steps


def requested(request: Request, name: str) -> list[Job]:
    """Each time that the allocation was requested, oldest first."""
    return [each for each in request.allocations if each.spec.key == name]


def requested_for(request: Request, job: Job) -> list[Job]:
    """The same for a step's allocation. Empty if the job is no step."""
    return requested(request, job.spec.allocation.name) if job.spec.allocation else []


def place_for(request: Request, step: Job) -> Within | None:
    """Its allocation, if the scheduler has that. A step may be submitted while the allocation still queues."""
    for each in requested_for(request, step)[-1:]:
        if each.phase in ("queued", "running") and not each.stop and not has_unhealthy_node(each):
            return Within(mark=each.attempts[-1].mark, native_id=each.attempts[-1].native_id or "")
    return None


def has_unhealthy_node(allocation: Job) -> bool:
    """Such an allocation gets no further step, and is replaced when those that it has are done."""
    return any(attempt.unhealthy for attempt in allocation.attempts)


def is_needed(
    request: Request, allocation: Job, steps: Sequence[Job], waits_for_lock: Callable[[Job], bool]
) -> bool:
    """Whether one of the steps is under way, or can become ready without waiting for anything else."""
    if request.stop:
        return False
    steps = [job for job in steps if not _waits_for_children(job)]
    if any(job.phase in ON_CLUSTER or job.found_attempts for job in steps):
        return True
    if has_unhealthy_node(allocation):
        return False
    if any(job.stage == "ready" or _may_be_retried(job) for job in steps):
        return True
    inside = {job.id for job in steps}
    own_locks = {job.spec.lock for job in steps if job.phase == "ending"}
    needs = Needs(request.jobs)
    outside: set[str] = set()  # the ids of the jobs whose end depends on something else
    is_behind: dict[object, bool] = {}
    for job in needs.in_order:
        if (place := place_of(job)) not in is_behind:
            is_behind[place] = any(each.id in outside for each in needs.direct(job))
        awaited = needs.in_same_folder(job) if job.awaits_reset else ()
        # Also if it is done, as reused jobs are early.
        if is_behind[place] or any(is_in_folder(each) and each.id not in inside for each in awaited):
            outside.add(job.id)
        elif job.phase == "waiting" and job.id in inside:
            if not job.spec.lock or job.spec.lock in own_locks or not waits_for_lock(job):
                return True
            outside.add(job.id)
        elif not (job.phase == "done" or job.id in inside or job.spec.left_out):
            outside.add(job.id)
    return False


def _waits_for_children(step: Job) -> bool:
    """Those run outside the allocation, and may need its nodes."""
    return step.phase in ON_CLUSTER and step.attempts[-1].script_end is not None


def _may_be_retried(job: Job) -> bool:
    outcome = job.attempts[-1].outcome if job.phase == "ending" and job.spec.retry_on else None
    return outcome is not None and may_retry_on(job, outcome)


def outcome_without_retry(ended: Sequence[Job], steps: Sequence[Job]) -> Outcome | None:
    """How the remaining steps end, if the allocation must not be requested again."""
    faults = [each.outcome for each in ended if each.outcome and each.outcome.cause in ("cluster", "lost")]
    last = ended[-1].outcome if ended else None
    if last is None or last.conclusion in ("success", "skipped"):
        return None
    # A cancel that met no step may be the daemon's own, which a restored record knows nothing of.
    if last.conclusion == "cancelled" and not any(_was_cancelled_with(job, ended[-1]) for job in steps):
        return None
    if last in faults and len(faults) <= max(MAX_FAULTS, *(job.spec.retries for job in steps)):
        return None
    return passed_on(last, ended[-1].spec.key)


def _was_cancelled_with(step: Job, allocation: Job) -> bool:
    return step.stop is None and any(
        each.outcome and each.outcome.conclusion == "cancelled" for each in attempts_in(allocation, [step])
    )


def attempts_in(allocation: Job, steps: Sequence[Job]) -> list[Attempt]:
    marks = {each.mark for each in allocation.attempts}
    return [each for job in steps for each in job.attempts if each.within and each.within.mark in marks]


def passed_on(outcome: Outcome, name: str) -> Outcome:
    """An allocation's outcome, as that of a step which it took with it."""
    reason = f"Its allocation {name} ended: {outcome.reason}"
    return outcome.model_copy(update={"reason": reason, "exitcode": None})
