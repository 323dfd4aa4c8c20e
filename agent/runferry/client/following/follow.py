"""Follows a posted request to its verdict: statuses promptly, the check as the quota allows, and storage."""

import asyncio
import math

from runferry.client.api import CallerApi
from runferry.client.following.feed import StorageReader
from runferry.client.following.pace import Pace
from runferry.client.following.relay import Relay
from runferry.client.following.watch import RequestWatch
from runferry.client.output.out import OutFolder
from runferry.client.output.view import View
from runferry.client.request.posting import Posted
from runferry.errors import UnavailableError
from runferry.event_loop import end_tasks
from runferry.model.data.submission import LONGEST_WAIT_SECONDS
from runferry.model.protocol.reply import Reply
from runferry.results.wording import duration

CHECK_LAG_SECONDS = 60  # how long a check may trail the final status
PAGE_TRIES = 10
QUIET_SECONDS = 1800


class Follower:
    """Waits for one posted request to be accepted, and then for its verdict."""

    def __init__(
        self,
        api: CallerApi,
        posted: Posted,
        view: View,
        out: OutFolder | None,
        stored: StorageReader,
        pace: Pace,
    ) -> None:
        self._api = api
        self._submission = posted.submission
        self._view = view
        self._out = out
        self._stored = stored
        self._pace = pace
        self._started_at = api.clock()
        self._relayed: Reply | None = None
        self._reminded_at = self._started_at
        self.watch = RequestWatch(api, posted)
        self.relay = Relay(view, out)

    async def until_accepted(self) -> None:
        """Raises what `RequestWatch.read_statuses` does, and UnavailableError if nobody takes the request."""
        accept_by = self._submission.accept_by
        while True:
            late, held_before = self._api.clock() > accept_by, self.watch.held
            await self.watch.read_statuses(until=max(accept_by, self._started_at + 10))
            if check := self.watch.check:
                self._view.say(f"accepted: {check['html_url']}")
                return
            if (held := self.watch.held) != held_before:
                self._view.say(f"waiting: {held}")
            if self.watch.is_held_by_drain and accept_by == self._submission.accept_by:
                accept_by, late = self._started_at + LONGEST_WAIT_SECONDS, False
                self._view.say(
                    "a drain does not count towards the accept timeout, so this waits for up to 24 hours"
                )
            if late and held:
                raise UnavailableError(f"no daemon took the request in time: {held}")
            if late:
                raise UnavailableError(
                    f"no daemon took the request in time. Is `runferry serve` running with the queue "
                    f"{self._submission.queue!r}, is its App installed on {self._api.caller.repository}, "
                    "and does its config list that repository? If so, `runferry status` shows what holds it up, "
                    "such as one of GitHub's rate limits"
                )
            await self._pause()

    async def until_verdict(self) -> None:
        """Relay the logs until the request has ended and they are all shown."""
        reader = asyncio.create_task(self._stored.relay_to(self.relay, self._pace.early))
        try:
            await self._poll()
            self.relay.no_more_replies()
            self._stored.request_ended()
            await reader
        finally:
            await end_tasks(reader)
            self.relay.from_storage = False
            self.relay.no_more_replies()

    async def download(self) -> None:
        if self._out:
            for note in await self._stored.download(self._out.path):
                self._view.say(note)

    async def _poll(self) -> None:
        watch = self.watch
        give_up_at = math.inf
        while not watch.completed and self._api.clock() < give_up_at:
            self._pass_on()
            await self._pause()
            await watch.read_statuses()
            if watch.final:
                give_up_at = min(give_up_at, self._api.clock() + CHECK_LAG_SECONDS)
            if watch.final or self._check_is_due():
                await watch.read_check()
            self._mention_silence()
        for _ in range(PAGE_TRIES):
            if await watch.read_pages():
                break
            await self._pause()
        self._pass_on()

    def _mention_silence(self) -> None:
        """Tell the user of a long silence, and wait on. From here, quiet jobs and a stopped daemon look alike."""
        now, changed_at = self._api.clock(), self.watch.changed_at
        if now - max(changed_at, self._reminded_at) >= QUIET_SECONDS:
            self._reminded_at = now
            self._view.say(
                f"no news for {duration(now - changed_at)}: the jobs are quiet, or the daemon is down. "
                "Still waiting"
            )

    def _check_is_due(self) -> bool:
        now = self._api.clock()
        waited = now - self.watch.read_at
        if self.relay.from_storage and waited < self._pace.with_storage:
            return False
        return self._pace.may_read(self._api.quota, now, waited)

    def _pass_on(self) -> None:
        reply = self.watch.reply
        if reply and reply is not self._relayed:
            self._relayed = reply
            self._stored.take_link(reply.link)
            self.relay.from_storage = self._stored.usable
            self.relay.take_reply(reply)

    async def _pause(self) -> None:
        age = self._api.clock() - self._started_at
        await asyncio.sleep(self._pace.between_polls(age, self._api.limits_hit, self._api.response_seconds))
