"""What job.sh does for outputs and downloads, and for git."""

import subprocess
from dataclasses import replace

import pytest

from runferry.daemon.verdict.files import FetchResult, pack_artifacts
from runferry.model.data.step_files import StepFiles


async def test_a_job_that_wrote_no_step_file_costs_no_call(local_target, monkeypatch):
    run = await local_target.run('test -f "$GITHUB_OUTPUT" && test -f "$GITHUB_STEP_SUMMARY"')
    assert run.outcome.conclusion == "success"
    with monkeypatch.context() as patches:
        for method in ("run", "scan", "read"):
            patches.setattr(local_target.target.folder.host, method, None)
        assert await local_target.target.read_step_files(run.handle) == StepFiles()


async def test_git_sees_a_clean_tree_and_a_download_can_neither_leave_it_nor_steer_git(
    local_target, tmp_path
):
    repository, outside, artifacts = (tmp_path / name for name in ("top", "outside", "artifacts"))
    for folder in (repository, outside, artifacts / "lib", artifacts / ".git"):
        folder.mkdir(parents=True)
    (repository / "file").write_text("text")
    (repository / "lib").symlink_to(outside)
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm a"
    subprocess.run(f"{commit} && tar -C .. -czf ../source.tar.gz top", shell=True, cwd=repository, check=True)
    files = {"lib/a.so": "elf", ".git/config": f"[core]\nfsmonitor = touch {outside}/ran\n"}
    for name, text in files.items():
        (artifacts / name).write_text(text)
    fetched = FetchResult(
        artifacts, {name: len(text) for name, text in files.items()}, dict.fromkeys(files, 0o644)
    )

    clean = local_target.prepare("git diff-index --exit-code HEAD")
    downloading = local_target.prepare("cat lib/a.so")
    assert pack_artifacts(fetched, clean.launch.spec, tmp_path / "download.tar.gz", 0) is None
    await local_target.target.stage("request", tmp_path / "download.tar.gz")
    for run, downloads in ((clean, []), (downloading, [tmp_path / "download.tar.gz"])):
        run.launch = replace(run.launch, source=tmp_path / "source.tar.gz", downloads=downloads)
    await local_target.finish(*await local_target.submit(clean, downloading))
    assert (clean.outcome.conclusion, downloading.log, list(outside.iterdir())) == ("success", "elf", [])
    for run, links_out in ((clean, ["lib"]), (downloading, [])):
        written, omitted = await local_target.collect(run, "**/*.so", "file", ".git")
        assert (written, [each.path for each in omitted]) == ({}, links_out)
    await local_target.target.trim("request", [clean.handle, downloading.handle])
    assert [list((run.folder / "work").iterdir()) for run in (clean, downloading)] == [[], []]


@pytest.mark.parametrize("is_shared", [False, True])
async def test_kept_artifacts_are_linked_unless_another_job_may_change_them(
    local_target, tmp_path, is_shared
):
    keys = {"artifacts": ("out",), "gives_artifacts": True, "gives_workspace": is_shared}
    giver = await local_target.run("mkdir out && echo built >out/-app && chmod 771 out/-app", **keys)
    assert await local_target.target.keep_artifacts(giver.handle, tmp_path / "handover") == {"out/-app": 6}
    built = giver.folder / "work/out/-app"
    assert built.stat().st_nlink == (1 if is_shared else 2)
    taker = local_target.prepare("stat -c %a out/-app; cat out/-app; echo changed >out/-app")
    taker.launch = replace(taker.launch, downloads=[tmp_path / "handover"])
    await local_target.finish(*await local_target.submit(taker))
    assert (taker.log, built.read_text()) == ("771\nbuilt\n", "built\n")


async def test_two_names_of_one_file_arrive_as_two_files_as_they_do_through_the_daemon(
    local_target, tmp_path
):
    giver = await local_target.run("echo built >a && ln a b", artifacts=("a", "b"), gives_artifacts=True)
    assert await local_target.target.keep_artifacts(giver.handle, tmp_path / "handover")
    taker = local_target.prepare("echo changed >a; cat b")
    taker.launch = replace(taker.launch, downloads=[tmp_path / "handover"])
    await local_target.finish(*await local_target.submit(taker))
    assert taker.log == "built\n"


async def test_kept_artifacts_replace_the_checkouts_links_and_follow_none(local_target, tmp_path):
    top, outside = tmp_path / "top", tmp_path / "outside"
    for folder in (top, outside):
        folder.mkdir()
    (outside / "file").write_text("theirs")
    (top / "lib").symlink_to(outside)
    (top / "file").symlink_to(outside / "file")
    subprocess.run(["tar", "-czf", "source.tar.gz", "top"], cwd=tmp_path, check=True)
    keys = {"artifacts": ("lib", "file"), "gives_artifacts": True}
    giver = await local_target.run("mkdir -p lib/sub && echo ours | tee file lib/file >lib/sub/file", **keys)
    assert await local_target.target.keep_artifacts(giver.handle, tmp_path / "handover")
    taker = local_target.prepare("cat file lib/file lib/sub/file")
    taker.launch = replace(taker.launch, source=tmp_path / "source.tar.gz", downloads=[tmp_path / "handover"])
    await local_target.finish(*await local_target.submit(taker))
    assert (taker.log, [each.read_text() for each in outside.iterdir()]) == ("ours\n" * 3, ["theirs"])


INSTALL = """
mkdir -p install/lib elsewhere && cd install && echo elf >lib/liba.so.1 && chmod 4750 lib/liba.so.1
ln -s liba.so.1 lib/liba.so && ln -s lib lib64 && ln -s "$PWD/lib" absolute && ln -s ../data data
echo other >../elsewhere/f
"""
SHOW = 'cd "$TOP"install && find . ! -type d -printf "%p %y %m %l\\n" | sort && cat lib64/liba.so'
INSTALLED = """\
./absolute l 777 lib
./data l 777 ../data
./lib/liba.so l 777 liba.so.1
./lib/liba.so.1 f 750
./lib64 l 777 lib
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "way", ["on the target", "in a matrix", "through the daemon", "with a link to others"]
)
async def test_links_stay_links_unless_they_lead_to_files_that_stay_behind(local_target, tmp_path, way):
    keys = {"artifacts": ("install/**",), "gives_artifacts": True}
    keys |= {"matrix": {"n": "1"}} if way == "in a matrix" else {}
    giver = await local_target.run(INSTALL + "ln -s ../elsewhere zone" * ("others" in way), **keys)
    target, spec, archive = local_target.target, giver.launch.spec, tmp_path / "handover.tar.gz"
    if way != "through the daemon":
        assert bool(await target.keep_artifacts(giver.handle, archive)) != ("others" in way)
    if "daemon" in way or "others" in way:
        files, links = await local_target.collect(giver, *spec.artifacts)
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content)
        sizes = {name: len(content) for name, content in files.items()}
        fetched = FetchResult(tmp_path, sizes, dict.fromkeys(files, 0o4750), links=links)
        assert pack_artifacts(fetched, spec, archive, 0) is None
    await target.stage("request", archive)  # which needs no such file where the target kept it
    taker = local_target.prepare(SHOW, env={"TOP": f"{spec.slug}/" * bool(spec.matrix)})
    taker.launch = replace(taker.launch, downloads=[archive])
    await local_target.finish(*await local_target.submit(taker))
    assert taker.log.replace(" \n", "\n") == INSTALLED + "./zone/f f 750\n" * ("others" in way) + "elf\n"
    assert await local_target.collect(taker, "**/*.1") == ({}, [])


async def test_a_kept_artifact_does_not_change_with_the_file_that_the_job_linked_it_to(
    local_target, tmp_path
):
    cached = tmp_path / "cached"
    cached.write_text("built\n")
    cached.chmod(0o775)
    script = f"mkdir out && ln {cached} out/-linked && echo own >out/own"
    giver = await local_target.run(script, artifacts=("out",), gives_artifacts=True)
    assert await local_target.target.keep_artifacts(giver.handle, tmp_path / "handover")
    cached.write_text("changed\n")
    taker = local_target.prepare("stat -c %a out/-linked; cat out/*")
    taker.launch = replace(taker.launch, downloads=[tmp_path / "handover"])
    await local_target.finish(*await local_target.submit(taker))
    assert (taker.log, (giver.folder / "work/out/own").stat().st_nlink) == ("775\nbuilt\nown\n", 2)
