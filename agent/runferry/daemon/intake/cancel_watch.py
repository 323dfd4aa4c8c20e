"""Notices that nobody wants a request any more: it was withdrawn, or what it was for has ended.

That is its CI job, its pull request or its merge group. Only a clear answer cancels. A failed lookup never does.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any
from urllib.parse import quote

from runferry.backoff import Backoff
from runferry.daemon.core.context import DaemonContext
from runferry.daemon.core.loops import repeat
from runferry.daemon.core.transitions import stop_request
from runferry.daemon.followup import cancel_followups, has_followups_left
from runferry.errors import UnavailableError
from runferry.event_loop import loop_time
from runferry.github import queue
from runferry.github.budget import Priority
from runferry.github.transport import RejectedError
from runferry.model.data.origin import ACTIONS_BOT
from runferry.model.data.state import Request
from runferry.model.data.submission import runner_limit_hint

# At most 240 of GitHub's 900 points a minute. With many requests, each is asked about less often.
SPACING_SECONDS = 0.25


@dataclass
class CancelProbe:
    """One address on GitHub that is read every `seconds`, and whose answer can be a reason to cancel the request."""

    request: Request
    path: str
    seconds: float
    reason: Callable[[Any], str | None]
    due: float = 0  # event loop time
    etag: str | None = None
    backoff: Backoff = field(default_factory=Backoff.for_github)


def _withdrawal(statuses: Any) -> str | None:
    who = queue.withdrawn_by(statuses)
    return who and ("Cancelled by its workflow" if who == ACTIONS_BOT else f"Cancelled by {who}")


def _ended(what: str) -> Callable[[Any], str | None]:
    return lambda run: f"Its {what} ended ({run['conclusion']})" if run["status"] == "completed" else None


def _closed(pull: Any) -> str | None:
    return f"Pull request {pull['number']} was closed" if pull["state"] == "closed" else None


def _closed_or_pushed(approved_sha: str) -> Callable[[Any], str | None]:
    pushed = "A new commit was pushed to the pull request, and needs a new approval"
    return lambda pull: _closed(pull) or (pushed if pull["head"]["sha"] != approved_sha else None)


def _dissolved(ref: str) -> Callable[[Any], str | None]:
    """A merge queue that drops an entry deletes its branch, and cancels no workflow run."""
    reason = "Its merge group has left the merge queue"
    return lambda matching: None if any(each["ref"] == ref for each in matching) else reason


def probes_of(request: Request) -> Iterator[CancelProbe]:
    origin, deployment = request.origin, request.intent.deployment
    if deployment is None:
        return
    # Admission has just read the statuses, and the acceptance is about to change them.
    yield CancelProbe(request, queue.statuses_path(deployment.id), 2, _withdrawal, due=loop_time() + 1)
    if origin.approval:
        yield CancelProbe(request, f"/pulls/{origin.pull_request}", 4, _closed_or_pushed(origin.head_sha))
    if origin.event == "merge_group":
        # Unlike the 404 of a single ref, this answer cannot mean that access is missing.
        path = f"/git/matching-refs/{quote(origin.ref.removeprefix('refs/'))}"
        yield CancelProbe(request, path, 10, _dissolved(origin.ref))
    if request.intent.submission.detach:
        if origin.pull_request and not origin.approval:
            yield CancelProbe(request, f"/pulls/{origin.pull_request}", 10, _closed)
    elif origin.workflow_job_id:
        yield CancelProbe(request, f"/actions/jobs/{origin.workflow_job_id}", 4, _ended("workflow job"))
    elif origin.run_id:
        yield CancelProbe(
            request, f"/actions/runs/{origin.run_id}/attempts/{origin.run_attempt}", 4, _ended("workflow run")
        )


class Watcher:
    """The loop that reads the probes of all open requests, one at a time, the most overdue first."""

    def __init__(self, context: DaemonContext) -> None:
        self._context = context
        self._probes: dict[str, list[CancelProbe]] = {}
        self._not_before = 0.0  # event loop time
        self._wake = context.record.wake_on_change()

    def hurry(self, deployment_id: int) -> None:
        """Read this deployment's statuses next."""
        for probes in self._probes.values():
            if probes and probes[0].path == queue.statuses_path(deployment_id):
                probes[0].due = -math.inf
                self._wake.set()

    async def run(self) -> None:
        await repeat(self._context, "watch", self._run_once, self._wake, spacing=SPACING_SECONDS)

    async def _run_once(self) -> float | None:
        if (seconds := self._not_before - loop_time()) > 0:
            return seconds
        self._probes = {
            request.id: self._probes.get(request.id) or list(probes_of(request))
            for request in self._context.record.requests.values()
            if not request.stop and (not request.outcome or has_followups_left(request))
        }
        for probes in self._probes.values():
            if probes and probes[0].request.outcome:
                del probes[1:]  # after the verdict, only a withdrawal ends a bisection
        probe = min(chain(*self._probes.values()), key=lambda each: each.due, default=None)
        now = loop_time()
        if probe is None or probe.due > now:
            return probe.due - now if probe else None
        probe.due = now + probe.seconds
        budget = self._context.api.budget_of(probe.request.origin.repository)
        self._not_before = now + budget.watch_seconds(now)
        await self._read(probe)
        return 0

    async def _read(self, probe: CancelProbe) -> None:
        context, request = self._context, probe.request
        try:
            response = await context.api.read(
                request.origin.repository, probe.path, None, probe.etag, Priority.POLL
            )
        except RejectedError as error:  # unlike a 304 it costs quota, which the queue poll needs too
            probe.backoff.failed(error)
            probe.due = max(probe.due, probe.backoff.not_before)
            if probe.backoff.is_newly_persistent:
                context.log(request).warning("watch.rejected", path=probe.path, error=str(error))
            return
        except UnavailableError:  # an outage or a rate limit, each of which is logged as such
            return
        probe.backoff.worked()
        if response.status == 200:
            probe.etag = response.headers.get("etag")
            if reason := probe.reason(response.json()):
                is_awaited = request.origin.run_id and not request.intent.submission.detach
                waited = context.clock() - request.intent.admitted_at if is_awaited else 0
                stop_request(context, request, reason + runner_limit_hint(waited))
                if probe.reason is _withdrawal:
                    cancel_followups(context.record, request, reason)
