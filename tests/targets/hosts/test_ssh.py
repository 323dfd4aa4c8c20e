"""SSH as sites have it. Each test has an sshd of its own, so that it may break it."""

import asyncio
import os
import subprocess
import sys

import pytest

from runferry.errors import UnavailableError
from runferry.model.config.sections import SlurmConfig, SshConfig
from runferry.targets.hosts import open_host
from runferry.targets.hosts.interface import HostKeyError, Span
from tests.support.lab import LAB, lab_env
from tests.support.slurm import Driver, driving, ssh_settings
from tests.support.waiting import until

pytestmark = pytest.mark.slurm


class Sshd:
    def __init__(self, folder, port):
        self.folder, self.port, self.lab, self.process = folder, port, lab_env("slurm"), None
        self.known_hosts = folder / "known_hosts"
        self.known_hosts.write_text(f"[127.0.0.1]:{self.port} {(LAB / 'slurm/etc/host_key.pub').read_text()}")
        address = f"{self.lab['LAB_USER']}@127.0.0.1:{self.port}"
        self.settings = ssh_settings() | {"ssh": address, "known_hosts_file": self.known_hosts}

    async def start(self, *lines):
        """Of two lines with one keyword, sshd takes the first."""
        lab_lines = (LAB / "slurm/etc/sshd_config").read_text().splitlines()
        kept = [line for line in lab_lines if not line.startswith(("ListenAddress", "Subsystem"))]
        own = [f"ListenAddress 127.0.0.1:{self.port}", "Subsystem sftp /usr/lib/openssh/sftp-server"]
        (self.folder / "sshd_config").write_text("\n".join([*lines, *own, *kept, ""]))
        with (self.folder / "sshd.log").open("w") as log:
            command = ["/usr/sbin/sshd", "-D", "-e", "-f", self.folder / "sshd_config"]
            self.process = subprocess.Popen(command, stderr=log)
        await until(lambda: "Server listening" in self.log)

    @property
    def log(self):
        return (self.folder / "sshd.log").read_text()

    def stop(self):
        if self.process:
            self.process.terminate()
            self.process.wait()


@pytest.fixture
def sshd(cluster_folder, closed_port):
    server = Sshd(cluster_folder, closed_port)
    yield server
    server.stop()


@pytest.fixture
async def host(sshd):
    host = open_host(SshConfig(**sshd.settings))
    yield host
    await host.close()


async def test_a_burst_of_calls_shares_one_connection_and_five_channels(sshd, host, cluster_folder):
    await sshd.start("MaxSessions 5")
    (cluster_folder / "file").write_bytes(b"0123")
    commands = [host.run(f"echo {number}; echo e >&2; exit {number}") for number in range(100)]
    reads = [host.read([Span(str(cluster_folder / "file"), 1, 2)]) for _ in range(20)]
    results = await asyncio.gather(*commands, *reads)
    assert results == [(number, b"%d\n" % number, b"e\n") for number in range(100)] + [[b"12"]] * 20
    assert sshd.log.count("Accepted publickey") == 1


async def test_a_dropped_connection_is_unavailable_once_and_then_opened_again(sshd, host, cluster_folder):
    await sshd.start()
    (cluster_folder / "file").write_bytes(b"0123")
    span = Span(str(cluster_folder / "file"), 0, 9, inode=1)
    assert await host.read([span]) == [b"0123"]
    with pytest.raises(UnavailableError):
        await host.run("kill -9 $PPID; sleep 1")  # the sshd process that serves this connection
    assert (await host.run("echo again")).text == "again\n"
    assert await host.read([span]) == [b"0123"]


async def test_commands_that_hang_do_not_use_up_the_channels(sshd, host):
    await sshd.start("MaxSessions 2")
    for _ in range(3):
        await host.run("true")
        with pytest.raises(UnavailableError, match="no answer in time"):
            await host.run("sleep 20", timeout=0.2)
    assert (await host.run("echo alive")).text == "alive\n"


@pytest.mark.parametrize("known", ["nothing", "another key"])
async def test_a_host_key_that_is_not_known_is_refused_with_the_fix(sshd, host, known):
    await sshd.start()
    other = f"[127.0.0.1]:{sshd.port} {(LAB / 'slurm/etc/user_key.pub').read_text()}"
    sshd.known_hosts.write_text("" if known == "nothing" else other)
    with pytest.raises(HostKeyError, match=f"ssh-keyscan -p {sshd.port} 127.0.0.1 >> {sshd.known_hosts}"):
        await host.run("true")
    assert "Accepted" not in sshd.log


def use_ssh_config(home, monkeypatch, text):
    (home / ".ssh").mkdir()
    (home / ".ssh/config").write_text(text)
    monkeypatch.setenv("HOME", str(home))


async def test_ssh_config_and_its_jump_host_are_honoured(sshd, tmp_path, monkeypatch):
    await sshd.start()
    lab = sshd.lab
    config = f"""
Host cluster
  Port {lab["LAB_SSH_PORT"]}
  ProxyJump jump
Host jump
  Port {sshd.port}
Host *
  HostName 127.0.0.1
  User {lab["LAB_USER"]}
  IdentityFile {lab["LAB_SSH_KEY"]}
  UserKnownHostsFile {lab["LAB_SSH_KNOWN_HOSTS"]} {sshd.known_hosts}
  RequestTTY force
"""
    use_ssh_config(tmp_path, monkeypatch, config)
    host = open_host(SshConfig(ssh="cluster"))
    assert (await host.run("echo ${SSH_CONNECTION##* }")).text == f"{lab['LAB_SSH_PORT']}\n"
    assert "Accepted publickey" in sshd.log
    await host.close()


@pytest.mark.parametrize("line", ["UserKnownHostsFile none", "StrictHostKeyChecking no"])
async def test_ssh_config_cannot_turn_the_host_key_check_off(sshd, tmp_path, monkeypatch, line):
    await sshd.start()
    use_ssh_config(tmp_path, monkeypatch, line + "\n")
    with pytest.raises(HostKeyError):
        await open_host(SshConfig(**sshd.settings | {"known_hosts_file": None})).run("true")


async def test_tcsh_banners_and_slurms_variables_have_no_effect(sshd, cluster_folder, tmp_path):
    (cluster_folder / "motd").write_text("Authorised use only\n4711\n")
    (cluster_folder / ".cshrc").write_text("""
if ( "$SSH_ORIGINAL_COMMAND" !~ *sftp* ) echo "Welcome! 42"
setenv SBATCH_PARTITION nowhere
setenv SBATCH_EXPORT NONE
setenv SQUEUE_PARTITION nowhere
setenv SACCT_FORMAT Account
setenv SCANCEL_PARTITION nowhere
setenv SLURM_TIME_FORMAT relative
""")
    shell = f'ForceCommand HOME={cluster_folder} exec tcsh -c "$SSH_ORIGINAL_COMMAND"'
    await sshd.start(shell, f"Banner {cluster_folder}/motd")
    config = SlurmConfig(kind="slurm", workspace=str(cluster_folder / "w"), **sshd.settings)
    async with driving(config, tmp_path) as driver:
        run = await driver.start("cat file; echo 'up!'; sleep 600", files={"file": "text\n"})
        await driver.follow(lambda: "up" in run.log and run.attempt.started_at, run)
        await driver.cancel(run)
        await driver.finish(run)
    assert run.log.startswith("text\nup!\n")
    assert run.outcome.conclusion == "cancelled"


@pytest.mark.parametrize(
    ("lines", "changes", "subject", "words"),
    [
        (None, {}, "SSH", "Check the address"),
        ([], {"known_hosts_file": os.devnull}, "host key", "ssh-keyscan"),
        ([], {"ssh_key_file": LAB / "slurm/etc/host_key"}, "SSH", "authorized_keys"),
        ([], {"ssh_key_file": LAB / "missing"}, "SSH", "`ssh_key_file`"),
        (["ForceCommand /usr/sbin/nologin"], {}, "SSH", "run bash"),
        (['ForceCommand echo Welcome; eval "$SSH_ORIGINAL_COMMAND"'], {}, "SSH", "must print nothing"),
    ],
    ids=["no server", "host key", "wrong key", "no key", "no shell", "a banner in SFTP"],
)
async def test_doctor_names_what_is_wrong_with_ssh(sshd, tmp_path, lines, changes, subject, words):
    if lines is not None:
        await sshd.start(*lines)
    driver = Driver(SlurmConfig(kind="slurm", workspace="/unused", **sshd.settings | changes), tmp_path)
    [found] = await driver.target.diagnose()
    await driver.target.folder.host.close()
    assert (found.subject, found.status) == (subject, "failure")
    assert words in found.fix


def test_asyncssh_is_imported_only_for_ssh_and_quietly():
    program = """
import sys
from runferry.model.config.sections import SshConfig
from runferry.targets.slurm import kind
from runferry.targets.hosts import open_host
open_host(SshConfig())
assert "asyncssh" not in sys.modules
open_host(SshConfig(ssh="login"))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stderr == b""
