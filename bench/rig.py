"""A daemon in a process of its own, and the sandbox in this one, with GitHub's latency and limits."""

import asyncio
import json
import os
import secrets
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from runferry.sandbox.server import serve
from runferry.store.database import connect_to_read
from tests.support import posting
from tests.support.github import new_sandbox
from tests.support.lab import ROOT
from tests.support.stack import Daemon, Stack

LATENCY_SECONDS = 0.1
FOREVER = "exec sleep 3600"


class Beat(NamedTuple):
    at: float
    stall: float
    work: float
    without_a_core: float
    tasks: float
    blocks: float

    @property
    def causes(self):
        return f"{1000 * self.work:.0f} ms of CPU, {1000 * self.without_a_core:.0f} ms waiting for a core"


@dataclass
class Usage:
    """Of the daemon, over a stretch of time."""

    began: float
    core_percent: float
    megabytes: float  # the most that it has ever held
    longest: Beat | None  # of a probed daemon


@dataclass
class Posted:
    id: str
    name: str
    ci_job: object
    deployment: object


class Rig(Stack):
    def __init__(self, github, folder, server, probed):
        super().__init__(github, folder)
        self._server, self._probed = server, probed
        self.env["MALLOC_ARENA_MAX"] = "1"  # as the systemd units do

    async def stop_github(self, seconds):
        await self._server.aclose()
        await asyncio.sleep(seconds)
        await self._server.enter_async_context(serve(self.github, port=urlsplit(self.github.url).port))

    def spawn_daemon(self, *program):
        if not self._probed:
            return super().spawn_daemon(*program)
        self.write_config()
        folder, arguments = (
            self.folder / f"probed-{len(self.daemons)}",
            ["serve", "--config", self.config_file],
        )
        program = (sys.executable, "-m", "bench.probed")
        self.daemons.append(Daemon(folder, arguments, os.environ | self.env, ROOT, program))
        return self.daemon

    def add_repositories(self, count):
        """Returns that many, sandbox/repo among them."""
        more = [self.github.add_repository(f"sandbox/repo-{number}") for number in range(1, count)]
        return [self.github.repo, *more]

    async def post(self, name, jobs, repo=None, files=None):
        """As `submit` would, without its process."""
        ci_job = self.github.start_job(repo)
        files = {posting.RUN_FILE: json.dumps({"name": name, "jobs": jobs})} | (files or {})
        submission = posting.submission(self.github, files=files)
        created = await asyncio.to_thread(posting.post_from, ci_job, posting.signed(ci_job, submission))
        [deployment] = [each for each in self.github.deployments(ci_job.run.repo) if each.id == created["id"]]
        return Posted(submission.id, name, ci_job, deployment)

    async def logged(self, event, count, seconds=600):
        """Wait until the daemon has logged an event that often. It is cheap on a long log."""
        async with asyncio.timeout(seconds):
            while self.daemon.stderr.count(f'"event": "{event}"') < count:
                assert self.daemon.code is None, self.daemon.stderr[-5000:]
                await asyncio.sleep(0.1 if count <= 200 else 0.5)

    def stored(self, field):
        """One field of every job in the daemon's record, by job."""
        with closing(connect_to_read(self.state_dir)) as connection:
            return dict(connection.execute("SELECT id, json_extract(state, ?) FROM jobs", [f"$.{field}"]))

    def beats(self, since):
        beats = (Beat(*map(float, line.split())) for line in self.daemon.stdout.splitlines())
        return [beat for beat in beats if beat.at > since + 1]

    def longest_beat(self, since):
        return max(self.beats(since), key=lambda beat: beat.stall, default=None)

    def megabytes(self, field):
        """VmRSS is what the daemon holds, and VmHWM the most that it has held. Shared libraries count."""
        status = Path(f"/proc/{self.daemon.popen.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6

    async def usage(self, seconds):
        process, began = psutil.Process(self.daemon.popen.pid), time.time()
        before = sum(process.cpu_times()[:4])
        await asyncio.sleep(seconds)
        share = (sum(process.cpu_times()[:4]) - before) / (time.time() - began)
        return Usage(began, 100 * share, self.megabytes("VmHWM"), self.longest_beat(began))


def matrix(count, **keys):
    """A run file's job that expands to that many, each of which knows its number as MATRIX_N."""
    return {"matrix": {"n": list(range(count))}, "fail-fast": False, **keys}


def time_of(event):
    return datetime.fromisoformat(event["timestamp"]).timestamp()


@asynccontextmanager
async def open_rig(target, *, probed=False):
    """The daemon is not started yet. Its jobs are left to end with their cluster."""
    github = new_sandbox(app_id=secrets.randbelow(2**31 - 1) + 1)
    github.options.latency_seconds = LATENCY_SECONDS
    github.options.checks_are_content = False  # `busy` and `hour` measure the other case
    with tempfile.TemporaryDirectory(prefix="runferry-rig-") as folder:
        async with AsyncExitStack() as server:
            await server.enter_async_context(serve(github))
            rig = Rig(github, Path(folder), server, probed)
            rig.use(cluster=target)
            try:
                yield rig
                assert not rig.events("loop.failed"), rig.events("loop.failed")[0]
            finally:
                if rig.daemons and rig.daemon.code:
                    print(f"The daemon ended with {rig.daemon.code}:\n{rig.daemon.stderr[-3000:]}")
                for process in (*rig.others, *rig.daemons):
                    process.kill()
