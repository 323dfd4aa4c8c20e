"""Questions about requests that may no longer be in memory, and their removal. Each takes a connection last."""

import json
import sqlite3
from collections.abc import Mapping, Sequence
from typing import Any

from runferry.model.data.listing import ListEntry
from runferry.model.data.state import Intent, Job, Request
from runferry.store import rows

MAX_UNADMITTED = 10_000

_STATE = "coalesce(listing.state, json_extract(requests.state, '$.outcome.conclusion'), 'open')"
_FILTERS = {
    "id_start": "substr(listing.id, 1, length(:id_start)) = :id_start",
    "repository": "listing.repository = :repository COLLATE NOCASE",
    "actor": "actor = :actor COLLATE NOCASE",
    "run": "listing.run = :run",
    "commit": "(sha LIKE :commit || '%' OR head_sha LIKE :commit || '%')",
    "pull": "pull = :pull",
    "failed": f"{_STATE} IN ('failure', 'timed_out', 'refused', 'lost')",
    "unadmitted": "request IS NULL",
    "state": "request IS NULL AND listing.state = :state",
}

# The requests whose files are used by one that is open, or that closed after a given time.
_INHERITED = """SELECT value FROM requests AS heir, json_each(heir.state, '$.inherits_from')
    WHERE heir.closed_at IS NULL OR heir.closed_at > ?"""


def fact(key: str, connection: sqlite3.Connection) -> Any:
    """What `Record.set_value` stored, or None."""
    row = connection.execute("SELECT value FROM facts WHERE key = ?", (key,)).fetchone()
    return json.loads(row[0]) if row else None


def has_request(request_id: str, connection: sqlite3.Connection) -> bool:
    return bool(_column(connection, "SELECT id FROM requests WHERE id = ?", request_id))


def has_deployment(deployment_id: int, connection: sqlite3.Connection) -> bool:
    return bool(_column(connection, "SELECT id FROM requests WHERE deployment = ?", deployment_id))


def namesakes(request: Request, events: Sequence[str], connection: sqlite3.Connection) -> list[Request]:
    """The requests of its run or of these events that have its check name on its commit. They lack their jobs."""
    query = """SELECT intent, state FROM intents JOIN requests ON request = id
        WHERE json_extract(intent, '$.origin.head_sha') = ? AND json_extract(intent, '$.origin.repository.id') = ?
        AND check_name = ?
        AND (run = ? OR json_extract(intent, '$.origin.event') IN (SELECT value FROM json_each(?)))"""
    origin = request.origin
    values = (
        origin.head_sha,
        origin.repository.id,
        request.intent.check_name,
        origin.run_id,
        json.dumps(events),
    )
    return [
        Request(intent=Intent.model_validate_json(intent), **json.loads(state))
        for intent, state in connection.execute(query, values)
    ]


def holds_attempt(job_id: str, mark: str, connection: sqlite3.Connection) -> bool:
    """Whether an open request has this attempt, and has not released it."""
    held = """SELECT 1 FROM jobs JOIN requests ON request = requests.id,
        json_each(jobs.state, '$.all_attempts') AS attempt WHERE jobs.id = ? AND closed_at IS NULL
        AND json_extract(attempt.value, '$.mark') = ? AND json_extract(attempt.value, '$.stage') != 'released'"""
    return connection.execute(held, (job_id, mark)).fetchone() is not None


def was_open_after(
    request_id: str | None, job_id: str | None, time: float, connection: sqlite3.Connection
) -> bool:
    """Whether the request (or else the job's), or one that inherits from it, is open or closed after that time."""
    recent = f"""SELECT 1 FROM requests WHERE id = coalesce(?, (SELECT request FROM jobs WHERE id = ?))
        AND (closed_at IS NULL OR closed_at > ? OR id IN ({_INHERITED}))"""
    return connection.execute(recent, (request_id, job_id, time, time)).fetchone() is not None


def earlier_attempts_request(request: Request, connection: sqlite3.Connection) -> str | None:
    """The id of the request with this one's name in the latest earlier attempt of its workflow run."""
    latest = """SELECT id FROM requests WHERE run = ? AND run_attempt < ? AND check_name = ?
        AND deployment IS NOT NULL ORDER BY run_attempt DESC LIMIT 1"""
    values = (request.origin.run_id, request.origin.run_attempt, request.intent.check_name)
    return next((found for (found,) in connection.execute(latest, values)), None)


def inherited_requests(since: float, connection: sqlite3.Connection) -> set[str]:
    """The ids of the requests whose files are used by one that is open, or that closed after `since`."""
    return {found for (found,) in connection.execute(_INHERITED, (since,))}


def created_at(connection: sqlite3.Connection) -> float:
    """When the record was made, or 0 if no daemon has run yet."""
    return float(fact("created-at", connection) or 0)


def used_bytes(connection: sqlite3.Connection) -> int:
    """SQLite reuses the pages of deleted rows, so the file grows only when this does."""
    used = """SELECT (page_count - freelist_count) * page_size
        FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
    return int(connection.execute(used).fetchone()[0])


def delete_oldest(closed_before: float, count: int, connection: sqlite3.Connection) -> int:
    """Delete up to `count` closed requests with all that belongs to them, and return how many."""
    chosen = (
        f"SELECT id FROM requests WHERE closed_at < ? AND id NOT IN ({_INHERITED}) ORDER BY closed_at LIMIT ?"
    )
    return connection.execute(
        f"DELETE FROM requests WHERE id IN ({chosen})", (closed_before, closed_before, count)
    ).rowcount


def expire_unadmitted(before: float, connection: sqlite3.Connection) -> None:
    newest = "SELECT rowid FROM listing WHERE request IS NULL AND at >= ? ORDER BY at DESC LIMIT ?"
    connection.execute(
        f"DELETE FROM listing WHERE request IS NULL AND rowid NOT IN ({newest})", (before, MAX_UNADMITTED)
    )


def list_entries(
    count: int, filters: Mapping[str, object], connection: sqlite3.Connection
) -> list[ListEntry]:
    """The newest that pass all these `_FILTERS`."""
    columns = {name: f"listing.{name}" for name in ListEntry.model_fields} | {
        "state": _STATE,
        "reason": "coalesce(reason, json_extract(requests.state, '$.outcome.reason'))",
    }
    query = f"""SELECT {", ".join(columns.values())} FROM listing LEFT JOIN requests ON request = requests.id
        WHERE {" AND ".join(["1", *(_FILTERS[name] for name in filters)])} ORDER BY at DESC LIMIT :count"""
    found = connection.execute(query, {**filters, "count": count}).fetchall()
    return [ListEntry(**dict(zip(columns, row, strict=True))) for row in found]


def last_closed(count: int, connection: sqlite3.Connection) -> list[Request]:
    latest = "SELECT id FROM requests WHERE closed_at IS NOT NULL ORDER BY closed_at DESC LIMIT ?"
    return rows.load_requests(connection, f"id IN ({latest})", count)


def ids_open_since(time: float, connection: sqlite3.Connection) -> list[str]:
    return _column(connection, "SELECT id FROM requests WHERE coalesce(closed_at, ?1) >= ?1", time)


def ids_starting(prefix: str, count: int, connection: sqlite3.Connection) -> list[str]:
    """The requests whose id, or one of whose jobs' ids, starts so."""
    starting = """SELECT id FROM requests WHERE id BETWEEN ?1 AND ?2
        UNION SELECT request FROM jobs WHERE id BETWEEN ?1 AND ?2 LIMIT ?3"""
    return _column(connection, starting, prefix, prefix + "~", count)


def ids_mentioning(word: str, connection: sqlite3.Connection) -> list[str]:
    """The requests that may have something of that name, newest first. Any open one may."""
    query = """SELECT request FROM listing WHERE request IS NOT NULL AND (words IS NULL OR instr(words, ?))
        ORDER BY at DESC"""
    return _column(connection, query, f"\n{word}\n")


def count_unfinished_jobs(connection: sqlite3.Connection) -> int:
    query = """SELECT count(*) FROM requests JOIN jobs ON request = requests.id
        WHERE closed_at IS NULL AND json_extract(jobs.state, '$.phase') != 'done'"""
    return int(_column(connection, query)[0])


def timeline(job: Job, connection: sqlite3.Connection) -> list[tuple[float, str]]:
    return connection.execute(
        "SELECT at, text FROM timeline WHERE job = ? ORDER BY rowid", (job.id,)
    ).fetchall()


def reload_job(job: Job, connection: sqlite3.Connection) -> Job:
    found = _column(connection, "SELECT state FROM jobs WHERE id = ?", job.id)
    return Job(spec=job.spec, **json.loads(found[0])) if found else job


def _column(connection: sqlite3.Connection, query: str, *values: object) -> list[str]:
    return [row[0] for row in connection.execute(query, values).fetchall()]
