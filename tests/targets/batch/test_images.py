"""The image cache's shell text, with real bash and curl, a stand-in for the runtime and a registry with tokens."""

import os
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qs, urlsplit

import pytest

from runferry.targets.batch import containers
from runferry.targets.interface import Launch, Login
from runferry.targets.shell import SCRIPTS, assignments
from runferry.targets.workspace.layout import Layout
from tests.support.registry import basic, digest_of
from tests.support.slurm import make_spec
from tests.support.waiting import until

OLD, NEW, NEWEST = (digest_of(name) for name in (b"old", b"new", b"newest"))
PASSWORD = 'a "b\\ $(c)'
TRUSTED, FORK, OTHER_FORK = "dgx.1.trusted", "dgx.1.pull-7", "dgx.1.pull-8"
# An image is its digest and 400 kB, of which the second part comes once the file `hold` is gone.
JOB = """
rf_pull() {
    echo "$1" | tee -a pulls >"$2"; while [ -e hold ]; do sleep 0.02; done
    [ ! -e broken ] && head -c 400000 /dev/zero >>"$2"
}
rf_allows_http() { [ ! -e tls-only ]; }
rf_id=$$ rf_part=0 rf_run=0
rf_use_cached_image bash sif
printf %s "$rf_image" >"$rf_dir/image"
"""


class Registry(BaseHTTPRequestHandler):
    """Gives tokens as Docker Hub does. Anyone gets one, but only a login's opens the repository `private`."""

    def handle(self):
        if self.rfile.peek(1)[:1].isalpha():  # not a TLS handshake
            super().handle()

    def do_GET(self):
        [scope] = parse_qs(urlsplit(self.path).query)["scope"]
        has_login = self.headers["Authorization"] == basic("ci", PASSWORD)
        token = scope if has_login or "private" not in scope else "nothing"
        self.answer(200, {}, f'{{"expires_in": 60, "token": "{token}"}}')

    def do_HEAD(self):
        _, _, repository, _, version = self.path.split("/")
        if self.headers["Authorization"] != f"Bearer repository:{repository}:pull":
            realm = f"http://{self.headers['Host']}/token"
            self.answer(401, {"WWW-Authenticate": f'Bearer realm="{realm}",service="test"'})
        elif self.server.hiccups:
            self.server.hiccups -= 1
            self.answer(503, {})
        else:
            self.answer(200, {"Docker-Content-Digest": self.server.tags.get(version, version)})

    def answer(self, status, headers, body=""):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


class Workspace:
    """Starts jobs that do nothing but ask for an image."""

    def __init__(self, folder, registry):
        self.folder, self.registry = folder, registry
        self.layout = Layout(str(folder / "work space"), "0")
        self.jobs, self._numbers = [], count()
        (folder / "pulls").touch()

    @property
    def pulls(self):
        return (self.folder / "pulls").read_text().split()

    def start(self, image="public", cache=TRUSTED, password=None, max_mb=10):
        host, own = f"127.0.0.1:{self.registry.server_port}", self.folder / f"job {next(self._numbers)}"
        (own / "job/private").mkdir(parents=True)
        (own / "out").mkdir()
        logins = [Login(host, "ci", password)] if password else []
        spec = make_spec("true", image=f"{host}/{image}")
        piece = containers.any_runtime(
            self.layout, Launch("request", spec, "mark", logins=logins, cache=cache), max_mb
        )
        (own / "job/private/curl").write_text(piece.private["curl"])
        script = assignments({**piece.values, "dir": str(own)}) + SCRIPTS["batch/images.sh"] + JOB
        with (own / "log").open("w") as log:
            settings = {"cwd": self.folder, "env": {"PATH": os.defpath}, "start_new_session": True}
            job = subprocess.Popen(["bash", "-c", script], stdout=log, stderr=log, **settings)
        job.folder, job.log = own, (own / "log").read_text
        self.jobs.append(job)
        return job

    def run(self, *arguments, **settings):
        return image_of(self.start(*arguments, **settings))


def image_of(job):
    """The digest of the whole image that the job got. None if the runtime is left to pull it."""
    assert job.wait(30) == 0, job.log()
    if not (path := (job.folder / "image").read_text()):
        return None
    digest, rest = (job.folder / path).read_text().split("\n")
    assert len(rest) == 400_000
    return digest


@pytest.fixture
def workspace(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as registry:
        registry.tags, registry.hiccups = {"latest": OLD}, 0
        threading.Thread(target=registry.serve_forever, args=[0.01]).start()
        workspace = Workspace(tmp_path, registry)
        yield workspace
        registry.shutdown()
    for job in workspace.jobs:
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGKILL)
            job.wait()


async def start_held_fetch(workspace):
    (workspace.folder / "hold").touch()
    fetcher = workspace.start()
    await until(lambda: workspace.pulls, "the fetch to begin")
    return fetcher


def test_an_image_is_fetched_once_and_a_moved_tag_gives_the_new_one(workspace):
    assert [workspace.run(image) for image in ("public", "public:latest", f"public@{OLD}")] == [OLD] * 3
    workspace.registry.tags["latest"] = NEW
    assert [workspace.run(image) for image in ("public", f"public:latest@{OLD}")] == [NEW, OLD]
    assert workspace.pulls == [OLD, NEW]


async def test_jobs_that_want_it_at_once_share_one_fetch(workspace):
    fetcher = await start_held_fetch(workspace)
    others = [workspace.start() for _ in range(2)]
    await until(lambda: all("waiting for another job" in job.log() for job in others), "them to wait")
    (workspace.folder / "hold").unlink()
    assert ([image_of(job) for job in (fetcher, *others)], workspace.pulls) == ([OLD] * 3, [OLD])


@pytest.mark.parametrize("ending", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
async def test_another_job_takes_over_a_fetch_that_died_half_way(workspace, monkeypatch, ending):
    if ending == signal.SIGKILL:  # after a cancel, nobody has to wait
        monkeypatch.setattr(containers, "PATIENCE_SECONDS", 1)
    os.killpg((await start_held_fetch(workspace)).pid, ending)
    taker = workspace.start()
    await until(lambda: len(workspace.pulls) == 2, "the second fetch", 20)
    (workspace.folder / "hold").unlink()
    assert image_of(taker) == OLD


def test_a_fetch_that_fails_leaves_nothing_behind(workspace):
    (workspace.folder / "broken").touch()
    failed = workspace.start()
    assert (image_of(failed), "could not be fetched" in failed.log()) == (None, True)
    assert not list(workspace.folder.rglob("*.sif*"))
    (workspace.folder / "broken").unlink()
    assert workspace.run() == OLD


@pytest.mark.parametrize("image", ["private", f"private@{OLD}"])
def test_a_private_image_goes_only_to_a_job_whose_own_login_opens_it(workspace, image):
    assert workspace.run(image, password=PASSWORD) == OLD
    for job in (workspace.start(image), workspace.start(image, password="wrong")):
        assert (image_of(job), "the registry answered 401" in job.log()) == (None, True)
    assert (workspace.run(image, password=PASSWORD), workspace.pulls) == (OLD, [OLD])


def test_naming_a_private_digest_in_another_repository_gets_nothing_from_the_cache(workspace):
    workspace.run("private", password=PASSWORD)
    (workspace.folder / "broken").touch()  # a real runtime finds no such image there
    assert workspace.run(f"public@{OLD}") is None


def test_what_an_untrusted_job_fetches_serves_only_its_own_scope(workspace):
    def pulls_after(cache):
        assert workspace.run(cache=cache) == OLD
        return len(workspace.pulls)

    scopes = [FORK, FORK, OTHER_FORK, TRUSTED, "dgx.2.trusted", "dgx.1.pull-9"]
    assert [pulls_after(cache) for cache in scopes] == [1, 1, 2, 3, 3, 3]


def test_past_its_bound_the_cache_drops_what_was_used_longest_ago_but_not_under_a_job(workspace):
    def run(digest):
        job = workspace.start(f"public@{digest}", max_mb=1)
        assert image_of(job) == digest
        return job

    _, dropped, *_ = map(run, [OLD, NEW, OLD, NEWEST, OLD])
    assert (workspace.pulls, image_of(dropped)) == ([OLD, NEW, NEWEST], NEW)
    run(NEW)
    assert workspace.pulls == [OLD, NEW, NEWEST, NEW]


@pytest.mark.slow
def test_a_registry_that_fails_once_is_asked_again(workspace):
    workspace.registry.hiccups = 1
    assert workspace.run() == OLD


def test_no_login_is_sent_without_tls_unless_the_site_allows_it(workspace):
    (workspace.folder / "tls-only").touch()
    assert workspace.run("private", password=PASSWORD) is None


@pytest.mark.parametrize(
    "settings", [{"max_mb": 0}, {"image": "a$(touch${IFS}pulled)"}, {"image": "public:odd"}]
)
def test_the_runtime_pulls_as_usual_without_a_cache_or_a_plain_name_and_digest(workspace, settings):
    workspace.registry.tags["odd"] = "$(touch pulled)"
    assert (workspace.run(**settings), workspace.pulls) == (None, [])
    assert not (workspace.folder / "pulled").exists()
