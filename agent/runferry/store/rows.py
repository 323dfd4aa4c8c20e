"""Requests and jobs as rows of the database, and back."""

import json
import sqlite3
from typing import Any

from pydantic_core import PydanticSerializationError

from runferry.model.data.listing import ListEntry, names_of
from runferry.model.data.plan import JobSpec
from runferry.model.data.state import Intent, Job, Request

MAX_NOTES = 200
MAX_NOTE_LENGTH = 2000

Statement = tuple[str, tuple[Any, ...]]


def insert_request(request: Request) -> list[Statement]:
    intent = request.intent
    origin, deployment = intent.origin, intent.deployment and intent.deployment.id
    row = (
        request.id,
        origin.repository.name,
        deployment,
        origin.run_id,
        origin.run_attempt,
        intent.check_name,
        intent.admitted_at,
    )
    entry = ListEntry(
        id=request.id,
        deployment=deployment,
        at=intent.admitted_at,
        repository=origin.repository.name,
        name=intent.settings.name,
    )
    statements: list[Statement] = [
        ("INSERT OR IGNORE INTO requests VALUES (?, ?, ?, ?, ?, ?, ?, NULL, '')", row),
        ("INSERT OR IGNORE INTO intents VALUES (?, ?)", (request.id, intent.model_dump_json())),
        insert_entry(entry.with_origin(origin), request.id),
    ]
    for position, job in enumerate(request.jobs):
        statements += insert_job(job, position)
    return statements


def insert_entry(entry: ListEntry, admitted_as: str | None = None) -> Statement:
    """It takes the place of an earlier entry for its deployment."""
    row = {"request": admitted_as, **entry.model_dump()}
    values = tuple(_storable(each) if isinstance(each, str) else each for each in row.values())
    return f"INSERT OR REPLACE INTO listing ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", values


def store_words(request: Request) -> Statement:
    """The ids and names in a closed request, each on a line, so that a search for one need not load it."""
    words = {request.id, request.intent.settings.name}.union(*map(names_of, request.jobs))
    text = _storable("\n".join(["", *sorted(words), ""]))
    return "UPDATE listing SET words = ? WHERE request = ?", (text, request.id)


def insert_job(job: Job, position: int) -> list[Statement]:
    return [
        ("INSERT OR IGNORE INTO jobs VALUES (?, ?, '')", (job.id, job.request_id)),
        ("INSERT OR IGNORE INTO specs VALUES (?, ?, ?)", (job.id, position, job.spec.model_dump_json())),
    ]


def insert_note(job: Job, at: float, text: str) -> list[Statement]:
    """Past MAX_NOTES, the job's oldest note goes."""
    oldest = "SELECT rowid FROM timeline WHERE job = ? ORDER BY rowid DESC LIMIT 1 OFFSET ?"
    return [
        ("INSERT OR IGNORE INTO timeline VALUES (?, ?, ?)", (job.id, at, _storable(text[:MAX_NOTE_LENGTH]))),
        (f"DELETE FROM timeline WHERE rowid = ({oldest})", (job.id, MAX_NOTES)),
    ]


def execute(statements: list[Statement], connection: sqlite3.Connection) -> None:
    for sql, values in statements:
        connection.execute(sql, values)


def update(row: Request | Job) -> Statement:
    try:
        state = row.model_dump_json()
    except PydanticSerializationError:
        state = _storable(json.dumps(row.model_dump(), ensure_ascii=False))
    if isinstance(row, Job):
        return "UPDATE jobs SET state = ? WHERE id = ?", (state, row.id)
    return "UPDATE requests SET state = ?, closed_at = ? WHERE id = ?", (state, row.closed_at, row.id)


def _storable(text: str) -> str:
    """A file name that is not UTF-8 would otherwise fail the commit, and with it every other request's rows."""
    return text.encode(errors="replace").decode()


def load_open(connection: sqlite3.Connection) -> list[Request]:
    return load_requests(connection, "closed_at IS NULL")


def load_by_id(connection: sqlite3.Connection, request_id: str) -> list[Request]:
    return load_requests(connection, "id = ?", request_id)


def load_requests(connection: sqlite3.Connection, where: str, *values: object) -> list[Request]:
    """With their jobs, oldest first. `where` is SQL over the columns of `requests`."""
    found = connection.execute(
        f"SELECT id, intent, state FROM requests JOIN intents ON request = id WHERE {where} ORDER BY admitted_at",
        values,
    ).fetchall()
    return [
        Request(intent=Intent.model_validate_json(intent), **_load_jobs(connection, id_), **json.loads(state))
        for id_, intent, state in found
    ]


def _load_jobs(connection: sqlite3.Connection, request_id: str) -> dict[str, Any]:
    found = connection.execute(
        "SELECT spec, state FROM jobs JOIN specs ON job = id WHERE request = ? ORDER BY position",
        (request_id,),
    ).fetchall()
    jobs = [Job(spec=JobSpec.model_validate_json(spec), **json.loads(state)) for spec, state in found]
    return {
        "jobs": [job for job in jobs if not job.spec.is_allocation],
        "allocations": [job for job in jobs if job.spec.is_allocation],
    }
