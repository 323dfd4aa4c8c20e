"""Trouble with one request's files, or with one target, stays there. On virtual time."""

import asyncio
import shutil
from types import SimpleNamespace

import pytest

from runferry.daemon.attempts import staging
from runferry.daemon.core.loops import repeat
from runferry.daemon.core.transitions import stop_job
from runferry.daemon.intake import polling
from runferry.errors import UnavailableError
from runferry.event_loop import end_tasks
from runferry.model.data.outcome import Outcome
from runferry.store.record import Changes
from runferry.store.spool import Spool
from tests.support.simulation.cluster import Cluster, SimulatedTarget
from tests.support.simulation.world import SECRET, simulated


def add_target(world, name):
    world.clusters[name] = Cluster(world.now)
    world.config["targets"][name] = {"kind": "local"}
    world.policy["targets"].append(name)


@simulated
async def test_deleting_a_running_jobs_stored_log_costs_only_those_lines(world):
    world.start()
    posted = await world.post({"a": {"SECONDS": 10, "LINES": 10}, "b": {"SECONDS": 10, "LINES": 10}})
    await asyncio.sleep(7)

    shutil.rmtree(world.folder / "state" / "requests")

    assert (await posted.ended(60)).summary.conclusion == "success"


@simulated
async def test_a_source_that_cannot_be_removed_holds_up_no_verdict(world, monkeypatch):
    def refuse(spool, request_id):
        raise PermissionError("Permission denied")

    monkeypatch.setattr(Spool, "remove_sources", refuse)
    first = await world.run({"a": {}})

    assert (await world.run({"a": {}})).answer.state == "success"
    assert world.logged("loop.failed")[0]["request"] == first.id
    world.events.clear()


@simulated
async def test_a_job_of_a_removed_target_is_lost_and_is_swept_when_the_target_is_back(world):
    add_target(world, "eks")
    world.start()
    posted = await world.post({"a": {"target": "eks", "SECONDS": 1e6}})
    await world.until(lambda: world.logged("job.started"))
    await world.stop()
    section = world.config["targets"].pop("eks")
    world.policy["targets"].remove("eks")
    world.start()
    assert (await posted.ended()).jobs["a"].cause == "lost"
    await world.stop()

    world.config["targets"]["eks"] = section
    world.start()

    await world.until(lambda: not world.clusters["eks"].live(), 120)


@simulated
async def test_a_bug_in_one_target_ends_no_daemon_and_is_logged_once(world):
    class Broken(SimulatedTarget):
        async def hold_lease(self, holder, seconds):
            raise KeyError("metadata")

    add_target(world, "eks")
    kinds = {"dgx": SimulatedTarget, "eks": Broken}
    world.open_target = lambda _, site: kinds[site.name](world.clusters[site.name], site)

    assert (await world.run({"a": {"target": "dgx", "SECONDS": 60}})).answer.state == "success"
    assert [line["loop"] for line in world.logged("loop.failed")] == ["lease:eks"]
    world.events.clear()


@simulated
async def test_a_backlog_is_not_listed_again_while_it_is_worked_off(world, monkeypatch):
    monkeypatch.setattr(polling, "IN_HAND", 4)
    for _ in range(6):
        await world.post({"a": {}})

    with world.github.faults.outage("GET .*/statuses", status=502):
        world.start()
        await asyncio.sleep(30)

    lists = [
        each for each in world.github.requests(caller="installation") if each.path.endswith("/deployments")
    ]
    assert sum(each.status == 200 for each in lists) == 1
    await world.until(lambda: len(world.cluster.runs) == 6)


@simulated
async def test_a_bug_in_a_submit_fails_its_jobs_and_leaves_none_running(world):
    class Choking(SimulatedTarget):
        async def submit(self, launches):
            answers = await super().submit(launches)
            if launches[0].spec.key == "odd":
                raise KeyError("odd")
            return answers

    world.open_target = lambda _, site: Choking(world.cluster, site)

    odd = (await world.run({"odd": {"SECONDS": 1e6}})).jobs["odd"]

    assert odd.conclusion == "failure" and "KeyError" in odd.reason and not world.cluster.live()
    assert (await world.run({"plain": {}})).answer.state == "success"
    world.events.clear()


@pytest.mark.slow
@simulated
async def test_a_bug_that_one_attempt_causes_in_a_shared_call_costs_only_its_job(world):
    class Choking(SimulatedTarget):
        async def observe(self, handles):
            if any(handle.spec.key == "odd" for handle in handles):
                raise KeyError("odd")
            return await super().observe(handles)

    world.open_target = lambda _, site: Choking(world.cluster, site)
    world.config["targets"]["dgx"]["poll_seconds"] = 60
    world.start()
    posted = await world.post({"a": {}, "odd": {}, "b": {}})

    await world.until(lambda: len(world.logged("job.finished")) == 2, 10)
    jobs = (await posted.ended(2100)).jobs
    assert [job.conclusion for job in jobs.values()] == ["success", "failure", "success"]
    assert jobs["odd"].cause == "lost" and "KeyError" in jobs["odd"].reason
    assert len(world.logged("loop.failed")) == 1
    world.events.clear()


async def neighbour_seconds(world):
    """How long a job with a log and a test report takes, from its request to its verdict."""
    began = world.now()
    posted = await world.run({"a": {"SECONDS": 2, "LINES": 50, "TESTS": "pass", "tests": "*.xml"}})
    [job] = next(request for request in world.stored() if request.id == posted.id).jobs
    assert (job.outcome.conclusion, job.log.lines) == ("success", 50)
    return job.ended_at - began


@pytest.mark.parametrize("method", ["observe", "read_logs", "collect", "release", "cancel"])
@simulated
async def test_jobs_for_which_a_call_hangs_and_fails_delay_no_other(world, method):
    alone = await neighbour_seconds(world)
    seconds = 1e6 if method == "cancel" else 1
    broken = {"BROKEN": method, "SECONDS": seconds, "tests": "*.xml", "matrix": {"n": list(range(5))}}
    posted = await world.post({"broken": broken | {"fail-fast": False}})
    await asyncio.sleep(3)
    if method == "cancel":
        await posted.withdraw()

    assert await neighbour_seconds(world) < alone + 2
    await world.until(lambda: world.logged("job.delayed"), 20)
    assert "Input/output error" in world.logged("job.delayed")[0]["reason"]
    assert not world.logged("outage.started")


@simulated
async def test_a_log_that_cannot_be_read_is_given_up_and_cannot_prove_that_tests_passed(world):
    tested = {"BROKEN": "read_logs", "TESTS": "pass", "tests": {"log": True, "files": "*.xml"}}
    posted = await world.run({"plain": {"BROKEN": "read_logs"}, "tested": tested})

    assert posted.jobs["plain"].conclusion == "success"
    assert "The end of the log could not be read" in posted.jobs["tested"].reason


@simulated
async def test_an_attempt_that_cannot_be_released_is_left_to_the_sweep(world):
    await world.run({"a": {"BROKEN": "release"}})

    await world.until(lambda: not world.life.context.record.requests, 700)
    assert len(world.logged("release.abandoned")) == 1


@simulated
async def test_a_slow_upload_of_a_source_delays_only_its_own_jobs(world):
    alone = await neighbour_seconds(world)
    world.cluster.stage_seconds["request-2"] = 43
    slow = await world.post({"a": {}})

    assert await neighbour_seconds(world) < alone + 2
    assert not slow.has_ended and (await slow.ended()).answer.state == "success"


@simulated
async def test_a_test_report_does_not_queue_behind_large_files(world):
    alone = await neighbour_seconds(world)
    large = {"tests": "big.bin", "ARTIFACT_SECONDS": 20, "matrix": {"n": list(range(8))}, "fail-fast": False}
    posted = await world.post({"large": large})
    await asyncio.sleep(3)

    assert await neighbour_seconds(world) < alone + 2
    assert not posted.has_ended


@simulated
async def test_logs_keep_only_their_ends_when_the_disk_is_nearly_full(world, monkeypatch):
    def disk_usage(_):
        used = sum(path.stat().st_size for path in (world.folder / "state/requests").rglob("log*"))
        return SimpleNamespace(free=(251 << 20) - used)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    alone = await neighbour_seconds(world)
    posted = await world.post({"flood": {"LINES": 200_000, "SECONDS": 8}})

    assert await neighbour_seconds(world) < alone + 2
    assert (await posted.ended()).answer.state == "success"
    [log] = (world.folder / "state/requests" / posted.id).rglob("log.txt")
    text = log.read_text()
    assert "left out: the daemon's disk is nearly full" in text
    assert " line 0 " in text and " line 199999 " in text and disk_usage("").free > 200 << 20


@simulated
async def test_only_passed_jobs_copies_are_trimmed_when_the_request_has_ended(world):
    world.start()
    posted = await world.post({"passes": {}, "fails": {"EXIT": 1, "SECONDS": 10}})
    await world.until(lambda: world.logged("job.finished"))
    assert world.cluster.staged and not any(run.trimmed for run in world.cluster.runs)

    await posted.ended()

    assert [run.trimmed for run in world.cluster.runs] == [True, False] and not world.cluster.staged


@simulated
async def test_a_lease_that_another_seems_to_hold_is_an_outage_of_that_target_alone(world):
    add_target(world, "eks")
    world.start()
    running = await world.post({"a": {"target": "eks", "SECONDS": 100}})
    await world.until(lambda: world.logged("job.started"))
    world.clusters["eks"].lease = ("a job's link", world.now() + 180)
    await world.until(lambda: world.logged("outage.started"))
    await world.stop()
    world.start()
    waiting = await world.post({"a": {"target": "eks"}})

    assert (await world.run({"a": {"target": "dgx"}})).answer.state == "success"
    assert (await running.ended()).answer.state == "success" and len(world.clusters["eks"].runs) == 1
    assert (await waiting.ended()).answer.state == "success"
    assert {line["target"] for line in world.logged("outage.started")} == {"eks"}


@simulated
async def test_an_operators_cancel_stands_though_the_job_is_being_stopped_for_the_clusters_fault(world):
    world.start()
    posted = await world.post({"a": {"SECONDS": 20}})
    await world.until(lambda: world.logged("job.started"))
    context = world.life.context
    [job] = context.record.jobs()

    stop_job(context, job, Outcome(conclusion="failure", cause="cluster", reason="A pod was evicted"))
    stop_job(context, job, Outcome(conclusion="cancelled", reason="Cancelled by the operator"))

    assert (await posted.ended()).jobs["a"].conclusion == "cancelled" and len(world.cluster.runs) == 1


@simulated
async def test_a_secrets_old_value_stays_masked_after_its_file_is_rotated(world):
    world.start()
    posted = await world.post({"a": {"SECONDS": 20, "LINES": 20, "secrets": "TOKEN"}})
    await world.until(lambda: world.logged("job.started"))
    await world.stop()

    (world.folder / "token").write_text("the-new-value")
    world.start()

    await posted.ended()
    [log] = (world.folder / "state/requests").rglob("log.txt")
    assert log.read_text().count("***") == 20
    assert SECRET.encode() not in (world.folder / "state/record.sqlite").read_bytes()


@simulated
async def test_an_error_that_no_outage_tells_of_is_logged_once(world):
    async def step():
        raise UnavailableError("It is HTML")

    await world.run({"a": {}})
    loop = asyncio.create_task(repeat(world.life.context, "test", step))
    await asyncio.sleep(20)
    await end_tasks(loop)

    assert [(line["loop"], line["error"]) for line in world.logged("loop.delayed")] == [
        ("test", "It is HTML")
    ]


@simulated
async def test_one_repositorys_slow_downloads_hold_up_no_other(world):
    other = world.github.start_job(world.github.add_repository("sandbox/other"))
    world.github.faults.delay(f"/_codeload/{world.github.repo.id}/", seconds=1000, times=None)
    world.start()
    for _ in range(staging.AT_ONCE):
        await world.post({"a": {}})
    await world.until(lambda: len(world.logged("request.admitted")) == staging.AT_ONCE)

    posted = await world.post({"a": {}}, ci_job=other)

    assert (await posted.ended(30)).summary.conclusion == "success"


def test_a_reader_that_fails_on_one_request_still_gets_the_others():
    changes = Changes(asyncio.Event(), {"a": "first", "b": "second"})
    assert next(changes.take_requests()) == "first"
    assert list(changes.take_requests()) == ["second"]


@pytest.mark.parametrize("seconds", [1, 600], ids=["passed", "running"])
@simulated
async def test_a_neighbours_check_does_not_queue_behind_those_of_a_large_request(world, seconds):
    world.github.options.checks_are_content = False
    world.config["targets"]["dgx"]["max_jobs"] = 300
    world.start()
    large = await world.post({"large": {"SECONDS": seconds, "matrix": {"n": list(range(200))}}})
    await world.until(lambda: len(world.cluster.runs) == 200)
    await asyncio.sleep(2)

    neighbour = await world.post({"small": {"SECONDS": 60, "LINES": 60}})
    await world.until(
        lambda: any("line" in (check.text or "") for check in neighbour.checks if "/" in check.external_id)
    )

    assert len(large.checks) < 150
    await world.until(lambda: len(large.checks) == 201, 30)
