"""Follows the recipe of docs/security.md for a separate job user, on the lab's Slurm."""

import asyncio
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import pytest

from runferry.model.config.load import load_config
from runferry.model.protocol.sealing import PrivateKey
from tests.support.lab import LAB, lab_env
from tests.support.operating import blocks_of, run_command
from tests.support.stack import RUNFERRY, Daemon
from tests.support.waiting import until

pytestmark = pytest.mark.slurm

JOB = """
jobs:
  a:
    checkout: false
    run: |
      id -nu
      for path in ~/.ssh/authorized_keys ~/.ssh/rc ~/.profile ~/.bashrc ~/.config ~/.cache/file; do
        touch $path 2>/dev/null && echo "wrote ${path#~/}"
      done
      mv ~/.ssh ~/.cache/ssh 2>/dev/null && echo moved .ssh
      chmod u+w ~ 2>/dev/null && echo opened the home
      { ls FOLDER/etc FOLDER/state 2>&1 || true; } | grep -c 'Permission denied'
"""


@pytest.fixture
def name():
    """Of the job user and of its Slurm account, both of which the recipe makes."""
    yield (name := f"rfjobs{uuid4().hex[:8]}")
    env = {"PATH": "/usr/sbin:/usr/bin", "SLURM_CONF": lab_env("slurm")["SLURM_CONF"]}
    script = f"sacctmgr -i delete user {name}; sacctmgr -i delete account {name}; userdel --force {name}"
    subprocess.run(["sh", "-c", script], env=env, capture_output=True, check=True)


@pytest.fixture
async def sshd(name, closed_port, tmp_path):
    """The lab's sshd admits only the lab's user, by one key. This one has sshd's own rules for finding keys."""
    config = (LAB / "slurm/etc/sshd_config").read_text()
    config = re.sub(
        r"^(ListenAddress|AllowUsers|AuthorizedKeysFile|StrictModes) .*\n", "", config, flags=re.M
    )
    (tmp_path / "sshd_config").write_text(
        f"{config}ListenAddress 127.0.0.1:{closed_port}\nAllowUsers {name}\n"
    )
    server = subprocess.Popen(["/usr/sbin/sshd", "-D", "-e", "-f", tmp_path / "sshd_config"])

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", closed_port)) == 0

    await until(listens)
    yield closed_port
    server.terminate()
    server.wait()


async def test_the_recipe_works_and_a_job_can_leave_nothing_that_a_login_would_run(
    stack, github, cluster_folder, name, sshd, patient_with_slurm
):
    [recipe] = [each for each in blocks_of("security.md", "sh") if "useradd" in each]
    folder = cluster_folder
    folder.chmod(0o755)
    init = f"--repo sandbox/repo --api-url {github.api_url} --app-id {github.app_id} --run-as root"
    init += f" --app-key {stack.folder}/app.pem --config {folder}/etc/config.toml"
    init += f" --state-dir {folder}/state --unit-dir {folder}/units"
    for old, new in {
        "/home/ci-jobs": f"{folder}/home",
        "/nfs/ci": f"{folder}/ci",
        "@localhost": f"@127.0.0.1:{sshd}",
        '"localhost ': f'"[127.0.0.1]:{sshd} ',
        "/etc/ssh/ssh_host_ed25519_key": f"{LAB}/slurm/etc/host_key",
        "ci-jobs": name,
        "account ci": f"account {name}",
        "account=ci": f"account={name}",
        "--repo acme/jax": init,
    }.items():
        assert old in recipe
        recipe = recipe.replace(old, new)
    env = {
        "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin",
        "SLURM_CONF": os.environ["SLURM_CONF"],
    }
    settings = {"env": env, "cwd": stack.checkout, "stdin": subprocess.DEVNULL, "capture_output": True}
    done = await asyncio.to_thread(subprocess.run, ["bash", "-ec", recipe], **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not list(stack.checkout.iterdir())

    stack.config_file = folder / "etc/config.toml"
    assert load_config(stack.config_file).targets["slurm"].ssh_key_file == folder / "etc/ssh.key"
    doctor = await asyncio.to_thread(run_command, "doctor", "--strict", "--config", stack.config_file)
    assert doctor.code == 0, doctor.output
    stack.daemons.append(
        Daemon(stack.folder / "daemon", ["serve", "--config", stack.config_file], env, "/", RUNFERRY)
    )
    await stack.daemon.event("daemon.started")
    stack.sealing_key = PrivateKey.load(folder / "etc/sealing.key")
    client = await stack.submit(JOB.replace("FOLDER", str(folder))).ended(300)

    assert (client.code, client.log("a")) == (0, f"{name}\nwrote .cache/file\n2\n"), client.output
    assert not stack.events("keys.exposed")
