"""Which job a word means, and what `status` makes of the record."""

import pytest
from rich.console import Console, Group

from runferry.errors import InputError
from runferry.model.config.sections import Config
from runferry.operator import status, status_view
from runferry.operator.reading import open_reader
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
async def test_a_large_request_shows_its_trouble_first_and_names_stay_text(world):
    world.start()
    matrix = {"matrix": {"n": list(range(14))}, "needs": "lint", "if": "always"}
    await world.post({"wide": LONG | matrix, "lint": {"EXIT": 1, "matrix": {"n": ["[/red]"]}}})
    await world.until(lambda: len(world.logged("job.submitted")) == 15)
    await world.life.context.record.commit()

    with open_reader(world.folder / "state") as reader:
        data = status.overview(Config.model_validate(world.config), reader, world.now())
    console = Console(width=200)
    with console.capture() as shown:
        console.print(Group(*status_view.overview(data)))

    lines = shown.get().splitlines()
    assert next(line for line in lines if "dgx" in line and "(" in line).startswith("lint ([/red])")
    assert lines[-1].startswith("and 3 more: runferry status request-1")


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
