"""Logs arrive whole and once, however they are written and whenever the daemon restarts."""

import asyncio
import dataclasses
import hashlib
from pathlib import Path

import pytest

from runferry.event_loop import end_tasks
from runferry.model.data.outcome import Outcome
from runferry.targets.interface import LOG_END_BYTES
from runferry.targets.workspace import logs
from runferry.trust.masking import Masker
from tests.support.waiting import until

GATE = "until [ -e go ]; do sleep 0.05; done"


async def test_a_log_resumes_after_a_restart_with_no_line_lost_or_doubled(any_target):
    run = await any_target.start(f"seq 3; printf half; {GATE}; echo -line; seq 4 5")
    await any_target.until_logged(run, "3")
    assert run.log == "1\n2\n3\n"
    await any_target.restart()
    (run.folder / "work/go").touch()
    assert (await any_target.finish(run)).log == "1\n2\n3\nhalf-line\n4\n5\n"


async def test_among_many_jobs_an_end_is_noticed_between_two_passes(any_target, monkeypatch):
    monkeypatch.setattr(logs, "MANY_JOBS", 0)
    serving = asyncio.create_task(any_target.target.serve())
    run = await any_target.start(f"echo waiting; {GATE}")
    await any_target.until_logged(run, "waiting")
    wakes = any_target.wakes
    (run.folder / "work/go").touch()
    await until(lambda: any_target.wakes > wakes)
    assert list(run.folder.glob("out/exited.*"))
    await end_tasks(serving)


async def test_any_bytes_and_an_endless_line_arrive_in_bounded_pieces(any_target):
    script = "{ head -c 3000000 /dev/urandom; head -c 14000000 /dev/zero; } | tee copy"
    run = await any_target.start(script)
    await until(lambda: list(run.folder.glob("out/exited.*")))
    [read] = (await any_target.read(run)).values()
    assert read.more
    assert 0 < len(run.streams[""]) <= logs.READ_BYTES
    await any_target.finish(run)
    assert (
        hashlib.sha256(run.streams[""]).digest()
        == hashlib.sha256((run.folder / "work/copy").read_bytes()).digest()
    )


async def test_globs_are_followed_live_as_named_streams(any_target):
    script = f"echo first >out/a.txt; {GATE}; echo 2nd >out/a.txt; printf b >out/b.txt; echo no >out/c.xml"
    run = await any_target.start(script, logs=["out/*.txt"], files={"out/committed.txt": "old\n"})
    await any_target.until_logged(run, "first")
    (run.folder / "work/go").touch()
    await any_target.finish(run)
    assert run.streams == {"out/a.txt": b"first\n2nd\n", "out/b.txt": b"b"}


async def test_a_pass_in_which_nothing_grew_reads_nothing(any_target, monkeypatch):
    monkeypatch.setattr(logs, "QUIET_SECONDS", 600)  # after which the unfinished line would be read
    run = await any_target.start("printf 'up\\nhalf a line'; sleep 600")
    await any_target.follow(lambda: run.log and run.seen.phase == "running", run)
    await until(lambda: (run.folder / "out/main.log").read_text().endswith("half a line"))  # a second write
    await any_target.read(run)
    wakes = any_target.wakes
    monkeypatch.setattr(any_target.target.folder.host, "read", None)
    assert await any_target.read(run) == {}
    assert any_target.wakes == wakes


async def test_a_quiet_jobs_unfinished_line_is_handed_on_but_no_part_of_a_secret(local_target):
    run = local_target.prepare("true")
    log = Path(local_target.target.layout.attempt(run.launch.mark), "out/main.log")
    log.parent.mkdir(parents=True)
    masker, held, shown = Masker(["hunter22"]), None, [b""]
    for text in (b"test_hang ", b"hun", b"\x1b[31mter", b"\x1b[0m22\n"):
        with log.open("ab") as file:
            file.write(text)
        for _ in range(2):
            read = (await local_target.read(run)).get(run.launch.mark)
            safe, held = masker.feed(b"".join(piece.data for piece in read.pieces) if read else b"", held)
            shown.append(shown[-1] + safe)
            local_target.skew += logs.QUIET_SECONDS
    assert shown == [b"", b"", *[b"test_hang "] * 5, *[b"test_hang ***\n"] * 2]


async def test_markers_wake_the_daemon_until_the_scheduler_has_caught_up_but_not_for_ever(any_target):
    run = await any_target.start("true")
    await until(lambda: list(run.folder.glob("out/exited.*")))
    await any_target.read(run)
    await any_target.read(run)
    assert any_target.wakes == 2
    any_target.skew = logs.WAKE_SECONDS + 1
    await any_target.read(run)
    assert any_target.wakes == 2


@pytest.mark.parametrize("hidden", ["last lines", "whole folder"])
async def test_a_log_that_appears_late_is_read_to_its_end(any_target, hidden):
    run = await any_target.start("seq 3")

    async def ended():
        return (await any_target.observe(run)).phase == "ended"

    await until(ended)
    out = run.folder / "out"
    if hidden == "last lines":
        (out / "main.log").write_text("1\n")
    else:
        out.rename(run.folder / "hidden")
    await any_target.read(run)
    any_target.skew = 30
    await any_target.read(run)
    assert not run.is_read
    if hidden == "whole folder":
        (run.folder / "hidden").rename(out)
    (out / "main.log").write_text("1\n2\n3\n")
    assert (await any_target.finish(run)).log == "1\n2\n3\n"


@pytest.mark.parametrize(
    ("conclusion", "ended_at", "grew_at", "read_to_end_at"),
    [
        ("failure", 2, 0, 10),
        ("failure", 9, 0, 12),
        ("failure", 2, 9, 11),
        ("failure", 9999, 0, 12),
        ("timed_out", 2, 0, 12),
    ],
)
async def test_a_killed_jobs_log_settles_from_its_end_and_not_from_the_poll(
    local_target, conclusion, ended_at, grew_at, read_to_end_at
):
    run, now = local_target.prepare("true"), 0
    site = dataclasses.replace(local_target.target.site, clock=lambda: now)
    follower = logs.LogFollower(local_target.target.folder, site)
    out = Path(local_target.target.layout.attempt(run.launch.mark), "out")
    out.mkdir(parents=True)
    run.attempt.started_at = 0
    for now in range(20):
        if now in (0, grew_at):
            (out / "main.log").write_text("line\n" * (now + 1))
        if now == 10:
            run.attempt.ended_at = ended_at
            run.attempt.outcome = Outcome(conclusion=conclusion, exitcode=137)
        reads = await follower.read([run.handle])
        if run.attempt.outcome and not reads[run.launch.mark].more:
            break
    assert now == read_to_end_at


async def test_every_job_gets_its_turn_when_more_write_than_one_pass_reads(local_target, monkeypatch):
    monkeypatch.setattr(logs, "PASS_FILES", 2)
    runs = [local_target.prepare("true") for _ in range(6)]
    runs[5].attempt.outcome = Outcome(conclusion="cancelled")
    for _ in range(4):
        for run in runs:
            out = local_target.scratch.joinpath(local_target.target.layout.attempt(run.launch.mark), "out")
            out.mkdir(parents=True, exist_ok=True)
            with (out / "main.log").open("a") as log:
                log.write("line\n")
        assert len(await local_target.read(*runs)) == 2
    assert all(run.log for run in runs)


async def test_only_the_end_of_a_log_is_read_and_it_starts_at_a_line(local_target):
    run = local_target.prepare("true")
    run.only_log_end = True
    log = Path(local_target.target.layout.attempt(run.launch.mark), "out/main.log")
    log.parent.mkdir(parents=True)
    pieces = []
    for text in (b"0123456\n" * 100_000 + b"end\n", b"x" * 2 * LOG_END_BYTES, b"still that line\nnext\n"):
        with log.open("ab") as file:
            file.write(text)
        pieces += (await local_target.read(run))[run.launch.mark].pieces
        await local_target.restart()
    assert [piece.data for piece in pieces] == [
        b"0123456\n" * (LOG_END_BYTES // 8 - 1) + b"end\n",
        b"",
        b"next\n",
    ]
    assert sum(piece.skipped + len(piece.data) for piece in pieces) == log.stat().st_size


async def test_floods_leave_room_for_a_neighbours_lines_and_calls_forget_no_other_attempt(local_target):
    *floods, quiet = runs = [local_target.prepare("true") for _ in range(4)]
    for run in runs:
        log = Path(local_target.target.layout.attempt(run.launch.mark), "out/main.log")
        log.parent.mkdir(parents=True)
        log.write_bytes(b"line\n" * (1 if run is quiet else logs.READ_BYTES // 4))
    for run in floods:
        run.attempt.outcome = Outcome(conclusion="cancelled")
    await local_target.read(*runs)
    assert quiet.log == "line\n"

    quiet.attempt.started_at, quiet.attempt.outcome = 0, Outcome(conclusion="cancelled")
    await local_target.read(quiet)
    await local_target.read(floods[0])
    local_target.skew = logs.SETTLE_SECONDS
    await local_target.read(quiet)
    assert quiet.is_read
