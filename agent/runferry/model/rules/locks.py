"""Which job gets a `lock` next. Pure decisions.

A job holds its lock from the moment that it may be submitted until it is done, so also between two attempts,
unless it waits there for a reset of its workspace.
A lost job may still be running, and holds it until it is released. All that follows from the record. A job asks
for its lock only when nothing else holds it back, so a holder never waits for a job that waits for the lock.
"""

from collections.abc import Iterable, Iterator

from runferry.model.data.state import Attempt, Job, Request


def hand_out(
    wanting: Iterable[tuple[Request, Job]], open_requests: Iterable[Request]
) -> Iterator[tuple[Job, str | None]]:
    """For each job that wants its lock: why it must wait, or None if it gets it. The oldest request is first."""
    holders = {
        _identity(request, job): request
        for request in open_requests
        for job in request.jobs
        if job.spec.lock
        and (job.stage not in ("blocked", "done") or any(map(is_lost, job.unreleased_attempts)))
    }
    for request, job in sorted(wanting, key=lambda pair: _posted(pair[0])):
        lock = _identity(request, job)
        if holder := holders.get(lock):
            whose = "this request" if holder is request else f"request {holder.id}"
            yield job, f"The lock {job.spec.lock} is held by a job of {whose}"
        else:
            holders[lock] = request
            yield job, None


def is_lost(attempt: Attempt) -> bool:
    return attempt.role == "chosen" and attempt.outcome is not None and attempt.outcome.cause == "lost"


def _identity(request: Request, job: Job) -> tuple[int, str, str | None]:
    """What tells locks apart.

    The trust scope is a part, so that a stranger's job cannot hold up the repository's own.
    """
    return request.origin.repository.id, request.origin.trust_scope, job.spec.lock


def _posted(request: Request) -> tuple[float, int]:
    """A sort key for the order in which GitHub got requests. Those that arrive together are admitted in any order."""
    deployment = request.intent.deployment
    return (deployment.created_at, deployment.id) if deployment else (request.intent.admitted_at, 0)
