"""Asks GitHub whether a request is still this daemon's to run. It asks in two cases.

A request is `accepted` before it is `owned`, because a second daemon may have accepted it too: GitHub
has no lock. The daemon whose status came first keeps it, and the other gives it up before any job starts.

After a start or a long pause, every open request is rechecked, since the record may be a restored backup.
The record is always written before GitHub is. So if GitHub knows more than the record, the record is an old
copy, and GitHub's results stand.
"""

import asyncio
from functools import partial
from typing import Any

from runferry.backoff import Backoff, retry
from runferry.daemon.core import transitions
from runferry.daemon.core.context import DaemonContext, Status
from runferry.daemon.core.loops import repeat
from runferry.errors import UnavailableError, describe_error
from runferry.event_loop import KeyedTasks, loop_time
from runferry.github import checks, queue
from runferry.github.budget import Priority
from runferry.model.data.origin import Repository
from runferry.model.data.outcome import Outcome
from runferry.model.data.state import Check, Job, Request
from runferry.model.protocol.reply import DUPLICATE, Reply, decode_reply
from runferry.model.protocol.texts import DaemonName

AT_ONCE = 4
TICK_SECONDS = 10
PAUSE_SECONDS = 60  # a process that was stopped for this long may have been replaced meanwhile
SUBMIT_PATIENCE_SECONDS = 30  # after a restart, jobs wait no longer for a GitHub that does not answer
HEAD_START_SECONDS = 15
RESTORED = "This result is GitHub's, since the daemon's record was restored from before it"


class Ownership:
    """The loop that reads the statuses of newly accepted requests, and of all open ones after a start or pause."""

    def __init__(self, context: DaemonContext, tasks: asyncio.TaskGroup) -> None:
        self._context = context
        self._tasks = KeyedTasks[str](tasks)
        self._changes = context.record.follow()
        self._slots = asyncio.Semaphore(AT_ONCE)
        self._recheck_all_against_github()

    def may_write(self, request: Request) -> bool:
        """Whether the request's checks and statuses may be written.

        After a start or pause, it waits until it has been compared with GitHub, or until asking has failed for good.
        """
        is_awake = loop_time() - self._ticked_at < PAUSE_SECONDS
        return is_awake and request.id not in self._unchecked and request.stage != "given_up"

    def may_submit(self, request: Request) -> bool:
        """Whether the request's jobs may be submitted. Unlike writes, they wait for GitHub only for a while."""
        waited = loop_time() - self._recheck_began_at
        return self.may_write(request) or (request.id in self._unchecked and waited > SUBMIT_PATIENCE_SECONDS)

    async def run(self) -> None:
        await repeat(self._context, "ownership", self._run_once, self._changes.wake)

    def _recheck_all_against_github(self) -> None:
        """Have every open request compared with GitHub, as after a start."""
        requests = self._context.record.requests
        self._unchecked = {each.id for each in requests.values() if each.intent.deployment}
        self._recheck_began_at = self._ticked_at = loop_time()
        self._changes.requests.update(requests)

    async def _run_once(self) -> float:
        if loop_time() - self._ticked_at >= PAUSE_SECONDS:
            self._recheck_all_against_github()
        self._ticked_at = loop_time()
        for request in self._changes.take_requests():
            if request.stage == "accepted" or request.id in self._unchecked:
                self._tasks.start(request.id, partial(self._settle, request))
        return TICK_SECONDS

    async def _settle(self, request: Request) -> None:
        request_log = self._context.log(request)

        def note(error: Exception, backoff: Backoff) -> None:
            if backoff.is_newly_persistent and not self._context.api.outage.error:
                request_log.warning("status.delayed", error=str(error))

        try:
            await retry(partial(self._ask, request), note, Backoff.for_github(), slots=self._slots)
        except Exception as error:  # asking has failed for good, so the request goes on
            describe_error(error, "ownership", request_log)
        self._unchecked.discard(request.id)
        if request.stage == "accepted":
            request.stage = "owned"
        self._context.record.changed(request)

    async def _ask(self, request: Request) -> None:
        """Give the request up if another daemon accepted it first.

        Otherwise, after a start or pause, compare it with GitHub.
        """
        context, deployment, repository = self._context, request.intent.deployment, request.origin.repository
        assert deployment
        path = queue.statuses_path(deployment.id)
        statuses = await context.api.read(repository, path, {"per_page": 100}, None, Priority.VERDICT)
        answers = queue.answers_by(await context.api.login(), statuses.json())
        if not answers:
            if request.stage == "accepted":
                raise UnavailableError("GitHub does not list the request's acceptance yet")
            return
        first, name = answers[0], DaemonName.in_status(answers[0]["description"])
        if name and name.record_created_ms != context.name.record_created_ms:
            note_other_daemon(context.status, repository, name)
            transitions.give_up_request(context, request, f"Daemon {name} answered first")
        elif not name and first["log_url"] != request.check.url:  # refusals and verdicts name no daemon
            transitions.give_up_request(context, request, "Another daemon answered first")
        elif request.id in self._unchecked:
            await self._compare(request, first, answers[-1]["state"])

    async def _compare(self, request: Request, acceptance: dict[str, Any], state: str) -> None:
        """Take over from GitHub whatever the record lacks."""
        context, deployment, repository = self._context, request.intent.deployment, request.origin.repository
        assert deployment
        # With `error`, a daemon has reported the request as lost. That stands even against a stored outcome.
        if state == "error" or (state != "in_progress" and not request.outcome):
            transitions.give_up_request(context, request, "GitHub already has its verdict", keeps_checks=True)
        elif not request.outcome:
            check = await context.api.get(repository, checks.linked_path(acceptance))
            if check["status"] == "completed":
                state = "success" if check["conclusion"] == "success" else "failure"
                await queue.post_status(
                    context.api, repository, deployment.id, state, RESTORED, check["html_url"]
                )
                await self._compare(request, acceptance, state)  # which now gives the request up
            else:
                await _adopt_checks(context, request)
                if reply := decode_reply(check["output"]["text"]):
                    _take_results(context, request, reply)


async def _adopt_checks(context: DaemonContext, request: Request) -> None:
    """Learn of the checks that GitHub has and the record lacks, so that none is created twice."""
    rows: dict[str, Request | Job] = {request.id: request}
    rows |= {f"{request.id}/{job.id}": job for job in request.jobs}
    if any(row.check.stage == "absent" for row in rows.values()):
        for each in await checks.list_checks(context.api, request.origin.repository, request.origin.head_sha):
            row = rows.get(each["external_id"])
            if row and row.check.stage == "absent" and not each["name"].startswith(DUPLICATE):
                row.check = Check(stage="open", id=each["id"], node_id=each["node_id"], url=each["html_url"])
                context.record.changed(row)


def _take_results(context: DaemonContext, request: Request, reply: Reply) -> None:
    """End the jobs that GitHub's reply shows as done and the record does not, with the results in the reply."""
    shown = {job.slug: job for job in reply.jobs}
    ahead = []
    for job in request.jobs:
        if job.phase != "done" and (report := shown.get(job.spec.slug)):
            is_submitted = report.phase in ("queued", "running", "ending")
            if report.done or (is_submitted and report.attempts > len(job.attempts)):
                ahead.append((job, report))
    if ahead:
        transitions.note_restore(context, request, len(ahead))
    for job, report in ahead:
        if report.done:
            outcome = Outcome.model_validate(report.model_dump(include=set(Outcome.model_fields)))
            job.findings = job.findings.model_copy(update={"notes": (RESTORED,)})
            transitions.abandon_job(context, job, outcome)


def note_other_daemon(status: Status, repository: Repository, other: DaemonName) -> None:
    """A daemon that sees another take a request stands back, so that the two stop competing."""
    status.other_daemons[repository.name] = other
    outage = status.outage("daemon", repository=repository.name)
    outage.failed(f"Daemon {other} serves this queue too, so this one stands back")


def head_start_seconds(context: DaemonContext, repository: Repository) -> float:
    """How long this daemon leaves each new request to another one. If both wait, the older one waits less."""
    if (other := context.status.other_daemons.get(repository.name)) is None:
        return 0
    return HEAD_START_SECONDS * (1 if other.record_created_ms > context.name.record_created_ms else 2)


def forget_other_daemon(status: Status, repository: Repository) -> None:
    """Stop waiting for the other daemon. It has left a request unanswered, so it must be gone."""
    if status.other_daemons.pop(repository.name, None):
        status.outage("daemon", repository=repository.name).worked()
