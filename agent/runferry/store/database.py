"""The SQLite file: its schema, its migrations, and what its errors mean."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from pydantic import ValidationError

from runferry.errors import DiskError, InputError, RecordError

FILE_NAME = "record.sqlite"

Connection = sqlite3.Connection

# The schema version is the number of migrations applied. Append only: released ones never change.
MIGRATIONS = (
    """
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
    """,
    """
    CREATE TABLE passes (
        key TEXT PRIMARY KEY, job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE, passed_at REAL NOT NULL
    );
    CREATE INDEX passes_by_job ON passes (job);
    CREATE TABLE history (
        job TEXT PRIMARY KEY, series TEXT NOT NULL, run INTEGER NOT NULL, ended_at REAL NOT NULL,
        result BLOB NOT NULL
    );
    CREATE INDEX history_by_series ON history (series, run, ended_at);
    """,
)


def connect(state_dir: Path) -> sqlite3.Connection:
    """Open the record for writing, and bring its schema up to date."""
    path = state_dir / FILE_NAME
    try:
        connection = sqlite3.connect(path, timeout=30, check_same_thread=False)
        connection.execute("PRAGMA journal_mode = TRUNCATE")  # never WAL: state folders are often on NFS
        connection.execute("PRAGMA foreign_keys = ON")
        version = _version(connection, path)
        for number, script in enumerate(MIGRATIONS[version:], start=version + 1):
            with connection:
                connection.executescript(f"BEGIN; {script} PRAGMA user_version = {number};")
    except sqlite3.Error as error:
        raise explain(error, path, "open") from None
    return connection


def connect_to_read(state_dir: Path) -> sqlite3.Connection:
    """For the operator's commands, beside a running daemon or without one."""
    path = state_dir / FILE_NAME
    try:
        # Not `mode=ro`: after a crash, the first reader has to roll the journal back.
        connection = sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True, timeout=30)
        connection.execute("PRAGMA query_only = ON")
        _version(connection, path)
    except sqlite3.Error as error:
        raise explain(error, path, "read") from None
    return connection


@contextmanager
def reading(state_dir: Path) -> Iterator[sqlite3.Connection]:
    """Before the daemon's first start, the record reads as empty."""
    path = state_dir / FILE_NAME
    if path.exists():
        connection = connect_to_read(state_dir)
    else:
        connection = sqlite3.connect(":memory:")
        connection.executescript("".join(MIGRATIONS))
    try:
        with closing(connection):
            yield connection
    except (sqlite3.Error, json.JSONDecodeError, ValidationError) as error:
        raise explain(error, path, "read") from None


def explain(error: Exception, path: Path, verb: str) -> DiskError:
    """An error of SQLite, or of a row that cannot be parsed, with its true cause and the remedy."""
    code = getattr(error, "sqlite_errorname", "")
    loss = "With a new record, open requests end with an error and their jobs are removed"
    if code == "SQLITE_READONLY_DBMOVED":
        return RecordError(f"{path} was deleted or moved. Put it back, or restart the daemon. {loss}")
    if isinstance(error, ValueError) or code.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        return RecordError(
            f"{path} is corrupt. Restore a backup, or move it away, and start the daemon. {loss}"
        )
    return DiskError(f"Cannot {verb} {path}: {error}")


def path_of(connection: sqlite3.Connection) -> Path:
    return Path(connection.execute("PRAGMA database_list").fetchone()[2])


def _version(connection: sqlite3.Connection, path: Path) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > len(MIGRATIONS):
        raise InputError(f"{path} was written by a newer runferry (schema {version}). Upgrade this one.")
    return version
