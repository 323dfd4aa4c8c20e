"""The unit that `init` writes, under a real `systemd --user`."""

import asyncio
import json
import os
import shlex
import subprocess

import pytest

from runferry.operator import places
from tests.support.lab import ROOT
from tests.support.operating import run_command
from tests.support.stack import RUNFERRY
from tests.support.waiting import until

pytestmark = pytest.mark.tools


class Session:
    """A shell in the manager's namespaces."""

    def __init__(self, process):
        self.process = process

    async def run(self, command):
        self.process.stdin.write(f'{{ {command}; }} </dev/null 2>&1; echo "::$?"\n'.encode())
        output = (await self.process.stdout.readuntil(b"::")).decode().removesuffix("::")
        assert await self.process.stdout.readline() == b"0\n", f"{command}: {output}"
        return output.strip()

    async def show(self, name):
        return await self.run(f"systemctl --user show --value --property {name} runferry")


@pytest.fixture
async def session(home):
    env = {"HOME": str(home), "PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(
        ROOT / "tests/lab/systemd-user.sh", "bash", env=env, **pipes
    )
    yield Session(process)
    process.stdin.close()
    await process.wait()


async def test_start_reload_restart_and_watchdog_leave_a_running_job_alone(stack, home, session, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    stack.write_config()
    assert (await asyncio.to_thread(run_command, "init", "--config", stack.config_file)).code == 0
    (home / "random.py").write_text("raise SystemExit('the home folder was searched')")
    log, gate = stack.folder / "log", stack.folder / "gate"
    (overrides := places.user_units() / "runferry.service.d").mkdir()
    (overrides / "test.conf").write_text(
        f"[Service]\nStandardError=append:{log}\nRestartSec=0\nLimitCORE=0\n"
    )

    def logged(event):
        return [line for line in log.read_text().split("\n")[:-1] if json.loads(line)["event"] == event]

    await session.run("systemctl --user daemon-reload && systemctl --user enable --now runferry")
    assert (
        len(logged("daemon.started")) == 1
    )  # the start returned only once the daemon said that it was ready
    pid = await session.show("MainPID")
    assert await session.run(f"readlink /proc/{pid}/cwd") == str(home)
    client = stack.submit(
        f"jobs: {{a: {{run: 'echo one; until [ -e {gate} ]; do sleep 0.2; done; echo two'}}}}"
    )
    await until(lambda: logged("job.started"))

    await session.run("systemctl --user reload runferry")
    await until(lambda: logged("config.reloaded"))
    assert "is running" in await session.run(
        shlex.join([*RUNFERRY, "status", "--config", str(stack.config_file)])
    )
    assert await session.show("MainPID") == pid

    (overrides / "watchdog.conf").write_text("[Service]\nWatchdogSec=6\n")
    await session.run("systemctl --user daemon-reload && systemctl --user restart runferry")
    fed_at = await session.show("WatchdogTimestampMonotonic")

    async def is_fed():
        return await session.show("WatchdogTimestampMonotonic") != fed_at

    await until(is_fed)
    starts = len(logged("daemon.started"))
    (overrides / "watchdog.conf").unlink()  # so that the next daemon has time enough on a busy machine
    await session.run(f"systemctl --user daemon-reload && kill -STOP {await session.show('MainPID')}")
    await until(lambda: len(logged("daemon.started")) > starts, seconds=180)
    assert int(await session.show("NRestarts")) >= 1

    gate.touch()
    await client.ended()
    assert (client.code, client.log("a"), len(logged("job.submitted"))) == (0, "one\ntwo\n", 1)
    await session.run("systemctl --user stop runferry")
    assert await session.show("Result") == "success"
