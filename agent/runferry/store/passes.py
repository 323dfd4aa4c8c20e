"""For each key, the job that passed last, unless one has failed since. A pass goes with its request."""

import json
import sqlite3
from collections.abc import Mapping

from runferry.model.data.state import Job
from runferry.store.rows import Statement


def remember(key: str, job: Job) -> Statement:
    return "INSERT OR REPLACE INTO passes VALUES (?, ?, ?)", (key, job.id, job.ended_at)


def void(job: Job) -> Statement:
    return "DELETE FROM passes WHERE key = ?", (job.pass_key,)


def find(oldest: Mapping[str, float], connection: sqlite3.Connection) -> dict[str, tuple[str, str]]:
    """By key, the request and job of each pass that is no older than the time given for that key."""
    query = """SELECT passes.key, request, job FROM json_each(?) AS wanted
        JOIN passes ON passes.key = wanted.key AND passed_at >= wanted.value JOIN jobs ON jobs.id = job"""
    return {key: (request, job) for key, request, job in connection.execute(query, (json.dumps(oldest),))}
