"""The daemon's side of GitHub's limits: it remembers them across restarts, reports them, and holds requests back.

A request needs three creations on GitHub: its summary check and two statuses. If GitHub counts those as new
content, a request is admitted only when all three fit into the hour. The others wait in line, and are told why.
"""

import asyncio
from collections import defaultdict

import structlog

from runferry.backoff import Backoff
from runferry.daemon.core.context import DaemonContext
from runferry.daemon.core.loops import repeat
from runferry.errors import UnavailableError
from runferry.event_loop import loop_time
from runferry.github import queue
from runferry.github.api import Api
from runferry.github.budget import CREATIONS_PER_HOUR, Budget, Cost, Priority
from runferry.github.transport import CONTENT_NOTICE, NOTICE_SECONDS, LimitedError
from runferry.model.data.state import Request

log = structlog.get_logger()

CREATIONS_KEY, ASSUMED_KEY = "creations", "content-limits"
REVIEW_SECONDS = 2
CLEAR_SECONDS = 60  # a limit is reported as over once it has been out of the way for this long
TELLING_SECONDS = 15  # closer to `accept_by` than this, the client could give up just as its jobs start
LONGEST_WAIT_SECONDS = 3600


class NoRoomError(LimitedError):
    """The request could not be answered on GitHub, so it is not admitted yet."""

    def __init__(self, request: Request) -> None:
        super().__init__(CONTENT_NOTICE)
        self.request = request


def require_room(context: DaemonContext, request: Request) -> None:
    if not _has_room(context, request):
        raise NoRoomError(request)


def _has_room(context: DaemonContext, request: Request) -> bool:
    api, now = context.api, loop_time()
    budget = api.budget_of(request.origin.repository)
    limit, others = budget.content["creations"], context.record.requests.values()
    if not limit.is_enforced(now):
        return True
    sharing = (each for each in others if api.budget_of(each.origin.repository) is budget)
    return sum(map(_creations_owed, (request, *sharing))) <= limit.room_this_hour(Priority.ADMISSION, now)


def _creations_owed(request: Request) -> int:
    if request.intent.deployment is None:
        return 0
    statuses = {"admitted": 2, "accepted": 1, "owned": 1}.get(request.stage, 0)
    return statuses + (request.check.id is None)


async def can_spare_last_status(api: Api, request: Request) -> bool:
    """Under the limit, a withdrawn request gets no status for its verdict, since `inactive` already ends it."""
    repository, deployment = request.origin.repository, request.intent.deployment
    is_limited = api.budget_of(repository).content["creations"].is_enforced(loop_time())
    if not (is_limited and deployment and request.stop and request.stage in ("accepted", "owned")):
        return False
    return bool(queue.withdrawn_by(await api.get(repository, queue.statuses_path(deployment.id))))


def store_creations(context: DaemonContext, request: Request, coming: int) -> None:
    """Keep the last hour's creations in the record, or a restart would spend the reserve for verdicts again.

    Those that are `coming` for this request's installation count too, since a crash may follow the call.
    """
    now = context.clock()
    offset = now - loop_time()
    creations = {
        str(installation): [
            (round(at + offset, 1), count)
            for at, count in list(budget.content["creations"].hour.spent)[-CREATIONS_PER_HOUR:]
        ]
        for installation, budget in context.api.budgets.items()
    }
    installation = context.api.installation_of(request.origin.repository)
    creations.setdefault(str(installation), []).append((round(now, 1), coming))
    context.record.set_value(CREATIONS_KEY, creations)


class RateLimits:
    """The line of requests that wait for room, and the loop that stores and reports each installation's limits."""

    def __init__(self, context: DaemonContext) -> None:
        self._context = context
        self._lines: defaultdict[int, list[Request]] = defaultdict(list)  # by installation, oldest first
        self._outage = context.status.outage("github-limit")
        self._last_limited: dict[int, float] = {}
        self._stored: dict[tuple[int, str], float] = {}  # each `enforced_until` that is in the record
        self._recall()

    async def run(self) -> None:
        await repeat(self._context, "limits", self._review)

    async def wait_for_room(self, request: Request) -> None:
        """Return when the request should be looked at again: it is first and fits, or its client has given up."""
        context, backoff = self._context, Backoff.for_github()
        line = self._lines[context.api.installation_of(request.origin.repository)]
        seconds_left = request.intent.submission.accept_by - context.clock()
        deadline = loop_time() + min(seconds_left, LONGEST_WAIT_SECONDS)
        line.append(request)
        try:
            while loop_time() < deadline - TELLING_SECONDS:
                if line[0] is request and _has_room(context, request):
                    return
                if backoff.is_due:
                    await self._post_notice(request, backoff)
                await asyncio.sleep(1)
        finally:
            line[:] = [each for each in line if each is not request]
        await asyncio.sleep(max(0, deadline - loop_time()) + TELLING_SECONDS)  # by then it is withdrawn

    async def _post_notice(self, request: Request, backoff: Backoff) -> None:
        """Tell the client why it waits, unless it can read that on an earlier request of its repository."""
        context, repository, deployment = self._context, request.origin.repository, request.intent.deployment
        key = f"limit-notice:{repository.id}"
        told_at = context.record.get_value(key) or 0
        if deployment is None or deployment.created_at - told_at <= NOTICE_SECONDS:
            return
        try:
            await queue.post_status(context.api, repository, deployment.id, "queued", CONTENT_NOTICE)
        except UnavailableError as error:
            backoff.failed(error)
            if backoff.is_newly_persistent:
                context.log(request).warning("status.rejected", state="queued", error=str(error))
        else:
            context.record.set_value(key, deployment.created_at)
            store_creations(context, request, coming=0)

    async def _review(self) -> float:
        now = loop_time()
        for installation, budget in self._context.api.budgets.items():
            self._remember(installation, budget, now)
            if obstacle := self._obstacle(installation, budget, now):
                self._last_limited[installation] = now
                self._outage.failed(
                    f"Installation {installation} is waiting for {obstacle}", str(installation)
                )
            elif now - self._last_limited.get(installation, now) >= CLEAR_SECONDS:
                self._outage.worked(str(installation))
        return REVIEW_SECONDS

    def _obstacle(self, installation: int, budget: Budget, now: float) -> str | None:
        """The limit that holds up polls, admissions or verdicts. Jobs' own checks give way as a matter of course."""
        if self._lines[installation]:
            return "GitHub's limit on new content, so new requests are not admitted yet"
        polling = budget.obstacle(Cost(), Priority.POLL, now)
        return polling or budget.obstacle(Cost("graphql", creations=1), Priority.VERDICT, now)

    def _remember(self, installation: int, budget: Budget, now: float) -> None:
        context = self._context
        for kind, limit in budget.content.items():
            stored = self._stored.get((installation, kind), now)
            if limit.is_enforced(now) and limit.enforced_until != stored:
                if stored <= now:
                    log.warning("github.content_limit", installation=installation, counts=kind)
                self._stored[installation, kind] = limit.enforced_until
                until = {f"{installation} {kind}": limit.enforced_until - now + context.clock()}
                context.record.set_value(ASSUMED_KEY, (context.record.get_value(ASSUMED_KEY) or {}) | until)

    def _recall(self) -> None:
        context, now = self._context, loop_time()
        for installation, creations in (context.record.get_value(CREATIONS_KEY) or {}).items():
            for at, count in creations:
                for limit in context.api.budgets[int(installation)].content.values():
                    limit.spend(count, now - max(0, context.clock() - at))
        for key, until in (context.record.get_value(ASSUMED_KEY) or {}).items():
            installation, kind = key.split()
            limit = context.api.budgets[int(installation)].content[kind]
            limit.enforced_until = self._stored[int(installation), kind] = now + until - context.clock()
