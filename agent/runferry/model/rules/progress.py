"""How a request moves on: `needs`, `if`, fail-fast, max-parallel, retries and verdicts. Pure decisions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from runferry.model.data.outcome import Findings, Outcome
from runferry.model.data.state import Attempt, Job, Request
from runferry.model.rules.needs import Needs

ON_CLUSTER = ("submitting", "queued", "running")


@dataclass(frozen=True)
class Start:
    """Nothing in its request holds the job back."""


@dataclass(frozen=True)
class Wait:
    reason: str


@dataclass(frozen=True)
class Skip:
    reason: str


Action = Start | Wait | Skip


def is_stopping(job: Job, attempt: Attempt) -> bool:
    return job.stop is not None or attempt.role == "withdrawn"


def has_failed(job: Job) -> bool:
    """In a way that counts against its request."""
    failed = job.outcome is not None and job.outcome.conclusion in ("failure", "timed_out")
    return failed and not job.spec.continue_on_error


def has_passed(job: Job) -> bool:
    if job.outcome is None or job.outcome.conclusion in ("cancelled", "skipped"):
        return False
    return not has_failed(job)


def stops(request: Request) -> Iterator[tuple[Job, Outcome]]:
    """The jobs that must be cancelled now, each with the outcome that it will get."""
    failed = {job.spec.key: job for job in reversed(request.jobs) if job.spec.fail_fast and has_failed(job)}
    for job in request.jobs:
        if job.stop or job.phase not in ("waiting", *ON_CLUSTER):
            continue
        if request.stop:
            yield job, Outcome(conclusion="cancelled", reason=request.stop)
        elif sibling := failed.get(job.spec.key):
            reason = f"{sibling.spec.name} failed, and fail-fast is on"
            yield job, Outcome(conclusion="cancelled", reason=reason)


def next_actions(request: Request) -> Iterator[tuple[Job, Action]]:
    """What becomes of each blocked job now."""
    if request.intent.deployment and request.stage in ("admitted", "accepted"):
        return  # its client may yet withdraw for want of an answer, or another daemon may have it
    needs = Needs(request.jobs)
    for jobs in needs.groups.values():
        blocked = [job for job in jobs if job.stage == "blocked"]
        one_of_each = {(job.spec.condition, job.spec.continues): job for job in blocked}
        actions = {alike: _by_condition(job, needs) for alike, job in one_of_each.items()}
        active = sum(job.phase != "done" for job in jobs) - len(blocked)
        for job in blocked:
            action, limit = actions[job.spec.condition, job.spec.continues], job.spec.max_parallel
            # It is skipped only after its needs, or a job that follows it could start before they have ended.
            if job.spec.left_out and not isinstance(action, Wait):
                action = Skip(job.spec.left_out)
            if isinstance(action, Start) and limit is not None and active >= limit:
                action = Wait(f"max-parallel is {limit}")
            active += isinstance(action, Start)
            yield job, action


def _by_condition(job: Job, needs: Needs) -> Action:
    """As in Actions, `if` looks at everything upstream, and not only at the job's own `needs`."""
    pending = [key for key in job.spec.needs if any(each.phase != "done" for each in needs.under(job, key))]
    if pending:
        return Wait(f"Needs {', '.join(pending)}")
    upstream = needs.upstream(job)
    if unfinished_ancestor := next((each for each in upstream if each.phase != "done"), None):
        return Wait(f"Needs {unfinished_ancestor.spec.key}")  # a reused job is done before its own needs are
    if job.spec.condition == "failure" and not any(map(has_failed, upstream)):
        return Skip("It runs only if a job that it needs has failed")
    if job.spec.condition == "success" and (missed := [each for each in upstream if not has_passed(each)]):
        return Skip(f"It needs {missed[0].spec.name}, which did not succeed")
    return Start()


def queue_timeout(job: Job, now: float) -> Outcome | None:
    minutes = job.spec.queue_timeout_minutes
    if job.queued_seconds(now) <= minutes * 60:
        return None
    reason = f"Did not start within its queue limit of {minutes:g} minute{'' if minutes == 1 else 's'}"
    return Outcome(
        conclusion="timed_out",
        cause="queue_timeout",
        reason=f"{reason}: {job.waiting_for}" if job.waiting_for else reason,
    )


def attempt_outcome(job: Job) -> Outcome:
    """How the latest attempt ended: the target's word, unless it ended because runferry cancelled it."""
    said = job.attempts[-1].outcome
    assert said is not None
    stop = job.stop
    by_itself = said.conclusion == "success" or (said.cause == "job" and said.conclusion != "cancelled")
    if stop is None or (by_itself and stop.cause not in ("job", "cluster")):
        return said
    exitcode = said.exitcode if stop.exitcode is None else stop.exitcode
    return stop.model_copy(update={"state": stop.state or said.state, "exitcode": exitcode})


def is_clusters_fault(outcome: Outcome) -> bool:
    return outcome.cause == "cluster" and outcome.conclusion != "cancelled"


def is_own_failure(outcome: Outcome) -> bool:
    """Whether it says something about the job's code, unlike a cancel or a fault of the cluster."""
    return outcome.conclusion in ("failure", "timed_out") and outcome.cause in ("job", None)


def job_verdict(outcome: Outcome, findings: Findings) -> Outcome:
    if outcome.conclusion == "success" and findings.problem:
        return outcome.model_copy(
            update={"conclusion": "failure", "cause": "job", "reason": findings.problem}
        )
    return outcome


def request_verdict(request: Request) -> Outcome | None:
    """None while a job or an allocation is not done. Never `skipped`, which would satisfy a required check."""
    jobs = request.jobs
    if any(job.phase != "done" for job in request.jobs_and_allocations):
        return None
    if request.stop:
        return Outcome(conclusion="cancelled", reason=request.stop)
    counts = Counter(job.outcome.conclusion for job in jobs if job.outcome)
    if failed := [job for job in jobs if has_failed(job)]:
        return Outcome(conclusion="failure", reason=_naming(failed, len(jobs), "failed"))
    if cancelled := [job for job in jobs if job.outcome and job.outcome.conclusion == "cancelled"]:
        return Outcome(conclusion="cancelled", reason=_naming(cancelled, len(jobs), "cancelled"))
    if ran_nothing(request):
        return Outcome(conclusion="success", reason="Nothing ran: 'if' left out every job")
    return Outcome(conclusion="success", reason=f"{counts['success']} of {len(jobs)} jobs succeeded")


def has_succeeded(request: Request) -> bool:
    """Also in the moment between its last job's verdict and its own."""
    outcome = request.outcome or request_verdict(request)
    return outcome is not None and outcome.conclusion == "success"


def ran_nothing(request: Request) -> bool:
    """Such a request succeeds, as in Actions, but its success says nothing about the code."""
    return all(job.outcome and job.outcome.conclusion == "skipped" for job in request.jobs)


def _naming(jobs: Sequence[Job], total: int, verb: str) -> str:
    if len(jobs) == 1 and jobs[0].outcome:
        return f"{jobs[0].spec.name}: {jobs[0].outcome.reason}"
    names = ", ".join(job.spec.name for job in jobs[:3]) + (", …" if len(jobs) > 3 else "")
    return f"{len(jobs)} of {total} jobs {verb}: {names}"
