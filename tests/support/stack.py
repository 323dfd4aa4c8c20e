"""The whole product, as users run it: the sandbox, a `serve` process and `submit` processes."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import count
from textwrap import dedent

import pytest
import tomli_w

from runferry.model.config.load import load_config
from runferry.model.protocol.sealing import PrivateKey
from runferry.store import database
from runferry.targets.interface import Site
from runferry.targets.kinds import kind_of
from tests.support.waiting import until

RUNFERRY = (sys.executable, "-m", "runferry")


class Process:
    """A `runferry` command, with its output in files."""

    def __init__(self, folder, arguments, env, cwd, program=RUNFERRY):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        with (folder / "stdout").open("wb") as out, (folder / "stderr").open("wb") as err:
            self.popen = subprocess.Popen(
                [*program, *map(str, arguments)],
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text(errors="replace")

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def code(self):
        return self.popen.poll()

    def signal(self, number):
        self.popen.send_signal(number)

    async def ended(self, seconds=120):
        await until(lambda: self.code is not None, f"the command in {self.folder} to end", seconds)
        return self

    def kill(self):
        self.popen.kill()
        self.popen.wait()


class Client(Process):
    ci_job = None

    @property
    def out(self):
        return self.folder / "out"

    @property
    def result(self):
        return json.loads((self.out / "result.json").read_text())

    @property
    def jobs(self):
        return {job["name"]: job for job in self.result["jobs"]}

    def log(self, slug):
        return (self.out / slug / "log.txt").read_text(errors="replace")


class Daemon(Process):
    def events(self, name=None):
        """Fails on a line that is not JSON."""
        text = self.stderr.rpartition("\n")[0]
        assert all(line.startswith("{") for line in text.splitlines()), text
        lines = map(json.loads, text.splitlines())
        return [line for line in lines if name in (None, line["event"])]

    async def event(self, name, **fields):
        def found():
            was_running = self.code is None  # asked first, since it may write the line and end meanwhile
            lines = [line for line in self.events(name) if fields.items() <= line.items()]
            assert lines or was_running, f"the daemon ended:\n{self.stderr}"
            return lines

        return (await until(found, f"{name} {fields}"))[0]


class Stack:
    """Change `config` (config.toml as a dict), `policy` and `env` before `start`. The target is `local`."""

    def __init__(self, github, folder):
        self.github, self.folder = github, folder
        self.checkout, self.state_dir = folder / "checkout", folder / "state"
        self.config_file = folder / "config.toml"
        self.checkout.mkdir(parents=True)
        (folder / "app.pem").touch(0o600)
        (folder / "app.pem").write_text(github.app_key_pem)
        self.sealing_key = PrivateKey.generate()
        self.sealing_key.save(folder / "sealing.key")
        self.policy = {}  # of every repository of `sandbox`; without `targets`, it may use all
        self.config = {
            "state_dir": str(self.state_dir),
            "jobs_share_my_account": True,
            "sealing_key_files": ["sealing.key"],
            "github": {"app_id": github.app_id, "private_key_file": "app.pem", "api_url": github.api_url},
            "repos": {"sandbox/*": self.policy},
            "targets": {"local": {"kind": "local"}},
        }
        self.env = {}  # added for the daemon
        self.client_program = RUNFERRY
        self.allow_loop_failures = False
        self.daemons, self.others = [], []
        self._numbers = count(1)

    @property
    def daemon(self):
        return self.daemons[-1]

    def use(self, **targets):
        """Replace the targets."""
        self.config["targets"] = targets

    def write_config(self, without=()):
        repos = {
            name: {"targets": [*self.config["targets"]]} | rules
            for name, rules in self.config["repos"].items()
        }
        config = {key: value for key, value in self.config.items() if key not in without}
        self.config_file.write_text(tomli_w.dumps(config | {"repos": repos}))

    def spawn_daemon(self, program=RUNFERRY, flags=()):
        self.write_config(without=getattr(program, "unknown_keys", ()))
        folder = self.folder / f"daemon-{next(self._numbers)}"
        self.daemons.append(
            Daemon(
                folder, ["serve", "--config", self.config_file, *flags], _plain_env() | self.env, "/", program
            )
        )
        return self.daemon

    async def start(self, program=RUNFERRY):
        await self.spawn_daemon(program).event("daemon.started")
        return self.daemon

    async def crash(self):
        """kill -9, and start again."""
        self.daemon.kill()
        return await self.start()

    def events(self, name=None):
        """Of all daemons that were started."""
        return [line for daemon in self.daemons for line in daemon.events(name)]

    def commit(self, files, repo=None):
        """Put files into the repository and into the checkout that `submit` runs in."""
        for path, text in files.items():
            (self.checkout / path).parent.mkdir(parents=True, exist_ok=True)
            (self.checkout / path).write_bytes(text if isinstance(text, bytes) else text.encode())
        return (repo or self.github.repo).commit(files)

    def submit(self, run_file, *flags, files=None, job=None, env=None, name="ci.yml"):
        """Start `submit` for the text of a run file, in a new workflow job unless one is given."""
        (self.checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (self.checkout / name).write_text(dedent(run_file))
        if files:
            self.commit(files)
        return self.client("submit", name, *flags, job=job, env=env)

    def client(self, *arguments, job=None, env=None):
        job = job or self.github.start_job()
        folder = self.folder / f"client-{next(self._numbers)}"
        folder.mkdir()
        (folder / "event.json").write_text(json.dumps(job.event))
        ours = {
            "GITHUB_EVENT_PATH": str(folder / "event.json"),
            "RUNFERRY_PUBLIC_KEY": self.sealing_key.public,
            "RUNNER_TEMP": str(self.folder),
        }
        variables = _plain_env() | job.env | ours | (env or {})
        client = Client(
            folder, [*arguments, "--out", folder / "out"], variables, self.checkout, self.client_program
        )
        client.ci_job = job
        self.others.append(client)
        return client

    async def run(self, run_file, *flags, **settings):
        """Submit, with the daemon started if it is not, and wait for the end."""
        client = self.submit(run_file, *flags, **settings)
        if not self.daemons:
            await self.start()
        return await client.ended()

    async def operate(self, *arguments):
        """Run one of the operator's commands to its end."""
        folder = self.folder / f"command-{next(self._numbers)}"
        self.others.append(
            Process(folder, [*arguments, "--config", self.config_file], _plain_env() | self.env, "/")
        )
        return await self.others[-1].ended()

    def check(self, name):
        """The latest check of that name, or None."""
        return next(reversed(self.github.checks(self.github.repo, name=name)), None)

    async def completed(self, name):
        await until(
            lambda: (check := self.check(name)) and check.status == "completed", f"{name} to complete"
        )
        return self.check(name)

    async def shown(self, name, text):
        """Wait until a check shows the text."""

        def shows():
            check = self.check(name)
            return check and text in f"{check.title}\n{check.summary}\n{check.text}"

        await until(shows, f"{name} to show {text!r}")
        return self.check(name)

    async def close(self):
        for process in (*self.others, *self.daemons):
            process.kill()
        started = {line["job"] for line in self.events("job.submitted")}
        if started - {line["job"] for line in self.events("job.finished")}:
            await self._end_jobs()
        for daemon in self.daemons:
            print(daemon.stderr[-20_000:])  # shown when the test fails
        assert self.allow_loop_failures or not self.events("loop.failed")

    async def let_objects_go(self):
        """A namespace must end up empty, and the daemon deletes a job's objects only after its verdict."""

        def are_closed():
            with database.reading(self.state_dir) as connection:
                return not connection.execute("SELECT 1 FROM requests WHERE closed_at IS NULL").fetchone()

        has_pods = any(target.get("kind") == "kubernetes" for target in self.config["targets"].values())
        have_ended = len(self.events("request.finished")) == len(self.events("request.admitted"))
        if has_pods and have_ended and self.daemons and self.daemon.code is None:
            with suppress(AssertionError):
                await until(are_closed, seconds=30)

    async def _end_jobs(self):
        config = load_config(self.config_file)
        for name, section in config.targets.items():
            site = Site(name, config.instance, config.state_dir, self.github.now, lambda: None)
            target = kind_of(section).open_target(section, site)
            serving = asyncio.create_task(target.serve())
            with suppress(Exception):
                await target.remove([each for each in await target.leftovers() if each.kind == "job"])
            serving.cancel()
            await asyncio.wait([serving])


def _plain_env():
    """This process's environment, less what would make a command take it for a CI job."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("GITHUB_", "ACTIONS_", "GH_"))
    }


def stop(process):
    process.signal(signal.SIGTERM)
    return process.ended()


@pytest.fixture
async def stack(github, tmp_path):
    stack = Stack(github, tmp_path / "stack")
    yield stack
    await stack.close()
