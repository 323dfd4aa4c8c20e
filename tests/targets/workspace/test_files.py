"""What is collected from a job: only what it wrote, and nothing from outside its workspace."""

import asyncio
import contextlib
import os
import shutil
from pathlib import Path

import pytest

from runferry.errors import UnavailableError
from runferry.model.common.globs import Globs
from runferry.targets.interface import LeaseHeldError
from tests.support.slurm import Driver
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("glob", "matched", "unmatched"),
    [
        ("out/*.xml", ["out/a.xml", "out/.a.xml"], ["out/sub/a.xml", "a.xml", "out/a.xml/b"]),
        ("**/*.xml", ["a.xml", "x/y/a.xml"], ["a.xmlx"]),
        ("tb/**", ["tb/a", "tb/x/y"], ["tbx/a"]),
        ("a/**/b/**/c", ["a/b/c", "a/x/b/y/z/c"], ["a/c"]),
        ("./out/", ["out", "out/x/y"], ["outer"]),
        ("r[0-1]?.txt", ["r0a.txt"], ["r2a.txt"]),
        ("../*", [], ["../a", "a"]),
        ("/etc/*", [], ["/etc/passwd", "etc/passwd"]),
    ],
)
def test_globs(glob, matched, unmatched):
    assert [path for path in matched + unmatched if Globs([glob]).matches(path)] == matched


async def test_a_checkout_is_dated_now_and_only_its_exact_time_marks_a_file_as_not_written(any_target):
    built = any_target.scratch / "built"
    built.touch()
    run = await any_target.run("mv a a.xml", files={"a": "old", "b.xml": "old"})
    stamp = (run.folder / "work/a.xml").stat().st_mtime_ns
    assert built.stat().st_mtime_ns <= stamp < (run.folder / "job/ready").stat().st_mtime_ns
    os.utime(run.folder / "work/b.xml", ns=(stamp + 1, stamp + 1))
    assert await any_target.collect(run, "*.xml") == ({"b.xml": b"old"}, [])

    (run.folder / "job/ready").unlink()  # as release 0.1.0 leaves it: an hour back, in whole seconds
    for name in ("job/checkout", "work/a.xml"):
        os.utime(run.folder / name, (stamp // 10**9 - 3600,) * 2)
    assert await any_target.collect(run, "*.xml") == ({"b.xml": b"old"}, [])

    (run.folder / "job/checkout").unlink()
    files, [omission] = await any_target.collect(run, "*.xml")
    assert (files, omission.path) == ({}, None)


async def test_trimming_leaves_only_what_passed_jobs_wrote_and_follows_no_link(any_target):
    files = dict.fromkeys(("src/a/b.py", "changed", ".git/HEAD", ".git/index", ".git/objects/1"), "old")
    scripts = [
        'echo >>changed; echo >.git/index; sleep 0.02; cp -p src/a/b.py copy; ln -s "$RUNFERRY_SHARED" link; '
        "cp -p src/a/b.py link/kept",
        "echo new >.git/HEAD",
        "exit 1",
    ]
    runs = await any_target.submit(*(any_target.prepare(script, files=files) for script in scripts))
    await any_target.finish(*runs)
    await any_target.target.trim("request", [run.handle for run in runs[:2]])
    left = [{str(p.relative_to(run.folder / "work")) for p in run.folder.glob("work/**/*")} for run in runs]
    assert left[0] == {"changed", "copy", "link"}
    assert left[1] == {".git", ".git/HEAD", ".git/index", ".git/objects", ".git/objects/1"}
    assert left[2] >= set(files)
    assert [path.name for path in Path(any_target.target.layout.request("request")).rglob("*")] == [
        "shared",
        "kept",
    ]


async def test_links_lead_nowhere_outside_and_a_fifo_does_not_hang(any_target):
    script = """
        mkdir -p out run3; echo ok >run3/real.txt; mkfifo out/fifo.txt
        ln -s /etc/passwd out/leak.txt; ln -s /etc etc; ln -s /dev/zero out/zero.txt
        ln -s ../../job/private/secrets out/secrets.txt
        ln -s ../run3/real.txt out/inside.txt; ln -s run3 latest; echo x >out/$'\\xff'.txt
    """
    globs = ["out/*.txt", "etc/passwd", "etc/ssh/*", "latest/*.txt"]
    run = await any_target.run(script, logs=globs, values={"TOKEN": "s3cr3t"})
    files, notes = await any_target.collect(run, *globs)
    assert (await any_target.collect(run, "**/real.txt"))[0] == {"run3/real.txt": b"ok\n"}
    assert files == {"out/inside.txt": b"ok\n", "latest/real.txt": b"ok\n"}
    passed_over = {each.path for each in notes}
    assert passed_over >= {
        "out/leak.txt",
        "out/fifo.txt",
        "out/zero.txt",
        "out/secrets.txt",
        "etc/passwd",
        "etc/ssh",
    }
    assert "name is not printable" in " ".join(each.why for each in notes)
    assert run.streams == {"out/\\udcff.txt": b"x\n"}


@pytest.mark.parametrize(
    "script",
    [
        "ln -sf /etc/passwd ../out/main.log",
        "cd ..; mv work gone; ln -s /etc work",
        "cd ..; rm out/main.log; mkfifo out/other.log",
    ],
)
async def test_a_job_that_replaces_its_own_folders_gains_nothing(any_target, script):
    run = await any_target.start(script, logs=["passwd"])
    await any_target.follow(lambda: run.outcome, run)
    await any_target.read(run)
    any_target.skew = 100
    await any_target.finish(run)
    assert b"root" not in b"".join(run.streams.values())
    assert (await any_target.collect(run, "passwd", "**"))[0] == {}


async def test_a_requests_source_is_uploaded_once_and_each_job_has_its_own_copy(any_target):
    runs = [any_target.prepare("echo more >>file; cat file", files={"file": "one\n"}) for _ in range(2)]
    source = runs[0].launch.source
    object.__setattr__(runs[1].launch, "source", source)
    await any_target.submit(runs[0])
    source.unlink()
    await any_target.submit(runs[1])
    await any_target.finish(*runs)
    assert [run.log for run in runs] == ["one\nmore\n"] * 2


async def test_leftovers_are_this_instances_jobs_and_folders(any_target):
    neighbour = Driver(any_target.config, any_target.scratch)
    other = await neighbour.start("sleep 600")
    run = await any_target.start("mkdir -p ro/x; chmod -R a-w ro; echo up; sleep 600", files={"a": "b"})
    await any_target.until_logged(run, "up")
    leftovers = await any_target.target.leftovers()
    mark = run.launch.mark
    assert {(each.kind, each.mark, each.request_id) for each in leftovers} == {
        ("job", mark, None),
        ("workspace", mark, None),
        ("workspace", None, "request"),
    }

    async def all_gone():
        with contextlib.suppress(UnavailableError):  # the dying job writes its markers while `rm` is at work
            await any_target.target.remove(await any_target.target.leftovers())
        return not await any_target.target.leftovers()

    await until(all_gone)
    assert not run.folder.exists()
    assert (await neighbour.observe(other)).phase != "ended"
    await neighbour.close()


async def test_junk_in_the_lease_folder_neither_holds_the_lease_nor_frees_it(any_target):
    hold, folder = any_target.target.hold_lease, Path(any_target.target.layout.root, "lease")
    await hold("ours", 60)
    for name in ("2", "4"):
        (folder / name).mkdir()
    links = {"3": "/etc", "5": "9999999999 job", "08": "x", "9" * 30: "1 x", "7 x": "a[$(touch pwned)] x"}
    for name, text in links.items():
        (folder / name).symlink_to(text)
    for _ in range(2):
        with pytest.raises(LeaseHeldError, match="ours"):
            await hold("other", 60)
        await hold("ours", 60)
    (folder / ("9" * 15)).symlink_to("1 expired")  # the last number that there is
    await hold("ours", 60)
    with pytest.raises(LeaseHeldError, match="ours"):
        await hold("other", 60)
    shutil.rmtree(folder)
    folder.symlink_to("/nowhere")
    await hold("ours", 60)


async def test_of_daemons_that_start_together_one_gets_the_lease(any_target):
    tries = [any_target.target.hold_lease(f"daemon {number}", 60) for number in range(8)]
    results = await asyncio.gather(*tries, return_exceptions=True)
    assert results.count(None) == 1
    assert sum(isinstance(result, LeaseHeldError) for result in results) == 7


async def test_a_lease_expires(local_target):
    await local_target.target.hold_lease("dead daemon", 0.1)

    async def taken():
        with contextlib.suppress(LeaseHeldError):
            return await local_target.target.hold_lease("new daemon", 60) is None

    await until(taken)


async def test_many_files_come_as_tars_but_one_that_has_changed_is_read_alone(local_target, monkeypatch):
    run = await local_target.run("mkdir out; for n in {1..50}; do echo $n >out/$n; done; ln out/1 out/twin")
    host, alone = local_target.target.folder.host, []

    async def grow_then_run(script, *limit, run_script=host.run):
        if "tar -cf" in script:
            (run.folder / "work/out/7").write_text("grown")
        return await run_script(script, *limit)

    async def note(spans, read=host.read):
        alone.extend(span.path.rpartition("/")[2] for span in spans)
        return await read(spans)

    monkeypatch.setattr(host, "run", grow_then_run)
    monkeypatch.setattr(host, "read", note)
    expected = {f"out/{n}": b"%d\n" % n for n in range(1, 51)} | {"out/7": b"grown", "out/twin": b"1\n"}
    assert await local_target.collect(run, "out") == (expected, [])
    assert alone == ["7", "twin"]
