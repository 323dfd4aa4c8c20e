"""What became of each request, admitted or not."""

import sqlite3
from contextlib import closing

import pytest
from rich.console import Console, Group

from runferry.model.config.sections import Config
from runferry.operator import status, status_view
from runferry.operator.reading import NotAdmittedError, open_reader
from runferry.store import database, migrations, queries
from runferry.store.control import DRAIN
from tests.support.lab import ROOT
from tests.support.simulation.world import simulated


async def listed(world, **filters):
    await world.life.context.record.commit()
    with open_reader(world.folder / "state") as reader:
        return [(each.id, each.state) for each in reader.entries(10, **filters)]


@simulated
async def test_requests_are_listed_newest_first_and_each_filter_narrows_them(world):
    passed = await world.run({"a": {}})
    failed = await world.run({"a": {"EXIT": 1}})
    world.github.repo.commit({"new": "commit"})
    refused = await world.run({"a": {"target": "nowhere"}})
    running = await world.post({"a": {"SECONDS": 600}})
    await world.until(lambda: len(world.logged("job.started")) == 3)
    everything = [
        (running.id, "open"),
        (refused.id, "refused"),
        (failed.id, "failure"),
        (passed.id, "success"),
    ]
    actor = world.logged("request.admitted")[0]["actor"]

    assert await listed(world, repository="Sandbox/Repo", actor=actor.upper()) == everything
    assert await listed(world, failed=True) == everything[1:3]
    assert await listed(world, commit=refused.ci_job.run.sha[:7].upper()) == everything[:2]
    assert await listed(world, run=refused.ci_job.run.id) == everything[1:2]
    for nothing in ({"repository": "sandbox/other"}, {"actor": "nobody"}, {"pull": 1}, {"commit": "0000000"}):
        assert await listed(world, **nothing) == []

    with open_reader(world.folder / "state") as reader:
        data = status.listed(reader.entries(4), 3, world.now())
    console = Console(width=80)
    lines = console.render_lines(Group(*status_view.listed(data)))
    assert len(lines) == 5 and "There are more" in lines[-1][0].text


@simulated
async def test_the_id_of_a_refused_request_leads_to_its_reason_after_a_restart(world):
    refused = await world.run({"a": {"target": "nowhere"}})
    await world.until(lambda: world.logged("request.refused"))
    await world.stop()

    assert world.logged("request.refused")[0]["request"] == refused.id
    config = Config.model_validate(world.config)
    with open_reader(world.folder / "state") as reader:
        assert "nowhere" in status.details(config, reader, refused.id, world.now())["request"]["reason"]
        assert [each["id"] for each in status.overview(config, reader, world.now())["refusals"]] == [
            refused.id
        ]
        with pytest.raises(NotAdmittedError, match="refused"):
            reader.find_live(refused.id)
    with closing(database.connect(world.folder / "state")) as connection:
        for before, left in ((world.now() - 60, 1), (world.now() + 60, 0)):
            queries.expire_unadmitted(before, connection)
            assert len(queries.list_entries(5, {}, connection)) == left


@simulated
async def test_a_request_that_a_drain_holds_is_listed_until_it_runs_or_is_withdrawn(world):
    await world.run({"a": {}})
    world.life.context.admission_blockers[DRAIN] = "Draining"
    kept, dropped = await world.post({"a": {}}), await world.post({"a": {}})
    await world.until(lambda: kept.answer and dropped.answer)
    assert dict(await listed(world, state="held")).keys() == {kept.id, dropped.id}

    await dropped.withdraw()
    world.life.context.admission_blockers.clear()
    await kept.ended()
    await world.until(lambda: world.logged("request.withdrawn"))

    assert sorted(await listed(world))[1:] == [(kept.id, "success"), (dropped.id, "withdrawn")]


@pytest.mark.parametrize("dump", sorted(ROOT.glob("tests/store/releases/*.sql")), ids=lambda path: path.stem)
def test_the_closed_requests_of_a_release_are_listed_and_found_by_every_name(tmp_path, dump):
    with closing(sqlite3.connect(tmp_path / database.FILE_NAME)) as connection:
        connection.executescript(dump.read_text() + "UPDATE requests SET closed_at = 1;")
        if connection.execute("PRAGMA user_version").fetchone()[0] == len(migrations.MIGRATIONS):
            pytest.skip("it needs no migration")

    with open_reader(tmp_path) as reader:
        [entry], [request] = reader.entries(5), reader.last_closed(5)
        job = request.jobs[1]
        assert entry == entry.with_origin(request.origin) and entry.name == request.intent.settings.name
        assert reader.find(entry.id).id == reader.find(entry.name).id == request.id
        for word in (job.id, job.spec.name, job.spec.key, job.spec.slug, job.attempts[0].native_id):
            assert reader.find(word).id == job.id
        assert not queries.ids_mentioning("run", reader.connection)


@pytest.mark.slow
async def test_the_commands_with_a_pull_request_and_a_refusal(stack, operate):
    job = stack.github.start_job(event="pull_request")
    jobs = "{a: {run: seq 5; exit 1}, b: {run: echo fine}, c: {run: printf unfinished; exit 2}}"
    red = await stack.run(f"{{defaults: {{checkout: false}}, jobs: {jobs}}}", job=job)
    refused = await stack.run("jobs: {a: {run: x, target: nowhere}}")
    request, refused_id = red.result["request"], (await stack.daemon.event("request.refused"))["request"]

    assert refused_id in refused.output and "nowhere" in (await operate("status", refused_id)).output
    assert "The last refusal" in (await operate("status")).output
    [line] = (await operate("list", "--pull", 1, "--json")).json["requests"]
    assert (line["id"], line["state"]) == (request, "failure")
    table = (await operate("list", "--failed")).stdout.splitlines()
    assert [each.split()[0] for each in table] == ["REQUEST", refused_id, request]
    logs = (await operate("logs", request, "--failed", "--tail", 2)).stdout.splitlines()
    assert [each.split()[-2:] for each in logs] == [
        ["(a)", "<=="],
        ["4"],
        ["5"],
        [],
        ["(c)", "<=="],
        ["unfinished"],
    ]
    assert "nothing of" in (await operate("logs", "b", "--failed")).output


@pytest.mark.parametrize(
    "flags", [["--commit", "%"], ["--run", 10**30], ["--limit", 0], ["--repo", "\udcff"]]
)
async def test_bad_filters_are_refused(operate, flags):
    assert (await operate("list", *flags)).code == 2
