"""Follows docs/setup.md as a user without privileges, from a wheel to a green check from the lab's Slurm."""

import asyncio
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from runferry.model.protocol.sealing import PrivateKey
from tests.support.checkout import copy_project
from tests.support.lab import ROOT, lab_env
from tests.support.operating import blocks_of
from tests.support.waiting import until

pytestmark = [pytest.mark.slurm, pytest.mark.tools]


class Account:
    """The lab's user, with an empty home folder, no capabilities and no way to gain any."""

    def __init__(self, home):
        self.home, lab = home, lab_env("slurm")
        self.env = {name: value for name, value in os.environ.items() if name.startswith("PIP_")}
        self.env |= {"HOME": str(home), "PATH": "/usr/bin:/bin", "SLURM_CONF": lab["SLURM_CONF"]}
        user = lab["LAB_USER"]
        self.prefix = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        self.prefix += ["--no-new-privs", "--bounding-set=-all"]

    async def shell(self, script, **env):
        command = [*self.prefix, "bash", "-e", "-c", script]
        settings = {"env": self.env | env, "cwd": self.home, "stdin": subprocess.DEVNULL, "text": True}
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, **settings)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start_unit(self, log):
        """What systemd would run: the unit's own command, with only the unit's environment."""
        unit = (self.home / ".config/systemd/user/runferry.service").read_text()
        keys = dict(line.split("=", 1) for line in unit.splitlines() if "=" in line)
        with open(keys["EnvironmentFile"].removeprefix("-")) as file:  # noqa: PTH123
            env = dict(word.split("=", 1) for word in shlex.split(file.read(), comments=True))
        command = [*self.prefix, *shlex.split(keys["ExecStart"])]
        return subprocess.Popen(command, env=env | {"HOME": str(self.home)}, cwd="/", stderr=log, umask=0o022)


def replaced(text, old, new):
    assert old in text
    return text.replace(old, new)


@pytest.mark.timeout(600)
@pytest.mark.disruptive  # `doctor` waits only 20 s for a node, and other tests hold them all for longer
async def test_from_a_wheel_to_a_green_check(stack, github, cluster_folder, tmp_path):
    install, _, init, register, doctor, live, *_ = blocks_of("setup.md", "sh")
    account = Account(cluster_folder)
    build = [sys.executable, "-m", "build", "--no-isolation", "--wheel", "--outdir", cluster_folder]
    subprocess.run([*build, copy_project(tmp_path / "project")], check=True, capture_output=True)
    shutil.copytree(ROOT / "requirements", cluster_folder / "requirements")
    shutil.chown(
        shutil.copy(stack.folder / "app.pem", cluster_folder / "downloaded.pem"), cluster_folder.owner()
    )

    script = [
        replaced(install, " .\n", " --no-compile ./*.whl\n"),
        replaced(init, "acme/jax", f"sandbox/repo --api-url {github.api_url}"),
        replaced(register, "123456", str(github.app_id)),
        doctor,
        replaced(live, "$(gh auth token)", "$TOKEN"),
    ]
    output = await account.shell("".join(script), TOKEN=github.add_person("ada", "write", github.repo).token)
    assert "/settings/apps/new?" in output and "It can read and write the workspace" in output
    assert not (cluster_folder / "downloaded.pem").exists()
    assert os.listdir(cluster_folder / ".local/bin") == ["runferry"]  # noqa: PTH208
    assert "No job or workspace is left on the targets" in output

    with (tmp_path / "daemon.log").open("w") as log:
        daemon = account.start_unit(log)
    try:
        await until(lambda: "daemon.started" in (tmp_path / "daemon.log").read_text(), seconds=120)
        stack.sealing_key = PrivateKey.load(cluster_folder / ".config/runferry/sealing.key")
        client = await stack.submit(blocks_of("setup.md", "yaml")[0], name="ci/hello.yml").ended()
        status = await account.shell(".local/bin/runferry status hello")
    finally:
        daemon.terminate()
        daemon.wait()

    assert (client.code, stack.check("runferry: hello").conclusion) == (0, "success")
    assert client.jobs["hello"]["state"] == "COMPLETED" and "Hello from" in client.log("hello")
    assert f"Submitted to slurm as {client.jobs['hello']['native_id']}" in status
