"""Every change of a job's phase. Each is stored, logged and put on the job's timeline here, and nowhere else.

    waiting ─▶ submitting ─▶ queued ⇄ running ─▶ ending ─▶ done
       ▲───────────┘ (never queued)                │
       └───────────────────────────────────────────┘ (a fault of the cluster, retried)

A job that is waiting or was never queued can also go straight to `done`. One with a list of targets
waits while its candidates queue, and is `submitting` until the one that was chosen has its go-ahead.
"""

from runferry.daemon.core import history
from runferry.daemon.core.context import DaemonContext
from runferry.model.data.outcome import Outcome
from runferry.model.data.state import Attempt, Job, Request
from runferry.model.rules import allocations, progress
from runferry.store import passes
from runferry.targets.interface import Accepted, Observation, make_mark


def make_ready(context: DaemonContext, job: Job) -> None:
    """The job's needs are met, so its target's submit loop may take it."""
    job.ready_at, job.waiting_for = context.clock(), ""
    context.record.changed(job)


def explain_wait(context: DaemonContext, job: Job, reason: str) -> None:
    if job.waiting_for != reason:
        job.waiting_for = reason
        context.record.changed(job, reason and f"Waiting: {reason}")


def begin_attempt(context: DaemonContext, job: Job, target: str) -> Attempt:
    """Give the job a new attempt. Commit it before the submit, so that after a crash its mark can be looked for."""
    job.submits += 1
    mark = make_mark(context.config.instance, job.id, job.submits)
    attempt = Attempt(mark=mark, target=target, submitted_at=context.clock(), log_start=job.log.size)
    attempt.within = allocations.place_for(context.record.request_of(job), job)
    if job.choices:
        job.candidates.append(attempt)
    else:
        job.attempts.append(attempt)
        job.phase = "submitting"
    context.record.save(job)
    return attempt


def choose_candidate(context: DaemonContext, job: Job, chosen: Attempt) -> None:
    """Make a candidate the job's attempt and withdraw the others. Commit before the go-ahead, so only one gets it."""
    job.candidates = [each for each in job.candidates if each is not chosen]
    _withdraw_candidates(job)
    job.attempts.append(chosen)
    job.phase, job.target, job.demand = "submitting", chosen.target, job.choices[chosen.target].demand
    context.record.changed(job)


def _withdraw_candidates(job: Job) -> None:
    for candidate in job.candidates:
        candidate.withdrawn = True
    for choice in job.choices.values():
        choice.waiting_for = ""


def accept_attempt(context: DaemonContext, job: Job, accepted: Accepted) -> None:
    attempt = job.attempts[-1]
    attempt.native_id, attempt.location, attempt.memo = accepted.native_id, accepted.location, accepted.memo
    job.phase, job.waiting_for = "queued", ""
    context.record.changed(job, f"Submitted to {job.target} as {accepted.native_id}")
    context.log(job).info("job.submitted", attempt=len(job.attempts), mark=attempt.mark)
    context.targets[job.target].poll_soon()
    context.targets[job.target].read_logs_now.set()


def defer_attempt(context: DaemonContext, job: Job, reason: str, pause_seconds: float) -> None:
    """The attempt ran nothing and never will, so it does not count, and the job waits for another."""
    attempt = job.attempts.pop()
    if attempt.native_id:  # its go-ahead came too late, and it has yet to be cleared away
        attempt.withdrawn = True
        job.candidates.append(attempt)
    if job.stop:
        finish_job(context, job, job.stop)
        return
    job.phase, job.not_before = "waiting", context.clock() + pause_seconds
    context.record.changed(job)
    if job.waiting_for != reason:
        context.log(job).info("job.deferred", reason=reason)
    explain_wait(context, job, reason)


def refuse_attempt(context: DaemonContext, job: Job, reason: str) -> None:
    job.attempts.pop()
    finish_job(context, job, Outcome(conclusion="failure", cause="job", reason=reason))


def follow_scheduler(context: DaemonContext, job: Job, seen: Observation) -> None:
    """Move between `queued` and `running`, as the scheduler says."""
    attempt, note = job.attempts[-1], ""
    if (seen.phase, seen.state) == (job.phase, attempt.state):
        return
    if seen.phase == "running" and job.phase == "queued":
        attempt.started_at, note = attempt.started_at or context.clock(), "Started"
        if attempt.requeued_at:
            attempt.requeued_seconds += max(0, context.clock() - attempt.requeued_at)
            attempt.requeued_at = None
        context.log(job).info("job.started")
    elif seen.phase == "queued" and job.phase == "running":
        attempt.requeued_at, note = context.clock(), "Requeued by the scheduler"
        context.log(job).info("job.requeued")
    job.phase, attempt.state = "running" if seen.phase == "running" else "queued", seen.state
    context.record.changed(job, note)


def end_attempt(context: DaemonContext, job: Job, outcome: Outcome, ended_at: float | None = None) -> None:
    """The scheduler is done with the attempt. Its log and files are read next."""
    attempt = job.attempts[-1]
    attempt.outcome, attempt.ended_at = outcome, ended_at or context.clock()
    attempt.state = outcome.state or attempt.state
    job.phase, job.waiting_for = "ending", ""
    context.record.changed(job, f"Attempt {len(job.attempts)} ended: {outcome.reason or outcome.conclusion}")
    context.log(job).info("job.ended", state=attempt.state, exitcode=outcome.exitcode)
    context.targets[job.target].read_logs_now.set()


def lose_attempt(context: DaemonContext, job: Job, reason: str) -> None:
    """Nobody can tell what became of the attempt, so the job fails and is not submitted again."""
    end_attempt(context, job, Outcome(conclusion="failure", cause="lost", reason=reason))


def retry_job(context: DaemonContext, job: Job, outcome: Outcome) -> None:
    if job.stop and not progress.is_clusters_fault(job.stop):  # it was cancelled while its log was closed
        finish_job(context, job, job.stop)
        return
    context.log(job).info("job.retrying", attempt=len(job.attempts), reason=outcome.reason)
    job.attempts[-1].outcome = outcome
    job.phase, job.stop = "waiting", None
    why = "the fault was the cluster's" if outcome.cause == "cluster" else "retry-on asks for it"
    context.record.changed(job, f"Trying again, since {why}")


def finish_job(context: DaemonContext, job: Job, outcome: Outcome) -> None:
    job.phase, job.waiting_for, job.outcome, job.ended_at = "done", "", outcome, context.clock()
    _withdraw_candidates(job)
    context.status.finished[job.target, outcome.conclusion, outcome.cause or ""] += not job.spec.is_allocation
    _remember_pass(context, job)
    history.remember(context, job)
    context.record.changed(job, f"Finished: {outcome.conclusion}")
    context.log(job).info(
        "job.finished", conclusion=outcome.conclusion, cause=outcome.cause, reason=outcome.reason
    )


def _remember_pass(context: DaemonContext, job: Job) -> None:
    """Store the pass of a job that has just run, or void the stored one, in the commit that stores its verdict."""
    if job.reuse_key and job.attempts and job.outcome:
        if job.outcome.conclusion == "success":
            context.record.write([passes.remember(job)])
        elif progress.is_own_failure(job.outcome):
            context.record.write([passes.void(job)])


def abandon_job(context: DaemonContext, job: Job, outcome: Outcome) -> None:
    """End the job without asking its target. Whatever it still has there is left to the sweep."""
    for attempt in job.attempts:
        attempt.released = True
    job.candidates = []
    finish_job(context, job, outcome)


def give_up_request(
    context: DaemonContext, request: Request, reason: str, keeps_checks: bool = False
) -> None:
    """The request is not this daemon's to run. Its checks are set aside, unless they are the ones that count."""
    outcome = Outcome(conclusion="cancelled", reason=reason)
    for job in request.jobs_and_allocations:
        job.check.closed |= keeps_checks
        if job.phase != "done":
            abandon_job(context, job, outcome)
    request.check.closed |= keeps_checks
    request.given_up, request.stop, request.outcome, request.ended_at = (
        reason,
        reason,
        outcome,
        context.clock(),
    )
    context.record.changed(request)
    context.log(request).warning("request.given_up", reason=reason)


def stop_job(context: DaemonContext, job: Job, outcome: Outcome) -> None:
    """Cancel the job, which will end with this outcome once the cluster confirms that it is gone.

    The first reason stands, but a cancel takes the place of a fault of the cluster, which would be retried.
    """
    overrules = job.stop and progress.is_clusters_fault(job.stop) and outcome.conclusion == "cancelled"
    if job.phase == "waiting":
        finish_job(context, job, outcome)
    elif job.phase != "done" and (job.stop is None or overrules):
        job.stop = outcome
        context.record.changed(job, f"Cancelling: {outcome.reason}")
        context.log(job).info("job.cancelling", reason=outcome.reason)


def stop_request(context: DaemonContext, request: Request, reason: str) -> None:
    if request.stop is None and request.outcome is None:
        request.stop, request.stopped_at = reason, context.clock()
        context.record.changed(request)
        context.log(request).info("request.cancelling", reason=reason)
