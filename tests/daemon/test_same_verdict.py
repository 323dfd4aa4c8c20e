"""Whatever happens on the cluster, a step and a job with a list of targets end as an ordinary job does.

Each event hits nine jobs at once on one node: the three forms, under a daemon that stays up, one that is
down meanwhile, and one whose record is afterwards restored from a backup of the time before.
"""

import asyncio
import json
import os
import secrets
import select
import shutil
import signal
import sqlite3
import subprocess
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from runferry.model.config.load import load_config
from runferry.sandbox.server import serve
from tests.support.github import new_sandbox
from tests.support.lab import LAB, ROOT
from tests.support.slurm import nodes_are_up, resume_node, slurm
from tests.support.stack import Stack
from tests.support.waiting import until, wait_out

pytestmark = pytest.mark.slurm

FORMS = {"plain": {"target": "dgx"}, "step": {"allocation": "a"}, "list": {"target": ["dgx", "spare"]}}
DAEMONS = ("up", "down", "restored")
# As a training run does, it saves and exits with 0 when it is told to stop.
RUN = """trap 'exit 0' TERM
[ $RUNFERRY_RANK != 0 ] || echo >>{marks}/runs.{name}
echo a=1 >>"$GITHUB_OUTPUT"
until [ -s {marks}/code ]; do sleep 0.3 & wait; done
exit $(cat {marks}/code)"""
# Slurm's queue forgets a job five minutes after its end.
FORGETFUL = """#!/bin/bash
set -o pipefail
{squeue} "$@" | sed -E '/^[^|]*\\|(COMPLETED|FAILED|PREEMPTED|CANCELLED|NODE_FAIL)\\|/d'
"""


class Scene:
    def __init__(self, stacks, folder):
        self.stacks, self.marks, self.workspaces = stacks, folder / "marks", folder / "workspaces"

    def runs(self, daemon):
        files = [self.marks / f"runs.{daemon}.{form}" for form in FORMS]
        return [len(file.read_text()) if file.exists() else 0 for file in files]

    def jobs(self):
        """The ids of those that Slurm runs: the plain and the listed jobs, and the allocations."""
        ours = tuple(f"rf-{load_config(stack.config_file).instance}-" for stack in self.stacks.values())
        rows = (line.split() for line in slurm("squeue", "-h", "-o", "%i %j").splitlines())
        return [job for job, name in rows if name.startswith(ours)]

    def logs(self):
        return [path.read_text() for path in self.workspaces.glob("*/*/attempts/*/out/main.log")]

    async def until_gone(self, jobs):
        await until(lambda: not set(jobs) & set(self.jobs()), "the jobs to end")

    def end_jobs(self, code=0):
        (self.marks / "code").write_text(str(code))


async def fails_itself(scene):
    scene.end_jobs(75)  # the code with which a job tells of the cluster's faults
    await until(lambda: len(list(scene.workspaces.glob("*/*/attempts/*/out/exited.*.75.*"))) == 9)


async def passes_its_limit(scene):
    await until(lambda: scene.stacks["up"].check("runferry: ci").conclusion)


async def is_cancelled(scene):
    slurm("scancel", *(jobs := scene.jobs()))
    await scene.until_gone(jobs)


async def is_preempted(scene):
    jobs = scene.jobs()
    slurm("sbatch", "-p", "urgent", "-w", "n4", "--exclusive", "-o", "/dev/null", "--wrap", "true")
    await scene.until_gone(jobs)


async def loses_its_node(scene):
    jobs = scene.jobs()
    slurm("scontrol", "update", "nodename=n4", "state=down", "reason=test")
    await resume_node("n4")
    await scene.until_gone(jobs)


async def is_requeued(scene):
    for job in (jobs := scene.jobs()):
        slurm("scontrol", "update", f"job={job}", "Requeue=1")
    slurm("scontrol", "requeue", ",".join(jobs))


async def is_suspended_past_its_limit(scene):
    slurm("scontrol", "suspend", jobs := ",".join(scene.jobs()))
    await wait_out(24)
    slurm("scontrol", "resume", jobs)


async def ends_on_a_full_workspace(scene):
    (filler := scene.workspaces / "filler").mkdir()
    with suppress(OSError):
        for number in range(2000):
            (filler / str(number)).touch()
    scene.end_jobs()
    unpassed = "*/*/attempts/*/job/unpassed.*"
    await until(lambda: len(list(scene.workspaces.glob(unpassed))) <= 3, "all but the allocations to pass")
    await wait_out(2)
    shutil.rmtree(filler)


def starts_without(name):
    async def event(scene):
        ended = os.pidfd_open(int((LAB / f"slurm/run/{name}.pid").read_text()))
        signal.pidfd_send_signal(ended, signal.SIGTERM)
        try:
            await until(lambda: select.select([ended], [], [], 0)[0])
            (scene.marks / "set-up").touch()
            await until(lambda: sum("srun: error" in log for log in scene.logs()) == 9, "each srun to fail")
        finally:
            os.close(ended)
            subprocess.run(
                ["bash", ROOT / "tests/lab/slurm-lab.sh", "start", LAB / "slurm", name], check=True
            )
        await until(nodes_are_up)

    return event


class Row(NamedTuple):
    event: object
    conclusion: str
    cause: str | None
    runs: int
    keys: dict = {}
    comes_in_setup: bool = False


SHARING_THE_LAB = {
    "own failure": Row(fails_itself, "failure", "job", 1),
    "time limit": Row(passes_its_limit, "timed_out", "job", 1, {"timeout-minutes": 0.4}),
    "scancel": Row(is_cancelled, "cancelled", None, 1),
    "requeue": Row(is_requeued, "success", None, 2),
    "full workspace": Row(ends_on_a_full_workspace, "success", None, 1),
}
ALONE = {
    "preemption": Row(is_preempted, "success", None, 2),
    "node failure": Row(loses_its_node, "success", None, 2),
    "suspension": Row(is_suspended_past_its_limit, "success", None, 1, {"timeout-minutes": 0.4}),
    "slurmctld restart": Row(starts_without("slurmctld"), "success", None, 1, comes_in_setup=True),
    "slurmd restart": Row(starts_without("n4"), "success", None, 1, comes_in_setup=True),
}
TABLE = [
    *(pytest.param(row, id=name) for name, row in SHARING_THE_LAB.items()),
    *(pytest.param(row, id=name, marks=pytest.mark.disruptive) for name, row in ALONE.items()),
]


@pytest.fixture
async def scene(row, cluster_folder, tmp_path):
    async with AsyncExitStack() as undo:
        scene = Scene({}, cluster_folder)
        scene.marks.mkdir()
        scene.workspaces.mkdir()
        if row.event is ends_on_a_full_workspace:
            node = (LAB / "slurm/run/n4.pid").read_text().strip()
            if Path(f"/proc/{node}/ns/mnt").readlink() != Path("/proc/self/ns/mnt").readlink():
                pytest.skip("the lab's nodes would not see a disk that this test mounts")
            subprocess.run(
                ["mount", "-t", "tmpfs", "-o", "nr_inodes=2000", "none", scene.workspaces], check=True
            )
            undo.callback(subprocess.run, ["umount", "--lazy", scene.workspaces], check=True)
        setup = f"echo >>{scene.marks}/in-setup; until [ -e {scene.marks}/set-up ]; do sleep 0.3; done"
        place = {"partition": "grace", "nodelist": "n4", "no-requeue": True}
        for daemon in DAEMONS:
            github = new_sandbox(app_id=secrets.randbelow(2**31 - 1) + 1)
            await undo.enter_async_context(serve(github))
            stack = scene.stacks[daemon] = Stack(github, tmp_path / daemon)
            undo.push_async_callback(stack.close)
            target = {"kind": "slurm", "poll_seconds": 1, "setup": [setup], "defaults": place}
            stack.use(
                **{n: target | {"workspace": f"{scene.workspaces}/{daemon}-{n}"} for n in ("dgx", "spare")}
            )
        (tmp_path / "squeue").write_text(FORGETFUL.format(squeue=shutil.which("squeue")))
        (tmp_path / "squeue").chmod(0o755)
        scene.stacks["down"].env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
        yield scene


def run_file(scene, daemon, keys):
    jobs = {
        form: own
        | keys
        | {"tasks-per-node": 2, "run": RUN.format(marks=scene.marks, name=f"{daemon}.{form}")}
        for form, own in FORMS.items()
    }
    return json.dumps({"name": "ci", "allocations": {"a": {"target": "dgx"}}, "jobs": jobs})


@pytest.mark.parametrize("row", TABLE)
async def test_every_form_ends_alike(scene, row, tmp_path):
    down, restored = scene.stacks["down"], scene.stacks["restored"]
    await asyncio.gather(*(stack.start() for stack in scene.stacks.values()))
    clients = {name: stack.submit(run_file(scene, name, row.keys)) for name, stack in scene.stacks.items()}
    if row.comes_in_setup:
        await until(lambda: (file := scene.marks / "in-setup").exists() and len(file.read_text()) == 9)
    else:
        (scene.marks / "set-up").touch()
        await until(lambda: all(scene.runs(daemon) == [1, 1, 1] for daemon in DAEMONS))
    record, backup = restored.state_dir / "record.sqlite", tmp_path / "backup"
    with closing(sqlite3.connect(record)) as original, closing(sqlite3.connect(backup)) as copy:
        original.backup(copy)
    down.daemon.kill()

    await row.event(scene)

    await down.start()
    await until(lambda: min(scene.runs("restored")) >= row.runs, "the retries that the backup does not know")
    restored.daemon.kill()
    record.with_name("record.sqlite-journal").unlink(missing_ok=True)
    shutil.copyfile(backup, record)
    await restored.start()
    if row.conclusion == "success":
        with suppress(AssertionError):  # the table below says more about a retry that has not come
            await until(lambda: min(scene.runs("up") + scene.runs("down")) >= row.runs)
        scene.end_jobs()
    got = {}
    for daemon, client in clients.items():
        jobs = (await client.ended()).jobs
        for form, runs in zip(FORMS, scene.runs(daemon), strict=True):
            got[daemon, form] = (jobs[form]["conclusion"], jobs[form]["cause"], runs)
    assert got == dict.fromkeys(got, row[1:4]), [client.output[-1500:] for client in clients.values()]
    await until(lambda: not scene.jobs(), "nothing to be left in Slurm")
