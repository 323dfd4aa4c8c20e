"""The one record that all loops read and write.

Open requests are held in memory. A loop changes a row between two awaits and calls `changed`; `commit`
then stores everything changed so far in one transaction. So whatever is stored is a state that the daemon
was really in, and a loop commits before it acts outside on what it has decided.
"""

import asyncio
import json
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from runferry.errors import DiskError, RecordError
from runferry.event_loop import loop_time
from runferry.model.common.base import Clock
from runferry.model.data.state import Job, Request
from runferry.outage import Outage
from runferry.store import database, rows

T = TypeVar("T")

ALONE_SECONDS = 10  # far less than the silence that a standby waits for


@dataclass
class Changes:
    """What changed since its reader last emptied it. The dicts keep the order of the changes."""

    wake: asyncio.Event
    requests: dict[str, Request] = field(default_factory=dict)  # also those of which only a job changed
    jobs: dict[str, Job] = field(default_factory=dict)  # not allocations, which have no check
    logs: dict[str, Job] = field(default_factory=dict)  # these do not set `wake`

    def take_requests(self) -> Iterator[Request]:
        """Yield the changed requests and discard job changes, for loops that only handle requests.

        They come one at a time, so that an error with one loses no other.
        """
        self.jobs.clear()
        self.logs.clear()
        while self.requests:
            yield self.requests.pop(next(iter(self.requests)))


class Record:
    """The open requests in memory, and the database behind them."""

    def __init__(
        self, connection: sqlite3.Connection, clock: Clock, successor: Callable[[], str | None] = lambda: None
    ) -> None:
        """Blocks while it loads. `successor` names the daemon that has taken over the state folder, if any."""
        self.taken_over = asyncio.Event()
        self._successor = successor
        self._alone_until = 0.0  # event loop time
        self._path = database.path_of(connection)
        try:
            self.requests = {each.id: each for each in rows.load_open(connection)}
            self._facts = {key: json.loads(value) for key, value in connection.execute("SELECT * FROM facts")}
        except (sqlite3.Error, ValueError) as error:
            raise database.explain(error, self._path, "read") from None
        self.outage = Outage("record", clock)
        self.is_damaged = False  # the last transaction found the file deleted or corrupt
        self._connection = connection
        self._clock = clock
        self._inserts: list[rows.Statement] = []
        self._unsaved: dict[tuple[type, str], Request | Job] = {}
        self._unsaved_facts: set[str] = set()
        self._readers: list[Changes] = []
        self._wakes: list[asyncio.Event] = []
        self._committing = asyncio.Lock()
        # One thread keeps transactions in order, also when a caller is cancelled, and waits for no slow file.
        self._thread = ThreadPoolExecutor(1)
        if "created-at" not in self._facts:
            self.set_value("created-at", clock())
        self.created_at: float = self._facts["created-at"]

    def jobs(self) -> Iterator[Job]:
        """The jobs and allocations of all open requests, oldest request first."""
        for request in self.requests.values():
            yield from request.jobs
            yield from request.allocations

    def request_of(self, job: Job) -> Request:
        return self.requests[job.request_id]

    def follow(self) -> Changes:
        """Start following changes. At first everything that is open counts as changed."""
        jobs = {job.id: job for request in self.requests.values() for job in request.jobs}
        changes = Changes(self.wake_on_change(), dict(self.requests), jobs)
        self._readers.append(changes)
        return changes

    def wake_on_change(self) -> asyncio.Event:
        """An event that is set at every change, for a loop that reads the whole record anyway."""
        self._wakes.append(asyncio.Event())
        return self._wakes[-1]

    def add(self, request: Request) -> None:
        self.requests[request.id] = request
        self._inserts += rows.insert_request(request)
        self.changed(request)
        for job in request.jobs:
            self.changed(job, "Admitted")

    def add_allocation(self, allocation: Job) -> None:
        request = self.request_of(allocation)
        self._inserts += rows.insert_job(allocation, len(request.jobs_and_allocations))
        request.allocations.append(allocation)
        self.changed(allocation)

    def save(self, row: Request | Job) -> None:
        """Store a change at the next commit, without telling the other loops."""
        self._unsaved[type(row), row.id] = row

    def write(self, statements: list[rows.Statement]) -> None:
        """Run these in the next commit. They must be safe to run twice."""
        self._inserts += statements

    def changed(self, row: Request | Job, note: str = "") -> None:
        """Store a change at the next commit, and wake the other loops. A job's `note` goes on its timeline."""
        self.save(row)
        request = self.requests.get(row.request_id if isinstance(row, Job) else row.id)
        if note and isinstance(row, Job):
            self._inserts += rows.insert_note(row, self._clock(), note)
        if request is None:  # it has closed meanwhile
            return
        for reader in self._readers:
            reader.requests[request.id] = request
            if isinstance(row, Job) and not row.spec.is_allocation:
                reader.jobs[row.id] = row
        for wake in self._wakes:
            wake.set()

    def log_grew(self, job: Job) -> None:
        self.save(job)
        if job.request_id in self.requests and not job.spec.is_allocation:  # it may have closed meanwhile
            for reader in self._readers:
                reader.logs[job.id] = job

    def close(self, request: Request) -> None:
        """Take a request that needs nothing more out of memory. From now on it is only in the database."""
        request.closed_at = self._clock()
        self.save(request)
        self._inserts.append(rows.store_words(request))
        del self.requests[request.id]
        for reader in self._readers:
            reader.requests.pop(request.id, None)
            for job in request.jobs:
                reader.jobs.pop(job.id, None)
                reader.logs.pop(job.id, None)

    def get_value(self, key: str) -> Any:
        """A small durable fact, as JSON. None if it was never set."""
        return self._facts.get(key)

    def set_value(self, key: str, value: Any) -> None:
        """Stored at the next commit. None removes it."""
        if value is None:
            self._facts.pop(key, None)
        else:
            self._facts[key] = value
        self._unsaved_facts.add(key)

    async def find(self, request_id: str) -> Request | None:
        """An open request, or a copy of a closed one."""
        if request := self.requests.get(request_id):
            return request
        found = await self.query(lambda connection: rows.load_by_id(connection, request_id))
        return self.requests.get(request_id) or next(iter(found), None)

    async def query(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run SQL in a transaction of its own, after all that has changed is stored."""
        await self.commit()
        return await self._transact(work)

    async def commit(self) -> None:
        """Return once all changes made so far are on disk. If that fails, they are kept for the next try."""
        async with self._committing:
            await self._require_no_successor()
            inserts, self._inserts = self._inserts, []
            changed, self._unsaved = self._unsaved, {}
            facts, self._unsaved_facts = self._unsaved_facts, set()
            statements = [
                *inserts,
                *map(rows.update, changed.values()),
                *map(self._store_fact, sorted(facts)),
            ]
            if not statements:
                return
            try:
                await self._transact(partial(rows.execute, statements))
            except BaseException as error:  # a cancelled caller too: the statements can safely run twice
                self._inserts[:0] = inserts
                self._unsaved |= changed
                self._unsaved_facts |= facts
                if isinstance(error, DiskError):
                    self.outage.failed(error)
                raise
            self.outage.worked()
            self.is_damaged = False

    async def _require_no_successor(self) -> None:
        """Fail if another daemon has taken the folder.

        Loops commit before they act, so a replaced daemon does nothing more.
        """
        if (now := loop_time()) >= self._alone_until:
            if successor := await asyncio.get_running_loop().run_in_executor(self._thread, self._successor):
                self.taken_over.set()
                raise DiskError(f"The state folder was taken over by {successor}")
            self._alone_until = now + ALONE_SECONDS

    def disconnect(self) -> None:
        self._thread.shutdown()
        self._connection.close()

    def _store_fact(self, key: str) -> rows.Statement:
        if key in self._facts:
            return "INSERT OR REPLACE INTO facts VALUES (?, ?)", (key, json.dumps(self._facts[key]))
        return "DELETE FROM facts WHERE key = ?", (key,)

    async def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def transaction() -> T:
            with self._connection:
                return work(self._connection)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, transaction)
        except sqlite3.DatabaseError as error:
            explained = database.explain(error, self._path, "write")
            self.is_damaged = isinstance(explained, RecordError)
            if not self.is_damaged and not isinstance(error, sqlite3.OperationalError):
                raise  # a bug in a statement
            raise explained from error
