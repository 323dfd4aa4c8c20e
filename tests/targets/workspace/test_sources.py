"""The git store in a workspace: what crosses to the host, what a job gets, and how the store mends itself."""

import os
import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from runferry.github.transport import open_transport
from runferry.sandbox.commits import File
from runferry.targets.workspace import sources
from runferry.targets.workspace.folder import Folder
from tests.support.checkout import git
from tests.support.slurm import pack
from tests.support.sources import SourceSite

pytestmark = pytest.mark.slow
CLEAN = "git diff-index --exit-code HEAD && git fsck --no-progress && git status --short"


class Cluster:
    def __init__(self, site, driver):
        self.site, self.driver, self.sent, self._numbers = site, driver, 0, count()
        self.stores = Path(driver.target.layout.root, "sources")

    async def stage(self, origin=None, **checkout):
        self.sent, self.request = 0, f"request-{next(self._numbers)}"
        self.source = await self.site.source(origin, **checkout)
        await self.driver.target.stage_source(self.request, self.source)

    async def work(self, origin=None, **checkout):
        """The folder of a job that found its checkout clean."""
        await self.stage(origin, **checkout)
        run = self.driver.prepare(CLEAN, request=self.request)
        run.launch = replace(run.launch, source=self.source.paths.archive)
        self.driver.adopt(run, (await self.driver.target.submit([run.launch]))[run.launch.mark])
        await self.driver.finish(run)
        assert (run.outcome.conclusion, run.log) == ("success", "")
        return run.folder / "work"


@pytest.fixture
async def cluster(github, local_target, tmp_path, monkeypatch):
    async def put(folder, file, destination, put=Folder.put):
        made.sent += file.stat().st_size
        await put(folder, file, destination)

    monkeypatch.setattr(Folder, "put", put)
    github.repo.commit({"data.txt": os.urandom(200_000).hex("\n", 40)})
    async with open_transport() as transport:
        yield (made := Cluster(SourceSite(github, transport, tmp_path / "daemon"), local_target))


def add_line(repo, **where):
    return repo.commit({"data.txt": repo.head.files["data.txt"].content + b"\nmore"}, **where)


@pytest.mark.parametrize("depth", [1, 2, 0])
async def test_only_the_change_is_sent_and_the_job_gets_only_its_own_commits(cluster, github, depth):
    repo = github.repo
    repo.commit(
        {".gitattributes": "* export-ignore export-subst\n*.bat eol=crlf\n", "a.bat": "$Format:%H$\n"}
    )
    first = cluster.site.origin()
    await cluster.stage(fetch_depth=depth)
    assert cluster.sent > 200_000
    add_line(repo)
    sha = add_line(repo)
    work = await cluster.work(fetch_depth=depth)
    assert 0 < cluster.sent < 5000
    assert (git(work, "rev-parse", "HEAD"), (work / "a.bat").read_bytes()) == (sha, b"$Format:%H$\r\n")
    kinds = git(work, "cat-file", "--batch-all-objects", "--batch-check=%(objecttype)").split()
    assert kinds.count("commit") == (depth or 5)
    await cluster.work(fetch_depth=depth)
    assert cluster.sent == 0
    await cluster.driver.target.trim("request-0", [])
    assert git(await cluster.work(first, fetch_depth=depth), "rev-parse", "HEAD") == first.sha
    assert cluster.sent < 5000


async def test_an_older_commit_is_sent_though_the_store_has_its_child(cluster, github):
    older = cluster.site.origin()
    github.repo.commit({"data.txt": "short"})
    await cluster.stage()
    with capture_logs() as logged:
        assert git(await cluster.work(older), "rev-parse", "HEAD") == older.sha
    assert not logged


@pytest.mark.parametrize("pattern", ["objects/pack/*.pack", "objects/pack/*.idx", "tips"])
async def test_a_damaged_store_mends_itself(cluster, github, pattern):
    await cluster.stage()
    for path in cluster.stores.glob(f"*/{pattern}"):
        path.unlink()
        path.write_text("damaged")
    add_line(github.repo)
    await cluster.work()
    add_line(github.repo)
    await cluster.stage()
    assert cluster.sent < 5000


async def test_another_requests_source_is_taken_only_if_it_is_whole(cluster):
    await cluster.stage()
    [archive] = cluster.stores.parent.glob("requests/*/source-*/0.tar")
    archive.unlink()
    assert (await cluster.work() / "data.txt").is_file()


async def test_stores_are_apart_by_trust_and_stay_within_their_bounds(cluster, github, monkeypatch):
    monkeypatch.setattr(sources, "MAX_PACKS", 1)
    for _ in range(4):
        add_line(github.repo)
        await cluster.stage()
    assert (len(list(cluster.stores.glob("*/objects/pack/*.pack"))), cluster.sent < 5000) == (2, True)
    monkeypatch.setattr(cluster.driver.target._stores, "_max_bytes", 400_000)
    await cluster.work(cluster.site.origin().model_copy(update={"trusted": False, "pull_request": 7}))
    assert cluster.sent > 200_000
    assert [path.name.rpartition(".")[2] for path in cluster.stores.iterdir()] == ["pull-7"]


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs git-lfs")
async def test_submodules_and_lfs_files_come_and_an_unchanged_submodule_is_sent_once(cluster, github):
    lfs = {".gitattributes": "*.bin filter=lfs -text\n", "é.bin": File.lfs(b"large\n")}
    lib = github.add_repository("sandbox/lib", lfs | {"f": os.urandom(100_000)})
    modules = '[submodule "lib"]\npath = third party/lib\nurl = ../lib.git\n'
    github.repo.commit({".gitmodules": modules, "third party/lib": File.submodule(lib.sha)})
    await cluster.stage(submodules=True, lfs=True)
    add_line(github.repo)
    work = await cluster.work(submodules=True, lfs=True) / "third party/lib"
    assert ((work / "é.bin").read_text(), git(work, "rev-parse", "HEAD")) == ("large\n", lib.sha)
    assert cluster.sent < 10_000


@pytest.mark.parametrize("failing", ["*", "*index-pack*"], ids=["has no git", "its git fails"])
async def test_a_host_whose_git_is_of_no_use_gets_archives(cluster, tmp_path, monkeypatch, failing):
    (program := tmp_path / "git").write_text(
        '#!/bin/sh\n[ "$GIT_TERMINAL_PROMPT" ] || '
        f'case "$*" in diff*|fsck*|status*|*update-index*) ;; {failing}) exit 1;; esac\n'
        f'exec {shutil.which("git")} "$@"\n'
    )
    program.chmod(0o755)
    await cluster.site.source()  # the sandbox runs git too
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert (await cluster.work() / "data.txt").is_file()
    assert not list(cluster.stores.glob("*/tips"))


async def test_an_archive_that_a_release_staged_is_not_sent_again(cluster):
    source = await cluster.site.source()
    await cluster.driver.target.stage("request", pack(source.paths.archive, {"old": "text"}))
    cluster.sent = 0
    await cluster.driver.target.stage_source("request", source)
    run = cluster.driver.prepare("cat old")
    run.launch = replace(run.launch, source=source.paths.archive)
    await cluster.driver.finish(*await cluster.driver.submit(run))
    assert (run.log, cluster.sent) == ("text", 0)
