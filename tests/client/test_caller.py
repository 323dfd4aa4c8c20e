"""A person's request, and the faults that are found before anything is posted."""

import subprocess
import sys
from pathlib import Path

import pytest

from runferry.client.caller import find_caller, find_root
from runferry.client.request.compose import Order, path_in, read_secrets
from runferry.errors import InputError
from runferry.model.protocol.sealing import PrivateKey
from tests.support.checkout import commit_all, git
from tests.support.played import played


@pytest.fixture
def clone(tmp_path, monkeypatch):
    folder = tmp_path / "clone"
    folder.mkdir()
    commit_all(folder)
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize(
    "remote",
    ["https://github.com/acme/jax.js.git", "git@github.com:acme/jax.js.git", "ssh://git@ghe:22/acme/jax.js/"],
)
def test_the_repository_comes_from_the_remote(clone, remote):
    git(clone, "remote", "add", "origin", remote)
    assert find_caller({"GH_TOKEN": "t"}, None).repository == "acme/jax.js"


def person(play):
    token = play.github.add_person("ada").token
    return play.client(
        {"GH_TOKEN": token, "GITHUB_API_URL": play.github.api_url, "GITHUB_REPOSITORY": "sandbox/repo"}
    )


@pytest.mark.parametrize("ref", [None, "topic/x"])
@played
async def test_a_person_posts_a_branch_with_no_proof_of_origin(play, clone, ref):
    repo = play.github.repo
    repo.commit(branch="topic/x")
    repo.head.sha = git(clone, "rev-parse", "HEAD")
    submit = person(play).submit(ref=ref, detach=True)
    daemon = await play.next_request()
    assert (daemon.deployment.ref, daemon.envelope.token) == (ref or "main", None)
    submit.cancel()


@pytest.mark.parametrize(("ref", "message"), [(None, "Push it, or give --ref main"), ("gone", "been pushed")])
@played
async def test_a_commit_that_github_lacks_is_not_swapped_for_another(play, clone, ref, message):
    with pytest.raises(InputError, match=message):
        await person(play).submit(ref=ref)
    assert play.github.deployments() == []


KEY = PrivateKey.generate().public
SECRET = {"A": "hunter2"}
BAD = {
    "no token": (lambda: find_caller({}, "a/b"), "set GH_TOKEN"),
    "no remote": (lambda: find_caller({"GH_TOKEN": "t"}, None), "--repo"),
    "a bad repository": (lambda: find_caller({"GH_TOKEN": "t"}, "a/b/c"), "OWNER/NAME"),
    "a bad App id": (lambda: find_caller({"GH_TOKEN": "t", "RUNFERRY_APP_ID": "x"}, "a/b"), "App's number"),
    "no scheme": (lambda: find_caller({"GH_TOKEN": "t", "GITHUB_API_URL": "ghe.test"}, "a/b"), "https://"),
    "a bad port": (lambda: find_caller({"GH_TOKEN": "t", "GITHUB_API_URL": "http://a:b"}, "a/b"), "https://"),
    "a secret in Latin-1": (lambda: Order("f", None, secrets={"A": "hunter2\udcff"}), "A is not UTF-8"),
    "an unset secret": (lambda: read_secrets(["A"], {"A": ""}), "empty or not set"),
    "a secret's value": (lambda: read_secrets(["A=hunter2"], {}), "only a name"),
    "a secret, no key": (lambda: Order("f", None, secrets=SECRET), "--public-key"),
    "a secret, a bad key": (lambda: Order("f", None, secrets=SECRET, public_key="x"), "public key"),
    "its own token, detached": (
        lambda: Order("f", None, secrets={"T": "ghs_1"}, public_key=KEY, detach=True),
        "own token",
    ),
    "no time to accept": (lambda: Order("f", None, accept_seconds=float("nan")), "--accept-timeout"),
}


@pytest.mark.parametrize(("attempt", "message"), BAD.values(), ids=BAD)
def test_bad_usage_is_named(clone, attempt, message):
    with pytest.raises(InputError, match=message) as raised:
        attempt()
    assert "hunter2" not in str(raised.value)


def test_a_file_is_named_from_the_repositorys_root(clone, monkeypatch):
    (clone / "src").mkdir()
    monkeypatch.chdir("src")
    assert path_in(clone, Path("../ci/a.yml")) == "ci/a.yml"


def test_the_client_imports_neither_the_daemon_nor_a_cluster_library():
    script = "import sys, runferry.cli.submit, runferry.cli.wait; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "runferry.client.session" in modules
    assert not modules & {"asyncssh", "kubernetes_asyncio", "aioboto3", "runferry.daemon", "runferry.targets"}


def test_outside_a_clone_the_root_is_that_of_the_run_file(clone, monkeypatch):
    monkeypatch.chdir(clone.parent)  # as after actions/checkout with `path`
    (clone / "ci").mkdir()
    assert find_root(Path("clone/ci/a.yml")) == clone
    assert find_root(Path("a.yml")) == clone.parent


@played
async def test_a_bad_token_is_bad_usage_in_wait_too(play):
    with pytest.raises(InputError, match="Check GH_TOKEN"):
        await play.client(GH_TOKEN="wrong").wait("0123456789abcdef")
