"""Polls each repository's queue, and gives every new deployment a task that admits or refuses it."""

import asyncio
from dataclasses import dataclass, field

import structlog

from runferry.daemon.admit import Admitter
from runferry.daemon.looping import repeat
from runferry.daemon.parts import Parts
from runferry.daemon.repositories import Repositories
from runferry.daemon.tries import Tries
from runferry.daemon.watch import Watcher
from runferry.errors import UnavailableError
from runferry.event_loop import loop_time
from runferry.github.errors import RejectedError
from runferry.github.queue import Cursor, Deployment, Queue
from runferry.model.origin import Repository
from runferry.outage import Outage

log = structlog.get_logger()

POLL_SECONDS = 0.75
SECONDS_PER_REPOSITORY = 0.15  # 400 of GitHub's 900 points a minute, however many there are
DISCOVERY_SECONDS = 600
DISCOVERY_SECONDS_WHILE_MISSING = 30
HELD_SECONDS = 60  # between looks at a deployment that may not be admitted yet: each costs quota
IN_HAND = 200  # deployments of one repository that are held in memory


@dataclass
class Inbox:
    queue: Queue
    cursor: Cursor
    outage: Outage
    in_hand: set[int] = field(default_factory=set)
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(4))
    updated: dict[int, str] = field(default_factory=dict)


class Intake:
    def __init__(self, parts: Parts, tasks: asyncio.TaskGroup, admitter: Admitter, watcher: Watcher) -> None:
        self._parts = parts
        self._tasks = tasks
        self._admitter = admitter
        self._watcher = watcher
        self._repositories = Repositories(parts)
        self._inboxes: dict[int, Inbox] = {}  # kept for good, since deployments may still be in hand
        self._polls: dict[int, asyncio.Task[None]] = {}
        self._discover_now = asyncio.Event()

    async def run(self) -> None:
        outage = self._parts.status.new_outage("installations")
        await repeat(self._parts, "discover", self._discover, self._discover_now, outage, spacing=10)

    async def _discover(self) -> float:
        served = {repository.id: repository for repository in await self._repositories.find()}
        for gone in self._polls.keys() - served.keys():
            self._polls.pop(gone).cancel()
            self._parts.status.outages.pop(("queue", self._inboxes[gone].outage.name), None)
        for place, repository in enumerate(served.values()):
            inbox = self._inboxes[repository.id] = self._inboxes.get(repository.id) or self._open(repository)
            inbox.queue.repository = repository
            if repository.id not in self._polls:
                self._parts.status.outages["queue", inbox.outage.name] = inbox.outage
                polling = self._poll_forever(inbox, place * SECONDS_PER_REPOSITORY)
                self._polls[repository.id] = self._tasks.create_task(polling)
        self._repositories.raise_if_incomplete()
        return DISCOVERY_SECONDS_WHILE_MISSING if self._parts.status.missing else DISCOVERY_SECONDS

    def _open(self, repository: Repository) -> Inbox:
        stored = self._parts.record.get_value(f"cursor:{repository.id}")
        cursor = Cursor(stored["floor"], set(stored["seen"])) if stored else Cursor()
        outage = self._parts.status.new_outage("queue", repository=repository.name)
        return Inbox(Queue(self._parts.api, repository), cursor, outage)

    async def _poll_forever(self, inbox: Inbox, delay: float) -> None:
        async def step() -> float:
            began = loop_time()
            try:
                await self._poll(inbox)
                inbox.outage.worked()
            except RejectedError as error:  # this repository's trouble; GitHub's own is the Api's to report
                inbox.outage.failed(error)
                self._discover_now.set()
                return DISCOVERY_SECONDS_WHILE_MISSING
            period = max(POLL_SECONDS, len(self._polls) * SECONDS_PER_REPOSITORY)
            return max(0, began + period - loop_time())

        await asyncio.sleep(delay)
        await repeat(self._parts, f"intake:{inbox.queue.repository.id}", step)

    async def _poll(self, inbox: Inbox) -> None:
        if len(inbox.in_hand) > IN_HAND // 2:  # listing a backlog again costs many pages
            return
        listed = await inbox.queue.poll(inbox.cursor.floor)
        if listed is None:
            return
        for deployment in sorted(listed, key=lambda each: each["id"]):
            number = deployment["id"]
            if inbox.updated.get(number, deployment["updated_at"]) != deployment["updated_at"]:
                self._watcher.hurry(number)  # it has a new status, which may be a withdrawal
            if number in inbox.cursor or number in inbox.in_hand:
                continue
            if len(inbox.in_hand) >= IN_HAND:
                inbox.queue.forget()
                return
            inbox.in_hand.add(number)
            self._tasks.create_task(self._handle(inbox, deployment))
        inbox.updated = {deployment["id"]: deployment["updated_at"] for deployment in listed}
        inbox.cursor.advance(listed, self._parts.clock())

    async def _handle(self, inbox: Inbox, deployment: Deployment) -> None:
        await self._keep_offering(inbox, deployment)
        cursor = inbox.cursor
        cursor.seen.add(deployment["id"])
        inbox.in_hand.discard(deployment["id"])
        stored = {"floor": cursor.floor, "seen": sorted(cursor.seen)}
        self._parts.record.set_value(f"cursor:{inbox.queue.repository.id}", stored)

    async def _keep_offering(self, inbox: Inbox, deployment: Deployment) -> None:
        named, tries = {"repository": inbox.queue.repository.name, "deployment": deployment["id"]}, Tries()
        while True:
            try:
                async with inbox.turns:
                    await self._admitter.handle(inbox.queue.repository, deployment)
                return
            except (UnavailableError, OSError) as error:
                seconds = tries.failed(error)
                if tries.is_hopeless:  # such as a deployment that was deleted meanwhile
                    log.warning("request.refused", reason=str(error), **named)
                    return
            except Exception:  # one deployment must not end the daemon
                log.exception("loop.failed", loop="admit", **named)
                return
            await asyncio.sleep(seconds)
            await self._wait_out_holds()

    async def _wait_out_holds(self) -> None:
        for _ in range(HELD_SECONDS):
            if not self._parts.holds:
                return
            await asyncio.sleep(1)
