"""One job in trouble, and a neighbour from another repository on the same Slurm target over SSH.

Each trouble is a block, and lasts while the block does. Tests and bench/neighbours.py share them.
"""

import asyncio
import os
import time
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from tests.support import posting
from tests.support.file_faults import dead_folder, make_many_files
from tests.support.waiting import until

REPORT = "echo '<testsuite><testcase name=\"t\"/></testsuite>' >report.xml"
BULK_BYTES = 1 << 20


class Link:
    """A slow network before sshd. Its connections share each direction's speed evenly."""

    def __init__(self, port):
        self._port, self._free_at = port, {"up": 0, "down": 0}
        self.carried = {"up": 0, "down": 0}
        self.bits_per_second = None  # None: as fast as it goes

    async def serve(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        await asyncio.gather(self._carry(reader, far_writer, "up"), self._carry(far_reader, writer, "down"))

    async def _carry(self, reader, writer, direction):
        with suppress(ConnectionError):
            while data := await reader.read(32 << 10):
                if self.bits_per_second:
                    now = time.monotonic()
                    self._free_at[direction] = (
                        max(now, self._free_at[direction]) + 8 * len(data) / self.bits_per_second
                    )
                    await asyncio.sleep(self._free_at[direction] - now)
                self.carried[direction] += len(data)
                writer.write(data)
                await writer.drain()
        writer.close()

    async def until_busy(self, direction):
        before = self.carried[direction]
        await until(lambda: self.carried[direction] > before + BULK_BYTES, f"a transfer {direction}", 300)


class Delays(NamedTuple):
    submit: float  # from the request to the scheduler having the job
    log: float  # from a line in a followed file to the check showing it
    verdict: float  # from the job's last command to the check's conclusion


class Scene:
    """A daemon that is not started yet, with a `folder` that jobs can write."""

    def __init__(self, stack, folder, link):
        self.stack, self.folder, self.link = stack, folder, link
        self.other_repo = stack.github.add_repository("sandbox/troubled")
        self._numbers = count(1)
        (stack.folder / "token").touch(0o600)
        (stack.folder / "token").write_text("s3cr3t-value")
        stack.config["secrets"], stack.policy["secrets"] = {"TOKEN": {"file": "token"}}, ["TOKEN"]

    async def post(self, job, repo=None):
        """Returns the request's id and its name."""
        github, name = self.stack.github, f"r{next(self._numbers)}"
        ci_job = github.start_job(repo or self.other_repo)
        request = posting.submission(github, job, top={"name": name})
        await asyncio.to_thread(posting.post_from, ci_job, posting.signed(ci_job, request))
        return request.id, name

    async def start(self, before="true", after="true", repo=None, **keys):
        """A job that waits in between until `go` is made in its work folder. Returns that folder too."""
        said = self.folder / f"said-{next(self._numbers)}"
        script = (
            f"{before}; pwd >{said}.new; mv {said}.new {said}; until [ -e go ]; do sleep 0.05; done; {after}"
        )
        request, name = await self.post({"run": script, **keys}, repo)
        await until(said.exists, f"{name} to start", 300)
        return request, name, Path(said.read_text().strip())

    def events(self, event, request):
        return [line for line in self.stack.events(event) if line.get("request") == request]

    async def ended(self, request):
        return (await until(lambda: self.events("request.finished", request), f"{request} to end", 600))[0]

    async def noted(self, name, text):
        """Wait until the check of a job in trouble shows the text."""
        checks = partial(self.stack.github.checks, self.other_repo, name=f"runferry / {name} / test")
        await until(lambda: any(text in (check.text or "") for check in checks()), f"{name} to show {text!r}")

    async def neighbour(self):
        """Runs a small job from the request to its verdict, and sees that nothing of it is lost."""
        posted_at = time.time()
        request, name, work = await self.start(
            after=REPORT, repo=self.stack.github.repo, logs="*.txt", tests="*.xml"
        )
        [submitted] = await until(lambda: self.events("job.submitted", request))
        written_at = time.time()
        (work / "followed.txt").write_text("".join(f"line {number}\n" for number in range(1, 51)))
        await self.stack.shown(f"runferry / {name} / test", "line 50")
        shown_at = time.time()
        (work / "go").touch()
        check = await self.stack.completed(f"runferry / {name} / test")
        assert (check.conclusion, check.text.count("[followed.txt] line")) == ("success", 50), check
        submitted_at = datetime.fromisoformat(submitted["timestamp"]).timestamp()
        return Delays(submitted_at - posted_at, shown_at - written_at, time.time() - shown_at)


@asynccontextmanager
async def open_scene(stack, target, folder):
    """`target` is a section of config.toml that reaches a lab's sshd."""
    user, _, port = target["ssh"].rpartition(":")
    link = Link(int(port))
    server = await asyncio.start_server(link.serve, "127.0.0.1", 0)
    ours = server.sockets[0].getsockname()[1]
    known = Path(target["known_hosts_file"]).read_text().replace(f":{port}", f":{ours}")
    (stack.folder / "known_hosts").write_text(known)
    stack.use(
        cluster=target | {"ssh": f"{user}:{ours}", "known_hosts_file": str(stack.folder / "known_hosts")}
    )
    try:
        yield Scene(stack, folder, link)
    finally:
        server.close()
        stack.use(cluster=target)  # for whoever clears up
        stack.write_config()


@asynccontextmanager
async def slow_upload(scene, megabytes=100, megabits=20):
    scene.other_repo.commit({"data": os.urandom(megabytes << 20)})
    scene.link.bits_per_second = megabits * 1e6
    request, _ = await scene.post({"run": f"test $(wc -c <data) = {megabytes << 20}"})
    await scene.link.until_busy("up")
    yield
    assert not scene.events("job.submitted", request), "the upload was over too soon"
    scene.link.bits_per_second = None
    assert (await scene.ended(request))["conclusion"] == "success"
    scene.other_repo.commit({"data": b""})


@asynccontextmanager
async def many_log_files(scene):
    await asyncio.to_thread(make_many_files, scene.folder / "many", 110_000)
    request, name, work = await scene.start(logs="many/*.log")
    (scene.folder / "many").rename(work / "many")
    yield
    await scene.noted(name, "`logs` leads to too many files")
    (work / "go").touch()
    assert (await scene.ended(request))["conclusion"] == "success"


@asynccontextmanager
async def dead_folders(scene):
    """One job's log folder hangs, and a folder under another's `logs` gives errors."""
    jobs = [await scene.start("mkdir results", logs="results/*.log") for _ in range(2)]
    (_, _, hanging), (_, name, failing) = jobs
    with dead_folder(hanging.parent / "out", "hangs"), dead_folder(failing / "results", "fails"):
        yield hanging.parent.name
        await scene.noted(name, "cannot be followed for now")
    for request, _, work in jobs:
        (work / "go").touch()
        assert (await scene.ended(request))["conclusion"] == "success"


@asynccontextmanager
async def locked_secret(scene):
    request, _, work = await scene.start(after="chmod a-w ../job", secrets=["TOKEN"])
    assert (work.parent / "job/private/secrets").exists()
    (work / "go").touch()
    await scene.ended(request)
    yield
    await until(lambda: not (work.parent / "job/private").exists())
    assert not [line for line in scene.stack.events("outage.started") if line["service"] == "target"]


@asynccontextmanager
async def large_artifacts(scene, bucket, megabytes=500, megabits=200):
    bucket.serve(scene.stack)
    await scene.stack.crash()  # so that it reads the new config
    job = {"run": f"truncate -s {megabytes}M large", "artifacts": "large"}
    scene.link.bits_per_second = megabits * 1e6
    request, _ = await scene.post(job | {"matrix": {"n": [1, 2, 3, 4]}})
    await until(lambda: len(scene.events("job.ended", request)) == 4, seconds=300)
    await scene.link.until_busy("down")
    yield
    assert not scene.events("request.finished", request), "the transfers were over too soon"
    scene.link.bits_per_second = None
    assert (await scene.ended(request))["conclusion"] == "success"


@asynccontextmanager
async def flooded_logs(scene, megabytes=400):
    """For a daemon whose state folder has less room than the two logs need."""
    job = {"run": f"yes $(printf %099d 0) | head -c {megabytes}M || true", "matrix": {"n": [1, 2]}}
    request, _ = await scene.post(job)
    await scene.link.until_busy("down")
    yield
    assert (await scene.ended(request))["conclusion"] == "success"


@asynccontextmanager
async def link_in_the_lease(scene):
    request, _ = await scene.post({"run": "ln -s '9999999999 a job' ../../../lease/999"})
    assert (await scene.ended(request))["conclusion"] == "success"
    await scene.stack.crash()  # it takes the lease at once, and not only at the next renewal
    yield
    assert scene.stack.daemon.code is None


@asynccontextmanager
async def many_passed_jobs(scene, jobs=200, megabytes=20, files=550):
    """The neighbour comes as their request ends, while their copies of the repository are removed."""
    size = (megabytes << 20) // files
    scene.other_repo.commit({f"src/{n % 20}/{n}": os.urandom(size) for n in range(files)})
    request, _ = await scene.post({"run": "echo kept >written", "matrix": {"n": list(range(jobs))}})
    assert (await scene.ended(request))["conclusion"] == "success"
    yield
    [root] = Path(scene.stack.config["targets"]["cluster"]["workspace"]).iterdir()
    works = [root / "attempts" / line["mark"] / "work" for line in scene.events("job.submitted", request)]
    await until(lambda: all([*work.iterdir()] == [work / "written"] for work in works), seconds=300)
    assert (len(works), list(root.glob(f"requests/{request}/source-*"))) == (jobs, [])
