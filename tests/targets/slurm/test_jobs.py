"""Jobs on the lab's Slurm."""

import os
import re
import shutil

import pytest

from runferry.targets.interface import Accepted, Refused
from tests.support.slurm import slurm, slurm_jobs
from tests.support.waiting import until, wait_out

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("patient_with_slurm")]


async def test_two_nodes_are_two_nodes_with_the_resources_asked_for(slurm_over_ssh):
    script = "echo $SLURMD_NODENAME $RUNFERRY_NODE_RANK $SLURM_GPUS_ON_NODE $SLURM_CPUS_PER_TASK"
    run = await slurm_over_ssh.run(script, nodes=2, gpus_per_node=1, cpus_per_node=3)
    first, second = (run.streams[f"rank {rank}"].decode().split() for rank in (0, 1))
    assert first[0] != second[0]
    assert (first[1:], second[1:]) == (["0", "1", "3"], ["1", "1", "3"])


async def test_a_refusal_carries_slurms_message_and_spares_the_rest_of_the_batch(slurm_over_ssh):
    keys = [{"slurm": {"partition": "nope"}}, {"gpus_per_node": 9}, {"slurm": {"no-such-flag": True}}, {}]
    *refused, good = await slurm_over_ssh.submit(
        *(slurm_over_ssh.prepare("true", values={"TOKEN": "x"}, **each) for each in keys)
    )
    messages = ["invalid partition specified: nope", "configuration is not available", "--no-such-flag"]
    for run, message in zip(refused, messages, strict=True):
        assert isinstance(run.answer, Refused)
        assert message in run.answer.reason
        assert not os.path.lexists(slurm_over_ssh.target.layout.private(run.launch.mark))
    assert (await slurm_over_ssh.finish(good)).outcome.conclusion == "success"


async def test_a_pending_job_says_why_and_has_no_exit_code_when_cancelled(slurm_here):
    cases = {
        "held by": {"slurm": {"hold": True}},
        "BeginTime": {"slurm": {"begin": "now+1hour"}},
    }
    runs = await slurm_here.submit(*(slurm_here.prepare("true", **keys) for keys in cases.values()))
    await slurm_here.follow(
        lambda: all(w in r.seen.waiting_for for w, r in zip(cases, runs, strict=True)), *runs
    )
    assert {run.seen.phase for run in runs} == {"queued"}
    await slurm_here.cancel(*runs)
    assert slurm_here.wakes
    await slurm_here.finish(*runs)
    assert {(run.outcome.conclusion, run.attempt.started_at) for run in runs} == {("cancelled", None)}
    assert [run.outcome.exitcode for run in runs] == [None, None]


async def test_a_dependency_that_can_never_be_satisfied_fails_the_job_at_once(slurm_here):
    failed = await slurm_here.start("false")
    run = await slurm_here.start("true", slurm={"dependency": f"afterok:{failed.attempt.native_id}"})
    await slurm_here.follow(lambda: run.seen.outcome, run)
    assert (run.seen.phase, run.seen.outcome.conclusion, run.seen.outcome.cause) == (
        "queued",
        "failure",
        "job",
    )
    assert "DependencyNeverSatisfied" in run.seen.outcome.reason


async def test_slurms_commands_get_what_they_need_and_the_job_gets_none_of_it(slurm_here, shims, monkeypatch):
    for name in ("KRB5CCNAME", "SITE_TOKEN", "SLURM_SITE_KEY", "NOT_NAMED", "LD_LIBRARY_PATH"):
        monkeypatch.setenv(name, "of-the-daemon")
    shims.put("site-helper", "true")
    needs = '[ "$KRB5CCNAME" -a "$SITE_TOKEN" -a "$SLURM_SITE_KEY" -a -z "$NOT_NAMED" ] && site-helper'
    for command in ("sbatch", "squeue"):
        shims.put(command, f'{needs} && exec "$REAL" "$@"')
    await slurm_here.restart(command_env=("SITE_TOKEN", "SLURM_SITE_KEY"))
    run = await slurm_here.run(r"env; tr '\0' '\n' </proc/$SLURM_TASK_PID/environ")
    assert run.outcome.conclusion == "success"
    assert "of-the-daemon" not in run.log
    assert not re.search(f"^PATH=.*{shims.folder}", run.log, re.MULTILINE)


async def test_a_cancel_by_someone_else_says_by_whom(slurm_over_ssh):
    run = await slurm_over_ssh.start("echo up; sleep 600")
    await slurm_over_ssh.until_logged(run, "up")
    slurm("scancel", run.attempt.native_id)
    await slurm_over_ssh.finish(run)
    assert (run.outcome.conclusion, run.outcome.reason) == ("cancelled", "Cancelled in Slurm by root (uid 0)")


async def test_a_limit_of_less_than_a_minute_asks_for_a_cancel(slurm_here):
    run = await slurm_here.start("sleep 600", timeout_minutes=0.01)
    await slurm_here.follow(lambda: run.seen.outcome, run)
    assert (run.seen.phase, run.seen.outcome.conclusion) == ("running", "timed_out")


async def test_a_cancel_past_a_fractional_limit_is_a_timeout(slurm_here):
    run = await slurm_here.start("sleep 600", timeout_minutes=0.01)
    await slurm_here.follow(lambda: run.seen.outcome, run)
    slurm("scancel", run.attempt.native_id)
    await slurm_here.finish(run)
    assert (run.outcome.conclusion, run.outcome.reason) == ("timed_out", "Hit its limit of 0.01 minutes")


async def test_a_suspension_does_not_turn_a_cancel_into_a_timeout(slurm_here):
    run = await slurm_here.start("echo up; sleep 600", timeout_minutes=0.3)
    await slurm_here.until_logged(run, "up")
    slurm("scontrol", "suspend", run.attempt.native_id)
    await wait_out(19)
    slurm("scontrol", "resume", run.attempt.native_id)
    slurm("scancel", run.attempt.native_id)
    await slurm_here.finish(run)
    assert run.outcome.conclusion == "cancelled"


async def test_a_job_that_is_killed_outright_is_not_green(slurm_here):
    run = await slurm_here.run("kill -9 $SLURM_TASK_PID; sleep 600")
    assert (run.outcome.conclusion, run.outcome.cause, run.outcome.exitcode) == ("failure", "job", 137)


async def test_a_node_that_cannot_write_the_log_is_the_clusters_fault(slurm_here):
    run = await slurm_here.start("true", slurm={"hold": True})
    (run.folder / "out/main.log").mkdir()
    slurm("scontrol", "release", run.attempt.native_id)
    await slurm_here.finish(run)
    assert (run.outcome.conclusion, run.outcome.cause) == ("failure", "cluster")
    assert "workspace" in run.outcome.reason


async def test_a_suspended_job_is_not_finished(slurm_here):
    run = await slurm_here.start("echo up; sleep 600")
    await slurm_here.until_logged(run, "up")
    slurm("scontrol", "suspend", run.attempt.native_id)
    seen = await slurm_here.observe(run)
    assert (seen.phase, seen.state, seen.outcome) == ("running", "SUSPENDED", None)


async def test_a_run_jobs_requeue_is_followed_with_the_earlier_log_and_without_the_earlier_files(
    slurm_over_ssh,
):
    script = 'n=${SLURM_RESTART_COUNT:-0}; echo "run $n" | tee $n.xml live.txt; [ $n = 1 ] || sleep 600'
    run = await slurm_over_ssh.start(script, logs=["live.txt"])
    await slurm_over_ssh.follow(lambda: "run 0" in run.log and run.streams.get("live.txt"), run)
    slurm("scontrol", "requeue", run.attempt.native_id)
    await slurm_over_ssh.follow(lambda: "Requeued" in run.seen.waiting_for, run)
    await slurm_over_ssh.finish(run)
    assert run.outcome.conclusion == "success"
    assert [line for line in run.log.splitlines() if line.startswith("run ")] == ["run 0", "run 1"]
    assert run.streams["live.txt"] == b"run 0\nrun 1\n"
    assert (await slurm_over_ssh.collect(run, "*.xml"))[0] == {"1.xml": b"run 1\n"}


async def test_an_array_has_one_verdict_and_all_its_output(slurm_over_ssh):
    script = (
        "#!/bin/sh\n#SBATCH -a 1-3%2 -o out/%A_%a.out\ncat a; exit $(($SLURM_ARRAY_TASK_ID == $1 ? 4 : 0))"
    )
    script += "\n"
    prepared = [slurm_over_ssh.prepare(script=script, args=[bad], files={"a": "hi\n"}) for bad in ("0", "2")]
    good, bad = await slurm_over_ssh.submit(*prepared)
    await slurm_over_ssh.finish(good, bad)
    assert good.outcome.conclusion == "success"
    assert (bad.outcome.exitcode, bad.outcome.reason) == (4, "Array task 2: Exited with code 4")
    assert bad.streams == {f"task {index}": b"hi\n" for index in (1, 2, 3)}
    files, _ = await slurm_over_ssh.collect(good, "out/*")
    assert files == {f"out/{good.attempt.native_id}_{index}.out": b"hi\n" for index in (1, 2, 3)}


async def test_cancelling_an_array_ends_its_waiting_tasks_too(slurm_here):
    run = await slurm_here.start("echo up; sleep 600", slurm={"array": "0-5%1"})
    await slurm_here.until_logged(run, "up")
    await slurm_here.cancel(run)
    assert (await slurm_here.finish(run)).outcome.conclusion == "cancelled"
    assert set(slurm_jobs(run.launch.mark)) == {"CANCELLED"}


async def test_a_heterogeneous_job_has_one_verdict(slurm_over_ssh):
    script = (
        "#!/bin/bash\n#SBATCH -N 1\n#SBATCH hetjob\n#SBATCH -N 2\nsrun --het-group=1 echo part; exit $1\n"
    )
    good, bad = await slurm_over_ssh.submit(*(slurm_over_ssh.prepare(script=script, args=[n]) for n in "05"))
    await slurm_over_ssh.finish(good, bad)
    assert (good.outcome.conclusion, good.log) == ("success", "part\npart\n")
    assert (bad.outcome.conclusion, bad.outcome.exitcode) == ("failure", 5)
    assert len(slurm_jobs(good.launch.mark)) == 2


async def test_a_scripts_own_files_name_and_folder_are_as_under_sbatch(slurm_over_ssh):
    script = """#!/bin/bash
#SBATCH -J "my $(job)" --chdir=sub -i in.txt --export=NONE,EXTRA=1
#SBATCH --output=logs/%x-%j.out --error=logs/deep/%3n%%.err
cat; srun echo "$SLURM_JOB_NAME $EXTRA ${PWD#$SLURM_SUBMIT_DIR}"; echo err >&2
grep -c . "logs/$SLURM_JOB_NAME-$SLURM_JOB_ID.out"
"""
    run = await slurm_over_ssh.run(script=script, files={"sub/in.txt": "input\n"})
    files, _ = await slurm_over_ssh.collect(run, "**")
    assert files == {
        f"sub/logs/my $(job)-{run.attempt.native_id}.out": b"input\nmy $(job) 1 /sub\n2\n",
        "sub/logs/deep/000%.err": b"err\n",
    }
    assert sorted(run.log.splitlines()) == ["2", "err", "input", "my $(job) 1 /sub"]


async def test_rarer_spellings_mean_what_they_mean_to_sbatch(slurm_here):
    script = """#!/bin/sh\n#SBATCH -o none --export=ALL,LIST='"a,b"',X=1\necho "$LIST $X"; ls\n"""
    own, listed = await slurm_here.submit(
        slurm_here.prepare(script=script),
        slurm_here.prepare("echo $SLURMD_NODENAME", slurm={"nodelist": "n[1-2]"}),
    )
    assert isinstance(listed.answer, Accepted)
    await slurm_here.finish(own, listed)
    assert own.log == '"a,b" 1\n'
    assert listed.streams == {"rank 0": b"n1\n", "rank 1": b"n2\n"}


async def test_a_signal_for_the_batch_script_reaches_the_users_script(slurm_here):
    script = (
        "#!/bin/bash\n#SBATCH --signal=B:INT@60\ntrap 'echo saved; exit 0' INT\necho up; sleep 600 & wait\n"
    )
    run = await slurm_here.start(script=script)
    await slurm_here.until_logged(run, "up")
    slurm("scancel", "--batch", "--signal=INT", run.attempt.native_id)
    await slurm_here.finish(run)
    assert (run.outcome.conclusion, run.log) == ("success", "up\nsaved\n")


async def test_a_job_starts_from_the_login_environment(slurm_here, monkeypatch, tmp_path):
    (tmp_path / ".bash_profile").write_text("module() { echo loaded $2; }; export -f module\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"/of-the-daemon:{os.environ['PATH']}")
    monkeypatch.setenv("SBATCH_PARTITION", "of-the-daemon")
    run = await slurm_here.run("module load cuda; env", nodes=2)
    assert run.streams["rank 1"].startswith(b"loaded cuda\n")
    assert b"of-the-daemon" not in run.streams["rank 1"]


@pytest.mark.parametrize(
    ("profile", "conclusion"),
    [("exec sh", "failure"), ('[ "$PS1" ] || exit 0', "failure"), ("set -eu", "success")],
)
async def test_a_login_file_that_ends_the_shell_is_no_success(
    slurm_here, monkeypatch, tmp_path, profile, conclusion
):
    (tmp_path / ".bash_profile").write_text(f"{profile}\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    run = await slurm_here.run("echo ran", slurm={"output": "own.txt"})
    assert (run.outcome.conclusion, run.log == "ran\n") == (conclusion, conclusion == "success")


async def test_slurms_commands_are_found_after_a_setup_that_purges_them(slurm_here, tmp_path):
    (tmp_path / "bin").mkdir()
    for program in ("bash", "wc"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    await slurm_here.restart(setup=(f"PATH={tmp_path}/bin",))
    assert (await slurm_here.run("true", nodes=2)).outcome.conclusion == "success"


async def test_array_tasks_that_share_an_output_file_log_each_line_once(slurm_here):
    script = """#!/bin/bash
#SBATCH -a 0-1 -o all-%A.out --open-mode=append
meet() { touch $1.$SLURM_ARRAY_TASK_ID; until [ -e $1.0 -a -e $1.1 ]; do sleep 0.1; done; }
meet before; echo "from $SLURM_ARRAY_TASK_ID"; meet after
"""
    run = await slurm_here.run(script=script)
    assert run.streams == {"task 0": b"from 0\n", "task 1": b"from 1\n"}
    [content] = (await slurm_here.collect(run, "*.out"))[0].values()
    assert sorted(content.splitlines()) == [b"from 0", b"from 1"]


async def test_a_target_may_name_its_cluster(slurm_here, shims):
    for command in ("sbatch", "squeue", "sacct", "scancel"):
        shims.put(command, '[[ " $* " == *" --clusters=lab "* ]] && exec "$REAL" "$@"')
    await slurm_here.restart(defaults={"clusters": "lab"})
    ours, theirs = await slurm_here.submit(
        *(slurm_here.prepare(script="#!/bin/sh\n#SBATCH -M lab\nsleep 600\n") for _ in range(2))
    )
    await slurm_here.cancel(ours)
    slurm("scancel", theirs.attempt.native_id)
    await slurm_here.finish(ours, theirs)
    assert (ours.outcome.conclusion, theirs.outcome.reason) == (
        "cancelled",
        "Cancelled in Slurm by root (uid 0)",
    )


async def test_slurm_holds_no_secret_and_options_stay_text(slurm_here):
    comment = "$(touch pwned) --hold ' \""
    run = await slurm_here.start("echo up; sleep 600", values={"TOKEN": "s3cr3t"}, slurm={"comment": comment})
    await slurm_here.until_logged(run, "up")
    assert slurm("squeue", "-h", "-j", run.attempt.native_id, "-o", "%k") == comment
    state = slurm_here.scratch.joinpath(os.environ["SLURM_CONF"]).parents[1] / "state"
    stored = [path.read_bytes() for path in state.glob(f"hash.*/job.{run.attempt.native_id}/*")]
    assert len(stored) == 2  # the script, and the environment
    assert b"s3cr3t" not in b"".join(stored)


async def test_a_reused_id_is_neither_believed_nor_cancelled(slurm_here):
    live, ended = await slurm_here.submit(slurm_here.prepare("sleep 600"), slurm_here.prepare("true"))
    await slurm_here.finish(ended)
    ours = [slurm_here.prepare("true"), slurm_here.prepare("true")]
    for run, other in zip(ours, (live, ended), strict=True):
        run.attempt.native_id = other.attempt.native_id
    await slurm_here.cancel(*ours)
    await slurm_here.observe(*ours)
    assert [run.outcome for run in ours] == [None, None]
    slurm_here.skew = 100
    await slurm_here.observe(*ours)
    assert [run.outcome.cause for run in ours] == ["lost", "lost"]
    assert slurm_jobs(live.launch.mark) in (["RUNNING"], ["PENDING"])


async def test_a_job_that_renames_itself_is_still_followed(slurm_here):
    run = await slurm_here.start("scontrol update job=$SLURM_JOB_ID name=other; echo up; sleep 600")
    await slurm_here.until_logged(run, "up")
    await slurm_here.cancel(run)
    assert (await slurm_here.finish(run)).outcome.conclusion == "cancelled"


async def test_many_jobs_cost_the_scheduler_what_one_does(slurm_here, shims):
    runs = await slurm_here.submit(*(slurm_here.prepare("true", slurm={"hold": True}) for _ in range(20)))
    calls = shims.count("squeue", "sacct", "scancel", "scontrol")
    await slurm_here.observe(*runs)
    await slurm_here.read(*runs)
    assert calls() == ["squeue"]
    await slurm_here.cancel(*runs)
    await until(lambda: slurm_jobs(runs[-1].launch.mark) == ["CANCELLED"])
    await slurm_here.observe(*runs)
    assert calls() == ["squeue", "squeue", "scancel", "squeue"]
    assert all(run.outcome for run in runs)


async def test_a_job_from_another_workspace_is_no_leftover_but_one_whose_folder_is_gone_is(slurm_here):
    async def jobs():
        return [each.mark for each in await slurm_here.target.leftovers() if each.kind == "job"]

    [run] = await slurm_here.submit(slurm_here.prepare("true", slurm={"hold": True}))
    own = slurm_here.target.layout.workspace
    await slurm_here.restart(workspace=f"{own}-other")
    assert await jobs() == []

    await slurm_here.restart(workspace=own)
    shutil.rmtree(slurm_here.target.layout.attempt(run.attempt.mark))
    assert await jobs() == [run.attempt.mark]
