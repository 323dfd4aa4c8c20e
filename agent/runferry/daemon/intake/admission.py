"""Decides what becomes of one deployment.

It is passed over if the App has answered it or its client has withdrawn it. It is refused if
trust/admission.py finds a fault. It waits during a drain, a full disk, or another daemon's head start.
Otherwise it is added to the record. If GitHub or a target shows that it once ran, but the record lacks it,
it ends as lost and does not run again.

Every path can safely run again after a crash, since what was done shows in the record or on GitHub.
"""

import asyncio
import re
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import structlog

from runferry.daemon.coordination import ownership
from runferry.daemon.coordination.rate_limits import require_room
from runferry.daemon.core.context import DaemonContext
from runferry.daemon.core.transitions import stop_request
from runferry.daemon.report.refusals import remember_refusal
from runferry.daemon.reuse.finder import PassFinder
from runferry.errors import DiskError, InputError, UnavailableError
from runferry.followup.shared_name import find_namesakes, settle_name
from runferry.github import checks, queue
from runferry.github.api import parse_time
from runferry.github.budget import Priority
from runferry.github.transport import RejectedError
from runferry.model.data.listing import ListEntry, Unadmitted
from runferry.model.data.marks import job_id_of
from runferry.model.data.origin import Origin, Repository
from runferry.model.data.state import Request
from runferry.model.data.submission import DRAIN_NOTICE
from runferry.model.protocol.payload import read_payload
from runferry.model.protocol.texts import DaemonName
from runferry.model.rules.superseding import is_attempt_of_same, superseded
from runferry.results import markdown
from runferry.results.check_text import CheckOutput
from runferry.store import queries, rows
from runferry.store.control import DRAIN
from runferry.trust.admission import Admission
from runferry.trust.policy import Refusal

HISTORY_SECONDS = 14 * 24 * 3600  # GitHub itself gives up on a check this old
RECENT_SECONDS = 300  # a status as young as this shows that its daemon is alive
UNANSWERED_SECONDS = 3600  # nobody is waiting for the refusal of anything older
NO_ROOM = "The daemon's disk is full or its record is damaged, so it takes no new request"
WITHDRAWN = "Its client gave up before it was admitted"
LOST_STATE = (
    "The daemon lost its state folder while this request ran. Its jobs are being removed: run it again."
)


class PostedDeployment:
    """A deployment that the record lacks, and the answers that it can get if it is not admitted."""

    def __init__(self, context: DaemonContext, repository: Repository, fields: queue.Deployment) -> None:
        self.repository, self.fields = repository, fields
        self.id, self.created_at = fields["id"], parse_time(fields["created_at"])
        self.log = structlog.get_logger().bind(repository=repository.name, deployment=self.id)
        self._context, self._api = context, context.api

    @property
    def age_seconds(self) -> float:
        return self._context.clock() - self.created_at

    @property
    def why_held(self) -> str:
        """For the client. The hold's own text is not used, since it names paths of this host."""
        return DRAIN_NOTICE if DRAIN in self._context.admission_blockers else NO_ROOM

    async def statuses(self) -> Any:
        return await self._api.get(self.repository, queue.statuses_path(self.id), {"per_page": 100})

    async def say_held(self) -> None:
        with suppress(RejectedError):
            await self._post("queued", self.why_held, Priority.FAILURE)

    async def end_lost(self, request: Request | InputError, sha: str, request_id: str) -> None:
        output = CheckOutput("Lost: the daemon's state is gone", LOST_STATE)
        await checks.close_open_checks(self._api, self.repository, sha, request_id, "failure", output)
        await self._post("error", LOST_STATE, Priority.VERDICT)
        await self.keep_trace(request, "lost", LOST_STATE)
        self.log.warning("request.lost", request=request_id)

    async def refuse(self, refusal: InputError) -> None:
        if self.age_seconds > UNANSWERED_SECONDS:
            return
        reason, link = str(refusal), None
        origin = refusal.origin if isinstance(refusal, Refusal) else None
        if origin and isinstance(refusal, Refusal) and refusal.leaves_check:
            with suppress(RejectedError):
                link = await self._explain(origin, refusal)
        await self._post("error", reason, Priority.ADMISSION, link)
        entry = await self.keep_trace(refusal, "refused", reason)
        self.log.warning("request.refused", request=entry.id, reason=reason, **_who(origin))
        self._context.status.refused += 1

    async def keep_trace(self, request: Request | InputError, state: Unadmitted, reason: str) -> ListEntry:
        """Store what `list` and `status` show of a request that is not admitted."""
        request_id, name = await asyncio.to_thread(_claimed_id_and_file, self.fields)
        entry = ListEntry(
            id=request_id,
            deployment=self.id,
            at=self.created_at,
            repository=self.repository.name,
            name=request.intent.settings.name if isinstance(request, Request) else name,
            sha=self.fields.get("sha"),
            state=state,
            reason=reason[: rows.MAX_NOTE_LENGTH],
        )
        if isinstance(request, Request | Refusal) and request.origin:
            entry = entry.with_origin(request.origin)
        self._context.record.write([rows.insert_entry(entry)])
        with suppress(DiskError):  # it is stored once there is room
            await self._context.record.commit()
        return entry

    async def _post(self, state: str, description: str, priority: Priority, link: str | None = None) -> None:
        await queue.post_status(self._api, self.repository, self.id, state, description, link, priority)

    async def _explain(self, origin: Origin, refusal: Refusal) -> str:
        """Write the whole reason into a check, since a status holds only 140 characters.

        Returns the check's address.
        """
        api, external_id = self._api, f"deployment-{self.id}"
        name = markdown.one_line(f"{api.config.queue} (refused): {refusal.file}", 200)
        listed = await checks.list_checks(api, origin.repository, origin.head_sha, check_name=name)
        check = next((each for each in listed if each["external_id"] == external_id), None)
        if check is None:
            output = {
                "title": markdown.one_line(f"Refused: {refusal}", 200),
                "summary": markdown.block(str(refusal), 8000),
            }
            body = {"name": name, "head_sha": origin.head_sha, "external_id": external_id, "output": output}
            body |= {"status": "completed", "conclusion": "failure"}
            check = await api.write(origin.repository, "POST", "/check-runs", body, Priority.ADMISSION)
        remember_refusal(self._context.record, origin, refusal.file, self.id, check["id"])
        return str(check["html_url"])


class Admitter:
    """Decides on the deployments that intake finds, and adds the admitted requests to the record."""

    def __init__(self, context: DaemonContext, admission: Admission) -> None:
        self._context = context
        self._admission = admission
        self._deciding = asyncio.Lock()
        self._adding: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by request id

    async def handle(self, repository: Repository, deployment: queue.Deployment) -> None:
        """Decide on one deployment, unless it is old or in the record. Raises UnavailableError to be called again."""
        posted = PostedDeployment(self._context, repository, deployment)
        if posted.age_seconds > HISTORY_SECONDS:
            return
        try:
            if await self._context.record.query(partial(queries.has_deployment, posted.id)):
                return
        except DiskError:
            if not await posted.statuses():
                await posted.say_held()
            raise
        await self._decide(posted)

    async def _decide(self, posted: PostedDeployment) -> None:
        """Read the deployment's statuses and verify its request at the same time, then take the first case
        that applies.
        """
        context = self._context
        answers = await asyncio.gather(
            posted.statuses(), context.api.login(), self._check(posted), return_exceptions=True
        )
        for answer in answers:
            if isinstance(answer, BaseException) and not isinstance(answer, InputError):
                raise answer
        statuses, login, request = answers  # type: Any, Any, Any
        ours = [status for status in statuses if (status["creator"] or {}).get("login") == login]
        if replies := queue.answers_by(login, statuses):
            await self._note_answered(posted, replies, request)
        elif queue.withdrawn_by(statuses):
            entry = await posted.keep_trace(request, "withdrawn", WITHDRAWN)
            posted.log.info("request.withdrawn", request=entry.id)
        elif self._leaves_head_start(posted):
            raise UnavailableError("Another daemon may take it")
        elif isinstance(request, InputError):
            await posted.refuse(request)
        elif context.admission_blockers:
            if not ours:
                await posted.keep_trace(request, "held", posted.why_held)
                await posted.say_held()
            raise UnavailableError("Not admitting")
        elif any(context.targets[name].other_holder for name in _targets_of(request)):
            raise UnavailableError("Another daemon holds one of its targets, and may take it")
        elif posted.created_at <= context.record.created_at and await self._has_run(request):
            await posted.end_lost(request, request.origin.head_sha, request.id)
        elif refusal := await self._add(request):
            await posted.refuse(refusal)

    async def _check(self, posted: PostedDeployment) -> Request:
        """Verify and plan the request. Any failure but an outage becomes an InputError, and so a refusal."""
        try:
            request = await self._admission.admit(posted.repository, posted.fields)
            targets = {name for job in request.jobs if not job.spec.left_out for name in job.spec.targets}
            for target in () if request.origin.trusted else sorted(targets):
                if reason := self._context.why_closed_to_untrusted(target):
                    raise Refusal(reason, request.origin, request.intent.submission.file)
            return request
        except RejectedError as error:
            raise InputError(f"The request could not be verified: {error}") from None
        except (InputError, UnavailableError):
            raise
        except Exception as error:
            posted.log.exception("loop.failed", loop="admit")
            raise InputError(f"The daemon failed on this request: {type(error).__name__}") from None

    async def _add(self, request: Request) -> InputError | None:
        """Give the request its earlier passes and store it, or return its refusal.

        Deployments with one request id take turns, since both would write to that id's folder.
        """
        context, passes = self._context, PassFinder(self._context, request)
        async with self._adding.setdefault(request.id, asyncio.Lock()), passes.holding_off_expiry():
            if await context.record.query(partial(queries.has_request, request.id)):
                return InputError(f"It repeats request {request.id}, which runs only once")
            try:
                await passes.apply_to_request()
            except Refusal as refusal:
                return refusal
            return await self._store(request, passes)

    async def _store(self, request: Request, passes: PassFinder) -> InputError | None:
        """Add the request to the record and cancel those that it supersedes, or return its refusal."""
        context, record = self._context, self._context.record
        async with self._deciding:
            namesakes = await find_namesakes(record, request)
            if clash := _name_clash(request, namesakes):
                return Refusal(clash, request.origin, request.intent.submission.file)
            if context.admission_blockers:  # it began while this request was being looked at
                raise UnavailableError("Not admitting")
            require_room(context, request)
            others = list(record.requests.values())
            record.add(request)
            settle_name(record, [*namesakes, request])
            origin = request.origin
            context.log(request).info(
                "request.admitted", name=request.check_name, jobs=len(request.jobs), trigger=origin.event,
                sha=origin.sha, trusted=origin.trusted, **_who(origin),
            )  # fmt: skip
            passes.finish_jobs()
            for loser, reason in superseded(request, others):
                stop_request(context, loser, reason)
        await record.commit()
        return None

    def _leaves_head_start(self, posted: PostedDeployment) -> bool:
        """Whether this daemon still leaves the deployment to another one. After that time, the other is forgotten."""
        seconds = ownership.head_start_seconds(self._context, posted.repository)
        if seconds and posted.age_seconds < seconds:
            return True
        ownership.forget_other_daemon(self._context.status, posted.repository)
        return False

    async def _has_run(self, request: Request) -> bool:
        """Whether one of its targets has a job or workspace of this request, which means that its record was lost."""
        job_ids = {job.id for job in request.jobs}
        for name in _targets_of(request):
            for each in await self._context.targets[name].backend.leftovers():
                if each.request_id == request.id or (each.mark and job_id_of(each.mark) in job_ids):
                    return True
        return False

    async def _note_answered(
        self, posted: PostedDeployment, answers: list[dict[str, Any]], request: Request | InputError
    ) -> None:
        """The App has answered a request that the record lacks: it is another daemon's, or it is lost."""
        context, name = self._context, DaemonName.in_status(answers[0]["description"])
        is_open = all(status["state"] == "in_progress" for status in answers)
        own = context.name
        if name and name.record_created_ms != own.record_created_ms and name.place != own.place:
            if context.clock() - parse_time(answers[-1]["created_at"]) < RECENT_SECONDS:
                ownership.note_other_daemon(context.status, posted.repository, name)
            if not (is_open and isinstance(request, Request) and await self._has_taken_over(request)):
                return
        if is_open:
            check = await context.api.get(posted.repository, checks.linked_path(answers[0]))
            await posted.end_lost(request, check["head_sha"], check["external_id"])

    async def _has_taken_over(self, request: Request) -> bool:
        """Whether its jobs are on targets that this daemon holds, so that their own daemon must be gone."""
        is_leased = all(self._context.targets[name].leased for name in _targets_of(request))
        return is_leased and await self._has_run(request)


def _targets_of(request: Request) -> set[str]:
    return {name for job in request.jobs for name in job.spec.targets}


def _claimed_id_and_file(deployment: queue.Deployment) -> tuple[str | None, str | None]:
    """Neither is verified. Of a payload that cannot be read, as a newer client's, the description has the id."""
    try:
        submission = read_payload(deployment.get("payload")).submission
    except InputError:
        named = re.search(r"request ([a-z0-9-]{8,40})$", deployment.get("description") or "")
        return named[1] if named else None, None
    return submission.id, submission.file[:200]


def _who(origin: Origin | None) -> dict[str, object]:
    """Log fields. They are null for a request whose origin was not proved."""
    return {"actor": origin and origin.actor, "ref": origin and origin.ref, "run": origin and origin.run_id}


def _name_clash(request: Request, namesakes: list[Request]) -> str | None:
    """Why it is refused, if its own workflow attempt or a later one has sent the same request."""
    attempts = [each.origin.run_attempt or 0 for each in namesakes if is_attempt_of_same(request, each)]
    name, attempt = request.intent.check_name, max(attempts, default=-1)
    if attempt < (request.origin.run_attempt or 0):
        return None
    if attempt == request.origin.run_attempt:
        return f"This workflow attempt already has a request named '{name}'. Give each its own `name` or name-suffix"
    return f"Attempt {attempt} of this workflow run has already taken the place of '{name}'"
