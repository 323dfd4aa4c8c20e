"""Follows the backup and the restore of docs/recovery.md."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

from runferry.operator import places
from tests.support.operating import blocks_of
from tests.support.stack import stop


@pytest.mark.slow
async def test_a_backup_from_the_middle_of_a_request_runs_nothing_again(stack, home, operate):
    back_up, restore = blocks_of("recovery.md", "sh")
    env = {"HOME": str(home), "PATH": f"{Path(sys.executable).parent}:{os.defpath}"}

    async def shell(script):
        await asyncio.to_thread(subprocess.run, ["bash", "-ec", script], env=env, cwd=home, check=True)

    def counted(name, then="true"):
        return f"checkout: false, run: 'echo {name} >>{home}/runs; {then}'"

    stack.config["state_dir"] = str(places.user_state())
    wait = f"until [ -e {home}/gate ]; do sleep 0.1; done"
    client = stack.submit(f"jobs: {{a: {{{counted('a', wait)}}}, b: {{needs: a, {counted('b')}}}}}")
    await (await stack.start()).event("job.started")
    await shell(f"umask 022; touch record.backup; {back_up}")
    assert (home / "record.backup").stat().st_mode & 0o077 == 0
    (home / "gate").touch()
    assert (await client.ended()).code == 0
    await stop(stack.daemon)

    await shell(restore)
    await (await stack.start()).event("request.given_up", reason="GitHub already has its verdict")

    assert (await stack.run(f"{{name: later, jobs: {{c: {{{counted('c')}}}}}}}")).code == 0
    assert (home / "runs").read_text() == "a\nb\nc\n"
    assert {check.conclusion for check in stack.github.checks()} == {"success"}
    assert len((await operate("status", "--json")).json["requests"]) == 2
