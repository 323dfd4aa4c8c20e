"""Each job's latest results on the default branch. They outlive their requests, within bounds of their own."""

import sqlite3
from collections.abc import Iterator

from runferry.model.rules.flakiness import JobResult
from runferry.store.rows import Statement

MAX_RESULTS_PER_JOB = 100
MAX_BYTES = 50 << 20
ROW_BYTES = 250  # what a row and its index entries take beside the result
DAYS = 90

_NEWEST_FIRST = "ORDER BY run DESC, ended_at DESC"


def add(series: str, job_id: str, ended_at: float, result: JobResult) -> list[Statement]:
    """`series` names the job across requests."""
    surplus = f"SELECT rowid FROM history WHERE series = ? {_NEWEST_FIRST} LIMIT -1 OFFSET ?"
    row = (job_id, series, result.run, ended_at, result.model_dump_json(exclude_defaults=True).encode())
    return [
        ("INSERT OR REPLACE INTO history VALUES (?, ?, ?, ?, ?)", row),
        (f"DELETE FROM history WHERE rowid IN ({surplus})", (series, MAX_RESULTS_PER_JOB)),
    ]


def results(series: str, since: float, connection: sqlite3.Connection) -> list[JobResult]:
    """Oldest first."""
    query = f"SELECT result FROM history WHERE series = ? AND ended_at >= ? {_NEWEST_FIRST}"
    found = connection.execute(query, (series, since)).fetchall()
    return [JobResult.model_validate_json(result) for (result,) in reversed(found)]


def all_results(since: float, connection: sqlite3.Connection) -> Iterator[list[JobResult]]:
    """Job by job."""
    for (series,) in connection.execute("SELECT DISTINCT series FROM history").fetchall():
        yield results(series, since, connection)


def expire(now: float, connection: sqlite3.Connection) -> None:
    """Delete what is too old, and then the oldest until the rest fits."""
    connection.execute("DELETE FROM history WHERE ended_at < ?", (now - DAYS * 86400,))
    sizes = "SELECT rowid AS id, sum(length(result) + ?) OVER (ORDER BY rowid DESC) AS total FROM history"
    last_to_go = f"SELECT max(id) FROM ({sizes}) WHERE total > ?"
    connection.execute(f"DELETE FROM history WHERE rowid <= ({last_to_go})", (ROW_BYTES, MAX_BYTES))
