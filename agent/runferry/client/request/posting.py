"""Puts a request into the queue once, finds it there again, and withdraws it."""

import asyncio
import math
from contextlib import suppress
from dataclasses import dataclass

from runferry.client.api import CallerApi
from runferry.client.caller import Issuer
from runferry.errors import InputError, RunferryError, UnavailableError
from runferry.event_loop import end_tasks
from runferry.github.transport import LimitedError, RejectedError
from runferry.model.data.submission import Submission
from runferry.model.protocol.payload import TASK, audience_of, read_payload, write_body, write_payload

LOOKS = 3  # for a create that was not answered, since a list may lag
SEARCHED_PAGES = 10


@dataclass(frozen=True)
class Posted:
    """A request as it stands in the queue: its deployment, and the submission in its payload."""

    deployment: int
    submission: Submission
    sha: str

    def is_twin_of(self, other: "Posted") -> bool:
        """Whether they are two tries at posting one request. Anyone could borrow the id alone."""
        at_the_same_time = other.submission.model_copy(update={"accept_by": self.submission.accept_by})
        return (self.sha, self.submission) == (other.sha, at_the_same_time)


async def find_request(api: CallerApi, queue: str, request: str, pages: int, until: float) -> list[Posted]:
    """The deployments that carry a request, oldest first. The daemon runs only one of them."""
    found = []
    for page in range(1, pages + 1):
        params: dict[str, str | int] = {"environment": queue, "task": TASK, "per_page": 100, "page": page}
        deployments = await api.get("/deployments", params, until) or []
        for deployment in deployments:
            with suppress(InputError):
                submission = read_payload(deployment["payload"]).submission
                if submission.id == request:
                    found.append(Posted(deployment["id"], submission, deployment["sha"]))
        if found or len(deployments) < 100:
            break
    return sorted(found, key=lambda posted: posted.deployment)


class Posting:
    """One request's way into the queue, and out again if it is withdrawn."""

    def __init__(self, api: CallerApi, submission: Submission, ref: str, issuer: Issuer | None) -> None:
        self._api = api
        self._submission = submission
        self._ref = ref
        self._issuer = issuer
        self._made: dict[int, Posted] = {}
        self._in_flight: asyncio.Task[None] | None = None
        self._unanswered = 0  # creates that may have been carried out without our knowing

    @property
    def posted(self) -> Posted | None:
        return self._made[min(self._made)] if self._made else None

    async def post(self, accept_seconds: float) -> Posted:
        api, failures = self._api, 0
        until = api.clock() + accept_seconds
        while not (posted := self.posted):
            try:
                await self._create(accept_seconds)
            except LimitedError:
                await api.wait_out_limit()
                until = api.clock() + accept_seconds
            except RejectedError as error:
                raise InputError(f"the request could not be posted. {error}{_hint(error)}") from error
            except UnavailableError as error:
                failures += 1
                await api.pause_after(error, failures, until)
            if self._unanswered:
                await self._look(until)
        return posted

    async def withdraw(self, reason: str) -> bool:
        """Withdraw every deployment that was made, and return whether there was any. The caller sets the time limit."""
        while self._unanswered and not self._made:
            with suppress(RunferryError):
                await self._look_once(until=0)
            if self._in_flight and not self._in_flight.done():
                await asyncio.wait([self._in_flight], timeout=0.5)
            elif not self._made:
                await asyncio.sleep(0.5)
        known = sorted(self._made)
        for deployment in known:
            await _make_inactive(self._api, deployment, reason)
        if self._unanswered:  # it may have a twin
            await self._look_once(until=math.inf)
            for deployment in self._made.keys() - known:
                await _make_inactive(self._api, deployment, reason)
        return bool(self._made)

    async def close(self) -> None:
        if self._in_flight:
            await end_tasks(self._in_flight)

    async def _create(self, accept_seconds: float) -> None:
        # Each try has a time and a token of its own: a limit can outlast both.
        submission = self._submission.model_copy(update={"accept_by": self._api.clock() + accept_seconds})
        body = write_body(submission)
        token = await self._api.proof_of_origin(self._issuer, audience_of(body)) if self._issuer else None
        deployment = {
            "ref": self._ref,
            "task": TASK,
            "environment": submission.queue,
            "description": f"runferry {'detached ' * submission.detach}request {submission.id}",
            "auto_merge": False,
            "required_contexts": [],
            "production_environment": False,
            "payload": write_payload(body, token),
        }
        self._unanswered += 1
        # A signal must not cut the call short, since its answer names what there is to withdraw.
        self._in_flight = asyncio.create_task(self._send(deployment, submission))
        await asyncio.shield(self._in_flight)

    async def _send(self, deployment: object, submission: Submission) -> None:
        try:
            response = await self._api.post("/deployments", deployment)
            if response.status != 201:
                raise RejectedError(response.status, response.message)
        except (LimitedError, RejectedError):
            self._unanswered -= 1
            raise
        made = response.json()
        self._made[made["id"]] = Posted(made["id"], submission, made["sha"])
        self._unanswered -= 1

    async def _look(self, until: float) -> None:
        for seconds in range(LOOKS):
            await asyncio.sleep(seconds)
            await self._look_once(until)
            if self._made:
                return

    async def _look_once(self, until: float) -> None:
        found = await find_request(self._api, self._submission.queue, self._submission.id, 1, until)
        self._made |= {posted.deployment: posted for posted in found}


async def _make_inactive(api: CallerApi, deployment: int, reason: str) -> None:
    status = {"state": "inactive", "description": reason, "auto_inactive": False}
    while True:
        try:
            await api.post(f"/deployments/{deployment}/statuses", status)
            return
        except RejectedError as error:
            if error.status != 404:
                raise
        except UnavailableError:
            await api.wait_out_limit()
        await asyncio.sleep(0.5)


def _hint(error: RejectedError) -> str:
    if error.status in (403, 404):
        return (
            ". The token needs write access to deployments: `permissions: {deployments: write}` in a workflow"
        )
    return ". Check GH_TOKEN" if error.status == 401 else ""
