"""The daemon, killed and cancelled at the worst moments, on the lab's real Slurm."""

import json
import os
import shutil
import signal

import pytest

from runferry.model.config.load import load_config
from tests.support.slurm import slurm, ssh_settings
from tests.support.waiting import until

pytestmark = pytest.mark.slurm

LINES = "".join(f"line {number}\n" for number in range(1, 41))


@pytest.fixture
def dgx(stack, cluster_folder):
    """Slurm on this host."""
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder / "ci"), "poll_seconds": 2})
    return stack.config["targets"]["dgx"]


def counting_job(folder):
    """Every start of it leaves a line in `runs`."""
    return f"""
    jobs:
      a:
        run: echo $SLURM_JOB_ID >>{folder}/runs; for n in $(seq 40); do echo line $n; sleep 0.1; done
    """


def slurm_jobs(stack):
    """This daemon's jobs, as Slurm has them: id -> state."""
    prefix = f"rf-{load_config(stack.config_file).instance}-"
    rows = (line.split() for line in slurm("squeue", "-h", "-t", "all", "-o", "%i %T %j").splitlines())
    return {row[0]: row[1] for row in rows if row[2].startswith(prefix)}


def wrap_sbatch(stack, folder, before="", after=""):
    """Put an sbatch on the daemon's PATH that does more, the first time that it is called."""
    (folder / "sbatch").write_text(
        f'#!/bin/bash\nmkdir {folder}/once 2>/dev/null || exec {shutil.which("sbatch")} "$@"\n'
        f'{before}\n{shutil.which("sbatch")} "$@"\ncode=$?\n{after}\nexit $code\n'
    )
    (folder / "sbatch").chmod(0o755)
    stack.env["PATH"] = f"{folder}:{os.environ['PATH']}"


def pause(folder):
    return f"touch {folder}/reached; until [ -e {folder}/go ]; do sleep 0.05; done"


async def assert_ran_once(stack, client, folder):
    assert (await client.ended()).code == 0, client.output
    [native_id] = (folder / "runs").read_text().split()
    assert slurm_jobs(stack) == {native_id: "COMPLETED"}
    assert client.jobs["a"]["native_id"] == native_id
    assert client.log("a") == LINES
    assert LINES in (await stack.completed("runferry / ci / a")).text
    assert sorted(check.name for check in stack.github.checks()) == ["runferry / ci / a", "runferry: ci"]


@pytest.mark.parametrize("queued", [False, True])
async def test_killed_during_the_submit(stack, dgx, cluster_folder, tmp_path, queued):
    """Before Slurm has the job, or after it has and before sbatch says so."""
    if queued:
        wrap_sbatch(stack, tmp_path, after=pause(tmp_path))
    else:
        wrap_sbatch(stack, tmp_path, before=f"{pause(tmp_path)}; exit 1")
    client = stack.submit(counting_job(cluster_folder))
    await stack.start()
    await until((tmp_path / "reached").exists)

    await stack.crash()
    (tmp_path / "go").touch()

    await assert_ran_once(stack, client, cluster_folder)


async def test_an_sbatch_that_outlives_the_daemon_cannot_run_the_job_again(
    stack, dgx, cluster_folder, tmp_path
):
    wrap_sbatch(stack, tmp_path, before=pause(tmp_path), after=f"touch {tmp_path}/landed")
    client = stack.submit(counting_job(cluster_folder))
    await stack.start()
    await until((tmp_path / "reached").exists)
    await (await stack.crash()).event("job.submitted")

    (tmp_path / "go").touch()

    await until((tmp_path / "landed").exists)
    assert (await client.ended()).code == 0
    await until(lambda: set(slurm_jobs(stack).values()) <= {"COMPLETED", "FAILED"})
    assert (cluster_folder / "runs").read_text().split() == [client.jobs["a"]["native_id"]]


async def test_killed_again_and_again_after_the_submit_over_ssh(stack, dgx, cluster_folder):
    dgx |= ssh_settings()
    client = stack.submit(counting_job(cluster_folder))
    await (await stack.start()).event("job.submitted")

    await stack.crash()
    await stack.shown("runferry / ci / a", "line 1\n")
    await stack.crash()

    await assert_ran_once(stack, client, cluster_folder)


@pytest.mark.parametrize("write", ["createCheckRun", "COMPLETED"])
async def test_killed_while_reporting(stack, dgx, cluster_folder, write):
    """GitHub has made the write, and the daemon never hears of it."""
    struck = []

    def kill_at_write(request, response):
        if not struck and request.path == "/graphql" and write.encode() in request.body:
            struck.append(stack.daemon)
            stack.daemon.kill()

    stack.github.observers.append(kill_at_write)
    await stack.start()
    client = stack.submit(counting_job(cluster_folder))
    await until(lambda: struck and struck[0].code is not None)

    await stack.start()

    await assert_ran_once(stack, client, cluster_folder)


@pytest.mark.parametrize("how", ["signal", "silent end", "cancelled run"])
async def test_cancelling_ci_cancels_the_slurm_job(stack, dgx, how):
    dgx |= ssh_settings()
    client = stack.submit("jobs: {a: {run: echo started; sleep 600}}")
    await stack.start()
    await stack.shown("runferry / ci / a", "started")

    if how == "signal":
        client.signal(signal.SIGINT)
        assert (await client.ended()).code == 130
    else:
        client.kill()
        client.ci_job.end() if how == "silent end" else client.ci_job.run.cancel()

    assert (await stack.completed("runferry: ci")).conclusion == "cancelled"
    assert list(slurm_jobs(stack).values()) == ["CANCELLED"]


async def test_a_cancel_during_sbatch_cancels_the_job_that_it_makes(stack, dgx, tmp_path):
    wrap_sbatch(stack, tmp_path, before=pause(tmp_path))
    client = stack.submit("jobs: {a: {run: sleep 600}}")
    await stack.start()
    await until((tmp_path / "reached").exists)
    client.signal(signal.SIGTERM)
    await stack.daemon.event("job.cancelling")

    (tmp_path / "go").touch()

    assert (await stack.completed("runferry: ci")).conclusion == "cancelled"
    assert list(slurm_jobs(stack).values()) == ["CANCELLED"]


async def test_fail_fast_and_the_queue_timeout_cancel_slurm_jobs(stack, dgx):
    """`held` needs no source, since the wait for that counts towards its limit."""
    client = await stack.run(
        """
        jobs:
          shard: {matrix: {n: [0, 600]}, run: sleep $MATRIX_N; exit 3}
          held: {run: "true", checkout: false, slurm: {hold: true}, queue-timeout-minutes: 0.2}
        """
    )

    ends = {name: (job["conclusion"], job["cause"], job["state"]) for name, job in client.jobs.items()}
    assert ends == {
        "shard (0)": ("failure", "job", "FAILED"),
        "shard (600)": ("cancelled", None, "CANCELLED"),
        "held": ("timed_out", "queue_timeout", "CANCELLED"),
    }
    assert "held" in client.jobs["held"]["reason"].lower()
    assert sorted(slurm_jobs(stack).values()) == ["CANCELLED", "CANCELLED", "FAILED"]


async def test_after_a_lost_state_folder_jobs_workspaces_and_checks_are_swept(stack, dgx, cluster_folder):
    stack.config["housekeeping"] = {"orphan_grace_seconds": 1}
    unmarked = slurm("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true")
    client = stack.submit("jobs: {a: {run: echo started; sleep 600}}")
    await stack.start()
    await stack.shown("runferry / ci / a", "started")
    await until(lambda: stack.github.deployments()[0].state == "in_progress")
    stack.daemon.kill()
    shutil.rmtree(stack.state_dir)

    await stack.start()

    assert (await client.ended()).code != 0
    await stack.daemon.event("request.lost")  # the client leaves at the first of the checks to be closed
    [entry] = json.loads((await stack.operate("list", "--json")).stdout)["requests"]
    assert entry["state"] == "lost"
    assert {check.conclusion for check in stack.github.checks()} == {"failure"}
    await until(lambda: list(slurm_jobs(stack).values()) == ["CANCELLED"])
    await until(
        lambda: not [*cluster_folder.glob("ci/*/attempts/*"), *cluster_folder.glob("ci/*/requests/*")]
    )
    assert slurm("squeue", "-h", "-j", unmarked, "-o", "%T") == "PENDING"
    slurm("scancel", unmarked)


async def test_a_second_daemon_with_its_own_state_folder_is_kept_off_by_the_lease(stack, dgx):
    await stack.start()
    first_state = stack.config["state_dir"]
    stack.config["state_dir"] += "-2"

    second = await stack.spawn_daemon().ended()

    assert second.code == 3
    assert first_state in second.events("daemon.failed")[0]["error"]
