"""How long `list` and `status` take on a large record, from the start of the process to its end.

The rows are copies of those that the daemon stores for a simulated request. 140 jobs are still running.
The record is in the page cache, as it is beside a running daemon.
"""

import os
import statistics
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

import tomli_w

from bench.figures import main, show
from runferry.store import database, rows
from tests.support.simulation.world import simulate
from tests.support.stack import RUNFERRY

TARGET_SECONDS = 1
OPEN_JOBS = 140


def templates(size):
    """A request that has passed, and one that is running."""

    async def story(world):
        world.config["targets"]["dgx"]["max_jobs"] = size
        keys = {"matrix": {"n": list(range(size))}, "LINES": 5, "TESTS": "pass", "tests": "*.xml"}
        await world.run({"train": keys})
        await world.post({"train": keys | {"SECONDS": 5000}})
        await world.until(
            lambda: len(world.logged("job.started")) == 2 * size and world.stored()[0].closed_at
        )
        await world.life.context.record.commit()
        return world.stored()

    return simulate(story)


def copy_of(template, number):
    """Its ids, commit, run and pull request follow from the number."""
    request, intent = template.model_copy(deep=True), template.intent
    sha = f"{number:08x}" * 5
    origin = {
        "sha": sha,
        "head_sha": sha,
        "run_id": number,
        "pull_request": number,
        "actor": f"user{number % 50}",
    }
    request.intent = intent.model_copy(
        update={
            "submission": intent.submission.model_copy(update={"id": sha[:16]}),
            "origin": intent.origin.model_copy(update=origin),
            "deployment": intent.deployment.model_copy(update={"id": number}),
            "admitted_at": intent.admitted_at + number,
        }
    )
    for index, job in enumerate(request.jobs):
        job.request_id, job.attempts[0].native_id = request.id, f"{number}0{index}"
        job.spec = job.spec.model_copy(update={"id": f"train-{index}-{number}"})
    return request


def fill(folder, jobs, size):
    passed, running = templates(size)
    with closing(database.connect(folder)) as connection, connection:
        for number in range(1, jobs // size + 1):
            request = copy_of(passed if number * size <= jobs - OPEN_JOBS else running, number)
            updates = map(rows.update, [request, *request.jobs])
            closing_it = [rows.store_words(request)] if request.closed_at else []
            rows.execute([*rows.insert_request(request), *updates, *closing_it], connection)


def seconds_of(command, config, expected):
    """On the clock, and of CPU."""
    began, used = time.perf_counter(), sum(os.times()[2:4])
    done = subprocess.run([*RUNFERRY, *command.split(), "--config", config], capture_output=True, text=True)
    assert expected in done.stdout + done.stderr, done
    return time.perf_counter() - began, sum(os.times()[2:4]) - used


def measure(jobs=90_000, repeats=3):
    oldest = "00000001" * 2
    commands = {  # each search has to pass over the whole record
        "list": "There are more",
        "list --failed": "No request fits",
        "list --actor nobody": "No request fits",
        "list --commit 00000001": oldest,
        "list --pull 1": oldest,
        "status": "more jobs",
        f"status {oldest}": "passed",
        "status 100": oldest,
        "status unknown": "No request or job",
    }
    for size in (10, 1):
        with tempfile.TemporaryDirectory() as name:
            folder, config = Path(name), Path(name, "config.toml")
            settings = {
                "github": {"app_id": 1, "private_key_file": "app.pem"},
                "targets": {"dgx": {"kind": "local"}},
            }
            config.write_text(tomli_w.dumps({"state_dir": name, **settings}))
            fill(folder, jobs, size)
            note = f"median of {repeats}; a record of {(folder / database.FILE_NAME).stat().st_size / 1e6:.0f} MB"
            for command, expected in commands.items():
                samples = [seconds_of(command, config, expected) for _ in range(repeats)]
                seconds, cpu = map(statistics.median, zip(*samples, strict=True))
                show(
                    f"{jobs:,} jobs in requests of {size}: {command}",
                    seconds,
                    "s",
                    TARGET_SECONDS,
                    f"{cpu:.2f} s of CPU; {note}",
                )


if __name__ == "__main__":
    main(measure)
