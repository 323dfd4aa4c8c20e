"""What is particular to jobs that run as processes on this host."""

import errno
import os
import shutil
import signal

import pytest

from runferry.errors import InputError, UnavailableError
from runferry.model.config.sections import LocalConfig
from runferry.targets.local import kind
from tests.support.slurm import make_spec
from tests.support.waiting import is_gone, until

CONFIG = LocalConfig(kind="local")


async def logged_numbers(driver, run):
    await driver.until_logged(run, "\n")
    return [int(word) for word in run.log.split()]


async def test_the_time_limit_holds_with_no_daemon(local_target):
    run = await local_target.start("sleep 600", timeout_minutes=0.005)
    await until((run.folder / "ended").exists)
    await local_target.restart()
    await local_target.finish(run)
    assert (run.outcome.conclusion, run.outcome.cause, run.outcome.state) == ("timed_out", "job", "TIMEOUT")
    assert run.outcome.reason == "Hit its limit of 0.005 minutes"


async def test_a_job_is_outside_the_daemons_session(local_target):
    [pid] = await logged_numbers(local_target, await local_target.start("echo $$; sleep 600"))
    assert os.getsid(pid) != os.getsid(0)


async def test_what_a_job_leaves_running_is_ended_with_it(local_target):
    run = await local_target.run("sleep 600 & a=$!; setsid sleep 600 & echo $a $!")
    assert run.outcome.conclusion == "success"
    assert [is_gone(int(pid)) for pid in run.log.split()] == [True, True]


async def test_a_job_whose_supervisor_is_killed_ends_and_is_lost(local_target):
    run = await local_target.start("echo $$ $(ps -o ppid= -p $(ps -o ppid= -p $PPID)); sleep 600")
    job, supervisor = await logged_numbers(local_target, run)
    os.kill(supervisor, signal.SIGKILL)
    await until(lambda: is_gone(job))
    await local_target.follow(lambda: run.outcome, run)
    assert (run.outcome.conclusion, run.outcome.cause) == ("failure", "lost")


async def test_a_reused_process_id_is_neither_believed_nor_signalled(local_target):
    run = await local_target.run("true")
    (run.folder / "ended").unlink()
    run.attempt.native_id, run.attempt.outcome = str(os.getpid()), None
    await local_target.cancel(run)
    assert (await local_target.observe(run)).outcome.cause == "lost"


async def test_a_scripts_srun_starts_tasks_here(local_target):
    script = """#!/bin/bash
#SBATCH -N 2
srun -o node-%n.txt --ntasks-per-node 2 --container-image x --label sh -c 'echo $SLURM_PROCID; exit 3'
echo "code $?"; sort node-1.txt
"""
    run = await local_target.run(script=script)
    assert run.log.endswith("code 3\n2\n3\n")


async def test_a_script_does_not_reach_the_real_slurm(local_target, tmp_path):
    """Its job id is made up, and may be that of someone's job."""
    for command in ("srun", "sbatch", "salloc", "scancel", "scontrol"):
        (tmp_path / command).write_text(f"#!/bin/sh\ntouch {tmp_path}/reached\n")
        (tmp_path / command).chmod(0o755)
    await local_target.restart(setup=(f"PATH={tmp_path}:$PATH",))
    script = """#!/bin/bash
#SBATCH -N 2
srun true; scontrol show hostnames "$SLURM_JOB_NODELIST"
scancel $SLURM_JOB_ID || scontrol requeue $SLURM_JOB_ID || sbatch "$0" || salloc true
"""
    run = await local_target.run(script=script)
    assert not (tmp_path / "reached").exists()
    assert run.log.startswith("localhost\nlocalhost\nscancel: not available on a local target\n")
    assert run.outcome.conclusion == "failure"


@pytest.mark.parametrize("tar", ["-cf - -T /dev/null", '"$@"'], ids=["leaves it out", "fills it up"])
async def test_a_file_that_fails_to_open_for_now_is_not_taken_to_be_absent(
    local_target, monkeypatch, tmp_path, tar
):
    """After an error, tar goes on without the file, or with zeros for its rest. Only its exit code tells."""
    run = await local_target.run("echo failed >report.xml")
    real_open = os.open

    def stale(path, *more):
        if str(path).endswith("report.xml"):
            raise OSError(errno.ESTALE, "Stale file handle")
        return real_open(path, *more)

    with monkeypatch.context() as patch:
        (tmp_path / "tar").write_text(f"#!/bin/sh\n{shutil.which('tar')} {tar}\nexit 2\n")
        (tmp_path / "tar").chmod(0o755)
        patch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        patch.setattr(os, "open", stale)
        with pytest.raises(UnavailableError, match="Stale"):
            await local_target.collect(run, "*.xml")
    assert await local_target.collect(run, "*.xml") == ({"report.xml": b"failed\n"}, [])


async def test_a_job_runs_once_and_keeps_its_log_when_the_daemon_is_killed(stack, tmp_path):
    wait = f"until [ -e {tmp_path}/go ]; do sleep 0.05; done"
    client = stack.submit(
        f"jobs:\n  a:\n    run: echo once >>{tmp_path}/runs; echo one; {wait}; echo two; exit 3"
    )
    await stack.start()
    await stack.shown("runferry / ci / a", "one\n")
    stack.daemon.kill()
    (tmp_path / "go").touch()
    await until(lambda: list(stack.state_dir.glob("workspace/*/*/attempts/*/ended")))

    await stack.start()

    assert (await client.ended()).code == 1
    assert (client.jobs["a"]["exitcode"], client.jobs["a"]["attempts"]) == (3, 1)
    assert (client.log("a"), (tmp_path / "runs").read_text()) == ("one\ntwo\n", "once\n")


def test_an_image_is_noted_as_not_used():
    demand = kind.inspect(CONFIG, make_spec("true", image="ubuntu", nodes=2, gpus_per_node=4))
    assert (demand.nodes, demand.gpus, demand.minutes) == (2, 8, 360)
    assert "`image` was not used" in demand.notes[0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"script": "#!/bin/sh\n#SBATCH -a 1-3\n"}, "needs a Slurm target"),
        ({"script": "echo no shebang"}, "ci/job.sub:1: a batch script must start with #!"),
        ({"run": "true", "nodes": 1000}, "at most 256 tasks"),
        ({"run": "true", "env": {"A;B": ""}}, "cannot be the name"),
        ({"run": "true", "env": {"A": "\0"}}, "NUL"),
    ],
)
def test_what_cannot_run_here_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        kind.inspect(CONFIG, make_spec(**keys))


async def test_doctor_names_a_workspace_that_cannot_be_written(local_target):
    assert [each.status for each in await local_target.target.diagnose()] == ["ok"]
    await local_target.restart(workspace="/dev/null/workspace")
    assert [(each.subject, each.status) for each in await local_target.target.diagnose()] == [
        ("workspace", "failure")
    ]
