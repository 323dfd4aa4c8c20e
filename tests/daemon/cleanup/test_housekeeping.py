"""What expires, and what a full disk does."""

import asyncio
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

from runferry.daemon.cleanup.state_folder import DAY, Expiry, SpoolFolder, expired, watch_disk
from runferry.errors import RecordError
from runferry.model.config.sections import HousekeepingConfig
from runferry.targets.kubernetes.files.workspaces import PackedWorkspace
from tests.daemon.reuse.test_reruns import TOP, ran, rerun
from tests.support.simulation.cluster import SimulatedTarget
from tests.support.simulation.world import simulated
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("days_and_mb", "going"),
    [([(1, 4), (6, 4)], []), ([(1, 1), (8, 1)], [1]), ([(1, 4), (3, 4), (2, 4)], [1]), ([(1, 11)], [0])],
)
def test_logs_go_by_age_and_then_oldest_first(days_and_mb, going):
    folders = [SpoolFolder(-days * DAY, mb << 20, Path(str(n))) for n, (days, mb) in enumerate(days_and_mb)]

    assert expired(folders, HousekeepingConfig(max_spool_mb=10), 0) == [folders[n] for n in going]


@pytest.mark.parametrize(
    ("limit_mb", "short_mb", "going"),
    [(15, 0, [3]), (12, 0, [3, 2]), (15, 11, [3, 2]), (15, 12, [3, 2, 1]), (2, 0, [3, 2, 1, 0])],
)
def test_workspaces_go_before_logs_that_are_not_too_old(limit_mb, short_mb, going):
    kinds = [(6, 3, False), (1, 6, True), (2, 6, True), (8, 5, False)]
    folders = [SpoolFolder(-days * DAY, mb << 20, Path(), is_workspace) for days, mb, is_workspace in kinds]

    found = expired(folders, HousekeepingConfig(max_spool_mb=limit_mb), 0, short_mb << 20)

    assert found == [folders[n] for n in going]


@simulated
async def test_a_packed_workspace_makes_room_unless_an_open_request_may_need_it(world):
    world.config["housekeeping"]["max_spool_mb"] = 1
    jobs, top = (
        {"build": {"LINES": 1}, "test": {"FLAKY": 1, "SECONDS": 100}},
        {"name": "ci", "rerun": "failed"},
    )
    ended = await world.run({"other": {"LINES": 1}})
    first = await world.run(jobs, top=top)
    await world.post(jobs, ci_job=first.ci_job.run.rerun(), top=top)
    context = world.life.context
    await world.until(lambda: len(world.cluster.runs) == 4)
    packed = [
        PackedWorkspace(context.config.state_dir / "kubernetes/eks", run.mark) for run in world.cluster.runs
    ]
    for each in packed:
        each.folder.mkdir(parents=True)
        each.archive.write_bytes(bytes(2 << 20))
    for path in context.config.state_dir.rglob("*"):
        os.utime(path, (world.now(), world.now()))

    await Expiry(context).run_once()
    assert [each.archive.exists() for each in packed] == [False, True, True, True]

    await world.until(lambda: not context.record.requests)
    await Expiry(context).run_once()
    assert not any(each.folder.exists() for each in packed)
    assert context.spool.request_folder(ended.id).exists()


@simulated
async def test_expiry_leaves_what_a_rerun_is_just_taking(world):
    world.config["housekeeping"]["max_spool_mb"] = 1
    jobs = {"build": {"LINES": 1}, "test": {"workspace": "build", "FLAKY": 1, "SECONDS": 100}}
    first = await world.run(jobs, top=TOP)
    context = world.life.context
    await world.until(lambda: not context.record.requests)
    packed = PackedWorkspace(context.config.state_dir / "kubernetes/eks", ran(world, first)["build"].mark)
    packed.folder.mkdir(parents=True)
    packed.archive.write_bytes(bytes(2 << 20))
    expiries = []

    async def is_whole_as_expiry_begins(_target, _mark):
        is_whole = packed.archive.exists()
        expiries.append(asyncio.create_task(Expiry(context).run_once()))
        await asyncio.sleep(5)
        return is_whole

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SimulatedTarget, "is_workspace_whole", is_whole_as_expiry_begins)
        second = await rerun(world, first, jobs)
    await asyncio.gather(*expiries)

    assert (len(expiries), list(ran(world, second)), packed.archive.exists()) == (1, ["test"], True)


@simulated
async def test_finished_requests_expire_and_open_ones_never(world):
    done = await world.run({"a": {"LINES": 3}})
    live = await world.post({"a": {"LINES": 1000, "SECONDS": 1000}})
    context = world.life.context
    await world.until(
        lambda: context.spool.request_folder(live.id).exists() and len(context.record.requests) == 1
    )
    for path in context.spool.root.rglob("*"):
        os.utime(path, (world.now(), world.now()))

    async def after(days):
        world.skew = days * DAY
        await Expiry(context).run_once()
        return sorted(path.name for path in context.spool.root.iterdir()), [
            each.id for each in world.stored()
        ]

    assert await after(6) == ([done.id, live.id], [done.id, live.id])
    assert await after(8) == ([live.id], [done.id, live.id])
    assert await after(91) == ([live.id], [live.id])
    notes = await context.record.query(
        lambda sql: sql.execute("SELECT DISTINCT job FROM timeline").fetchall()
    )
    assert len(notes) == 1


@simulated
async def test_what_is_not_the_daemons_never_expires(world):
    done = await world.run({"a": {"LINES": 3}})
    root = world.life.context.spool.root
    await world.until(lambda: not world.life.context.record.requests)
    (root / "docs").mkdir()
    (root / "docs/index.rst").write_text("state_dir is a folder that had a `requests` of its own")

    world.skew = (8 * DAY) + max(0, time.time() - world.now())
    await Expiry(world.life.context).run_once()

    assert (root / "docs/index.rst").exists() and not (root / done.id).exists()


@simulated
async def test_a_quota_holds_admission_though_the_disk_has_room(world):
    await world.run({"a": {}})
    context = world.life.context
    await context.record.query(lambda sql: sql.execute("PRAGMA max_page_count = 1"))
    context.record.set_value("large", "x" * 100_000)
    await world.until(lambda: context.record.outage.error)
    await watch_disk(context)
    assert "full" in context.admission_blockers["disk"]
    posted = await world.post({"a": {}})
    await asyncio.sleep(60)
    assert "disk is full" in posted.answer.description and not context.targets["dgx"].outage.error

    context.record._connection.execute("PRAGMA max_page_count = 100000")
    await world.until(lambda: not context.record.outage.error)
    await watch_disk(context)

    assert (await posted.ended()).summary.conclusion == "success"
    assert [len(world.logged(event)) for event in ("disk.full", "disk.recovered")] == [1, 1]


@simulated
async def test_a_deleted_record_is_named_with_its_remedy(world):
    await world.run({"a": {}})
    context = world.life.context
    (world.folder / "state/record.sqlite").unlink()
    context.record.set_value("any", 1)
    await world.until(lambda: context.record.outage.error)

    await watch_disk(context)

    [line] = world.logged("record.damaged")
    assert "was deleted or moved" in line["reason"] and "restart the daemon" in line["reason"]
    assert not world.logged("disk.full")


@pytest.mark.parametrize("damage", ["header", "pages", "row"])
@simulated
async def test_a_corrupt_record_is_named_with_its_remedy(world, damage):
    world.start()
    await world.post({"a": {"SECONDS": 100}})
    await world.until(lambda: world.logged("job.started"))
    await world.stop()
    path = world.folder / "state/record.sqlite"
    data = path.read_bytes()
    damaged = {
        "header": b"x" * 100 + data[100:],
        "pages": data[:4096].ljust(len(data), b"x"),
        "row": data.replace(b'"phase":', b'"phase"!'),
    }
    path.write_bytes(damaged[damage])
    world.start()

    with pytest.raises(RecordError, match=r"is corrupt\. Restore a backup"):
        await world.until(lambda: False, 5)


@simulated
async def test_a_record_past_its_size_loses_its_oldest_requests_but_none_of_the_last_day(world):
    world.config["housekeeping"]["max_record_mb"] = 1
    await world.run({"a": {}})
    context = world.life.context
    await world.until(lambda: not context.record.requests)
    context.record.set_value("large", "x" * (1 << 20))
    await Expiry(context).run_once()
    assert world.stored()

    world.skew = 2 * DAY
    await Expiry(context).run_once()

    assert not world.stored()


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("cannot mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.slow
async def test_a_full_disk_stops_admission_and_loses_nothing(small_disk, stack, operate, tmp_path):
    stack.config |= {"state_dir": str(small_disk / "state"), "housekeeping": {"min_free_mb": 1}}
    stack.use(local={"kind": "local", "workspace": str(tmp_path / "work")})
    gate, ended = tmp_path / "gate", tmp_path / "ended"
    script = f"echo 0; until [ -e {gate} ]; do sleep 0.2; done; seq 20000; touch {ended}"
    running = stack.submit(f"{{name: one, jobs: {{a: {{run: '{script}'}}, b: {{needs: a, run: echo b}}}}}}")
    await stack.start()
    await stack.daemon.event("job.started")
    with suppress(OSError):
        (small_disk / "filler").write_bytes(bytes(4 << 20))
    gate.touch()
    await stack.daemon.event("disk.full")
    waiting = stack.submit("{name: two, jobs: {c: {run: echo c}}}", name="two.yml")
    await until(lambda: ended.exists() and len(stack.github.deployments(stack.github.repo)) == 2)

    async def says_so():
        return "No new request is admitted" in (await operate("status")).output

    await until(says_so)
    await (await stack.crash()).event("disk.full")
    await until(says_so)
    assert len(stack.events("request.admitted")) == 1

    (small_disk / "filler").unlink()

    assert ((await running.ended()).code, (await waiting.ended()).code) == (0, 0)
    assert (await operate("logs", "a")).stdout == "".join(f"{number}\n" for number in range(20001))
    assert [len(stack.events(name)) for name in ("job.submitted", "disk.full", "disk.recovered")] == [3, 2, 1]
    assert {line["service"] for line in stack.events("outage.started")} == {"record"}
