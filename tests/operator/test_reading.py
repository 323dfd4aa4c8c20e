"""Which job a word means, and what `status` makes of the record."""

import sqlite3
from contextlib import closing
from itertools import product

import pytest
from rich.console import Console, Group

from runferry.errors import InputError
from runferry.model.config.sections import Config
from runferry.model.data.children import Child, ScriptEnd
from runferry.model.data.outcome import Outcome
from runferry.model.data.state import Demand, LogState
from runferry.model.rules.usage import current_demand
from runferry.operator import reading, status, status_view
from runferry.operator.reading import open_reader
from runferry.store import database
from runferry.store.spool import Spool
from tests.support.lab import ROOT
from tests.support.replies import a_job
from tests.support.simulation.world import simulated

LONG = {"SECONDS": 5000}


async def running(world, count):
    await world.until(lambda: len(world.logged("job.started")) == count)
    await world.life.context.record.commit()


@simulated
async def test_reading_takes_the_newest_namesake_and_cancelling_never_guesses(world):
    await world.run({"lint": {"SECONDS": 20}})
    first = await world.post({"train": LONG})
    await running(world, 2)
    second = await world.post({"train": LONG})
    await running(world, 3)

    with open_reader(world.folder / "state") as reader:
        newest = reader.find("train")
        assert newest.request.id == second.id
        for word in (newest.id, newest.id[:-2], newest.job.attempts[0].native_id):
            assert reader.find(word).id == reader.find_live(word).id == newest.id
        assert reader.find_live(first.run_file["name"]).id == first.id
        assert reader.find("lint").job.outcome.conclusion == "success"
        for word, complaint in {
            "train": "more than one",
            "request-": "more than one",
            "lint": "already ended",
            world.cluster.runs[0].native_id: "already ended",
            "": "No request or job",
            "%' OR 1 --": "No request or job",
        }.items():
            with pytest.raises(InputError, match=complaint):
                reader.find_live(word)


@simulated
async def test_usage_counts_only_the_time_in_the_period(world):
    await world.run({"train": {"SECONDS": 360}})
    [request] = world.stored()
    job = request.jobs[0]
    job.demand = job.demand.model_copy(update={"nodes": 2, "gpus": 16})
    end = job.attempts[0].ended_at

    def hours(since):
        lines = status.usage([request], since, end + 100)["usage"]
        return [(round(line["node_hours"], 3), round(line["gpu_hours"], 3)) for line in lines]

    assert (hours(0), hours(end - 180), hours(end + 1)) == ([(0.2, 1.6)], [(0.1, 0.8)], [])


@simulated
async def test_each_job_has_one_row_and_what_does_not_fit_the_screen_is_counted(world):
    world.config["targets"]["dgx"]["max_jobs"] = 20
    world.start()
    name = "[/red] " + "long " * 12
    for _ in range(14):
        await world.post({"train": LONG | {"nodes": 2, "matrix": {"n": [f"{name}1", f"{name}2"]}}})
    await running(world, 20)
    with open_reader(world.folder / "state") as reader:
        data = status.overview(Config.model_validate(world.config), reader, world.now())
    data["requests"][0]["jobs"][0]["with_children"]["gpus"] = 16

    def screen(height):
        console = Console(width=80, height=height, force_terminal=True)
        page = status_view.cropped(
            Group(*status_view.fitted_overview(data, console, to_screen=True)), console
        )
        return ["".join(each.text for each in line).rstrip() for line in console.render_lines(page)]

    rows = [line for line in screen(50) if "train ([/red]" in line and line.startswith("reques")]
    assert len(rows) == 28 and rows[0].split()[-3:-1] == ["16", "2"] and "running" in rows[0]
    assert screen(50)[-1] == "8 jobs: All 20 slots of dgx are taken (max_jobs)"
    shown = sum("running dgx" in line for line in screen(24))
    assert len(screen(24)) == 24 and f"and {28 - shown} more jobs, of 14 open requests in all" in screen(24)
    assert len(screen(4)) == 4 and screen(4)[-1].endswith("more lines")


@simulated
async def test_a_request_whose_only_job_has_its_name_is_one_thing_to_cancel(world):
    world.start()
    posted = await world.post({"hello": LONG}, top={"name": "hello"})
    await world.post({"twice": LONG, "other": LONG}, top={"name": "twice"})
    await running(world, 3)

    with open_reader(world.folder / "state") as reader:
        assert reader.find_live("hello").id == posted.id
        with pytest.raises(InputError, match="more than one"):
            reader.find_live("twice")


def test_a_row_counts_running_children_and_not_the_nodes_that_their_parent_gave_back():
    job = a_job("a", demand=Demand(nodes=1, gpus=2))
    times = ({}, {"started_at": 1}, {"started_at": 1, "ended_at": 2})
    job.attempts[0].children = [Child(id="1", state="", nodes=8, gpus=64, **each) for each in times]
    assert current_demand(job) == Demand(nodes=9, gpus=66)

    job.attempts[0].script_end = ScriptEnd(at=3, outcome=Outcome(conclusion="success"))
    assert current_demand(job) == Demand(nodes=8, gpus=64)


@pytest.mark.parametrize("log", [b"", b"\n", b"one\n\nthree and more\n4\n", b"a\nbb\nunfinished"])
def test_a_tail_starts_at_a_line_wherever_the_reads_end(tmp_path, monkeypatch, log):
    spool, job = Spool(tmp_path, 1000), a_job("a", "success", log=LogState(size=len(log)))
    spool.job_folder(job).mkdir(parents=True)
    spool.log_path(job).write_bytes(log + b"not\nvouched for\n")

    for chunk, lines in product((1, 2, 3, 100), (0, 1, 2, 3, 4, 10**30)):
        monkeypatch.setattr(reading, "CHUNK_BYTES", chunk)
        expected = log.splitlines(keepends=True)[-lines:] if lines else []
        assert b"".join(reading.read_log(None, spool, job, False, lines)) == b"".join(expected)


@pytest.mark.parametrize("is_older", [False, True])
def test_a_command_that_waits_sees_news_and_reopens_only_an_older_daemons_record(tmp_path, is_older):
    with closing(sqlite3.connect(tmp_path / database.FILE_NAME)) as daemon:
        daemon.executescript((ROOT / "tests/store/releases/0.1.0.sql").read_text())
        if not is_older:
            database.connect(tmp_path).close()
        with open_reader(tmp_path) as reader:
            assert reader.unfinished_jobs() == 2
            daemon.executescript("DELETE FROM jobs WHERE id LIKE 'running%'")

            assert reader.ask_again(reading.Reader.unfinished_jobs) == 1
            assert reader.ask_again(lambda latest: latest is not reader) == is_older


@simulated
async def test_a_request_that_closes_while_status_reads_is_listed_once(world):
    world.start()
    posted = await world.post({"a": {"SECONDS": 60}})
    await running(world, 1)

    with open_reader(world.folder / "state") as reader:
        read_before_it_closed = reader.open_requests()
        await world.until(lambda: reader.last_closed(1))
        reader.open_requests = lambda: read_before_it_closed
        data = status.overview(Config.model_validate(world.config), reader, world.now())

    assert [(each["id"], each["closed"]) for each in data["requests"]] == [(posted.id, True)]
    assert [target["running"] for target in data["targets"]] == [0]


@simulated
async def test_a_drain_is_over_only_once_the_verdict_is_on_github(world):
    world.start()
    posted = await world.post({"a": {"SECONDS": 60}})
    await running(world, 1)
    world.github.faults.fail("PATCH .*/check-runs/", times=None)
    await world.until(lambda: world.logged("request.finished"))
    await world.life.context.record.commit()

    with open_reader(world.folder / "state") as reader:
        assert not posted.has_ended and not reader.unfinished_jobs() and reader.has_work_left()
