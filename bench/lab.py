"""Clusters that belong to one benchmark, so that their counters are its own and its jobs end with it."""

import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from bench.commands import run
from tests.support.kubernetes import Cluster
from tests.support.lab import ROOT, lab_env

FIRST_PORT = 21800
WRAPPER = """\
#!/bin/bash
began=$EPOCHREALTIME
/usr/bin/{command} "$@"
code=$?
echo "{command} $began $EPOCHREALTIME" >>{log}
exit $code
"""


class Call(NamedTuple):
    command: str
    began: float
    ended: float


class Wrappers:
    """A folder for PATH, whose Slurm commands write down each call. `sdiag` would not see sacct."""

    def __init__(self, folder):
        self.folder, self._log = folder, folder / "calls"
        folder.mkdir()
        self._log.touch()
        self._log.chmod(0o666)
        for command in ("sbatch", "scancel", "squeue", "sacct"):
            (folder / command).write_text(WRAPPER.format(command=command, log=self._log))
            (folder / command).chmod(0o755)

    def calls(self, *commands, since=0):
        lines = map(str.split, self._log.read_text().splitlines())
        calls = (Call(command, float(began), float(ended)) for command, began, ended in lines)
        return [call for call in calls if call.command in commands and call.began >= since]

    def status_calls(self, since=0):
        return self.calls("squeue", "sacct", since=since)


class Lab:
    def __init__(self, folder, slot):
        self.folder, self.user = folder, f"slurmbench{slot}"
        port = FIRST_PORT + 10 * slot
        self._settings = {"LAB_PORT": port, "LAB_S3_PORT": port + 9, "LAB_USER": self.user, "LAB_CPUS": 640}
        self.env = self.wrappers = None

    async def script(self, part, action, *arguments, **settings):
        env = os.environ | {name: str(value) for name, value in (self._settings | settings).items()}
        script = ROOT / f"tests/lab/{part}-lab.sh"
        # One at a time: labs that start together can fail, and `down` must wait for an interrupted `up`.
        await run("flock", "--close", script, "bash", script, action, self.folder / part, *arguments, env=env)

    async def up(self):
        await self.script("slurm", "up")
        self.env = lab_env("slurm", self.folder)
        self.wrappers = Wrappers(self.folder / "wrappers")  # of all that comes in over SSH
        Path(self.env["LAB_HOME"], ".bashrc").write_text(f"PATH={self.wrappers.folder}:$PATH\n")

    async def down(self):
        await self.script("slurm", "down")
        await self.script("s3", "down")
        with suppress(subprocess.CalledProcessError):
            await run("userdel", "--force", self.user)
        shutil.rmtree(self.folder)

    def target(self, distant=False, **settings):
        """A section of config.toml, for this cluster over SSH. A distant one has a round trip of 100 ms."""
        port = self.env["LAB_DISTANT_SSH_PORT" if distant else "LAB_SSH_PORT"]
        return {
            "kind": "slurm",
            "workspace": f"{self.env['LAB_HOME']}/workspace",
            "ssh": f"{self.user}@127.0.0.1:{port}",
            "ssh_key_file": self.env["LAB_SSH_KEY"],
            "known_hosts_file": self.env["LAB_SSH_KNOWN_HOSTS"],
        } | settings

    def keep_apart(self, daemon):
        """Slurm's servers and jobs get one core, and that process the others, as on a login node."""
        *login, cluster = sorted(os.sched_getaffinity(0))
        servers = ("n1", "n2", "n3", "n4", "slurmctld", "slurmdbd", "mariadb")
        for pid in (daemon, *(int((self.folder / f"slurm/run/{name}.pid").read_text()) for name in servers)):
            for thread in Path(f"/proc/{pid}/task").iterdir():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread.name), login if pid == daemon else {cluster})

    def open_folder(self, name):
        """One that jobs can write."""
        (self.folder / name).mkdir()
        (self.folder / name).chmod(0o777)
        return self.folder / name

    async def slurm(self, *command):
        """As root, and past the wrappers."""
        return await run(*command, env={"PATH": os.defpath, "SLURM_CONF": self.env["SLURM_CONF"]})


@asynccontextmanager
async def open_lab():
    for slot in itertools.count():
        folder = Path(tempfile.gettempdir(), f"runferry-bench-{slot}")
        with suppress(FileExistsError):
            folder.mkdir(0o755)
            break
    lab = Lab(folder, slot)
    try:
        await lab.up()
        yield lab
    finally:
        await lab.down()


@asynccontextmanager
async def open_namespace():
    """In the Kubernetes of `make lab-up`. What is in it goes with it."""
    with tempfile.TemporaryDirectory() as folder:
        k8s = Cluster(Path(folder))
        await k8s.open()
        try:
            yield k8s
        finally:
            await k8s.api.call("DELETE", f"/api/v1/namespaces/{k8s.namespace}")
            await k8s.api.close()
