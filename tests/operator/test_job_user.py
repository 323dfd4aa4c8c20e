"""Follows the recipe of docs/security.md for a job user, and the guide to several teams, on the lab's Slurm."""

import asyncio
import os
import pwd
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


TEAM_JOB = """
jobs:
  a:
    run: |
      echo $(id -nu) $SLURM_JOB_ACCOUNT
      { ls OTHERS FOLDER/etc 2>&1 || true; } | grep -c 'Permission denied'
"""


@pytest.fixture
def name():
    """Of the job user and of its Slurm account, both of which the recipe makes. The teams' names start with it."""
    yield (name := f"rfjobs{uuid4().hex[:8]}")
    env = {"PATH": "/usr/sbin:/usr/bin", "SLURM_CONF": lab_env("slurm")["SLURM_CONF"]}
    script = "sacctmgr -i delete user $1; sacctmgr -i delete account $1; userdel --force $1"
    for user in pwd.getpwall():
        if user.pw_name.startswith(name):
            subprocess.run(["sh", "-c", script, "sh", user.pw_name], env=env, capture_output=True, check=True)


@pytest.fixture
async def sshd(name, closed_port, tmp_path):
    """The lab's sshd admits only the lab's user, by one key. This one has sshd's own rules for finding keys."""
    config = (LAB / "slurm/etc/sshd_config").read_text()
    config = re.sub(
        r"^(ListenAddress|AllowUsers|AuthorizedKeysFile|StrictModes) .*\n", "", config, flags=re.M
    )
    (tmp_path / "sshd_config").write_text(
        f"{config}ListenAddress 127.0.0.1:{closed_port}\nAllowUsers {name}*\n"
    )
    server = subprocess.Popen(["/usr/sbin/sshd", "-D", "-e", "-f", tmp_path / "sshd_config"])

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", closed_port)) == 0

    await until(listens)
    yield closed_port
    server.terminate()
    server.wait()


def with_the_labs(text, replacements):
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    return text


def roots_env():
    path = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin"
    return {"PATH": path, "SLURM_CONF": os.environ["SLURM_CONF"]}


async def run_as_root(script, stack):
    settings = {"env": roots_env(), "cwd": stack.checkout, "stdin": subprocess.DEVNULL}
    done = await asyncio.to_thread(subprocess.run, ["bash", "-ec", script], capture_output=True, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not list(stack.checkout.iterdir())


async def check_and_serve(stack):
    doctor = await asyncio.to_thread(run_command, "doctor", "--strict", "--config", stack.config_file)
    assert doctor.code == 0, doctor.output
    arguments = ["serve", "--config", stack.config_file]
    stack.daemons.append(Daemon(stack.folder / "daemon", arguments, roots_env(), "/", RUNFERRY))
    await stack.daemon.event("daemon.started")
    stack.sealing_key = PrivateKey.load(stack.config_file.with_name("sealing.key"))


@pytest.fixture
async def folder(stack, github, cluster_folder, name, sshd, patient_with_slurm):
    """Holds the homes, the workspaces and the daemon's files, once the recipe has run."""
    [recipe] = [each for each in blocks_of("security.md", "sh") if "useradd" in each]
    folder = cluster_folder
    folder.chmod(0o755)
    init = f"--repo sandbox/repo --api-url {github.api_url} --app-id {github.app_id} --run-as root"
    init += f" --app-key {stack.folder}/app.pem --config {folder}/etc/config.toml"
    init += f" --state-dir {folder}/state --unit-dir {folder}/units"
    labs = {
        "/home/ci-jobs": f"{folder}/home",
        "/nfs/ci": f"{folder}/ci",
        "@localhost": f"@127.0.0.1:{sshd}",
        '"localhost ': f'"[127.0.0.1]:{sshd} ',
        "/etc/ssh/ssh_host_ed25519_key": f"{LAB}/slurm/etc/host_key",
        "ci-jobs": name,
        "account ci": f"account {name}",
        "account=ci": f"account={name}",
        "--repo acme/jax": init,
    }
    await run_as_root(with_the_labs(recipe, labs), stack)
    stack.config_file = folder / "etc/config.toml"
    return folder


async def test_the_recipe_works_and_a_job_can_leave_nothing_that_a_login_would_run(stack, folder, name):
    assert load_config(stack.config_file).targets["slurm"].ssh_key_file == folder / "etc/ssh.key"
    await check_and_serve(stack)
    client = await stack.submit(JOB.replace("FOLDER", str(folder))).ended(300)

    assert (client.code, client.log("a")) == (0, f"{name}\nwrote .cache/file\n2\n"), client.output
    assert not stack.events("keys.exposed")


async def test_both_teams_of_the_guide_run_jobs_and_neither_sees_the_others(
    stack, github, folder, name, sshd
):
    recipe, _ = blocks_of("guides/serve-several-teams.md", "sh")
    [sections] = blocks_of("guides/serve-several-teams.md", "toml")
    labs = {"ci-": f"{name}-", "/nfs/": f"{folder}/nfs/"}
    places = {"/home/": f"{folder}/homes/", "/etc/runferry": f"{folder}/etc", "chown runferry": "chown root"}
    await run_as_root(with_the_labs(recipe, places | labs), stack)
    head = stack.config_file.read_text().partition("[repos.")[0]
    stack.config_file.write_text(head + with_the_labs(sections, labs | {"@localhost": f"@127.0.0.1:{sshd}"}))
    repos = {"jax": github.add_repository("acme/jax"), "vision": github.add_repository("acme-vision/eyes")}
    await check_and_serve(stack)

    for team, other in (("jax", "vision"), ("vision", "jax")):
        job = TEAM_JOB.replace("OTHERS", f"FOLDER/nfs/{name}-{other}").replace("FOLDER", str(folder))
        client = await stack.submit(job, job=github.start_job(repos[team])).ended(300)
        assert (client.code, client.log("a")) == (0, f"{name}-{team} {name}-{team}\n2\n"), client.output
