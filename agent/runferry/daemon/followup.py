"""The loop for what follows a verdict: publishing, promotion, the failure issue and bisection.

Each pending followup has a task of its own, so that a slow registry or a long bisection stalls no other.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

from runferry.backoff import Backoff, retry
from runferry.daemon.core import loops
from runferry.daemon.core.context import DaemonContext
from runferry.errors import InputError, describe_error
from runferry.event_loop import KeyedTasks
from runferry.followup.bisect.reruns import stop_child
from runferry.followup.bisect.run import bisect
from runferry.followup.conditions import due_followups, is_cancelled, why_skipped
from runferry.followup.context import Context, Ending
from runferry.followup.issue.update import keep_issue
from runferry.followup.promotion import promote
from runferry.followup.publish import publish
from runferry.followup.shared_name import SHARED_NAME, await_other_holders
from runferry.github.transport import RejectedError
from runferry.model.config.sections import Config
from runferry.model.data.origin import Origin
from runferry.model.data.outcome import Outcome
from runferry.model.data.state import Followup, Job, Request
from runferry.model.data.submission import Submission
from runferry.model.rules.progress import has_succeeded
from runferry.store.record import Record
from runferry.trust.planning import plan_checked
from runferry.trust.secrets import SecretSource

QUICK_TRIES = 8  # about two minutes of pauses
PATIENT_TRIES = 300  # about a day
LONGEST_PAUSE_SECONDS = 300
HOLDS_SECONDS = 5  # how often a bisection looks whether the daemon takes work again
FINAL_STATUSES = (HTTPStatus.FORBIDDEN, HTTPStatus.GONE, HTTPStatus.UNPROCESSABLE_ENTITY)


@dataclass(frozen=True)
class FollowupKind:
    """What one kind of followup does, how often it is tried, and whether its failure fails the request."""

    work: Callable[[Context, Request, Followup], Awaitable[Ending]]
    holding_tries: int  # the verdict waits for this many
    tries: int
    minutes: float | None = None
    fails_request: bool = False
    is_needed: bool = False  # a cancel fails it, since the request may not pass without it


KINDS = {
    "publish": FollowupKind(publish, QUICK_TRIES, QUICK_TRIES, minutes=30, fails_request=True),
    "promote": FollowupKind(promote, QUICK_TRIES, QUICK_TRIES, minutes=5, fails_request=True),
    "issue": FollowupKind(keep_issue, 4, PATIENT_TRIES),
    "bisect": FollowupKind(bisect, 0, PATIENT_TRIES),
    SHARED_NAME: FollowupKind(
        await_other_holders, PATIENT_TRIES, PATIENT_TRIES, fails_request=True, is_needed=True
    ),
}


def holds_verdict(request: Request) -> bool:
    """Whether the summary check should stay open, so that it can show how a followup went."""
    held = (_failures(followup) < KINDS[name].holding_tries for name, followup in _pending(request).items())
    return bool(due_followups(request)) or any(held)


def has_followups_left(request: Request) -> bool:
    return bool(due_followups(request) or _pending(request))


def cancel_followups(record: Record, request: Request, reason: str) -> None:
    """For a request that has its verdict: end what still follows it, a bisection's reruns too."""
    if request.outcome and not request.stop and has_followups_left(request):
        request.stop = reason
        record.changed(request)


async def run(context: DaemonContext) -> None:
    async with asyncio.TaskGroup() as group:
        loop = FollowupLoop(context, group)
        await loops.repeat(context, "followup", loop.run_once, wake=loop.changes.wake)


class FollowupLoop:
    """Adds the followups that each verdict calls for, and runs each of them until it ends."""

    def __init__(self, context: DaemonContext, group: asyncio.TaskGroup) -> None:
        self.changes = context.record.follow()
        self._context = context
        self._tasks = KeyedTasks[tuple[str, str]](group)
        plan, holds = partial(_plan_rerun, context.config), context.admission_blockers
        self._followup_context = Context(
            context.config, context.clock, context.record, context.spool, context.api, plan, holds
        )

    async def run_once(self) -> float | None:
        for request in self.changes.take_requests():
            if request.outcome:
                self._add_followups(request)
                self._tend_followups(request)
        self._followup_context.notice_change()
        return HOLDS_SECONDS if self._tasks.running else None

    def _add_followups(self, request: Request) -> None:
        passed = has_succeeded(request)
        for name, when in due_followups(request).items():
            request.followups[name] = Followup(memo={"passed": passed})
            self._context.record.changed(request)
            if reason := why_skipped(request, name, when):
                self._end(request, name, Ending("skipped", reason))

    def _tend_followups(self, request: Request) -> None:
        for name in _pending(request):
            if is_cancelled(request):
                self._tasks.cancel((request.id, name))
                reason = f"Cancelled: {request.stop}"
                self._end(request, name, Ending("failed" if KINDS[name].is_needed else "skipped", reason))
            else:
                self._tasks.start((request.id, name), partial(self._carry_out, request, name))

    async def _carry_out(self, request: Request, name: str) -> None:
        kind, followup = KINDS[name], request.followups[name]
        record, request_log = self._context.record, self._context.log(request)

        async def work() -> Ending:
            await record.commit()  # the verdict is on disk before anything acts on it
            return await kind.work(self._followup_context, request, followup)

        def note(error: Exception, _: Backoff) -> None:
            # The count is stored, so that it survives a restart.
            failures = followup.memo["failures"] = _failures(followup) + 1
            is_final = isinstance(error, RejectedError) and error.status in FINAL_STATUSES
            if is_final or failures >= kind.tries:
                raise error
            if failures == 1:
                request_log.warning("step.delayed", step=name, error=str(error))
            followup.summary = f"Trying again: {error}"
            record.changed(request)

        longest = LONGEST_PAUSE_SECONDS
        backoff = Backoff(longest, longest, longest, failures=_failures(followup) + 1)
        try:
            async with asyncio.timeout(kind.minutes and kind.minutes * 60):
                ending = await retry(work, note, backoff)
        except TimeoutError:
            ending = Ending("failed", f"Not finished after {kind.minutes} minutes")
        except Exception as error:
            ending = Ending("failed", describe_error(error, name, request_log))
        self._end(request, name, ending)

    def _end(self, request: Request, name: str, ending: Ending) -> None:
        followup = request.followups[name]
        followup.status, followup.summary, followup.url = ending.status, ending.summary, ending.url
        stop_child(self._followup_context, followup, f"Its bisection has ended: {ending.summary}")
        if ending.status == "failed" and KINDS[name].fails_request and has_succeeded(request):
            reason = f"The jobs passed, but {name} failed: {ending.summary}"
            request.outcome = Outcome(conclusion="failure", cause="cluster", reason=reason)
        self._context.record.changed(request)
        self._context.log(request).info("step.ended", step=name, status=ending.status, summary=ending.summary)


def _pending(request: Request) -> dict[str, Followup]:
    return {
        name: followup
        for name, followup in request.followups.items()
        if name in KINDS and followup.status == "pending"
    }


def _failures(followup: Followup) -> int:
    failures = followup.memo.get("failures")
    return failures if isinstance(failures, int) else 0


def _plan_rerun(
    config: Config,
    submission: Submission,
    origin: Origin,
    overrides: Mapping[str, str],
    vouched: Collection[str],
) -> list[Job]:
    """Plan a bisection's rerun. It gets only the operator's secrets, since those of a workflow are for its own run."""
    jobs = plan_checked(config, submission, origin, overrides, vouched).jobs
    secrets = SecretSource(config, submission, origin)
    try:
        for job in jobs:
            secrets.values(job.spec)
            secrets.logins(job.spec, job.demand.images)
    except InputError as error:
        raise InputError(f"A rerun gets only the operator's secrets ({error})") from None
    return jobs
