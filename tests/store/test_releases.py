"""State that a release stored opens whole in this one, and its running jobs are still followed.

releases/ holds one dump for each release. To add this one's: python -m tests.store.test_releases
"""

import sqlite3
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import pytest

from runferry.store import database, migrations, rows
from tests.support.release import values_lost_in_opening
from tests.support.simulation.world import simulate, simulated

RELEASES = Path(__file__).with_name("releases")
JOBS = {
    "done": {"LINES": 2, "TESTS": "pass", "tests": "*.xml"},
    "running": {"LINES": 30, "SECONDS": 30, "secrets": "TOKEN", "matrix": {"n": [1]}},
    "waiting": {"needs": "running"},
}


async def stop_midway(world, line):
    """The same in every release, so that the sandbox and the cluster fit any release's dump."""
    world.start()
    posted = await world.post(JOBS)
    await world.until(lambda: any(f"line {line} " in check.text for check in posted.checks))
    await world.stop()
    return posted, world.folder / "state" / database.FILE_NAME


@pytest.mark.parametrize("dump", sorted(RELEASES.glob("*.sql")), ids=lambda path: path.stem)
@simulated
async def test_a_stored_record_opens_whole_and_its_jobs_are_followed(world, dump):
    posted, path = await stop_midway(world, 15)  # so that the spool has all that the dump knows of
    path.unlink()
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(dump.read_text())
    assert not values_lost_in_opening(path.parent)

    world.start()
    await posted.ended()
    assert [job.conclusion for job in posted.jobs.values()] == ["success"] * 3
    assert (len(world.cluster.runs), len(posted.checks)) == (3, 4)
    assert posted.jobs["running (1)"].log_lines == 30


def test_the_fields_that_0_1_0_lacked_or_named_otherwise_are_migrated(tmp_path):
    with closing(sqlite3.connect(tmp_path / database.FILE_NAME)) as connection:
        connection.executescript((RELEASES / "0.1.0.sql").read_text())
        connection.executescript("""
            UPDATE jobs SET state = json_set(
                state, '$.log.dropped', 5,
                '$.attempts[0].memo', json('{"workload": {}, "admitted_at": 7, "troubles": {"start": 8}}')
            ) WHERE id LIKE 'running%';
            UPDATE requests SET state = json_set(state, '$.steps.bisect', json('{"memo": {"search": {"lineup": 9}}}'));
        """)
    with database.reading(tmp_path) as connection:
        [request] = rows.load_open(connection)
    done, running, waiting = request.jobs

    assert (request.stage, request.check.stage, done.check.stage) == ("owned", "open", "closed")
    assert [(each.target, each.stage) for each in done.attempts + running.attempts] == [
        ("dgx", "released"),
        ("dgx", "live"),
    ]
    assert (waiting.stage, running.log.cut) == ("blocked", "the log is over its cap")
    assert running.attempts[0].memo == {"workload": {}, "running_since": 7, "stalls": {"start": 8}}
    assert request.followups["bisect"].memo == {"search": {"image_range": 9}}


async def _write_dump(world):
    _, path = await stop_midway(world, 9)
    with closing(sqlite3.connect(path)) as connection:
        lines = [*connection.iterdump(), f"PRAGMA user_version = {len(migrations.MIGRATIONS)};"]
    (RELEASES / f"{version('runferry')}.sql").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    simulate(_write_dump)
