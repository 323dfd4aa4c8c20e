"""Jobs with `login-node: true`, on the lab's Slurm, here and over SSH."""

import os
import signal
from pathlib import Path

import pytest

from runferry.targets.interface import Accepted, Deferred
from runferry.targets.slurm.login_node import jobs
from tests.support.lab import lab_env
from tests.support.slurm import slurm_jobs
from tests.support.waiting import until

pytestmark = pytest.mark.slurm

LEAVES_PROCESSES = "sleep 600 & SLURM_JOB_ID=1 setsid sleep 600 & echo ready"  # as under salloc


@pytest.fixture(params=["slurm_here", "slurm_over_ssh"])
def target(request):
    return request.getfixturevalue(request.param)


def is_running(run):
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            if run.launch.mark.encode() in path.read_bytes():
                return True
        except OSError:
            continue
    return False


def supervisor_of(run):
    return int(run.attempt.native_id.partition(":")[2])


async def test_it_runs_as_the_jobs_user_outside_slurm_and_leaves_no_process(target, monkeypatch):
    monkeypatch.setenv("KRB5CCNAME", "the daemon's")
    await target.restart(setup=("export FROM_SETUP=yes",), health_check=("false",))
    script = 'echo "$(id -nu) $FROM_SETUP $TOKEN $(cat file) [$SLURM_JOB_ID$KRB5CCNAME]"; touch "$RUNFERRY_CACHE/x"'
    run = await target.run(
        f"{script}; type sbatch; {LEAVES_PROCESSES}; exit 3",
        login_node=True,
        files={"file": "checked out"},
        values={"TOKEN": "secret"},
    )
    user = lab_env("slurm")["LAB_USER"] if target.config.ssh else "root"
    assert f"{user} yes secret checked out []" in run.log
    assert (run.outcome.conclusion, run.outcome.exitcode) == ("failure", 3)
    assert not slurm_jobs(run.launch.mark)
    await until(lambda: not is_running(run))


async def test_it_outlives_a_restart_and_is_found_again(target):
    run = await target.start("echo ready; until [ -e go ]; do sleep 0.1; done; echo done", login_node=True)
    await target.until_logged(run, "ready")
    await target.restart()
    found = (await target.target.find([run.handle]))[run.launch.mark]
    assert isinstance(found, Accepted) and found.native_id == run.attempt.native_id
    assert (await target.observe(run)).phase == "running"
    (run.folder / "work/go").touch()
    await target.finish(run)
    assert (run.outcome.conclusion, run.log) == ("success", "ready\ndone\n")


async def test_a_submit_that_was_given_up_never_runs(slurm_over_ssh):
    run = slurm_over_ssh.prepare("echo ran", login_node=True)
    assert isinstance((await slurm_over_ssh.target.find([run.handle]))[run.launch.mark], Deferred)
    await slurm_over_ssh.submit(run)
    assert not isinstance(run.answer, Accepted)
    assert not Path(slurm_over_ssh.target.layout.attempt(run.launch.mark), "work").exists()


async def test_a_cancel_the_time_limit_and_the_sweep_end_it(target):
    script = f"trap 'exit 0' TERM; {LEAVES_PROCESSES}; wait"
    cancelled, swept = [await target.start(script, login_node=True) for _ in range(2)]
    late = await target.start("trap '' TERM; sleep 600", login_node=True, timeout_minutes=0.02)
    await target.follow(lambda: "ready" in cancelled.log and "ready" in swept.log, cancelled, swept)
    await target.cancel(cancelled)
    left = [each for each in await target.target.leftovers() if each.kind == "job"]
    assert not await target.target.remove([each for each in left if each.mark == swept.launch.mark])
    await target.finish(cancelled, swept, late)
    runs = (cancelled, swept, late)
    assert [run.outcome.conclusion for run in runs] == ["cancelled", "cancelled", "timed_out"]
    assert not [each for each in await target.target.leftovers() if each.kind == "job"]
    await until(lambda: not any(map(is_running, runs)))


async def test_a_job_whose_supervisor_is_killed_ends_and_is_lost(slurm_over_ssh):
    run = await slurm_over_ssh.start(f"{LEAVES_PROCESSES}; wait", login_node=True)
    await slurm_over_ssh.until_logged(run, "ready")
    os.kill(supervisor_of(run), signal.SIGKILL)
    await slurm_over_ssh.finish(run)
    assert run.outcome.cause == "lost"
    await until(lambda: not is_running(run))


async def test_a_job_that_gives_no_sign_of_life_is_lost_after_a_while(slurm_over_ssh):
    target = slurm_over_ssh
    run = await target.until_logged(await target.start("echo ready; sleep 600", login_node=True), "ready")
    os.kill(supervisor_of(run), signal.SIGSTOP)
    try:
        os.utime(f"{target.target.layout.login_node}/{run.launch.mark}", (1, 1))  # as long after a power cut
        assert (await target.observe(run)).phase == "running"
        target.skew = jobs.PATIENCE_SECONDS
        assert (await target.observe(run)).outcome.cause == "lost"
    finally:
        os.kill(supervisor_of(run), signal.SIGKILL)
