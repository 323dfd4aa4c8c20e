"""State that a release stored opens whole in this one, and its running jobs are still followed.

releases/ holds one dump for each release. To add this one's: python -m tests.store.test_releases
"""

import json
import sqlite3
from collections import Counter
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import pytest

from runferry.store import database, migrations
from tests.support.simulation.world import simulate, simulated

RELEASES = Path(__file__).with_name("releases")
JOBS = {
    "done": {"LINES": 2, "TESTS": "pass", "tests": "*.xml"},
    "running": {"LINES": 30, "SECONDS": 30, "secrets": "TOKEN", "matrix": {"n": [1]}},
    "waiting": {"needs": "running"},
}


async def stop_midway(world):
    """The same in every release, so that the sandbox and the cluster fit any release's dump."""
    world.start()
    posted = await world.post(JOBS)
    await world.until(lambda: any("line 9 " in check.text for check in posted.checks))
    await world.stop()
    return posted, world.folder / "state" / database.FILE_NAME


def values_in(row):
    """Its texts and numbers, wherever they stand. Flags have become stages, which are tested by name."""
    if isinstance(row, dict | list):
        return sum(map(values_in, row.values() if isinstance(row, dict) else row), Counter())
    return Counter([row] if row and row is not True else [])


@pytest.mark.parametrize("dump", sorted(RELEASES.glob("*.sql")), ids=lambda path: path.stem)
@simulated
async def test_a_stored_record_opens_whole_and_its_jobs_are_followed(world, dump):
    posted, path = await stop_midway(world)
    path.unlink()
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(dump.read_text())
        tables = {"intent": "intents", "spec": "specs", "state": "jobs"}
        stored = {
            column: [json.loads(text) for [text] in connection.execute(f"SELECT {column} FROM {table}")]
            for column, table in tables.items()
        }
    database.connect(path.parent).close()

    [request] = world.stored()
    rows = {"intent": [request.intent], "spec": [job.spec for job in request.jobs], "state": request.jobs}
    now = {name: [row.model_dump(mode="json") for row in rows[name]] for name in rows}
    assert not values_in(stored) - values_in(now)
    world.start()
    await posted.ended()
    assert [job.conclusion for job in posted.jobs.values()] == ["success"] * 3
    assert (len(world.cluster.runs), len(posted.checks)) == (3, 4)
    assert posted.jobs["running (1)"].log_lines == 30


async def _write_dump(world):
    _, path = await stop_midway(world)
    with closing(sqlite3.connect(path)) as connection:
        lines = [*connection.iterdump(), f"PRAGMA user_version = {len(migrations.MIGRATIONS)};"]
    (RELEASES / f"{version('runferry')}.sql").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    simulate(_write_dump)
