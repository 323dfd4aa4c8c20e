"""Moves requests on: cancels, skips, lets jobs through once their needs and locks allow, and gives the verdict.

It also requests shared allocations. To the loops of a target, those and their steps are jobs like any other.
"""

from runferry.daemon.core.context import DaemonContext
from runferry.daemon.core.loops import repeat
from runferry.daemon.core.transitions import (
    abandon_job,
    explain_wait,
    finish_job,
    give_up_retry,
    make_ready,
    request_allocation,
    stop_job,
)
from runferry.model.data.outcome import Outcome
from runferry.model.data.state import Job, Request
from runferry.model.rules import allocations, locks, passes, progress, resets, retries
from runferry.model.rules.needs import Needs

SPACING_SECONDS = 0.02


async def run(context: DaemonContext) -> None:
    changes = context.record.follow()
    wanting_locks: dict[str, list[Job]] = {}  # by request id

    async def run_once() -> None:
        for request in changes.take_requests():  # a change made here brings it up again, until nothing moves
            wanting_locks.pop(request.id, None)
            if jobs := _advance(context, request):
                wanting_locks[request.id] = jobs
        for closed in [each for each in wanting_locks if each not in context.record.requests]:
            del wanting_locks[closed]
        if wanting_locks:
            _hand_out_locks(context, wanting_locks)
        await context.record.commit()

    await repeat(context, "dispatch", run_once, changes.wake, spacing=SPACING_SECONDS)


def _advance(context: DaemonContext, request: Request) -> list[Job]:
    """Stop, skip or release the request's jobs and give its verdict. Returns the jobs that wait only for a lock."""
    if request.outcome:
        return []
    _drop_jobs_without_target(context, request)
    for job, outcome in list(progress.stops(request)):
        stop_job(context, job, outcome)
    wanting_lock = _release_blocked(context, request)
    for name, steps in allocations.steps_by_allocation(request).items():
        _request_or_give_back(context, request, name, steps)
    if verdict := progress.request_verdict(request):
        _give_verdict(context, request, verdict)
    return wanting_lock


def _release_blocked(context: DaemonContext, request: Request) -> list[Job]:
    wanting_lock = []
    earlier = passes.awaited_request(request, context.record.requests)
    needs = Needs(request.jobs)
    actions = list(progress.next_actions(request))
    starting = {job.id for job, action in actions if isinstance(action, progress.Start)}
    for job, action in actions:
        if isinstance(action, progress.Skip):
            finish_job(context, job, Outcome(conclusion="skipped", reason=action.reason))
        elif isinstance(action, progress.Wait):
            explain_wait(context, job, action.reason)
        elif job.spec.awaited:
            continue  # until daemon/scheduling/outputs.py has put in the outputs of its needs
        elif job.spec.continues and not job.workspace_at:
            _continue_workspace(context, needs, job)
        elif earlier and (job.spec.shared_from or job.spec.continues):
            explain_wait(context, job, f"Jobs of request {earlier.id} may still write to its folders")
        elif job.awaits_reset and not job.found_attempts:
            _prepare_retry(context, needs, job, starting)
        elif job.spec.lock:
            wanting_lock.append(job)
        else:
            make_ready(context, job)
    return wanting_lock


def _continue_workspace(context: DaemonContext, needs: Needs, job: Job) -> None:
    """Point a job at the folder of the one that it continues, which has ended."""
    giver = needs.continued(job)
    assert giver
    if giver.findings.workspace:
        job.continue_in(giver.target, giver.findings.workspace)
        context.record.changed(job)
    else:
        why = giver.findings.why_no_workspace or giver.findings.handover_problem or "it did not run"
        reason = f"It cannot continue in the workspace of {giver.spec.name}: {why}"
        finish_job(context, job, Outcome(conclusion="failure", cause="job", reason=reason))


def _prepare_retry(context: DaemonContext, needs: Needs, job: Job, starting: set[str]) -> None:
    """Once the folder is idle, have the next job that enters it remove what the failed try left."""
    failed = job.attempts[-1]
    match resets.decide(needs, job, starting):
        case resets.FolderInUse():
            explain_wait(context, job, "Its workspace is reset for another try once no job works there")
        case resets.NothingToRemove():
            job.awaits_reset = False
            context.record.changed(job)
        case resets.Reset(jobs, kept_mark):
            for each in jobs:
                # A job that continues a different one keeps waiting, since it needs a reset to that one's files.
                each.awaits_reset &= each.spec.continues != job.spec.continues
                each.start_after_reset(kept_mark, failed.mark)
                context.record.changed(each)
        case resets.WouldLoseFiles(other) if failed.outcome and failed.stage == "released":
            why = f"a reset of its workspace would remove the files of {other.spec.name}"
            give_up_retry(context, job, retries.not_retried(failed.outcome, why))


def _give_verdict(context: DaemonContext, request: Request, verdict: Outcome) -> None:
    request.outcome, request.ended_at = verdict, context.clock()
    context.record.changed(request)
    context.log(request).info("request.finished", conclusion=verdict.conclusion, reason=verdict.reason)
    for waiting in [each for each in context.record.requests.values() if request.id in each.inherits_from]:
        context.record.changed(waiting)


def _hand_out_locks(context: DaemonContext, wanting: dict[str, list[Job]]) -> None:
    requests = context.record.requests
    pairs = [(requests[request_id], job) for request_id, jobs in wanting.items() for job in jobs]
    for job, reason in locks.hand_out(pairs, requests.values()):
        if reason:
            explain_wait(context, job, reason)
        else:
            make_ready(context, job)


def _drop_jobs_without_target(context: DaemonContext, request: Request) -> None:
    for job in request.jobs_and_allocations:
        if job.phase != "done" and job.target not in context.targets:
            reason = f"Its target {job.target} was removed from the daemon's config"
            abandon_job(context, job, Outcome(conclusion="failure", cause="lost", reason=reason))


def _request_or_give_back(context: DaemonContext, request: Request, name: str, steps: list[Job]) -> None:
    """Request a shared allocation when its first step is ready, and give it back when none can use it."""

    def waits_for_lock(job: Job) -> bool:
        return any(reason for _, reason in locks.hand_out([(request, job)], context.record.requests.values()))

    requested = allocations.requested(request, name)
    ready = [job for job in steps if job.stage == "ready" and not job.found_attempts]
    target = context.targets.get(steps[0].target)
    if target is None or (requested and not target.is_surveyed and not request.stop):
        return
    if requested and (current := requested[-1]).phase != "done":
        if current.phase != "ending" and not allocations.is_needed(request, current, steps, waits_for_lock):
            stop_job(context, current, allocations.GIVEN_BACK)
        elif current.phase == "waiting" and current.waiting_for:
            for job in ready:
                explain_wait(context, job, f"Allocation {name}: {current.waiting_for}")
    elif requested and any(each.is_on_cluster for each in allocations.attempts_in(requested[-1], steps)):
        return  # how its steps end decides what comes next
    elif outcome := allocations.outcome_without_retry(requested, steps):
        for job in ready:
            finish_job(context, job, outcome)
    elif ready and not request.stop:
        request_allocation(context, request, ready[0])
