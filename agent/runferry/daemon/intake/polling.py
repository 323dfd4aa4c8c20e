"""Polls each repository's queue, and gives every new deployment a task that admits or refuses it.

A poll with an ETag costs no quota, but it does cost GitHub's time. So where an installation has too many
repositories for that, one GraphQL query says which of them have news, and the quiet ones are seldom polled.
"""

import asyncio
from dataclasses import dataclass, field
from functools import partial

import structlog

from runferry.backoff import Backoff, retry
from runferry.daemon.coordination.rate_limits import NoRoomError, RateLimits
from runferry.daemon.core.context import DaemonContext
from runferry.daemon.core.loops import repeat, rest
from runferry.daemon.intake.admission import Admitter
from runferry.daemon.intake.cancel_watch import Watcher
from runferry.errors import describe_error
from runferry.event_loop import KeyedTasks, loop_time
from runferry.github.budget import POLL_SECONDS_PER_MINUTE
from runferry.github.installations import Installations
from runferry.github.queue import (
    MAX_REPOSITORIES_PER_QUERY,
    Cursor,
    Deployment,
    DeploymentQueue,
    latest_deployments,
)
from runferry.github.transport import LimitedError, RejectedError
from runferry.model.data.origin import Repository
from runferry.outage import Outage

log = structlog.get_logger()

POLL_SECONDS = 0.75
SECONDS_PER_REPOSITORY = 0.15  # 400 of GitHub's 900 points a minute, however many there are
SCAN_SECONDS = 3  # between GraphQL queries, which are used when a round of polls would take longer
SCAN_SECONDS_PER_MINUTE = 20  # of response time
QUIET_FACTOR = 4  # how much less often a repository is polled while the query answers for it
LIST_LAG_SECONDS = 30  # for how long a deployment that the query showed is sought in the list
DISCOVERY_SECONDS = 600
DISCOVERY_SECONDS_WHILE_MISSING = 30
HELD_SECONDS = 60  # between looks at a deployment that may not be admitted yet: each costs quota
IN_HAND = 200  # deployments of one repository that are held in memory
NAMES_KEY = "repository-names"


@dataclass
class Inbox:
    """One repository's queue, and how far the daemon has got with it."""

    queue: DeploymentQueue
    cursor: Cursor
    outage: Outage
    in_hand: KeyedTasks[int]  # the deployments that are being decided on
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(4))
    updated: dict[int, str] = field(default_factory=dict)  # each deployment's last change, as polled
    scanned: dict[int, str] | None = None  # the same from the GraphQL query, while that answers
    scan_changed_at: float = 0  # event loop time
    poll_now: asyncio.Event = field(default_factory=asyncio.Event)

    def is_new(self, deployment_id: int) -> bool:
        return deployment_id not in self.cursor and deployment_id not in self.in_hand.running

    def note_scan(self, latest: dict[int, str] | None) -> None:
        """Ask for a poll if the query shows news."""
        if latest != self.scanned:
            self.scan_changed_at = loop_time()
        has_changed = self.scanned is not None and latest is not None and latest != self.scanned
        is_recent = loop_time() - self.scan_changed_at < LIST_LAG_SECONDS
        if has_changed or (is_recent and any(map(self.is_new, latest or ()))):
            self.poll_now.set()
        self.scanned = latest


class Intake:
    """Finds the repositories to serve. It runs a polling loop for each, and a scan for each installation."""

    def __init__(
        self, context: DaemonContext, tasks: asyncio.TaskGroup, admitter: Admitter, watcher: Watcher
    ) -> None:
        self._context = context
        self._tasks = tasks
        self._admitter = admitter
        self._watcher = watcher
        self._repositories = Repositories(context)
        self._inboxes: dict[int, Inbox] = {}  # kept for good, since deployments may still be in hand
        self._polls = KeyedTasks[int](tasks)  # by repository
        self._installations: dict[int, list[Inbox]] = {}  # of the repositories that are served now
        self._limits = RateLimits(context)
        self._discover_now = asyncio.Event()

    async def run(self) -> None:
        self._tasks.create_task(self._limits.run())
        outage = self._context.status.outage("installations")
        await repeat(self._context, "discover", self._discover, self._discover_now, outage, spacing=10)

    async def _discover(self) -> float:
        served = {repository.id: repository for repository in await self._repositories.find()}
        for gone in self._polls.running.keys() - served.keys():
            self._polls.cancel(gone)
            self._context.status.outages.pop(("queue", self._inboxes[gone].outage.name), None)
        self._installations = {installation: [] for installation in self._installations}
        for place, repository in enumerate(served.values()):
            inbox = self._inboxes[repository.id] = self._inboxes.get(repository.id) or self._open(repository)
            inbox.queue.repository = repository
            if repository.installation not in self._installations:
                self._tasks.create_task(self._scan_forever(repository.installation))
            self._installations.setdefault(repository.installation, []).append(inbox)
            self._context.status.outages["queue", inbox.outage.name] = inbox.outage
            self._polls.start(repository.id, partial(self._poll_forever, inbox, place))
        self._repositories.raise_if_incomplete()
        return DISCOVERY_SECONDS_WHILE_MISSING if self._context.status.missing else DISCOVERY_SECONDS

    def _open(self, repository: Repository) -> Inbox:
        stored = self._context.record.get_value(f"cursor:{repository.id}")
        cursor = Cursor(stored["floor"], set(stored["seen"])) if stored else Cursor()
        outage = self._context.status.outage("queue", repository=repository.name)
        return Inbox(DeploymentQueue(self._context.api, repository), cursor, outage, KeyedTasks(self._tasks))

    async def _poll_forever(self, inbox: Inbox, place: int) -> None:
        async def run_once() -> float:
            began = loop_time()
            try:
                await self._poll(inbox)
                inbox.outage.worked()
            except RejectedError as error:  # this repository's trouble; GitHub's own is the Api's to report
                inbox.outage.failed(error)
                self._discover_now.set()
                return DISCOVERY_SECONDS_WHILE_MISSING
            except LimitedError:
                pass  # RateLimits reports it. Asking the budget again costs nothing, so there is no back-off.
            installation = inbox.queue.repository.installation
            period = max(
                POLL_SECONDS,
                len(self._polls.running) * SECONDS_PER_REPOSITORY,
                self._round_seconds(installation),
            )
            return max(0, began + period * (1 if inbox.scanned is None else QUIET_FACTOR) - loop_time())

        await rest(inbox.poll_now, place * SECONDS_PER_REPOSITORY)
        await repeat(self._context, f"intake:{inbox.queue.repository.id}", run_once, inbox.poll_now)

    def _round_seconds(self, installation: int) -> float:
        """How long it takes to poll each of an installation's repositories once, within GitHub's limits."""
        spacing = self._context.api.budgets[installation].spacing("core", POLL_SECONDS_PER_MINUTE)
        return len(self._installations[installation]) * max(SECONDS_PER_REPOSITORY, spacing)

    async def _scan_forever(self, installation: int) -> None:
        api = self._context.api

        async def run_once() -> float:
            began, inboxes = loop_time(), self._installations[installation]
            is_needed = len(inboxes) > 1 and self._round_seconds(installation) > SCAN_SECONDS
            starts = range(0, len(inboxes) if is_needed else 0, MAX_REPOSITORIES_PER_QUERY)
            latest: dict[int, dict[int, str]] = {}
            try:
                for start in starts:
                    some = inboxes[start : start + MAX_REPOSITORIES_PER_QUERY]
                    latest |= await latest_deployments(api, [inbox.queue.repository for inbox in some])
            finally:
                for inbox in inboxes:
                    inbox.note_scan(latest.get(inbox.queue.repository.id))
            spacing = max(SCAN_SECONDS, api.budgets[installation].spacing("graphql", SCAN_SECONDS_PER_MINUTE))
            return max(0, began + spacing * max(1, len(starts)) - loop_time())

        outage = self._context.status.outage("scan", installation=str(installation))
        await repeat(self._context, f"scan:{installation}", run_once, outage=outage)

    async def _poll(self, inbox: Inbox) -> None:
        if len(inbox.in_hand.running) > IN_HAND // 2:  # listing a backlog again costs many pages
            return
        listed = await inbox.queue.poll(inbox.cursor.floor)
        if listed is None:
            return
        for deployment in sorted(listed, key=lambda each: each["id"]):
            number = deployment["id"]
            if inbox.updated.get(number, deployment["updated_at"]) != deployment["updated_at"]:
                self._watcher.hurry(number)  # it has a new status, which may be a withdrawal
            if not inbox.is_new(number):
                continue
            if len(inbox.in_hand.running) >= IN_HAND:
                inbox.queue.forget()
                return
            inbox.in_hand.start(number, partial(self._handle, inbox, deployment))
        inbox.updated = {deployment["id"]: deployment["updated_at"] for deployment in listed}
        inbox.cursor.advance(listed, self._context.clock())

    async def _handle(self, inbox: Inbox, deployment: Deployment) -> None:
        context, cursor, repository = self._context, inbox.cursor, inbox.queue.repository
        deployment_log = log.bind(repository=repository.name, deployment=deployment["id"])
        backoff = Backoff.for_github(HELD_SECONDS)  # each try costs quota, even one that ends at a limit

        def note(error: Exception, _: Backoff) -> None:
            is_held = context.status.other_daemons or context.admission_blockers
            is_reported = is_held or context.api.outage.error or context.api.issuer_outage.error
            if backoff.is_newly_persistent and not backoff.rejections and not is_reported:
                deployment_log.warning("request.delayed", error=str(error))

        try:
            await retry(partial(self._offer, inbox, deployment, backoff), note, backoff)
        except Exception as error:  # such as for a deployment that was deleted meanwhile
            deployment_log.warning("request.refused", reason=describe_error(error, "admit", deployment_log))
        cursor.seen.add(deployment["id"])
        context.record.set_value(
            f"cursor:{repository.id}", {"floor": cursor.floor, "seen": sorted(cursor.seen)}
        )

    async def _offer(self, inbox: Inbox, deployment: Deployment, backoff: Backoff) -> None:
        """Have the deployment decided on. A second try first waits a while for whatever blocks admission."""
        for _ in range(HELD_SECONDS if backoff.failures else 0):
            if not self._context.admission_blockers:
                break
            await asyncio.sleep(1)
        while True:
            try:
                async with inbox.turns:
                    return await self._admitter.handle(inbox.queue.repository, deployment)
            except NoRoomError as error:
                await self._limits.wait_for_room(error.request)


class Repositories:
    """Matches the App's installations with the config, and remembers names across renames."""

    def __init__(self, context: DaemonContext) -> None:
        self._context = context
        self._installations = Installations(context.api)

    async def find(self) -> list[Repository]:
        config, record = self._context.config, self._context.record
        listed = {name.lower() for name in config.repos}
        installed = await self._installations.repositories({name.partition("/")[0] for name in listed})
        known = record.get_value(NAMES_KEY) or {}
        taken = {repository.name.lower() for repository in installed}
        served = []
        for repository in installed:
            earlier = known.get(str(repository.id), "")
            if earlier.lower() in listed - taken and repository.name.lower() not in listed:
                # Renamed. It keeps its policy, and GitHub redirects, until another repository takes the name.
                served.append(repository.model_copy(update={"name": earlier}))
            elif config.repo_section(repository.name):
                served.append(repository)
        names = {str(repository.id): repository.name for repository in served}
        if not names.items() <= known.items():  # those that are absent now may be back
            record.set_value(NAMES_KEY, known | names)
        self._report_missing(listed, {name.lower() for name in names.values()})
        return served

    def raise_if_incomplete(self) -> None:
        """An owner that GitHub did not answer for must not keep the others from being served first."""
        for error in self._installations.unanswered.values():
            raise error

    def _report_missing(self, listed: set[str], served: set[str]) -> None:
        answered = {name for name in listed if name.partition("/")[0] not in self._installations.unanswered}
        missing = answered - served - {name.partition("/")[0] + "/*" for name in served}
        for name in sorted(missing - self._context.status.missing):
            log.warning("repository.missing", repository=name, fix="Install the GitHub App on it")
        self._context.status.missing = missing
