import asyncio
import os
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from runferry.errors import InputError, UnavailableError
from runferry.event_loop import end_tasks
from runferry.store import database, migrations
from runferry.store.record import Record
from tests.support.replies import a_job, a_request


def reopened(folder):
    return Record(database.connect(folder), time.time)


async def test_a_commit_that_fails_loses_nothing(tmp_path):
    connection = database.connect(tmp_path)
    record = Record(connection, time.time)
    record.set_value("big", "x" * 100_000)
    connection.execute("PRAGMA max_page_count = 1")  # as a full disk

    with pytest.raises(UnavailableError, match="full"):
        await record.commit()
    connection.execute("PRAGMA max_page_count = 100000")
    await record.commit()

    assert reopened(tmp_path).get_value("big") == "x" * 100_000


async def test_a_commit_waits_for_no_slow_file_and_is_not_overtaken_by_a_cancelled_one(tmp_path):
    record, let_go = Record(database.connect(tmp_path), time.time), threading.Event()
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    slow_file = asyncio.get_running_loop().run_in_executor(None, let_go.wait)
    try:
        record.set_value("key", "older")
        cancelled = asyncio.create_task(record.commit())
        await asyncio.sleep(0)
        await end_tasks(cancelled)
        record.set_value("key", "newer")
        await asyncio.wait_for(record.commit(), 20)
    finally:
        let_go.set()
        await slow_file
    record.disconnect()

    assert reopened(tmp_path).get_value("key") == "newer"


def test_a_migration_is_applied_once_and_whole_or_not_at_all(tmp_path, monkeypatch):
    def create(connection):
        connection.execute("CREATE TABLE new (a)")

    database.connect(tmp_path).close()
    released = migrations.MIGRATIONS
    monkeypatch.setattr(
        migrations, "MIGRATIONS", (*released, create, lambda db: db.execute("SELECT nonsense"))
    )
    with pytest.raises(Exception, match="nonsense"):
        database.connect(tmp_path)

    monkeypatch.setattr(migrations, "MIGRATIONS", (*released, create))
    database.connect(tmp_path).close()

    assert database.connect(tmp_path).execute("PRAGMA user_version").fetchone() == (len(released) + 1,)


def test_an_older_record_is_read_untouched_and_is_copied_before_its_migration(tmp_path, monkeypatch):
    def version_of(name):
        return sqlite3.connect(tmp_path / name).execute("PRAGMA user_version").fetchone()[0]

    with monkeypatch.context() as older:
        older.setattr(migrations, "MIGRATIONS", migrations.MIGRATIONS[:1])
        database.connect(tmp_path).close()

    with database.reading(tmp_path) as connection:
        assert connection.execute("SELECT * FROM history").fetchall() == []
    assert version_of(database.FILE_NAME) == 1

    database.connect(tmp_path).close()
    assert version_of(database.FILE_NAME) == len(migrations.MIGRATIONS)
    assert version_of("record-format-1.sqlite") == 1


def test_a_newer_record_is_refused_untouched(tmp_path):
    sqlite3.connect(tmp_path / database.FILE_NAME).execute("PRAGMA user_version = 999").connection.close()

    with pytest.raises(InputError, match="newer runferry"):
        database.connect(tmp_path)


async def test_text_that_is_not_unicode_is_stored_with_a_stand_in(tmp_path):
    record, job = reopened(tmp_path), a_job("a")
    request = a_request([job])
    record.add(request)
    job.waiting_for = os.fsdecode(b"caf\xe9")
    record.changed(job, job.waiting_for)

    await record.commit()

    assert reopened(tmp_path).requests[request.id].jobs[0].waiting_for == "caf?"
