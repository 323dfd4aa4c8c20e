"""Brings a record that an earlier release wrote into today's form. No other code knows an earlier form.

A record's version is the number of migrations that it has had. A released migration never changes.
"""

import json
import sqlite3
from collections.abc import Callable
from functools import partial

from runferry.model.common.base import Json

_FIRST_TABLES = """
CREATE TABLE requests (
    id TEXT PRIMARY KEY, repository TEXT NOT NULL, deployment INTEGER, run INTEGER, run_attempt INTEGER,
    check_name TEXT NOT NULL, admitted_at REAL NOT NULL, closed_at REAL, state TEXT NOT NULL
);
CREATE INDEX requests_by_deployment ON requests (deployment);
CREATE INDEX requests_by_run ON requests (run);
CREATE INDEX requests_by_closing ON requests (closed_at);
CREATE TABLE intents (
    request TEXT PRIMARY KEY REFERENCES requests ON DELETE CASCADE, intent TEXT NOT NULL
);
CREATE TABLE jobs (
    id TEXT PRIMARY KEY, request TEXT NOT NULL REFERENCES requests ON DELETE CASCADE, state TEXT NOT NULL
);
CREATE INDEX jobs_by_request ON jobs (request);
CREATE TABLE specs (
    job TEXT PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, position INTEGER NOT NULL, spec TEXT NOT NULL
);
CREATE TABLE timeline (
    job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE, at REAL NOT NULL, text TEXT NOT NULL,
    UNIQUE (job, at, text)
);
CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT NOT NULL);
"""

_PASSES_AND_HISTORY = """
CREATE TABLE passes (
    key TEXT PRIMARY KEY, job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE, passed_at REAL NOT NULL
);
CREATE INDEX passes_by_job ON passes (job);
CREATE TABLE history (
    job TEXT PRIMARY KEY, series TEXT NOT NULL, run INTEGER NOT NULL, ended_at REAL NOT NULL,
    result BLOB NOT NULL
);
CREATE INDEX history_by_series ON history (series, run, ended_at);
"""

_LISTING = """
CREATE TABLE listing (
    request TEXT UNIQUE REFERENCES requests ON DELETE CASCADE, id TEXT, deployment INTEGER UNIQUE, at REAL NOT NULL,
    repository TEXT NOT NULL, name TEXT, actor TEXT, event TEXT, ref TEXT, sha TEXT, head_sha TEXT, run INTEGER,
    pull INTEGER, state TEXT, reason TEXT, words TEXT
);
CREATE INDEX listing_by_time ON listing (at);
INSERT OR IGNORE INTO listing SELECT
    id, id, deployment, admitted_at, repository, json_extract(intent, '$.settings.name'),
    json_extract(intent, '$.origin.actor'), json_extract(intent, '$.origin.event'),
    json_extract(intent, '$.origin.ref'), json_extract(intent, '$.origin.sha'),
    json_extract(intent, '$.origin.head_sha'), run, json_extract(intent, '$.origin.pull_request'), NULL, NULL, NULL
FROM requests JOIN intents ON request = id;
UPDATE listing SET words = char(10) || id || char(10) || name || char(10) || (
    SELECT group_concat(value, char(10)) FROM (
        SELECT value FROM jobs JOIN specs ON job = jobs.id,
            json_each(json_extract(spec, '$.id', '$.name', '$.key', '$.slug')) WHERE jobs.request = listing.request
        UNION SELECT json_extract(value, '$.native_id') FROM jobs,
            json_each(jobs.state, '$.all_attempts') WHERE jobs.request = listing.request
    )
) || char(10) WHERE request IN (SELECT id FROM requests WHERE closed_at IS NOT NULL);
"""


def _execute(script: str, connection: sqlite3.Connection) -> None:
    for statement in script.split(";"):  # `executescript` would commit
        connection.execute(statement)


def _rewrite(connection: sqlite3.Connection, table: str, column: str, change: Callable[[Json], None]) -> None:
    """Apply the change, which works in place, to the JSON of every row."""

    def changed(text: str) -> str:
        change(row := json.loads(text))
        return json.dumps(row, ensure_ascii=False, separators=(",", ":"))

    connection.create_function("changed", 1, changed)
    connection.execute(f"UPDATE {table} SET {column} = changed({column})")


def _gather_body(spec: Json) -> None:
    """The fields of every kind of job stood side by side."""

    def take(*names: str) -> Json:
        return {name: spec.pop(name) for name in names if name in spec}

    text, script, manifest = spec.pop("run"), spec.pop("script"), spec.pop("manifest")
    of_run, of_script = take("launch", "shm_bytes"), take("args")
    of_manifest = take("replace", "set", "main_container", "lookups")
    if spec.pop("is_allocation", False):
        spec["body"] = {"kind": "allocation"}
    elif script:
        spec["body"] = {"kind": "script", **script, **of_script}
    elif manifest:
        spec["body"] = {"kind": "manifest", **manifest, **of_manifest}
    elif text is not None:
        spec["body"] = {"kind": "run", "text": text, **of_run}


def _stage_check(check: Json) -> None:
    is_closed, is_creating = check.pop("closed"), check.pop("creating")
    check["may_have_duplicate"] = check.pop("doubted")
    check["stage"] = (
        "closed" if is_closed else "creating" if is_creating else "open" if check["id"] else "absent"
    )


def _stage_attempts(job: Json) -> None:
    """Candidates had a list of their own, and an attempt's stage followed from its flags and its job's phase."""
    chosen, candidates = job.pop("attempts"), job.pop("candidates", [])
    for attempt in chosen:
        attempt.pop("withdrawn", None)
        attempt["stage"] = "released" if attempt.pop("released") else "ended"
    if stage := {"submitting": "submitting", "queued": "live", "running": "live", "ending": "ending"}.get(
        job["phase"]
    ):
        chosen[-1]["stage"] = stage
    for attempt in candidates:
        del attempt["released"]
        attempt["role"] = "withdrawn" if attempt.pop("withdrawn") else "candidate"
        attempt["stage"] = "ended" if attempt["outcome"] else "live" if attempt["native_id"] else "submitting"
    job["all_attempts"] = chosen + candidates


def _update_job(job: Json) -> None:
    _stage_attempts(job)
    _stage_check(job["check"])
    for failed in (job["findings"], *(job["findings"]["tests"] or {}).get("failures", ())):
        _rename(failed, mark="history")
    if job["log"]["dropped"] and not job["log"].get("cut"):
        job["log"]["cut"] = "the log is over its cap"
    for attempt in job["all_attempts"]:
        attempt.setdefault("target", job["target"])
        if "workload" in attempt["memo"]:  # on Kubernetes
            _rename(attempt["memo"], admitted_at="running_since", troubles="stalls")


def _update_request(request: Json) -> None:
    status, is_contested = request.pop("status"), request.pop("may_be_contested", False)
    stages = {None: "admitted", "in_progress": "accepted" if is_contested else "owned"}
    request["stage"] = "given_up" if request.pop("given_up", None) else stages.get(status, "reported")
    for check in (request["check"], *request["pages"]):
        _stage_check(check)
    _rename(request, steps="followups")
    for followup in request["followups"].values():
        _rename(followup["memo"].get("search") or {}, lineup="image_range")


def _rename(row: Json, **new_names: str) -> None:
    row |= {new: row.pop(old) for old, new in new_names.items() if old in row}


def _to_version_3(connection: sqlite3.Connection) -> None:
    _rewrite(connection, "specs", "spec", _gather_body)
    connection.execute(
        """UPDATE jobs SET state = json_insert(
            state, '$.target', (SELECT coalesce(json_extract(spec, '$.target'), '') FROM specs WHERE job = id)
        )"""
    )
    _rewrite(connection, "jobs", "state", _update_job)
    _rewrite(connection, "requests", "state", _update_request)
    connection.execute("CREATE INDEX intents_by_head ON intents (json_extract(intent, '$.origin.head_sha'))")
    _execute(_LISTING, connection)


MIGRATIONS: tuple[Callable[[sqlite3.Connection], None], ...] = (
    partial(_execute, _FIRST_TABLES),
    partial(_execute, _PASSES_AND_HISTORY),
    _to_version_3,
)


def migrate(connection: sqlite3.Connection, version: int) -> None:
    """From this version to the latest in one transaction, so that a failure leaves the record as it was."""
    with connection:
        connection.execute("BEGIN")
        for number, migration in enumerate(MIGRATIONS[version:], start=version + 1):
            migration(connection)
            connection.execute(f"PRAGMA user_version = {number}")
