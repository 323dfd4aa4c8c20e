"""What a job gets of its repository, with real git against the sandbox."""

import asyncio
import os
import shutil
import tarfile

import pytest
from structlog.testing import capture_logs

from runferry.errors import InputError, UnavailableError
from runferry.github.source import fetcher, mirrors
from runferry.github.source.git import basic_login
from runferry.github.transport import open_transport
from runferry.sandbox.commits import File
from runferry.sandbox.folder import add_folder
from tests.support.checkout import commit_all, git
from tests.support.sources import SourceSite
from tests.support.waiting import until

EXPORTED = {
    ".gitattributes": ".gitattributes export-ignore\n/large export-ignore\nversion export-subst\n",
    "large/test.sh": File.executable("exit 1\n"),
    "version": "$Format:%H$\n",
    "link": File.symlink("version"),
}
GIT_SERVER = r"\.git/"


@pytest.fixture
async def site(github, tmp_path, monkeypatch):
    monkeypatch.setattr(fetcher, "PAUSES_SECONDS", (0, 0))
    github.repo.private = True
    async with open_transport() as transport:
        yield SourceSite(github, transport, tmp_path / "state")


def refs(work):
    return git(work, "for-each-ref", "--format=%(refname)").split()


async def test_a_job_gets_every_file_in_a_repository_of_one_commit_with_no_credential(
    site, github, monkeypatch
):
    home = site.folder.with_name("home")
    home.mkdir()
    (home / ".gitconfig").write_text("[core]\nautocrlf = true\n")
    monkeypatch.setenv("HOME", str(home))
    sha = github.repo.commit(EXPORTED)
    work = await site.unpacked()
    assert (work / "version").read_bytes() == b"$Format:%H$\n"
    assert os.access(work / "large/test.sh", os.X_OK)
    assert (work / "link").is_symlink()
    assert git(work, "rev-list", "--all") == sha
    assert git(work, "status", "--short", "--branch") == "## main...origin/main"
    assert git(work, "remote", "get-url", "origin") == f"{github.url}/sandbox/repo"
    stored = b"".join(path.read_bytes() for path in site.folder.rglob("*") if path.is_file())
    secrets = [text for token in github.callers for text in (token, basic_login(token))]
    assert not [text for text in (*secrets, str(site.mirrors)) if text.encode() in stored]


@pytest.mark.slow
async def test_head_and_history_are_as_after_actions_checkout(site, github):
    repo = github.repo
    repo.tag("v1")
    older = repo.commit({"a": "1"})
    repo.commit({"a": "2"})
    pull = github.open_pull(changes={"b": "1"})
    merge = site.origin(ref=f"refs/pull/{pull.number}/merge")
    one, two, everything = await asyncio.gather(*(site.unpacked(merge, fetch_depth=n) for n in (1, 2, 0)))
    assert (git(one, "branch", "--show-current"), refs(one)) == (
        "",
        [f"refs/remotes/pull/{pull.number}/merge"],
    )
    assert [git(work, "rev-list", "--count", "HEAD") for work in (one, two, everything)] == ["1", "3", "5"]
    assert git(two, "diff", "--name-only", "HEAD^") == "b"
    assert git(everything, "diff", "--name-only", "origin/main...") == "b"
    assert git(everything, "describe", "--tags").startswith("v1-4-")
    assert git(await site.unpacked(site.origin(ref="refs/tags/v1")), "describe", "--tags") == "v1"
    moved_on = await site.unpacked(site.origin(sha=older), fetch_depth=0)
    assert git(moved_on, "rev-parse", "HEAD", "origin/main").split() == [older, older]
    assert refs(await site.unpacked(site.origin(ref=older))) == []


async def test_a_second_request_fetches_only_what_is_new(site, github):
    sent = []
    github.observers.append(lambda _, response: sent.append(len(response.body)))
    github.repo.commit({"weights": os.urandom(1 << 20)})
    await site.unpacked()
    assert sum(sent) > 1 << 20
    sent.clear()
    github.repo.commit({"a": "1"})
    github.repo.commit({"a": "2"})
    assert ((await site.unpacked()) / "a").read_text() == "2"
    assert sum(sent) < 20_000


@pytest.mark.slow
async def test_a_mirror_that_a_crash_left_locked_or_damaged_costs_no_job_its_checkout(site, github):
    await site.unpacked()
    [mirror] = site.mirrors.iterdir()
    (mirror / "shallow.lock").touch()
    github.repo.commit({"a": "1"})
    with capture_logs() as logged:
        assert git(await site.unpacked(), "rev-parse", "HEAD") == github.repo.sha
    assert not logged
    for pattern, changes in [
        ("objects/pack/*.pack", None),
        ("HEAD", {"a": "2"}),
        ("refs/recent/*", {"a": "3"}),
    ]:
        for path in mirror.glob(pattern):
            path.unlink()
            path.write_text("damaged")
        sha = github.repo.commit(changes) if changes else github.repo.sha
        assert git(await site.unpacked(), "rev-parse", "HEAD") == sha


@pytest.mark.slow
async def test_mirrors_stay_within_their_bound_and_are_repacked(site, github, monkeypatch):
    site.restart(max_mirror_mb=1)
    sizes = {"old": 600_000, "new": 600_000, "huge": 1_200_000}
    repos = [
        github.add_repository(f"sandbox/{name}", {"f": os.urandom(size)}) for name, size in sizes.items()
    ]
    for repo in repos:
        assert (await site.unpacked(site.origin(repo)) / ".git").is_dir()
    assert [path.name for path in site.mirrors.iterdir()] == [f"{repos[1].id}.git"]
    repos[1].commit({"a": "1"})
    await site.unpacked(site.origin(repos[1]))
    monkeypatch.setattr(mirrors, "MAX_PACKS", 1)
    await site.fetcher.mirrors.tidy()
    assert len(list(site.mirrors.glob("*/objects/pack/*.pack"))) == 1


async def test_a_slow_fetch_delays_no_other_repository_and_can_be_cancelled(site, github):
    other = github.add_repository("sandbox/other")
    github.faults.delay(r"POST .*/repo\.git/", seconds=600)
    slow = asyncio.create_task(site.unpacked())
    await until(lambda: len(github.requests("advertise_refs")) == 1)
    assert (await site.unpacked(site.origin(other)) / ".git").is_dir()
    assert not slow.done()
    slow.cancel()
    await asyncio.wait([slow])
    assert not list((site.folder / "request-0").iterdir())


@pytest.mark.parametrize("status", [401, 502])
async def test_an_outage_is_waited_for_and_costs_no_job_its_git(site, github, status):
    with github.faults.outage(GIT_SERVER, status=status), pytest.raises(UnavailableError):
        await site.unpacked()
    assert (await site.unpacked() / ".git").is_dir()
    assert await site.fetcher.obstacle(site.origin().repository) is None


@pytest.mark.parametrize("obstacle", ["has no git", "403"])
async def test_a_site_that_cannot_use_git_is_told_why(site, github, monkeypatch, obstacle):
    if obstacle == "has no git":
        monkeypatch.setenv("PATH", str(site.folder))
    else:
        github.faults.fail(GIT_SERVER, status=403, times=None)
    assert obstacle in await site.fetcher.obstacle(site.origin().repository)
    with pytest.raises(InputError, match=obstacle):
        await site.unpacked()


@pytest.mark.parametrize("status", [401, 403, 404])
async def test_git_keeps_a_young_token_until_github_takes_it(site, github, monkeypatch, status):
    monkeypatch.setattr("runferry.github.api.YOUNG_SECONDS", 600)
    github.options.token_lag_seconds, github.options.token_lag_status = 600, status

    def catch_up(request, response):
        for caller in github.callers.values() if response.status == status else ():
            caller.known_from = 0

    github.observers.append(catch_up)
    assert (await site.unpacked() / "README.md").exists()
    assert status in {each.status for each in github.requests()}
    assert len(github.requests("create_token")) == 1


async def test_git_gets_a_new_token_in_place_of_a_revoked_one(site, github):
    await site.unpacked()
    github.expire_tokens()
    github.repo.commit({"new": "1"})
    assert (await site.unpacked() / "new").exists()


async def test_doctor_does_not_wait_for_a_firewall_that_drops_connections(site, github, monkeypatch):
    monkeypatch.setattr(fetcher, "ANSWER_SECONDS", 0.05)
    github.faults.delay(GIT_SERVER, seconds=600, times=None)
    assert "gave no answer" in await site.fetcher.obstacle(site.origin().repository)


@pytest.mark.slow
@pytest.mark.parametrize("depth", [0, 1])
async def test_a_ref_that_has_moved_or_gone_since_still_leads_to_the_requests_commit(site, github, depth):
    repo = github.repo
    repo.commit({"a": "1"}, branch="fix")
    repo.tag("moved")
    repo.tag("gone")
    origins = [site.origin(ref=ref) for ref in ("refs/heads/fix", "refs/tags/moved", "refs/tags/gone")]
    del repo.refs["refs/heads/fix"], repo.refs["refs/tags/gone"]
    repo.commit({"a": "2"}, branch="fix/more")
    repo.tag("moved", "fix/more")
    for origin in origins:
        work = await site.unpacked(origin, fetch_depth=depth)
        assert git(work, "rev-parse", "HEAD", origin.ref).split() == [origin.sha] * 2
        git(work, "fsck")


@pytest.mark.slow
async def test_submodules_at_every_form_of_ssh_address_are_fetched_with_their_own(site, github):
    def modules(sha, **urls):
        text = "".join(f'[submodule "{path}"]\npath = {path}\nurl = {url}\n' for path, url in urls.items())
        return {".gitmodules": text} | dict.fromkeys(urls, File.submodule(sha))

    inner = github.add_repository("sandbox/inner", {"f": "inner"})
    lib = github.add_repository("sandbox/lib", modules(inner.sha, inner="../inner.git"))
    starts = {"org": "org-7@127.0.0.1:", "port": "ssh://git@127.0.0.1:2222/"}
    github.repo.commit(
        modules(lib.sha, **{path: f"{start}sandbox/lib.git" for path, start in starts.items()})
    )
    work = await site.unpacked(submodules=True)
    assert [(work / path / "inner/f").read_text() for path in starts] == ["inner"] * 2
    assert git(work, "status", "--short") == ""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs git-lfs")
async def test_git_sees_whether_an_lfs_file_has_changed_where_the_job_has_no_git_lfs(
    site, github, tmp_path, monkeypatch
):
    attributes = "*.bin filter=lfs diff=lfs merge=lfs -text\n"
    github.repo.commit({".gitattributes": attributes, "a b.bin": File.lfs(b"large\n")})
    work = await site.unpacked(lfs=True)
    for name in ("git", "sha256sum", "wc", "cat"):
        (tmp_path / name).symlink_to(shutil.which(name))
    for name, value in {"PATH": tmp_path, "HOME": tmp_path, "GIT_CONFIG_NOSYSTEM": 1}.items():
        monkeypatch.setenv(name, str(value))
    assert ((work / "a b.bin").read_text(), git(work, "status", "--short")) == ("large\n", "")
    (work / "a b.bin").write_text("other\n")
    assert git(work, "diff", "--name-only") == "a b.bin"


@pytest.mark.slow
async def test_a_served_folder_has_its_history_and_its_uncommitted_changes(site, github, tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "a").write_text("committed")
    head = commit_all(folder)
    git(folder, "tag", "--annotate", "v1", "--message", "One")
    clean = add_folder(github, "sandbox/clean", folder)
    work = await site.unpacked(site.origin(clean), fetch_depth=0)
    assert (git(work, "rev-parse", "HEAD"), git(work, "describe")) == (head, "v1")
    assert git(await site.unpacked(site.origin(clean, "refs/tags/v1", head)), "describe") == "v1"

    git(folder, "commit", "--allow-empty", "--message", "Two")
    git(tmp_path, "clone", "--depth=1", folder.as_uri(), "shallow")
    shallow = add_folder(github, "sandbox/shallow", tmp_path / "shallow")
    assert git(await site.unpacked(site.origin(shallow), fetch_depth=0), "rev-list", "--count", "HEAD") == "1"

    (folder / "a").write_text("edited")
    work = await site.unpacked(site.origin(add_folder(github, "sandbox/edited", folder)), fetch_depth=2)
    assert ((work / "a").read_text(), git(work, "rev-parse", "HEAD^")) == ("edited", shallow.sha)


async def test_a_target_gets_no_lock_that_git_holds_for_another_targets_archives(site, tmp_path):
    source = await site.source()
    for name in ("index.lock", "config.lock"):
        (source.paths.checkout / ".git" / name).touch()
    await source.make_delta([], tmp_path)
    with tarfile.open(tmp_path / "metadata.tar.gz") as tar:
        assert "source/.git/config" in tar.getnames()
        assert not [name for name in tar.getnames() if name.endswith(".lock")]
