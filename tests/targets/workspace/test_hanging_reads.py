"""A file that can be listed but not read, or a link to a dead mount, holds up only its own job."""

import asyncio

import pytest

from runferry.errors import UnavailableError
from runferry.targets.hosts import hangs
from runferry.targets.hosts.interface import Span
from runferry.targets.hosts.local import LocalHost
from runferry.targets.interface import Failed
from tests.support.file_faults import dead_folder, unreadable_file
from tests.targets.workspace.test_faults import played, read_until


@pytest.fixture(autouse=True)
def _quick_to_suspect(monkeypatch):
    monkeypatch.setattr(hangs, "SUSPECT_SECONDS", 0.1)


@pytest.mark.tools
async def test_a_log_that_hangs_holds_up_no_other_and_is_read_once_it_answers(any_target, tmp_path):
    runs = before, stuck, after = [await played(any_target) for _ in range(3)]
    (after.folder / "work/report.xml").write_text("report")
    (tmp_path / "source").write_text("source")
    with unreadable_file(stuck.folder / "out/main.log"):
        for _ in range(12):  # more often than there are SSH channels
            await read_until(
                any_target, lambda reads: isinstance(reads.get(stuck.launch.mark), Failed), *runs
            )
        assert (before.log, stuck.log, after.log) == ("line\n", "", "line\n")
        assert (await any_target.collect(after, "*.xml"))[0] == {"report.xml": b"report"}
        await any_target.target.stage("request", tmp_path / "source")
    await read_until(any_target, lambda _: stuck.log == "line\n", *runs)


@pytest.mark.tools
async def test_a_result_that_hangs_holds_up_no_read_that_came_after_it(any_target):
    stuck, other = [await played(any_target) for _ in range(2)]
    (stuck.folder / "work/report.xml").write_text("report")
    with unreadable_file(stuck.folder / "work/report.xml"):
        collecting = asyncio.create_task(any_target.collect(stuck, "*.xml"))
        span = Span(str(other.folder / "out/main.log"), 0, 9)
        while not collecting.done():
            assert await any_target.target.folder.host.read([span]) == [b"line\n"]
        with pytest.raises(UnavailableError, match="gives no answer"):
            await collecting


@pytest.mark.tools
async def test_a_link_to_a_dead_mount_fails_only_its_own_jobs_search(any_target):
    run, other = [await played(any_target) for _ in range(2)]
    (mount := run.folder.parent.parent / "mount").mkdir()
    (run.folder / "work/data").symlink_to(mount / "data")
    with dead_folder(mount, "hangs"):
        for _ in range(12):
            with pytest.raises(UnavailableError, match="gives no answer"):
                await any_target.collect(run, "**/*.xml")
        assert await any_target.collect(other, "**/*.xml") == ({}, [])


@pytest.mark.tools
async def test_a_local_job_whose_folder_hangs_delays_no_other_verdict_or_cancel(local_target):
    stuck, other = await played(local_target), await local_target.start("sleep 600")
    target = local_target.target
    with dead_folder(stuck.folder, "hangs"):
        assert list(await target.cancel([stuck.handle, other.handle])) == [stuck.launch.mark]
        await local_target.follow(lambda: other.outcome, other, stuck)
        assert (other.outcome.conclusion, type(stuck.seen)) == ("cancelled", Failed)
        assert await target.scheduler.list_jobs() == []


@pytest.mark.slow
async def test_work_that_is_only_slow_is_done_once_and_to_its_end(monkeypatch):
    calls, probed = [], asyncio.Event()

    class Watched(LocalHost):
        async def run(self, script):
            result = await super().run(script)
            asyncio.get_running_loop().call_soon(probed.set)
            return result

    async def work(items):
        calls.append(items)
        await probed.wait()
        return items

    def slow_in_sum(_):
        return hangs.Probe("folder", "sleep 0.1")

    monkeypatch.setattr(hangs, "PROBE_SECONDS", 1)
    items = [*range(12)]
    assert await hangs.HangGuard(Watched()).run(work, items, slow_in_sum) == items
    assert calls == [items]
