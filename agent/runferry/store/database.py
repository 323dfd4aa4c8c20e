"""The SQLite file: how it is opened, and what its errors mean."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from pydantic import ValidationError

from runferry.errors import DiskError, InputError, RecordError
from runferry.store import migrations

FILE_NAME = "record.sqlite"

Connection = sqlite3.Connection


def connect(state_dir: Path) -> sqlite3.Connection:
    """Open the record for writing, and bring it up to date. The earlier release can go back to a copy."""
    path = state_dir / FILE_NAME
    try:
        connection = sqlite3.connect(path, timeout=30, check_same_thread=False)
        connection.execute("PRAGMA journal_mode = TRUNCATE")  # never WAL: state folders are often on NFS
        connection.execute("PRAGMA foreign_keys = ON")
        version = _version(connection, path)
        if 0 < version < len(migrations.MIGRATIONS):
            with closing(sqlite3.connect(path.with_name(f"record-format-{version}.sqlite"))) as copy:
                connection.backup(copy)
        migrations.migrate(connection, version)
    except sqlite3.Error as error:
        raise explain(error, path, "open") from None
    return connection


def connect_to_read(state_dir: Path) -> sqlite3.Connection:
    """For the operator's commands, beside a running daemon or without one."""
    path = state_dir / FILE_NAME
    try:
        # Not `mode=ro`: after a crash, the first reader has to roll the journal back.
        connection = sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True, timeout=30)
        version = _version(connection, path)
        if version < len(migrations.MIGRATIONS):  # an older daemon may still use it, so a copy is migrated
            with closing(connection) as stored:
                stored.backup(connection := sqlite3.connect(""))
            migrations.migrate(connection, version)
        connection.execute("PRAGMA query_only = ON")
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
        migrations.migrate(connection, 0)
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
    if version > len(migrations.MIGRATIONS):
        raise InputError(f"{path} was written by a newer runferry (schema {version}). Upgrade this one.")
    return version
