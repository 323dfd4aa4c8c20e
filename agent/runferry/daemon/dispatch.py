"""Moves requests on: cancels, skips, lets jobs through when their needs are met, and gives the verdict."""

from runferry.daemon.looping import repeat
from runferry.daemon.parts import Parts
from runferry.daemon.transitions import explain_wait, finish_job, make_ready, stop_job
from runferry.model import carrying, progress
from runferry.model.outcome import Outcome
from runferry.model.state import Request

SPACING_SECONDS = 0.02


async def run(parts: Parts) -> None:
    changes = parts.record.follow()

    async def step() -> None:
        for request in changes.take_requests():  # a change made here brings it up again, until nothing moves
            _advance(parts, request)
        await parts.record.commit()

    await repeat(parts, "dispatch", step, changes.wake, spacing=SPACING_SECONDS)


def _advance(parts: Parts, request: Request) -> None:
    if request.outcome:
        return
    _drop_jobs_without_target(parts, request)
    for job, outcome in list(progress.stops(request)):
        stop_job(parts, job, outcome)
    earlier = carrying.awaited_request(request, parts.record.requests)
    for job, gate in list(progress.gates(request)):
        if isinstance(gate, Outcome):
            finish_job(parts, job, gate)
        elif gate:
            explain_wait(parts, job, gate)
        elif earlier and job.spec.shared_from:
            explain_wait(parts, job, f"Jobs of request {earlier.id} may still write to RUNFERRY_SHARED")
        else:
            make_ready(parts, job, progress.choose_target(job))
    if verdict := progress.request_verdict(request):
        request.outcome, request.ended_at = verdict, parts.clock()
        parts.record.changed(request)
        parts.log(request).info("request.finished", conclusion=verdict.conclusion, reason=verdict.reason)
        for waiting in [each for each in parts.record.requests.values() if request.id in each.inherits_from]:
            parts.record.changed(waiting)


def _drop_jobs_without_target(parts: Parts, request: Request) -> None:
    for job in request.jobs:
        if job.phase != "done" and job.target not in parts.targets:
            reason = f"Its target {job.target} was removed from the daemon's config"
            for attempt in job.attempts:
                attempt.released = True  # to the sweep, should the target come back
            finish_job(parts, job, Outcome(conclusion="failure", cause="lost", reason=reason))
