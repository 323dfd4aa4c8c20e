"""Every change of a job's or an attempt's stage is stored, logged and put on the timeline here, and nowhere else.

    blocked ─▶ ready ─▶ (offered) ─▶ submitting ─▶ queued ⇄ running ─▶ ending ─▶ done
       ▲         ▲───────────────────────┘ (never queued)                │
       └─────────┴───────────────────────────────────────────────────────┘ (retried)

A blocked job whose retry is given up goes back to `ending`, where its files are read.
A candidate has run nothing, so whatever happens to it, its job may queue again. See model/rules/overflow.py.
"""

from runferry.daemon.core import history
from runferry.daemon.core.context import DaemonContext
from runferry.model.data.marks import make_mark
from runferry.model.data.outcome import Outcome
from runferry.model.data.state import Attempt, Job, JobStage, Phase, Request
from runferry.model.rules import allocations, overflow, progress, usage
from runferry.model.rules.pass_keys import name_key
from runferry.results.wording import with_error
from runferry.store import passes
from runferry.targets.interface import Accepted, Deferred, Observation, Refused, Untraceable
from runferry.targets.kinds import kind_of

Answer = Accepted | Refused | Deferred | Untraceable

# Any other change is a bug. A job that is abandoned or cancelled while it waits goes straight to `done`.
NEXT_PHASES: dict[JobStage, tuple[Phase, ...]] = {
    "blocked": ("ending", "done"),
    "ready": ("submitting", "done"),
    "offered": ("submitting", "done"),
    "submitting": ("queued", "waiting", "ending", "done"),
    "queued": ("running", "ending", "done"),
    "running": ("queued", "ending", "done"),
    "ending": ("waiting", "done"),
    "done": (),
}


def _move(job: Job, phase: Phase) -> None:
    """Call this before any other change, so that a bug leaves the job as it was."""
    if phase not in NEXT_PHASES[job.stage]:
        raise RuntimeError(f"Job {job.id} cannot go from {job.stage} to {phase}")
    job.phase, job.awaits_reset = phase, False
    for attempt in job.all_attempts:
        if attempt.stage == "ending":
            attempt.stage = "ended"


def make_ready(context: DaemonContext, job: Job) -> None:
    """The job's needs are met, so its target's submit loop may take it."""
    now = context.clock()
    # Queue time is the time since `ready_at` less all run time, so earlier attempts' run time is allowed for.
    job.ready_at, job.waiting_for = now - job.run_seconds(now), ""
    job.awaits_reset = False
    context.record.changed(job)


def request_allocation(context: DaemonContext, request: Request, step: Job) -> None:
    """Add the job that holds the nodes for this step and its like."""
    spec = allocations.spec_of(step.spec, request.id, len(allocations.requested_for(request, step)) + 1)
    config = context.targets[step.target].config
    allocation = Job(request_id=request.id, spec=spec, demand=kind_of(config).inspect(config, spec))
    context.record.add_allocation(allocation)
    make_ready(context, allocation)


def explain_wait(context: DaemonContext, job: Job, reason: str) -> None:
    if job.waiting_for != reason:
        job.waiting_for = reason
        context.record.changed(job, reason and f"Waiting: {reason}")


def explain_wait_on(context: DaemonContext, job: Job, target: str, reason: str) -> None:
    """Say why one target does not run a waiting job. With a list of targets, the job shows the reason of each."""
    if job.phase == "waiting":
        if job.choices:
            job.choices[target].waiting_for = reason
        explain_wait(context, job, overflow.describe_wait(job) if job.choices else reason)


def begin_attempt(context: DaemonContext, job: Job, target: str) -> Attempt:
    """Give the job a new attempt. Commit it before the submit, so that after a crash its mark can be looked for."""
    if not job.choices:
        _move(job, "submitting")
    job.submits += 1
    request = context.record.request_of(job)
    place = (
        job.spec.targets.index(target) + 1 if job.choices else len(allocations.requested_for(request, job))
    )
    attempt = Attempt(
        mark=make_mark(context.config.instance, job.id, job.submits, place),
        target=target,
        role="candidate" if job.choices else "chosen",
        submitted_at=context.clock(),
        within=allocations.place_for(request, job),
        log_start=job.log.size,
    )
    job.all_attempts.append(attempt)
    context.record.save(job)
    return attempt


def take_answer(
    context: DaemonContext, job: Job, attempt: Attempt, answer: Answer, pause_seconds: float
) -> None:
    """Store the target's answer to a submit or a go-ahead. After a "no", the job pauses before it asks again."""
    if attempt.stage != "submitting":  # its job was abandoned during the call
        return
    if attempt.role != "chosen" and job.phase != "done" and _may_have_run(context, job, answer):
        attempt.role, attempt.stage, attempt.native_id = "found", "live", None
        note_restore(context, context.record.request_of(job), 1)
        context.record.changed(job)
    elif isinstance(answer, Accepted):
        _accept(context, job, attempt, answer)
    elif attempt.role != "chosen":
        _discard(job, attempt)
        choice = job.choices[attempt.target]
        choice.not_before = context.clock() + pause_seconds
        choice.refusal = answer.reason if isinstance(answer, Refused) else None
        context.record.changed(job)
        explain_wait_on(context, job, attempt.target, answer.reason)
    elif isinstance(answer, Untraceable):
        lose_attempt(context, job, attempt, answer.reason)
    elif isinstance(answer, Refused):
        _discard(job, attempt)
        finish_job(context, job, Outcome(conclusion="failure", cause="job", reason=answer.reason))
    else:
        _discard(job, attempt)
        _defer(context, job, answer.reason, pause_seconds)


def _may_have_run(context: DaemonContext, job: Job, answer: Answer) -> bool:
    """Whether an attempt got a go-ahead that the record knows nothing of."""
    if isinstance(answer, Untraceable):
        return context.record.request_of(job).was_restored
    return isinstance(answer, Accepted) and answer.has_go_ahead


def _accept(context: DaemonContext, job: Job, attempt: Attempt, accepted: Accepted) -> None:
    attempt.native_id, attempt.location, attempt.memo = accepted.native_id, accepted.location, accepted.memo
    attempt.stage = "live"
    if attempt.role == "chosen":
        _move(job, "queued")
        job.waiting_for = ""
        context.record.changed(job, f"Submitted to {job.target} as {accepted.native_id}")
        context.log(job).info("job.submitted", attempt=len(job.attempts), mark=attempt.mark)
    else:
        context.record.changed(job)
        context.log(job).info("job.offered", on=attempt.target, mark=attempt.mark)
        explain_wait_on(context, job, attempt.target, f"Queued as {accepted.native_id}")
    context.targets[attempt.target].poll_soon()
    context.targets[attempt.target].read_logs_now.set()


def _discard(job: Job, attempt: Attempt) -> None:
    """The attempt ran nothing and never will, so it does not count."""
    if attempt.native_id:  # its go-ahead came too late, and it has yet to be cleared away
        attempt.role, attempt.stage = "withdrawn", "live"
    else:
        job.all_attempts.remove(attempt)


def _defer(context: DaemonContext, job: Job, reason: str, pause_seconds: float) -> None:
    if job.stop:
        finish_job(context, job, job.stop)
        return
    _move(job, "waiting")
    job.not_before = context.clock() + pause_seconds
    context.record.changed(job)
    if job.waiting_for != reason:
        context.log(job).info("job.deferred", reason=reason)
    explain_wait(context, job, reason)


def take_observation(context: DaemonContext, job: Job, attempt: Attempt, seen: Observation) -> None:
    """Store what the scheduler says of an attempt. The observation must be masked."""
    if attempt.stage != "live":  # it was chosen or abandoned during the call
        return
    if seen.memo is not None and seen.memo != attempt.memo:
        attempt.memo = seen.memo
        context.record.save(job)
    if seen.children and (tuple(seen.children), seen.script_end) != (attempt.children, attempt.script_end):
        attempt.children, attempt.script_end = tuple(seen.children), seen.script_end
        context.record.changed(job)
    # After a requeue the scheduler's time of the new start counts, since the daemon may hear of it late.
    started_at = None if seen.phase == "queued" else seen.started_at
    if started_at and attempt.requeued_at and started_at > attempt.requeued_at:
        _start_again(attempt, started_at)
    if seen.phase == "ended":
        assert seen.outcome is not None
        attempt.started_at = attempt.started_at or seen.started_at
        attempt.nodes, attempt.unhealthy = tuple(seen.nodes), {**attempt.unhealthy, **seen.unhealthy}
        _end(context, job, attempt, seen.outcome, seen.ended_at)
    elif attempt.role == "chosen":
        _follow_chosen(context, job, attempt, seen)
    elif attempt.role == "candidate":
        _follow_candidate(context, job, attempt, seen)


def _follow_chosen(context: DaemonContext, job: Job, attempt: Attempt, seen: Observation) -> None:
    now = context.clock()
    attempt.started_at = attempt.started_at or seen.started_at
    if seen.phase == "running" and job.phase == "queued":
        _move(job, "running")
        attempt.started_at = attempt.started_at or now
        _start_again(attempt, now)
        context.record.changed(job, "Started")
        context.log(job).info("job.started")
    elif seen.phase == "queued" and job.phase == "running":
        _move(job, "queued")
        attempt.requeued_at = now
        context.record.changed(job, "Requeued by the scheduler")
        context.log(job).info("job.requeued")
    if seen.state != attempt.state:
        attempt.state = seen.state
        context.record.changed(job)
    explain_wait(context, job, seen.waiting_for)
    if outcome := seen.outcome or (seen.phase == "queued" and progress.queue_timeout(job, now)):
        stop_job(context, job, outcome)


def _start_again(attempt: Attempt, at: float) -> None:
    """End the wait that followed a requeue, if there was one."""
    attempt.requeued_seconds += max(0, at - (attempt.requeued_at or at))
    attempt.requeued_at = None


def _follow_candidate(context: DaemonContext, job: Job, attempt: Attempt, seen: Observation) -> None:
    if seen.outcome:
        _miss(context, job, attempt, seen.outcome)
    elif seen.phase == "running":
        choose_attempt(context, job, attempt)
    else:
        explain_wait_on(context, job, attempt.target, seen.waiting_for or f"Queued as {attempt.native_id}")


def choose_attempt(context: DaemonContext, job: Job, attempt: Attempt) -> None:
    """Make a candidate or a found attempt the job's own. This is committed before the go-ahead, so only one gets it."""
    _move(job, "submitting")
    attempt.role, attempt.stage = "chosen", "submitting"
    attempt.log_start = job.log.size
    job.all_attempts = [*(each for each in job.all_attempts if each is not attempt), attempt]
    if job.choices:
        job.target, job.demand = attempt.target, job.choices[attempt.target].demand
    _withdraw_candidates(job)
    context.record.changed(job)


def _miss(context: DaemonContext, job: Job, attempt: Attempt, outcome: Outcome) -> None:
    """A candidate will not get as far as a go-ahead."""
    choice, reason = job.choices[attempt.target], outcome.reason or "It ended without a go-ahead"
    attempt.role = "withdrawn"
    choice.misses += 1
    choice.refusal = reason if choice.misses >= overflow.MAX_MISSES else None
    context.record.changed(job)
    explain_wait_on(context, job, attempt.target, reason)


def _withdraw_candidates(job: Job) -> None:
    for candidate in job.candidates:
        candidate.role = "withdrawn"
    for choice in job.choices.values():
        choice.waiting_for = ""


def _end(
    context: DaemonContext, job: Job, attempt: Attempt, outcome: Outcome, ended_at: float | None
) -> None:
    """The scheduler is done with the attempt. If it was chosen, its log and files are read next."""
    if attempt.role == "chosen":
        _move(job, "ending")
    elif attempt.role == "candidate":
        _miss(context, job, attempt, outcome)
    attempt.outcome, attempt.ended_at = outcome, ended_at or context.clock()
    attempt.state = outcome.state or attempt.state
    if attempt.role != "chosen":
        attempt.stage = "ended"
        context.record.changed(job)
        return
    attempt.stage, job.waiting_for, job.stopped_at = "ending", "", attempt.ended_at
    context.record.changed(job, f"Attempt {len(job.attempts)} ended: {outcome.reason or outcome.conclusion}")
    context.log(job).info("job.ended", state=attempt.state, exitcode=outcome.exitcode)
    context.targets[job.target].read_logs_now.set()


def lose_attempt(context: DaemonContext, job: Job, attempt: Attempt, reason: str) -> None:
    """Nobody can tell what became of the attempt. If it was chosen, the job fails and is not submitted again."""
    if attempt.is_on_cluster:
        _end(context, job, attempt, Outcome(conclusion="failure", cause="lost", reason=reason), None)


def release_attempt(context: DaemonContext, job: Job, attempt: Attempt) -> None:
    """The daemon is done with the attempt. Whatever its target still has of it is left to the sweep."""
    attempt.stage = "released"
    job.all_attempts = [each for each in job.all_attempts if each.role == "chosen" or each is not attempt]
    (context.record.changed if job.spec.lock or job.awaits_reset else context.record.save)(job)


def retry_job(context: DaemonContext, job: Job, outcome: Outcome, after_reset: bool) -> None:
    if job.stop and not progress.is_clusters_fault(job.stop):  # it was cancelled while its log was closed
        finish_job(context, job, job.stop)
        return
    _move(job, "waiting")
    context.log(job).info("job.retrying", attempt=len(job.attempts), reason=outcome.reason)
    job.attempts[-1].outcome, job.stop, job.stopped_at = outcome, None, None
    # A step that never started waits too, or it would enter the folder before the other steps' reset.
    if after_reset or (job.spec.continues and job.attempts[-1].within):
        job.ready_at, job.awaits_reset = None, True
    why = "retry-on asks for it" if outcome.cause == "job" else "the fault was the cluster's"
    context.record.changed(job, f"Trying again, since {why}")


def give_up_retry(context: DaemonContext, job: Job, outcome: Outcome) -> None:
    """Its released attempt ends once more, so that its reports and artifacts are read."""
    _move(job, "ending")
    job.attempts[-1].stage, job.attempts[-1].outcome, job.waiting_for = "ending", outcome, ""
    job.gave_up_retry = True
    context.record.changed(job)
    context.targets[job.target].read_logs_now.set()


def finish_job(context: DaemonContext, job: Job, outcome: Outcome) -> None:
    _move(job, "done")
    for attempt in job.found_attempts:
        release_attempt(context, job, attempt)
    job.waiting_for, job.outcome, job.ended_at = "", outcome, context.clock()
    _withdraw_candidates(job)
    context.status.finished[job.target, outcome.conclusion, outcome.cause or ""] += not job.spec.is_allocation
    _remember_pass(context, job)
    history.remember(context, job)
    context.record.changed(job, f"Finished: {outcome.conclusion}")
    reason = with_error(outcome.reason, job.findings.error)
    context.log(job).info(
        "job.finished",
        name=job.spec.name,
        actor=context.record.request_of(job).origin.actor,
        conclusion=outcome.conclusion,
        cause=outcome.cause,
        reason=reason,
        error=job.findings.error or None,
        gpus=job.demand.gpus,
        nodes=job.demand.nodes,
        gpu_seconds=round(usage.gpu_seconds(job, job.ended_at), 1),
        is_step=job.spec.allocation is not None,
        queued_seconds=round(job.queued_seconds(job.ended_at), 1),
        run_seconds=round(job.run_seconds(job.ended_at), 1),
    )


def _remember_pass(context: DaemonContext, job: Job) -> None:
    """Store the pass of a job that has just run, or void the stored one, in the commit that stores its verdict."""
    if job.spec.reuse and job.pass_key and job.attempts and job.outcome:
        if job.outcome.conclusion == "success":
            keys = (job.pass_key, name_key(context.record.request_of(job), job))
            context.record.write([passes.remember(key, job) for key in keys])
        elif progress.is_own_failure(job.outcome):
            context.record.write([passes.void(job)])


def abandon_job(context: DaemonContext, job: Job, outcome: Outcome) -> None:
    """End the job without asking its target."""
    for attempt in job.unreleased_attempts:
        release_attempt(context, job, attempt)
    finish_job(context, job, outcome)


def note_restore(context: DaemonContext, request: Request, jobs: int) -> None:
    """The record is a restored copy, which lacks something of this many jobs."""
    if not request.was_restored:
        context.log(request).warning("request.restored", jobs=jobs)
    request.was_restored = True
    context.record.changed(request)


def give_up_request(
    context: DaemonContext, request: Request, reason: str, keeps_checks: bool = False
) -> None:
    """The request is not this daemon's to run. Its checks are set aside, unless they are the ones that count."""
    outcome = Outcome(conclusion="cancelled", reason=reason)
    for job in request.jobs_and_allocations:
        if job.phase != "done":
            abandon_job(context, job, outcome)
    for check in (request.check, *(job.check for job in request.jobs)) if keeps_checks else ():
        check.stage = "closed"
    request.stage, request.stop = "given_up", reason
    request.outcome, request.ended_at = outcome, context.clock()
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
