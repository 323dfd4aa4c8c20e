"""Writes down what targets say of candidates: the attempts of a job with several targets that have no go-ahead.

A candidate has run nothing, so whatever happens to it, the job may queue again. See model/rules/overflow.py.
"""

from runferry.daemon.core import transitions
from runferry.daemon.core.context import DaemonContext
from runferry.model.data.outcome import Outcome
from runferry.model.data.state import Attempt, Job
from runferry.model.rules import overflow
from runferry.targets.interface import Accepted, Deferred, Observation, Refused, Untraceable


def explain_wait(context: DaemonContext, job: Job, target: str, reason: str) -> None:
    if job.phase == "waiting":
        job.choices[target].waiting_for = reason
        transitions.explain_wait(context, job, overflow.describe_wait(job))


def take_answer(
    context: DaemonContext,
    job: Job,
    candidate: Attempt,
    answer: Accepted | Refused | Deferred | Untraceable,
    pause_seconds: float,
) -> None:
    """Store the target's answer to a candidate's submit."""
    if isinstance(answer, Accepted):
        candidate.native_id, candidate.location, candidate.memo = (
            answer.native_id,
            answer.location,
            answer.memo,
        )
        context.log(job).info("job.offered", on=candidate.target, mark=candidate.mark)
        context.targets[candidate.target].poll_soon()
        context.targets[candidate.target].read_logs_now.set()
        reason = f"Queued as {answer.native_id}"
    else:
        job.candidates = [each for each in job.candidates if each is not candidate]
        choice, reason = job.choices[candidate.target], answer.reason
        choice.not_before = context.clock() + pause_seconds
        choice.refusal = reason if isinstance(answer, Refused) else None
    context.record.changed(job)
    explain_wait(context, job, candidate.target, reason)


def follow(
    context: DaemonContext, job: Job, candidate: Attempt, seen: Observation, outcome: Outcome | None
) -> None:
    """Store an observation. `outcome` is the observation's, masked."""
    if not overflow.is_candidate(job, candidate):  # it was chosen while this was being asked
        return
    if seen.memo is not None and seen.memo != candidate.memo:
        candidate.memo = seen.memo
        context.record.save(job)
    if outcome:
        _miss(context, job, candidate, outcome.reason or "It ended without a go-ahead")
    if seen.phase == "ended":
        candidate.outcome = outcome
        context.record.changed(job)
    elif candidate.withdrawn:
        return
    elif seen.phase == "running":
        transitions.choose_candidate(context, job, candidate)
    else:
        explain_wait(context, job, candidate.target, seen.waiting_for or f"Queued as {candidate.native_id}")


def lose(context: DaemonContext, job: Job, candidate: Attempt, reason: str) -> None:
    """Stop following a candidate whose state cannot be learned. If the target still has it, the sweep ends it."""
    _miss(context, job, candidate, reason)
    candidate.outcome = Outcome(conclusion="failure", cause="lost", reason=reason)
    context.record.changed(job)


def _miss(context: DaemonContext, job: Job, candidate: Attempt, reason: str) -> None:
    if not candidate.withdrawn:
        candidate.withdrawn = True
        choice = job.choices[candidate.target]
        choice.misses += 1
        choice.refusal = reason if choice.misses >= overflow.MAX_MISSES else None
        context.record.changed(job)
        explain_wait(context, job, candidate.target, reason)
