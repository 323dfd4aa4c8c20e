"""Reads the record and the jobs' logs beside a running daemon or without one, too briefly to hold it up."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from runferry.errors import InputError
from runferry.model.common.wording import quoted
from runferry.model.data.listing import ListEntry, names_of
from runferry.model.data.state import RERUN, Job, Request
from runferry.model.rules.flakiness import JobResult
from runferry.results.markdown import one_line
from runferry.results.wording import is_red
from runferry.store import database, history, queries, rows
from runferry.store.spool import Spool

SHORTEST_PREFIX = 3
LISTED = 10
CHUNK_BYTES = 1 << 20
FOLLOW_SECONDS = 0.5

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Selection:
    """A request, or one of its jobs, that the operator has named."""

    request: Request
    job: Job | None = None

    @property
    def id(self) -> str:
        return self.job.id if self.job else self.request.id

    def __str__(self) -> str:
        if self.job:
            return f"job {self.job.id} ({one_line(self.job.spec.name, 200)})"
        return f"request {self.request.id} ({one_line(self.request.intent.settings.name, 200)})"


class NotAdmittedError(InputError):
    """The operator has named a request of which the record has only a trace."""

    def __init__(self, entry: ListEntry) -> None:
        super().__init__(f"The request {entry.id} has no jobs, since it was {entry.state}: {entry.reason}")
        self.entry = entry


@contextmanager
def open_reader(state_dir: Path) -> Iterator["Reader"]:
    with database.reading(state_dir) as connection:
        yield Reader(state_dir, connection)


def require_record(state_dir: Path) -> None:
    """For commands that remove things. A missing record reads as empty, so every live job would look unused."""
    if not (state_dir / database.FILE_NAME).exists():
        raise InputError(f"{state_dir} has no record to tell live jobs by. Start the daemon first.")


class Reader:
    """What the operator's commands ask of the record."""

    def __init__(self, state_dir: Path, connection: database.Connection) -> None:
        self.connection = connection
        self._state_dir = state_dir

    def ask_again(self, question: Callable[["Reader"], Answer]) -> Answer:
        """For a command that waits. An older daemon's record is read from a copy, so that one is opened anew."""
        if database.path_of(self.connection).name:  # a copy has none
            return question(self)
        with open_reader(self._state_dir) as reader:
            return question(reader)

    def open_requests(self) -> list[Request]:
        return rows.load_open(self.connection)

    def last_closed(self, count: int) -> list[Request]:
        return queries.last_closed(count, self.connection)

    def entries(self, count: int, **filters: object) -> list[ListEntry]:
        """Newest first. A filter that is None lets all pass."""
        given = {name: value for name, value in filters.items() if value is not None}
        return queries.list_entries(count, given, self.connection)

    def active_since(self, time: float) -> Iterator[Request]:
        return self._load(queries.ids_open_since(time, self.connection))

    def histories(self, since: float) -> Iterator[list[JobResult]]:
        return history.all_results(since, self.connection)

    def unfinished_jobs(self) -> int:
        return queries.count_unfinished_jobs(self.connection)

    def count_jobs_on(self, target: str) -> int:
        """How many jobs the target has, with those whose files are still being read from it."""
        return sum(_is_on(job, target) for each in self.open_requests() for job in each.jobs_and_allocations)

    def select_live(self, repository: str | None, target: str | None) -> list[Selection]:
        """A repository's open requests; or, with a target, the jobs that are on it or can go nowhere else."""
        requests = [
            each
            for each in self.open_requests()
            if repository is None or each.origin.repository.name.lower() == repository.lower()
        ]
        if target is None:
            return [each for each in map(Selection, requests) if not self.has_ended(each)]
        return [
            Selection(request, job)
            for request in requests
            for job in request.jobs
            if job.phase != "done" and job.target == target and not (job.phase == "waiting" and job.choices)
        ]

    def has_work_left(self) -> bool:
        """Verdicts, uploads and clean-up count. A bisection does not, since it pauses during a drain."""
        if self.unfinished_jobs():
            return True
        bisections = (request.followups.get("bisect") for request in self.open_requests())
        return any(each is None or each.status != "pending" for each in bisections)

    def timeline(self, job: Job) -> list[tuple[float, str]]:
        return queries.timeline(job, self.connection)

    def refresh(self, job: Job) -> Job:
        return queries.reload_job(job, self.connection)

    def has_ended(self, found: Selection) -> bool:
        """Whether nothing of it runs or will run. A request's bisection counts."""
        if found.job:
            return self.refresh(found.job).phase == "done"
        if any(self.refresh(job).phase != "done" for job in found.request.jobs):
            return False
        followups = [
            followup for request in self._load([found.id]) for followup in request.followups.values()
        ]
        reruns = self._load(str(followup.memo[RERUN]) for followup in followups if RERUN in followup.memo)
        return all(each.status != "pending" for each in followups) and all(each.outcome for each in reruns)

    def find(self, word: str) -> Selection:
        """Look up an id, a scheduler's id, a name, or the start of an id.

        If several have that name, the newest is meant. Raises NotAdmittedError for a request without jobs.
        """
        word = word.encode(errors="replace").decode()  # an argument need not be UTF-8
        for request in self._load(queries.ids_mentioning(word, self.connection)):
            if named := [each for each in _everything([request]) if word in _names(each)]:
                return _only(named[-1:] if len(named) == 2 and not named[0].job else named, word)
        requests = self._load(queries.ids_starting(word, LISTED, self.connection))
        fitting = [each for each in _everything(requests) if _starts(each, word)]
        if not fitting and len(word) >= SHORTEST_PREFIX:
            for entry in self.entries(1, id_start=word, unadmitted=True):
                raise NotAdmittedError(entry)
        return _only(fitting, word)

    def find_live(self, word: str) -> Selection:
        """For `cancel`, which must not guess: the word has to fit just one thing that has not ended."""
        live = [
            each for each in _everything(self.open_requests()) if each.job is None or each.job.phase != "done"
        ]
        with_that_id = [each for each in live if each.id == word]
        if fitting := with_that_id or [each for each in live if word in _names(each)]:
            # A request whose only job has its name is one thing.
            is_one = [each.id for each in fitting[1:]] == [job.id for job in fitting[0].request.jobs]
            return _only(fitting[:1] if is_one else fitting, word)
        found = self.find(word)  # so that an ended job's number is not taken for the start of a live id
        if all(each.id != found.id for each in live):
            raise InputError(f"The {found} has already ended.")
        return found

    def _load(self, ids: Iterable[str]) -> Iterator[Request]:
        for request_id in ids:
            yield from rows.load_by_id(self.connection, request_id)


def _is_on(job: Job, target: str) -> bool:
    return any(each.target == target and each.stage != "ended" for each in job.unreleased_attempts)


def _everything(requests: Iterable[Request]) -> Iterator[Selection]:
    for request in requests:
        yield Selection(request)
        yield from (Selection(request, job) for job in request.jobs)


def _names(found: Selection) -> set[str]:
    return names_of(found.job) if found.job else {found.id, found.request.intent.settings.name}


def _starts(found: Selection, word: str) -> bool:
    return len(word) >= SHORTEST_PREFIX and found.id.startswith(word)


def _only(fitting: list[Selection], word: str) -> Selection:
    if not fitting:
        raise InputError(f"No request or job is called {quoted(word)}. `runferry list` shows the requests.")
    if len(fitting) > 1:
        raise InputError(f"{quoted(word)} fits more than one. Give the id of:{_listing(fitting)}")
    return fitting[0]


def _listing(several: list[Selection]) -> str:
    more = [f"and {len(several) - LISTED} more"] if len(several) > LISTED else []
    return "".join(f"\n  {each}" for each in (*several[:LISTED], *more))


def job_of(found: Selection) -> Job:
    jobs = [found.job] if found.job else found.request.jobs
    if len(jobs) != 1:
        several = [Selection(found.request, job) for job in jobs]
        raise InputError(f"The {found} has several jobs:{_listing(several)}")
    return jobs[0]


def failed_jobs(found: Selection) -> list[Job]:
    return list(filter(is_red, [found.job] if found.job else found.request.jobs))


def read_log(reader: Reader, spool: Spool, job: Job, follow: bool, tail: int | None) -> Iterator[bytes]:
    """Only as far as the record vouches for it: what lies beyond may be written again after a crash."""
    offset = 0 if tail is None else _start_of_tail(spool, job, tail)
    while True:
        while offset < job.log.size:
            chunk = _read(spool, job, offset)
            offset += len(chunk)
            yield chunk
        if job.phase == "done" or not follow:
            return
        time.sleep(FOLLOW_SECONDS)
        job = reader.ask_again(partial(Reader.refresh, job=job))


def _start_of_tail(spool: Spool, job: Job, lines: int) -> int:
    """Where the log's last lines begin. It is read backwards, since it may be large."""
    if not lines:
        return job.log.size
    end = job.log.size - 1  # a final LF starts no line
    while end > 0:
        start = max(0, end - CHUNK_BYTES)
        before, *after = _read(spool, job, start)[: end - start].rsplit(b"\n", min(lines, CHUNK_BYTES + 1))
        if len(after) == lines:
            return start + len(before) + 1
        end, lines = start, lines - len(after)
    return 0


def _read(spool: Spool, job: Job, offset: int) -> bytes:
    try:
        with spool.log_path(job).open("rb") as file:
            file.seek(offset)
            chunk = file.read(min(CHUNK_BYTES, job.log.size - offset))
    except FileNotFoundError:
        raise InputError(f"The log of {job.id} has expired: see log_days and max_spool_mb.") from None
    if not chunk:
        raise InputError(f"{spool.log_path(job)} is shorter than the record says.")
    return chunk
