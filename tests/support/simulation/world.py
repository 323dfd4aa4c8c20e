"""The real daemon, on its real record, between a simulated cluster and the sandbox, on virtual time."""

import asyncio
import inspect
import itertools
import json
import shutil
import sqlite3
import tempfile
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import structlog

from runferry.daemon import app
from runferry.errors import UnavailableError
from runferry.github.transport import API_HEADERS, Response
from runferry.model.config.sections import Config
from runferry.model.protocol.payload import TASK
from runferry.model.protocol.reply import decode_reply
from runferry.store import database, rows
from tests.support import posting
from tests.support.github import new_sandbox
from tests.support.simulation.cluster import Cluster, SimulatedTarget
from tests.support.simulation.sources import SimulatedSources
from tests.support.simulation.virtual_time import moment, process, run_on_virtual_time

EPOCH = 1_800_000_000
SECRET = "s3cr3t-t0ken-value"
MEMORY = "/dev/shm" if Path("/dev/shm").is_dir() else None  # where a commit waits for no disk


class Wire:
    def __init__(self, github):
        self._github = github

    async def send(self, method, url, headers, body=None):
        moment()
        try:
            response = Response(*await self._github.handle(method, url, headers, body))
        except ConnectionResetError:
            raise UnavailableError("Cannot reach GitHub") from None
        finally:
            moment()
        return response


class Life:
    """One process of the daemon."""

    def __init__(self, world, config=None, open_target=None):
        self._world, self._config, self._open_target = world, config, open_target
        self.is_dead = False
        self.context = None
        self.task = asyncio.create_task(self._live())

    def moment(self):
        if not self.is_dead and self.context and self._world.chance("crash"):
            self.kill()
        if self.is_dead:
            raise asyncio.CancelledError

    def kill(self):
        self.is_dead = True
        self.task.cancel()

    async def _live(self):
        world = self._world
        process.set(self)
        handed = {
            "clock": world.daemon_clock,
            "transport": Wire(world.github),
            "open_source_fetcher": SimulatedSources,
            "open_target": self._open_target or world.open_target,
        }
        async with app.open_context(
            Config.model_validate(self._config or world.config), **handed
        ) as self.context:
            await app.run_daemon(self.context)


@dataclass
class Posted:
    world: "World"
    id: str
    ci_job: object
    deployment: object
    run_file: dict
    was_cancelled: bool = False

    @property
    def checks(self):
        checks = self.world.github.checks(self.ci_job.run.repo)
        return [check for check in checks if check.external_id.partition("/")[0] == self.id]

    @property
    def summary(self):
        return next((check for check in reversed(self.checks) if check.external_id == self.id), None)

    @property
    def jobs(self):
        """As a client reads them."""
        return {job.name: job for job in decode_reply(self.summary.text).jobs}

    @property
    def answer(self):
        """The App's latest status."""
        ours = [status for status in self.deployment.statuses if status.creator.login == "runferry[bot]"]
        return ours[-1] if ours else None

    @property
    def has_ended(self):
        return self.answer is not None and self.answer.state not in ("queued", "in_progress")

    async def ended(self, seconds=600):
        await self.world.until(lambda: self.has_ended, seconds)
        return self

    async def withdraw(self):
        self.was_cancelled = True
        body = {"state": "inactive", "auto_inactive": False}
        await self.world.call(self.ci_job, f"/deployments/{self.deployment.id}/statuses", body)


class World:
    """`rates` holds each fault's probability. Change `config` (config.toml as a dict) before `start`."""

    def __init__(self, folder, seed=0, random=None):
        self.folder, self.random = folder, random
        self.rates, self.struck = {}, Counter()
        self.skew = 0
        self.github = new_sandbox(now=self.now, seed=str(seed))
        self.github.options.latency_seconds = 0.1
        self.clusters = {"dgx": Cluster(self.now, self.chance)}
        self.cluster = self.clusters["dgx"]
        self.events, self.posted = [], []
        self.life = self._keeper = None
        self._numbers = itertools.count(1)
        (folder / "token").write_text(SECRET)
        self.policy = {"targets": ["dgx"], "secrets": ["TOKEN"]}
        self.config = {
            "state_dir": folder / "state",
            "jobs_share_my_account": True,
            "github": {"app_id": self.github.app_id, "private_key_file": "", "api_url": self.github.api_url},
            "repos": {"sandbox/*": self.policy},
            "targets": {"dgx": {"kind": "local"}},
            "secrets": {"TOKEN": {"file": folder / "token"}},
            "housekeeping": {"orphan_grace_seconds": 20},
        }

    @property
    def all_clusters(self):
        """Each once, though two targets may share one."""
        return list(dict.fromkeys(self.clusters.values()))

    def now(self):
        return EPOCH + asyncio.get_running_loop().time()

    def daemon_clock(self):
        return self.now() + self.skew

    def chance(self, fault):
        strikes = fault in self.rates and self.random.random() < self.rates[fault]
        self.struck[fault] += strikes
        return strikes

    def open_target(self, config, site):
        return SimulatedTarget(self.clusters[site.name], site)

    def start(self):
        """As systemd would: a daemon that died is started again."""

        async def keep():
            while True:
                self.life = Life(self)
                await asyncio.wait([self.life.task])
                if not self.life.is_dead:
                    self.life.task.result()
                await asyncio.sleep(1)

        self._keeper = asyncio.create_task(keep())

    async def stop(self):
        """kill -9."""
        keeper, self._keeper = self._keeper, None
        if keeper:
            keeper.cancel()
            await asyncio.wait([keeper])
        if self.life:
            self.life.kill()
            await asyncio.wait([self.life.task])

    async def until(self, condition, seconds=600):
        deadline = self.now() + seconds
        while not condition():
            if self._keeper and self._keeper.done():
                self._keeper.result()
            assert self.now() < deadline, f"gave up waiting for {inspect.getsource(condition).strip()}"
            await asyncio.sleep(0.25)

    async def call(self, ci_job, path, body):
        """As a workflow job, which tries until GitHub has taken it."""
        url = f"{self.github.api_url}/repos/{ci_job.run.repo.full_name}{path}"
        headers = API_HEADERS | {"Authorization": f"Bearer {ci_job.token}", "X-Spared": "1"}
        response = Response(*await self.github.handle("POST", url, headers, json.dumps(body).encode()))
        assert response.status == 201, response.message
        return response.json()

    async def post(self, jobs, ci_job=None, top=None, payload=None, **fields):
        """Post a request. A job's keys in capitals are its variables, which tell the cluster what it does."""
        ci_job = ci_job or self.github.start_job()
        number = next(self._numbers)
        run_file = {"name": f"ci{number}", "jobs": {key: _job(**job) for key, job in jobs.items()}} | (
            top or {}
        )
        fields = {"id": f"request-{number}"} | fields
        submission = posting.submission(self.github, files={posting.RUN_FILE: json.dumps(run_file)}, **fields)
        body = {"ref": ci_job.run.sha, "task": TASK, "environment": "runferry", "auto_merge": False}
        body |= {"required_contexts": [], "payload": payload or posting.signed(ci_job, submission)}
        created = await self.call(ci_job, "/deployments", body)
        deployment = next(
            each for each in self.github.deployments(ci_job.run.repo) if each.id == created["id"]
        )
        self.posted.append(Posted(self, submission.id, ci_job, deployment, run_file))
        return self.posted[-1]

    async def run(self, jobs, **settings):
        if not self._keeper:
            self.start()
        return await (await self.post(jobs, **settings)).ended()

    def logged(self, event):
        return [line for line in self.events if line["event"] == event]

    def stored(self):
        """All requests, as they are on disk."""
        with closing(sqlite3.connect(self.folder / "state" / database.FILE_NAME)) as connection:
            return rows.load_requests(connection, "1")


def _job(**keys):
    env = {key: value for key, value in keys.items() if key.isupper()}
    rest = {key.replace("_", "-"): value for key, value in keys.items() if not key.isupper()}
    return {"run": "true"} | ({"env": env} if env else {}) | rest


def simulate(story, seed=0, random=None):
    """Run `await story(world)`. No loop of the daemon may fail, and no task may outlive it."""

    async def main(folder, patches):
        world = World(folder, seed, random)
        patches.enter_context(mock.patch.object(app, "load_app_key", lambda path: world.github.app_key))
        world.events = patches.enter_context(
            structlog.testing.capture_logs(processors=[structlog.processors.format_exc_info])
        )
        try:
            result = await story(world)
        finally:
            await world.stop()
            # Also if the story failed, since a crashed loop breaks guarantees for the wrong reason.
            assert not world.logged("loop.failed"), world.logged("loop.failed")[0].get("exception")
        assert asyncio.all_tasks() == {asyncio.current_task()}
        return result

    folder = Path(tempfile.mkdtemp(prefix="runferry-simulation-", dir=MEMORY))
    try:
        with ExitStack() as patches:
            return run_on_virtual_time(main(folder, patches))
    finally:
        shutil.rmtree(folder)


def simulated(test):
    """Makes a test of an async function whose first argument is a `World`."""

    def run(**arguments):
        simulate(lambda world: test(world, **arguments))

    run.__signature__ = inspect.Signature([*inspect.signature(test).parameters.values()][1:])
    run.__name__ = test.__name__
    return run
