"""Jobs that a job submits, on the lab's Slurm."""

import pytest

from runferry.targets.interface import Failed
from runferry.targets.slurm.children import follower
from tests.support.lab import lab_env
from tests.support.slurm import slurm
from tests.support.waiting import until

pytestmark = pytest.mark.slurm

# A child waits for a file in the workspace, and then exits with its argument.
CHILD = '#!/bin/bash\ncd "$GITHUB_WORKSPACE"; until [ -e go ]; do sleep 0.1; done; cat kept && exit $1\n'
FILES = {"child.sh": CHILD, "kept": "kept"}
WAYS = {
    "path": "sbatch --chdir=/ --output=/dev/null",  # outside the workspace
    "full-path": "/usr/bin/sbatch",
}
PLACES = {"slurm": {}, "login-node": {"login_node": True}}


def states(run):
    return [child.state for child in run.attempt.children]


def state_of(job):
    return slurm("squeue", "-h", "-t", "all", "-j", job, "-o", "%T")


async def until_script_ended(driver, run):
    await driver.follow(lambda: run.attempt.script_end or run.outcome, run)
    await until(lambda: int(slurm("date", "+%s")) > run.attempt.script_end.at)


def submit_by_hand(folder):
    user = lab_env("slurm")["LAB_USER"]
    options = ["--parsable", "--hold", f"--uid={user}", f"--chdir={folder}", "--output=/dev/null"]
    return slurm("sbatch", *options, "--wrap=true")


@pytest.mark.parametrize("place", PLACES)
async def test_a_job_waits_for_its_children_and_theirs(slurm_over_ssh, place):
    script = f"""
        {WAYS["path"]} --gpus-per-node=2 --array=1-2 child.sh 0
        {WAYS["full-path"]} --job-name=middle --wrap '{WAYS["path"]} --job-name=deep child.sh 0'"""
    run = await slurm_over_ssh.start(script, files=FILES, **PLACES[place])
    await slurm_over_ssh.follow(lambda: states(run).count("RUNNING") == 3 and "COMPLETED" in states(run), run)
    await until_script_ended(slurm_over_ssh, run)
    await slurm_over_ssh.restart()
    seen = await slurm_over_ssh.observe(run)
    assert (seen.phase, seen.waiting_for) == ("running", "Waiting for 3 jobs that it submitted")
    (run.folder / "work/go").touch()
    await slurm_over_ssh.finish(run)
    assert run.outcome.conclusion == "success"
    listed = [(child.name, child.state, child.nodes, child.gpus) for child in run.attempt.children]
    assert sorted(listed) == [
        *[("child.sh", "COMPLETED", 1, 2)] * 2,
        ("deep", "COMPLETED", 1, 0),
        ("middle", "COMPLETED", 1, 0),
    ]


@pytest.mark.parametrize("way", WAYS)
async def test_a_child_that_fails_later_fails_the_job_and_ends_the_rest(slurm_here, way):
    script = f"{WAYS[way]} --job-name=train child.sh 3; {WAYS[way]} --hold child.sh 0"
    run = await slurm_here.start(script, files=FILES)
    await until_script_ended(slurm_here, run)
    (run.folder / "work/go").touch()
    await slurm_here.finish(run)
    name = f"'train' ({run.attempt.children[0].id})"
    assert run.outcome.reason == f"The job {name} that it submitted did not succeed: Exited with code 3"
    assert (run.outcome.conclusion, states(run)) == ("failure", ["FAILED", "CANCELLED"])


async def test_how_the_script_and_its_children_end_together(slurm_here):
    outlive = "until [ -e ../ended ]; do sleep 0.1; done; sleep 1"  # times are whole seconds
    scripts = {
        "sbatch --wait --wrap 'exit 1' || sbatch --wait --wrap true": ("success", ["FAILED", "COMPLETED"]),
        "scancel $(sbatch --parsable --hold --wrap true)": ("success", ["CANCELLED"]),
        "sbatch --hold --wrap true; exit 5": ("failure", ["CANCELLED"]),
        "srun false || true": ("success", ["FAILED"]),
        f"sbatch --wrap '{outlive}; exit 1'": ("failure", ["FAILED"]),
        f"sbatch -d afternotok:$(sbatch --parsable --wrap '{outlive}') --wrap true": (
            "failure",
            ["COMPLETED", "CANCELLED"],
        ),
    }
    runs = [await slurm_here.start(script, login_node=True) for script in scripts]
    await slurm_here.finish(*runs)
    assert [(run.outcome.conclusion, states(run)) for run in runs] == list(scripts.values())
    assert runs[2].outcome.exitcode == 5


async def test_a_child_that_the_last_command_submits_counts_however_soon_it_fails(slurm_here):
    async def ends_at_once():
        """A script that is held up after its last command looks like one that has waited for the child."""
        run = await slurm_here.run("sbatch --wrap 'exit 1'", login_node=True)
        return run.attempt.script_end.at - run.attempt.children[0].submitted_at <= 1 and run

    run = await until(ends_at_once)
    assert (run.outcome.conclusion, states(run)) == ("failure", ["FAILED"])


@pytest.mark.parametrize("place", PLACES)
async def test_a_cancel_the_time_limit_and_the_sweep_end_children_and_no_other_job(slurm_over_ssh, place):
    driver, script = slurm_over_ssh, f"{WAYS['path']} child.sh; {WAYS['full-path']} --hold child.sh"
    other = submit_by_hand("/tmp")
    busy, waiting, swept = [
        await driver.start(script + end, files=FILES, **PLACES[place]) for end in ("; sleep 600", "", "")
    ]
    runs = [busy, waiting, swept]
    await driver.follow(
        lambda: all(len(states(run)) == 2 for run in runs) and swept.attempt.script_end, *runs
    )
    await until_script_ended(driver, waiting)
    late = await driver.start("sbatch --hold --wrap true", timeout_minutes=0.1, **PLACES[place])
    await driver.restart()
    await driver.cancel(busy, waiting)
    left = [each for each in await driver.target.leftovers() if each.kind == "job"]
    await driver.target.remove([each for each in left if each.mark == swept.launch.mark])
    await until(lambda: {state_of(child.id) for child in swept.attempt.children} == {"CANCELLED"})
    await driver.finish(busy, waiting, late)
    assert [run.outcome.conclusion for run in (busy, waiting, late)] == [
        "cancelled",
        "cancelled",
        "timed_out",
    ]
    assert {state for run in (busy, waiting, late) for state in states(run)} == {"CANCELLED"}
    assert state_of(other) == "PENDING"
    slurm("scancel", other)


async def test_the_sweep_leaves_a_job_that_was_started_by_hand_in_a_kept_workspace(slurm_over_ssh):
    run = await slurm_over_ssh.run("true")
    await slurm_over_ssh.target.release([run.handle])
    released_at = (run.folder / "job/released").lstat().st_mtime
    await until(lambda: int(slurm("date", "+%s")) > released_at)
    by_hand = submit_by_hand(run.folder / "work")
    assert not [each for each in await slurm_over_ssh.target.leftovers() if each.kind == "job"]
    slurm("scancel", by_hand)


async def test_sbatch_keeps_the_childs_own_comment_arguments_and_input(slurm_here):
    own = '#!/bin/sh\n#SBATCH -J x --comment="from the script"\necho "$@" >said\n'
    script = """
        sbatch own.sh --comment=argument
        sbatch --comment 'from the command' --wrap true
        printf '#!/bin/sh\\n#SBATCH --comment=piped\\ntrue\\n' | sbatch
        ! sbatch --partition=none --wrap true
        sbatch --version"""
    run = await slurm_here.run(script, files={"own.sh": own}, login_node=True)
    assert run.outcome.conclusion == "success"
    comments = [
        slurm("squeue", "-h", "-t", "all", "-j", each.id, "-o", "%k") for each in run.attempt.children
    ]
    ours = f"; runferry parent={run.folder}"
    assert comments == [f"{own}{ours}" for own in ("from the script", "from the command", "piped")]
    assert (run.folder / "work/said").read_text() == "--comment=argument\n"


async def test_a_requeue_ends_the_children_of_the_earlier_run(slurm_here):
    run = await slurm_here.start("sbatch --hold --wrap true; sleep 600")
    await slurm_here.follow(lambda: states(run), run)
    slurm("scontrol", "requeuehold", run.attempt.native_id)
    await slurm_here.follow(lambda: states(run) == ["CANCELLED"], run)
    assert run.seen.phase == "queued"


async def test_a_job_in_a_shared_workspace_does_not_end_a_child_that_may_be_anothers(slurm_here):
    build = await slurm_here.run("true", files=FILES)
    shared = {"continues": "build", "workspace_at": f"{build.launch.mark}/work", "login_node": True}
    failing = await slurm_here.start("until [ -e id ]; do sleep 0.1; done; exit 1", **shared)
    passing = await slurm_here.start("/usr/bin/sbatch child.sh 0 && touch id", **shared)
    await slurm_here.follow(
        lambda: failing.attempt.script_end and passing.attempt.script_end, failing, passing
    )
    (build.folder / "work/go").touch()
    await slurm_here.finish(failing, passing)
    assert (failing.outcome.exitcode, passing.outcome.conclusion) == (1, "success")


async def test_an_sbatch_that_a_build_has_noted_serves_the_job_that_calls_it(slurm_here):
    build = await slurm_here.run("type -P sbatch >submit")
    test = await slurm_here.start(f'"$(cat "{build.folder}/work/submit")" child.sh 3', files=FILES)
    await until_script_ended(slurm_here, test)
    (test.folder / "work/go").touch()
    await slurm_here.finish(test)
    assert (test.outcome.conclusion, states(test)) == ("failure", ["FAILED"])


async def test_a_poll_costs_one_squeue(slurm_here, shims):
    runs = [await slurm_here.start(f"sbatch child.sh 0{end}", files=FILES) for end in ("", "; sleep 600")]
    await slurm_here.follow(lambda: runs[0].attempt.script_end and runs[1].attempt.children, *runs)
    calls = shims.count("squeue", "sacct", "scontrol")
    await slurm_here.observe(*runs)
    await slurm_here.observe(runs[0])
    assert calls() == ["squeue", "squeue"]


@pytest.mark.parametrize("way", WAYS)
async def test_a_child_that_came_and_went_while_the_daemon_was_down_still_counts(
    slurm_here, shims, monkeypatch, way
):
    run = await slurm_here.start(f"{WAYS[way]} --parsable child.sh 3 >id", files=FILES, login_node=True)
    await until(lambda: (run.folder / "ended").exists())
    await until(lambda: int(slurm("date", "+%s")) > (run.folder / "ended").stat().st_mtime + 1)
    (run.folder / "work/go").touch()
    child = (run.folder / "work/id").read_text().strip()
    await until(
        lambda: f"{child}|FAILED" in slurm("sacct", "-nXP", "--starttime=now-60", "-o", "jobid,state")
    )
    monkeypatch.setattr(follower, "LATE_SECONDS", 0)
    shims.put("squeue", '"$REAL" "$@" | head -n 1')
    if way == "path":  # only these are written down
        shims.put("sacct", "exit 1")
        assert isinstance(await slurm_here.observe(run), Failed)
        shims.put("sacct", "echo Slurm accounting storage is disabled >&2; exit 1")
        assert (await slurm_here.target.observe([run.handle]))[run.launch.mark].outcome.cause == "lost"
        shims.remove("sacct")
    await slurm_here.finish(run)
    assert (run.outcome.conclusion, run.outcome.exitcode, states(run)) == ("failure", 3, ["FAILED"])


async def test_waiting_for_a_child_is_no_silence(slurm_here):
    run = await slurm_here.run(
        "sbatch --wrap 'sleep 10; touch done'; until [ -e done ]; do sleep 0.1; done", silence_minutes=0.1
    )
    assert run.outcome.conclusion == "success"
