"""One `submit` or `wait`, from the first call to the exit code, however it ends."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from runferry.client.api import CallerApi
from runferry.client.caller import Environment, find_issuer, in_workflow
from runferry.client.following.feed import StorageReader
from runferry.client.following.follow import Follower
from runferry.client.following.pace import Pace
from runferry.client.following.watch import RefusedError, WithdrawnError
from runferry.client.output import step
from runferry.client.output.out import OutFolder
from runferry.client.output.view import View
from runferry.client.request import keys
from runferry.client.request.commit import find_commit, passed_request, unapproved_head
from runferry.client.request.compose import Order, as_posted, compose, expected_check_name, new_request_id
from runferry.client.request.posting import SEARCHED_PAGES, Posted, Posting, find_request
from runferry.errors import InputError, RunferryError
from runferry.event_loop import in_background, loop_time
from runferry.github.transport import RejectedError
from runferry.model.data.submission import runner_limit_hint
from runferry.model.protocol.reply import Reply
from runferry.model.protocol.sealing import PrivateKey
from runferry.results.wording import plural

SIGNALLED = 130
WITHDRAW_SECONDS = 5  # the runner sends its next signal after 7.5
LOOKUP_SECONDS = 60
MIN_SECRET_LENGTH = 32


@dataclass(frozen=True)
class Surroundings:
    """What a command gets from its process: the environment, the view, the output folder and signals."""

    env: Environment
    view: View
    out: OutFolder | None = None
    signalled: asyncio.Event = field(default_factory=asyncio.Event)
    pace: Pace = field(default_factory=Pace)
    confirm_seconds: float = 3  # after a signal: how long from then to wait for the daemon's verdict


class Session:
    """Posts or finds one request, follows it, and turns its end into an exit code."""

    def __init__(self, api: CallerApi, storage: aiohttp.ClientSession, around: Surroundings) -> None:
        self._api = api
        self._storage = storage
        self._around = around
        self._view = around.view
        self.request = ""
        self._posting: Posting | None = None
        self._follower: Follower | None = None
        self._recorded: Reply | None = None
        self._started_at = api.clock()

    async def submit(self, order: Order) -> int:
        try:
            return await self._run(self._submit(order))
        finally:
            if self._posting:
                await self._posting.close()

    async def wait(self, request: str, queue: str) -> int:
        return await self._run(self._wait(request, queue))

    async def _submit(self, order: Order) -> int:
        env = self._around.env
        if head := unapproved_head(env):
            name = expected_check_name(order, await find_commit(self._api, env, order.ref, in_workflow=True))
            return await self._wait(await passed_request(self._api, head, name), order.queue)
        issuer = find_issuer(env)
        commit = await find_commit(self._api, env, order.ref, in_workflow=issuer is not None)
        request_id = new_request_id()
        key = self._shared_key(request_id) or PrivateKey.generate()
        submission = as_posted(order, compose(order, commit, request_id, key), commit)
        self.request = submission.id
        self._posting = Posting(self._api, submission, commit.ref, issuer)
        posted = await self._posting.post(order.accept_seconds)
        self._view.say(f"posted request {submission.id} to the queue {order.queue}")
        if order.detach:
            keys.save_key(keys.key_folder(env), submission.id, key)
        follower = await self._accepted(posted, key)
        if not order.detach:
            return await self._verdict(follower)
        self._posting = None  # it is meant to outlive this command
        self._view.say(f"detached. Follow it with: runferry wait {submission.id} --queue {order.queue}")
        self._record(self._known(conclusion=None))
        return 0

    async def _wait(self, request: str, queue: str) -> int:
        api = self._api
        try:
            found = await find_request(api, queue, request, SEARCHED_PAGES, api.clock() + LOOKUP_SECONDS)
        except RejectedError as error:
            raise InputError(f"{error}. Check GH_TOKEN, which must read deployments and checks") from error
        if not found:
            raise InputError(
                f"{request!r} is not among the last {SEARCHED_PAGES * 100:,} requests "
                f"that this token sees in the queue {queue!r} of {api.caller.repository}"
            )
        self.request = request
        key = self._shared_key(request) or keys.load_key(keys.key_folder(self._around.env), request)
        return await self._verdict(await self._accepted(found[0], key))

    def _shared_key(self, request_id: str) -> PrivateKey | None:
        """A reply key that another workflow can make too, if it has the same secret."""
        secret = self._around.env.get("RUNFERRY_REPLY_SECRET", "").strip()
        if secret and len(secret) < MIN_SECRET_LENGTH:  # the public half is public, so guesses can be tested
            raise InputError(
                f"the reply secret needs {MIN_SECRET_LENGTH} random characters: openssl rand -hex 16"
            )
        return PrivateKey.derive(secret, request_id) if secret else None

    async def _accepted(self, posted: Posted, key: PrivateKey | None) -> Follower:
        step.set_outputs(self._around.env, {"request": self.request})
        try:
            return await self._follow(posted, key)
        except RefusedError:
            for twin in await self._twins(posted):  # the daemon takes any one, and refuses the rest
                with suppress(RefusedError):
                    return await self._follow(twin, key)
            raise

    async def _twins(self, posted: Posted) -> list[Posted]:
        """Other deployments of the same request. A create whose answer was lost may have been sent again."""
        api, submission = self._api, posted.submission
        until = api.clock() + LOOKUP_SECONDS
        found = await find_request(api, submission.queue, submission.id, SEARCHED_PAGES, until)
        return [each for each in found if each.deployment != posted.deployment and each.is_twin_of(posted)]

    async def _follow(self, posted: Posted, key: PrivateKey | None) -> Follower:
        around = self._around
        stored = StorageReader(self._storage, key, self._view)
        self._follower = Follower(self._api, posted, self._view, around.out, stored, around.pace)
        await self._follower.until_accepted()
        return self._follower

    async def _verdict(self, follower: Follower) -> int:
        await follower.until_verdict()
        reply = follower.watch.verdict()
        self._record(reply)
        await follower.download()
        self._view.close()
        if follower.relay.skipped:
            self._view.say("lines were skipped: without storage only the ends of logs pass through GitHub")
        for note in reply.notes:
            self._view.say(note)
        for name, done in reply.steps.items():
            self._view.say(f"{name}: {done.status}: {done.summary}".removesuffix(": "))
        why = reply.reason or plural(reply.job_count, "job")
        self._view.say(f"request {reply.request}: {reply.conclusion} ({why})")
        return 0 if reply.conclusion == "success" else 1

    async def _run(self, flow: Coroutine[Any, Any, int]) -> int:
        async with in_background(flow) as work, in_background(self._around.signalled.wait()) as signal:
            either: list[asyncio.Future[Any]] = [work, signal]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if work.cancelled():
            await self._after_signal()
            return SIGNALLED
        try:
            return work.result()
        except Exception as error:  # even a bug here must not leave jobs running
            await self._after_error(error)
            raise

    async def _after_signal(self) -> None:
        confirm_by = loop_time() + self._around.confirm_seconds
        follower = self._follower
        withdrawn = await self._withdraw("The client was interrupted")
        if follower and follower.watch.check and withdrawn:
            with suppress(TimeoutError, RunferryError):
                async with asyncio.timeout_at(confirm_by):
                    await follower.until_verdict()
        if follower and follower.watch.completed:
            known = self._known(conclusion="failure")
            with suppress(RunferryError):
                known = follower.watch.verdict()
        elif self._posting is None and self.request:
            self._view.say(f"stopped following request {self.request}, which goes on")
            known = self._known(conclusion=None)
        else:
            known = self._known(conclusion="cancelled", reason="The client was interrupted")
        with suppress(RunferryError):
            self._record(known)

    async def _after_error(self, error: Exception) -> None:
        await self._withdraw("The client gave up")
        conclusion = "cancelled" if isinstance(error, WithdrawnError) else "failure"
        with suppress(RunferryError):
            self._record(self._known(conclusion=conclusion, reason=str(error)))

    async def _withdraw(self, reason: str) -> bool:
        if self._posting is None or (self._follower and self._follower.watch.settled):
            return False
        try:
            async with asyncio.timeout(WITHDRAW_SECONDS):
                withdrawn = await self._posting.withdraw(reason)
        except (TimeoutError, RunferryError):
            self._view.say(
                f"could not withdraw request {self.request}. The daemon cancels a workflow's request "
                "when its job ends; an operator can use `runferry cancel`"
            )
            return False
        if withdrawn:
            waited = self._api.clock() - self._started_at if in_workflow(self._around.env) else 0
            self._view.say(f"withdrew request {self.request}{runner_limit_hint(waited)}")
        return withdrawn

    def _known(self, **changes: str | None) -> Reply:
        reply = self._follower.watch.reply if self._follower else None
        return (reply or Reply(request=self.request)).model_copy(update=changes)

    def _record(self, reply: Reply) -> None:
        env, out = self._around.env, self._around.out
        check = self._follower.watch.check if self._follower else None
        if out:
            out.write_results(reply)
        if reply != self._recorded:  # a step's summary is appended to
            step.report(env, reply, check["html_url"] if check else None, out.result_file if out else None)
        self._recorded = reply
