"""`silence-minutes`, and the stacks of a job that hangs, on every kind of target."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from shlex import quote

import pytest

from runferry.results.stacks import read_hang
from runferry.targets.shell import SCRIPTS
from runferry.targets.watchdog.files import FILES
from tests.support.slurm import slurm, slurm_jobs
from tests.support.stack import stop
from tests.support.waiting import until
from tests.support.workloads import UNTIL_READY, folder_of, run_jobs, target
from tests.targets.slurm.test_containers import use_apptainer

HANG = """\
import os, pathlib, queue, time

def load_batch():
    time.sleep(600)

rank = os.environ.get("SLURM_PROCID") or os.environ["RUNFERRY_RANK"]
pathlib.Path("at." + rank).touch()
if len([*pathlib.Path().glob("at.*")]) == 2:
    pathlib.Path("ready").touch()
load_batch() if rank == "1" else queue.Queue().get()
"""
PYTHON = "/usr/bin/python3"
RUN = f"{UNTIL_READY}{PYTHON} hang.py"
SCRIPT = f"#!/bin/bash\n#SBATCH --nodes=2 --ntasks-per-node=1\n{UNTIL_READY}srun {PYTHON} hang.py\n"
HANG_FILES = {"hang.py": HANG, "hang.sub": SCRIPT}
STUCK = "rank 1 is in `load_batch` (hang.py:4); rank 0 waits in `wait`"
SILENCE = {"silence-minutes": 0.1}
LIMIT = {"timeout-minutes": 0.4}  # the job must hang within 17 s, when its stacks are taken
TICKS = "for tick in $(seq 10); do echo $tick {}; sleep 1; done"
# Rank 1 talks until rank 0 has broken its silence, however far apart they start.
ONE_TALKS = """
if [ $RUNFERRY_RANK = 0 ]; then sleep 12; echo back; sleep 2; {tell}; exit; fi
(until {is_told}; do sleep 0.2; done; touch enough) &
until [ -e enough ]; do echo talking; sleep 1; done"""


def assert_silent(job, error=STUCK):
    assert (job["conclusion"], job["cause"], job["attempts"]) == ("timed_out", "job", 1)
    assert re.fullmatch(r"Was silent for \d+s", job["reason"])
    assert error in job["error"]


@pytest.mark.slow
@pytest.mark.parametrize("place", ["local", pytest.param("slurm", marks=pytest.mark.slurm)])
async def test_a_hang_is_ended_and_named_and_other_jobs_pass(stack, request, place):
    if place == "slurm":
        stack.use(lab=target(request.getfixturevalue("cluster_folder")))
    two = {"nodes": 2, **SILENCE}
    hung = {
        "run": {"run": RUN, **two},
        "script": {"script": "hang.sub", **SILENCE},
        "step": {"run": RUN, "allocation": "a", **two},
        "once": {"run": SCRIPT.split("\n", 2)[2], "allocation": "a", "launch": "once", **two},
        "own-path": {
            "run": f"ulimit -c unlimited\n{UNTIL_READY}PYTHONPATH=. {PYTHON} hang.py",
            "artifacts": "core*",
            **two,
        },
        "polite": {"run": f"trap 'exit 0' TERM\n{RUN} & wait", **two},
        "deaf": {"run": f"trap '' TERM\n{RUN}", **two},
    }
    limited = {"limit": {"run": RUN, "allocation": "a", "nodes": 2, **LIMIT}}
    passing = {
        "one-rank-talks": {"run": ONE_TALKS.format(tell="touch told", is_told="[ -e told ]"), **two},
        "writes-logs": {"run": f"mkdir a; {TICKS.format('>>a/b.txt')}", "logs": "a/*.txt", **SILENCE},
        "pulls-too": {"run": "ln -s /bin/sleep apptainer; ./apptainer 10", **SILENCE},
        "pulls": {"run": "echo pyxis: importing docker image: a; sleep 10", **SILENCE},
    }
    unfollowed = {"unfollowed": {"run": f"{TICKS.format('>>b.txt')}; sleep 600", "logs": "*.log", **SILENCE}}
    allocations = {"a": {"nodes": 2, "cpus-per-node": 8}}

    client = await run_jobs(stack, hung | limited | passing | unfollowed, HANG_FILES, allocations=allocations)

    for name in hung:
        assert_silent(client.jobs[name])
    assert_silent(client.jobs["unfollowed"], "")
    assert "is in" not in client.jobs["unfollowed"]["error"]  # `sleep` is no code of the job's own
    assert (client.jobs["limit"]["conclusion"], client.jobs["limit"]["error"]) == ("timed_out", STUCK)
    assert {name: client.jobs[name]["conclusion"] for name in passing} == dict.fromkeys(passing, "success")
    workspace = Path(stack.config["targets"].get("lab", {}).get("workspace", stack.state_dir))
    assert list(workspace.rglob("hang.py")) and not list(workspace.rglob("core*"))
    [name] = [check.name for check in stack.github.checks() if check.name.endswith(" run")]
    await stack.shown(name, "rank 1:\n  load_batch (hang.py:4)")


@pytest.mark.slurm
async def test_at_slurms_own_limit_a_hang_is_named_and_a_job_that_just_makes_it_passes(stack, cluster_folder):
    stack.use(lab=target(cluster_folder))
    # It goes on until its stack has been taken, which it sees by the file that it was written to.
    late = "import os, time\nwhile not os.fstat(3).st_size: time.sleep(0.1)\nprint('made it')"
    jobs = {"hang": {"script": "hang.sub"}, "late": {"run": f"{PYTHON} late.py"}}
    client = await run_jobs(stack, jobs, HANG_FILES | {"late.py": late}, defaults={"timeout-minutes": 1})
    hang = client.jobs["hang"]
    assert (hang["conclusion"], hang["reason"], hang["error"]) == (
        "timed_out",
        "Hit its limit of 1 minute",
        STUCK,
    )
    assert (client.jobs["late"]["conclusion"], client.log("late")) == ("success", "made it\n")


@pytest.mark.slurm
async def test_silence_ends_a_job_while_the_daemon_is_down_but_not_a_step_that_waits_for_room(
    stack, cluster_folder
):
    stack.use(lab=target(cluster_folder))
    gate = f"until [ -e {cluster_folder}/go ]; do echo waiting; sleep 1; done\n"
    step = {
        "allocation": "a",
        "gpus-per-node": 1,
        "run": TICKS.format(""),
        "matrix": {"n": [1, 2]},
        **SILENCE,
    }
    jobs = {"hang": {"run": gate + RUN, "nodes": 2, **SILENCE}, "step": step}
    client = stack.submit(
        json.dumps({"jobs": jobs, "allocations": {"a": {"gpus-per-node": 1}}}), files=HANG_FILES
    )
    await stack.start()
    [submitted] = await until(
        lambda: [e for e in stack.events("job.submitted") if e["job"].startswith("hang")]
    )
    await stop(stack.daemon)
    (cluster_folder / "go").touch()
    await until(lambda: slurm_jobs(submitted["mark"]) == ["FAILED"])
    await stack.start()
    await client.ended()
    assert_silent(client.jobs["hang"])
    assert [client.jobs[f"step ({n})"]["conclusion"] for n in (1, 2)] == ["success"] * 2


@pytest.mark.slurm
async def test_a_suspension_is_no_silence_and_a_signal_to_the_whole_job_leaves_the_watchdog(slurm_here):
    script = "#!/bin/bash\ntrap '' USR1\nuntil [ -e go ]; do echo waiting; sleep 0.5; done\necho resumed; sleep 600"
    run = await slurm_here.start(script=script, silence_minutes=0.05)
    await slurm_here.until_logged(run, "waiting")
    slurm("scancel", "--full", "--signal=USR1", run.attempt.native_id)
    slurm("scontrol", "suspend", run.attempt.native_id)
    await slurm_here.run("sleep 8")  # another job has the node for longer than this one may be silent
    (run.folder / "work/go").touch()
    slurm("scontrol", "resume", run.attempt.native_id)
    await slurm_here.finish(run)
    assert run.outcome.exitcode == 124
    assert "resumed\n\nrunferry: stopping the job" in run.log


@pytest.mark.slurm
@pytest.mark.tools
@pytest.mark.registry
async def test_silence_ends_a_job_in_a_container(slurm_over_ssh, images, cluster_folder):
    image = f"{images.repository}:latest@{images.push_runnable('latest')}"
    login = await use_apptainer(slurm_over_ssh, images, cluster_folder)
    keys = {"image": image, "logins": (login,), "nodes": 2, "silence_minutes": 0.05}
    run = await slurm_over_ssh.run("echo started; kill -STOP $$", **keys)  # the image has no `sleep`
    assert (run.outcome.exitcode, b"started\n" in run.streams["rank 1"]) == (124, True)
    file = next(cluster_folder.rglob("*.sif"))
    own = await slurm_over_ssh.run(
        f"apptainer exec {quote(str(file))} sh -c 'kill -STOP $$'", silence_minutes=0.05
    )
    assert own.outcome.exitcode == 124


@pytest.mark.kubernetes
async def test_on_kubernetes(stack, k8s):
    """The lab's image has no Python, so the pods get this machine's."""
    folders = ("/usr", "/lib/x86_64-linux-gnu", "/lib64")
    stack.use(eks=k8s.settings(allow=[f"host-path:{folder}" for folder in folders]))
    python = {"mounts": [f"{folder}:{folder}:ro" for folder in folders], "env": {"PATH": "/bin:/usr/bin"}}
    alone = f"touch at.other\n{RUN}"  # pods share no files
    jobs = {
        "pods": {"run": alone, "nodes": 2, **python, **SILENCE},
        "tasks": {"run": RUN, "tasks-per-node": 2, **python, **SILENCE},
        "own-path": {"run": f"export PYTHONPATH=.\n{RUN}", "tasks-per-node": 2, **python, **SILENCE},
        "limit": {"run": alone, "nodes": 2, **python, **LIMIT},
        "one-pod-talks": {
            "run": ONE_TALKS.format(tell="echo | nc -l -p 7000", is_told="nc $RUNFERRY_HEAD 7000 </dev/null"),
            "nodes": 2,
            **SILENCE,
        },
        "writes-logs": {"run": TICKS.format(">>b.txt"), "logs": "*.txt", **SILENCE},
    }
    client = await run_jobs(stack, jobs, HANG_FILES)
    await stop(stack.daemon)
    for name in ("pods", "tasks", "own-path"):
        assert_silent(client.jobs[name])
    assert (client.jobs["limit"]["conclusion"], client.jobs["limit"]["error"]) == ("timed_out", STUCK)
    assert [client.jobs[name]["conclusion"] for name in ("one-pod-talks", "writes-logs")] == ["success"] * 2


@pytest.mark.workloads
@pytest.mark.parametrize("tool", ["eu-stack", "gdb", "py-spy"])
async def test_each_debugger_gives_a_stack_and_leaves_the_process_running(tool, tmp_path):
    (tmp_path / "bin").mkdir()
    for name in (tool, "grep", "sed", "tr", "cut", "ls", "uname", "timeout"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name, path=f"{os.defpath}:{folder_of('torch')}"))
    (tmp_path / "a.py").write_text("def solve():\n    print(flush=True); input()\nsolve()")
    (tmp_path / "a.c").write_text(
        '#include <stdio.h>\nvoid solve() { puts(""); fflush(0); getchar(); }\nint main() { solve(); }'
    )
    subprocess.run(["gcc", "-g", "a.c"], cwd=tmp_path, check=True)
    command, name = ([PYTHON, "a.py"], "python3") if tool == "py-spy" else (["./a.out"], "a.out")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, env={"rf_attempt": str(tmp_path)}, **pipes) as process:
        process.stdout.readline()
        script = f"{SCRIPTS['watchdog/stacks.sh']}\nrf_print_stacks {tmp_path}"
        log = subprocess.check_output(
            ["/bin/sh", "-c", script], env={"PATH": str(tmp_path / "bin")}, text=True
        )
        assert re.fullmatch(rf"{name} is in `solve` \(a\.(py|c):2\)", read_hang(log).summary), log
        process.communicate(b"\n")
    assert process.returncode == 0


def test_python_keeps_its_own_path_and_sitecustomize(tmp_path):
    for folder, text in {"ours": FILES["sitecustomize.py"], "site": "print('site')"}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "sitecustomize.py").write_text(text)

    def start(*folders):
        command = [sys.executable, "-c", "import sys, sitecustomize; print(sys.path, sitecustomize.__file__)"]
        env = {"PYTHONPATH": ":".join(str(tmp_path / folder) for folder in folders)}
        return subprocess.check_output(command, env=env, stderr=subprocess.STDOUT)

    assert start("ours", "site") == start("site")
