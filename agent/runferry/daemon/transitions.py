"""The changes of state that more than one loop makes. Each is stored, logged and put on the timeline once."""

from runferry.daemon.parts import Parts
from runferry.model.outcome import Outcome
from runferry.model.state import Job, Request


def stop_request(parts: Parts, request: Request, reason: str) -> None:
    if request.stop is None and request.outcome is None:
        request.stop, request.stopped_at = reason, parts.clock()
        parts.record.changed(request)
        parts.log(request).info("request.cancelling", reason=reason)


def stop_job(parts: Parts, job: Job, outcome: Outcome) -> None:
    """A job that the cluster may have is done only when the cluster confirms it."""
    if job.phase == "waiting":
        finish_job(parts, job, outcome)
    elif job.stop is None and job.phase != "done":
        job.stop = outcome
        parts.record.changed(job, f"Cancelling: {outcome.reason}")
        parts.log(job).info("job.cancelling", reason=outcome.reason)


def end_attempt(parts: Parts, job: Job, outcome: Outcome, ended_at: float | None = None) -> None:
    attempt = job.attempts[-1]
    attempt.outcome, attempt.ended_at = outcome, ended_at or parts.clock()
    attempt.state = outcome.state or attempt.state
    job.phase, job.waiting_for = "ending", ""
    parts.record.changed(job, f"Attempt {len(job.attempts)} ended: {outcome.reason or outcome.conclusion}")
    parts.log(job).info("job.ended", state=attempt.state, exitcode=outcome.exitcode)
    parts.targets[job.target].read_logs_now.set()


def finish_job(parts: Parts, job: Job, outcome: Outcome) -> None:
    job.phase, job.waiting_for, job.outcome, job.ended_at = "done", "", outcome, parts.clock()
    parts.status.finished[job.target, outcome.conclusion, outcome.cause or ""] += 1
    parts.record.changed(job, f"Finished: {outcome.conclusion}")
    parts.log(job).info(
        "job.finished", conclusion=outcome.conclusion, cause=outcome.cause, reason=outcome.reason
    )


def explain_wait(parts: Parts, job: Job, reason: str) -> None:
    if job.waiting_for != reason:
        job.waiting_for = reason
        parts.record.changed(job, reason and f"Waiting: {reason}")
