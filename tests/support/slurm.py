"""Drives a Slurm or local target as the daemon would, and looks at the lab's Slurm from outside."""

import asyncio
import contextlib
import io
import itertools
import os
import shutil
import subprocess
import tarfile
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

import pytest

from runferry.model.config.sections import LocalConfig, SlurmConfig
from runferry.model.data.marks import make_mark
from runferry.model.data.plan import JobSpec, RunBody, ScriptBody
from runferry.model.data.state import Attempt
from runferry.targets.batch import commands
from runferry.targets.interface import Accepted, Handle, Launch, LogRead, Observation, Site
from runferry.targets.kinds import kind_of
from runferry.targets.slurm import diagnose
from runferry.targets.slurm.states import observer
from tests.support.lab import lab_env
from tests.support.waiting import until


def make_spec(run=None, script=None, **keys):
    body = ScriptBody(path="ci/job.sub", text=script, **keys) if script else RunBody(text=run or "", **keys)
    return JobSpec(id="job", key="job", name="job", slug="job", where="ci.yml:3", **{"body": body} | keys)


def pack(path, files):
    with tarfile.open(path, "w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"top/{name}")
            member.size, member.mtime, member.mode = len(text.encode()), int(time.time()), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    return path


def slurm(*command):
    """Run one of Slurm's commands as root."""
    environment = {"PATH": os.defpath, "SLURM_CONF": lab_env("slurm")["SLURM_CONF"]}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.strip()


def nodes_are_up():
    return set(slurm("sinfo", "-h", "-o", "%t").split()) <= {"idle", "mix", "alloc"}


async def resume_node(name):
    with contextlib.suppress(subprocess.CalledProcessError):  # it may have come back by itself
        slurm("scontrol", "update", f"nodename={name}", "state=resume")
    await until(nodes_are_up)


def ssh_settings(distant=False):
    """The keys of a config section that reach the lab's sshd. A distant one has a round trip of 100 ms."""
    lab = lab_env("slurm")
    port = lab["LAB_DISTANT_SSH_PORT" if distant else "LAB_SSH_PORT"]
    return {
        "ssh": f"{lab['LAB_USER']}@127.0.0.1:{port}",
        "ssh_key_file": lab["LAB_SSH_KEY"],
        "known_hosts_file": lab["LAB_SSH_KNOWN_HOSTS"],
    }


@dataclass
class Run:
    """One attempt, and what the daemon would have stored of it."""

    launch: Launch
    attempt: Attempt
    answer: object = None
    seen: object = None
    streams: dict = field(default_factory=dict)
    is_read: bool = False
    stopping: bool = False
    only_log_end: bool = False
    notes: list = field(default_factory=list)

    @property
    def handle(self):
        return Handle(
            self.launch.request_id, self.launch.spec, self.attempt, self.stopping, self.only_log_end
        )

    @property
    def log(self):
        return self.streams.get("", b"").decode(errors="replace")

    @property
    def outcome(self):
        return self.attempt.outcome

    @property
    def folder(self):
        return Path(self.attempt.location)


class Driver:
    def __init__(self, config, scratch):
        self.config, self.scratch = config, scratch
        self.instance = uuid4().hex[:8]
        self.wakes = 0
        self.skew = 0
        self._serials = itertools.count(1)
        self.target = self.open()

    def open(self):
        site = Site("lab", self.instance, self.scratch, lambda: time.time() + self.skew, self._wake)
        return kind_of(self.config).open_target(self.config, site)

    def _wake(self):
        self.wakes += 1

    async def restart(self, **changes):
        """A new target object, which remembers nothing."""
        await self.target.folder.close()
        self.config = self.config.model_copy(update=changes)
        self.target = self.open()

    def prepare(self, run=None, *, files=None, values=None, logins=(), request="request", **keys):
        spec = make_spec(run, **keys)
        kind_of(self.config).inspect(self.config, spec)
        mark = make_mark(self.instance, spec.id, next(self._serials))
        source = pack(self.scratch / f"{mark}.tar.gz", files) if files else None
        launch = Launch(request, spec, mark, source, values or {}, logins)
        return Run(launch, Attempt(mark=mark, target="cluster", submitted_at=time.time()))

    def adopt(self, run, answer):
        run.answer = answer
        if isinstance(answer, Accepted):
            run.attempt.native_id, run.attempt.location = answer.native_id, answer.location
            run.attempt.memo = answer.memo
        return run

    async def submit(self, *runs):
        for run in runs:
            if run.launch.source:
                await self.target.stage(run.launch.request_id, run.launch.source)
        answers = await self.target.submit([run.launch for run in runs])
        return [self.adopt(run, answers.get(run.launch.mark)) for run in runs]

    async def start(self, run=None, **keys):
        [started] = await self.submit(self.prepare(run, **keys))
        assert isinstance(started.answer, Accepted), started.answer
        return started

    async def observe(self, *runs):
        live = [run for run in runs if not run.outcome]
        seen = await self.target.observe([run.handle for run in live]) if live else {}
        for run in live:
            run.seen = observation = seen.get(run.launch.mark)
            if isinstance(observation, Observation):
                attempt = run.attempt
                attempt.state, attempt.ended_at = observation.state, observation.ended_at
                attempt.started_at = observation.started_at or attempt.started_at
                attempt.memo = attempt.memo if observation.memo is None else observation.memo
                attempt.children, attempt.script_end = tuple(observation.children), observation.script_end
                attempt.outcome = observation.outcome if observation.phase == "ended" else None
        return runs[0].seen

    async def read(self, *runs):
        unread = [run for run in runs if not run.is_read]
        reads = await self.target.read_logs([run.handle for run in unread])
        for run in unread:
            if isinstance(read := reads.get(run.launch.mark), LogRead):
                run.notes += read.notes
                for piece in read.pieces:
                    run.streams[piece.stream] = run.streams.get(piece.stream, b"") + piece.data
                run.attempt.log_cursor = read.cursor
                run.is_read = bool(run.outcome) and not read.more
        return reads

    async def follow(self, condition, *runs, seconds=120):
        async def step():
            await self.observe(*runs)
            await self.read(*runs)
            return condition() or await asyncio.sleep(0.05)

        await until(step, f"the job: {runs[0].launch.mark}", seconds)
        return runs[0]

    async def until_logged(self, run, text):
        return await self.follow(lambda: text.encode() in b"".join(run.streams.values()), run)

    async def finish(self, *runs):
        return await self.follow(lambda: all(run.is_read for run in runs), *runs)

    async def run(self, run=None, **keys):
        return await self.finish(await self.start(run, **keys))

    async def cancel(self, *runs):
        for run in runs:
            run.stopping = True
        await self.target.cancel([run.handle for run in runs])

    async def collect(self, run, *globs):
        files = {}

        async def sink(name, content, _facts):
            files[name] = b"".join([chunk async for chunk in content])

        return files, await self.target.collect(run.handle, globs, sink)

    async def close(self):
        try:
            jobs = [leftover for leftover in await self.target.leftovers() if leftover.kind == "job"]
            await self.target.remove(jobs)
        finally:
            await self.target.folder.close()


@pytest.fixture
def cluster_folder(monkeypatch):
    """A folder of this test's own, which the lab's user can write. Slurm's commands find the lab."""
    lab = lab_env("slurm")
    monkeypatch.setenv("SLURM_CONF", lab["SLURM_CONF"])
    folder = Path(tempfile.mkdtemp(dir=lab["LAB_HOME"]))
    shutil.chown(folder, lab["LAB_USER"], lab["LAB_USER"])
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def patient_with_slurm(monkeypatch):
    """Lengthens the waits that give another answer when they run out: other tests keep the lab busy."""
    monkeypatch.setattr(diagnose, "NODE_WAIT_SECONDS", 40)  # the probe itself is ended at 45
    monkeypatch.setattr(observer, "CANCELLER_SECONDS", 60)
    monkeypatch.setattr(commands, "SLOW_SECONDS", 45)


class Shims:
    """Stands shell scripts in front of this host's Slurm commands. `$REAL` is the command itself."""

    def __init__(self, folder):
        self.folder = folder

    def put(self, command, text):
        real = shutil.which(command, path=os.defpath)
        (self.folder / command).write_text(f"#!/bin/bash\nREAL={real} HERE={self.folder}\n{text}\n")
        (self.folder / command).chmod(0o755)

    def remove(self, command):
        (self.folder / command).unlink()

    def count(self, *names):
        """Returns a function that gives the calls made so far."""
        (self.folder / "calls").touch()
        for command in names:
            self.put(command, f'echo {command} >>"$HERE/calls"; exec "$REAL" "$@"')
        return lambda: (self.folder / "calls").read_text().split()


@pytest.fixture
def shims(tmp_path, monkeypatch):
    (tmp_path / "shims").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'shims'}:{os.environ['PATH']}")
    yield Shims(tmp_path / "shims")
    shutil.rmtree(tmp_path / "shims")  # the test's jobs are then cancelled through the real commands


def slurm_jobs(mark):
    """The states of all jobs of that name that Slurm has."""
    return slurm("squeue", "-h", "-t", "all", "-n", mark, "-o", "%T").split()


@contextlib.asynccontextmanager
async def driving(config, scratch):
    driver = Driver(config, scratch)
    try:
        yield driver
    finally:
        await driver.close()


def _config(place, request, tmp_path):
    if place == "local":
        return LocalConfig(kind="local", workspace=str(tmp_path / "work space"))
    workspace = str(request.getfixturevalue("cluster_folder") / "work space")
    return SlurmConfig(kind="slurm", workspace=workspace, **(ssh_settings() if place == "ssh" else {}))


@pytest.fixture
async def local_target(request, tmp_path):
    async with driving(_config("local", request, tmp_path), tmp_path) as driver:
        yield driver


@pytest.fixture
async def slurm_here(request, tmp_path):
    async with driving(_config("here", request, tmp_path), tmp_path) as driver:
        yield driver


@pytest.fixture
async def slurm_over_ssh(request, tmp_path):
    async with driving(_config("ssh", request, tmp_path), tmp_path) as driver:
        yield driver


@pytest.fixture(params=["local", pytest.param("ssh", marks=pytest.mark.slurm)])
async def any_target(request, tmp_path):
    """Both kinds of target, and both kinds of host."""
    async with driving(_config(request.param, request, tmp_path), tmp_path) as driver:
        yield driver
