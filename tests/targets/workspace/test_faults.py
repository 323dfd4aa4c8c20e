"""A folder that hangs, fails, is huge, full or gone costs only its own job, and says what is wrong."""

import shutil
import subprocess
from pathlib import Path

import pytest

from runferry.errors import UnavailableError
from runferry.model.data.outcome import Outcome
from runferry.targets.interface import Failed, Leftover
from runferry.targets.workspace import folder, listing, logs
from tests.support.file_faults import dead_folder, finds_in, make_many_files, small_disk
from tests.support.waiting import until


async def played(driver, **keys):
    """An attempt with no job: its folder is as a job would leave it that printed one line."""
    run = driver.prepare("true", **keys)
    run.attempt.location = driver.target.layout.attempt(run.launch.mark)
    await driver.target.folder.host.run(
        f"{driver.target.folder.enter}mkdir -p attempts/{run.launch.mark} && cd $_ && "
        "mkdir -p out work/results job/private && echo line >out/main.log && touch -t 200101010000 job/checkout"
    )
    return run


async def read_until(driver, condition, *runs):
    async def step():
        return condition(await driver.read(*runs))

    await until(step)


@pytest.mark.tools
@pytest.mark.parametrize("fault", ["hangs", "fails"])
async def test_a_dead_folder_fails_its_attempt_alone(any_target, fault, monkeypatch):
    monkeypatch.setattr(listing, "SLOW_SECONDS", 0.3)
    monkeypatch.setattr(folder, "REMOVE_SECONDS", 1)
    runs = before, dead, after = [await played(any_target) for _ in range(3)]
    target, mark = any_target.target, dead.launch.mark
    with dead_folder(dead.folder, fault):
        await read_until(any_target, lambda reads: isinstance(reads.get(mark), Failed), *runs)
        await read_until(any_target, lambda _: before.log == after.log == "line\n", *runs)
        for _ in range(8):  # more often than there are SSH channels
            with pytest.raises(UnavailableError, match=r"no answer|not connected"):
                await any_target.collect(dead, "*")
        assert finds_in(mark) <= 2
        markers = await target.folder.markers([run.launch.mark for run in runs])
        assert [isinstance(each, Failed) for each in markers.values()] == [False, True, False]
        marks = [run.launch.mark for run in runs]
        claims = await target.folder.claims(marks, revoke=marks)
        assert [isinstance(claims[mark], Failed) for mark in marks] == [False, True, False]
        assert list(await target.release([run.handle for run in runs])) == [mark]
        assert not (after.folder / "job/private").exists()
        leftovers = [Leftover("workspace", str(run.folder), run.launch.mark) for run in runs]
        assert list(await target.remove(leftovers)) == [str(dead.folder)]
        assert not after.folder.exists()


@pytest.mark.tools
async def test_a_dead_folder_under_a_glob_leaves_the_jobs_own_log_and_recovers(any_target, monkeypatch):
    monkeypatch.setattr(listing, "SLOW_SECONDS", 0.3)
    run = await played(any_target, logs=["results/*.log"])
    (run.folder / "work/results/a.log").write_text("late\n")
    with dead_folder(run.folder / "work/results", "hangs"):
        await read_until(any_target, lambda _: run.notes and run.log, run)
    assert "`logs` cannot be followed for now" in run.notes[0]
    await read_until(any_target, lambda _: run.streams.get("results/a.log") == b"late\n", run)


async def test_too_many_files_give_those_within_the_limits_and_a_note(any_target, monkeypatch):
    monkeypatch.setattr(listing, "QUICK_ENTRIES", 20)
    monkeypatch.setattr(listing, "MAX_ENTRIES", 50)
    monkeypatch.setattr(logs, "MAX_STREAMS", 5)
    many, few = [await played(any_target, logs=["results/*.log"]) for _ in range(2)]
    make_many_files(many.folder / "work/results", 60)
    for run in (many, few):
        (run.folder / "work/results/0.log").write_text("text\n")
    await read_until(any_target, lambda _: many.notes and len(few.streams) == 2, many, few)
    await any_target.restart()
    many.attempt.outcome = Outcome(conclusion="cancelled")
    await read_until(any_target, lambda _: many.is_read, many, few)
    assert (many.notes, few.notes) == (
        ["`logs` leads to too many files. At most 5 of them are followed."],
        [],
    )
    files, [omission] = await any_target.collect(many, "results/*")
    assert 49 <= len(files) <= 51  # the listing also holds the stamp of the checkout
    assert (omission.path, "over 50 files" in omission.why) == (None, True)


async def test_a_path_that_is_too_long_to_open_costs_no_other_file(any_target):
    deep, other = [await played(any_target, logs=["**/*.log"]) for _ in range(2)]
    nest = "for _ in {1..17}; do mkdir $0 && cd $0; done; echo text >a.log"
    subprocess.run(["bash", "-ec", nest, "d" * 250], cwd=deep.folder / "work", check=True)
    (other.folder / "work/a.log").write_text("text\n")
    await read_until(any_target, lambda _: deep.log and len(other.streams) == 2, deep, other)
    assert (deep.log, other.streams["a.log"]) == ("line\n", b"text\n")


async def test_a_folder_that_was_deleted_is_named_as_the_cause(any_target):
    run = await played(any_target)
    await any_target.read(run)
    shutil.rmtree(any_target.config.workspace)
    run.attempt.outcome = Outcome(conclusion="failure", cause="job", exitcode=1)
    await read_until(any_target, lambda _: run.is_read, run)
    [note], (_, [omission]) = run.notes, await any_target.collect(run, "*")
    assert "was deleted" in omission.why
    assert note == f"{omission.why}: {run.folder}"


@pytest.mark.tools
async def test_a_full_workspace_is_named_by_the_upload_and_by_doctor(any_target, tmp_path):
    workspace, target = Path(any_target.config.workspace), any_target.target
    workspace.mkdir()
    (tmp_path / "source").write_bytes(bytes(1 << 20))
    with small_disk(workspace, 64):
        with pytest.raises(UnavailableError, match=r"is full: No space left on device\. Free some space"):
            await target.stage("request", tmp_path / "source")
        assert not [path for path in workspace.rglob("*") if path.is_file()]
        [found] = [each for each in await target.diagnose() if each.subject == "workspace"]
        assert (found.status, "is full" in found.detail) == ("failure", True)
