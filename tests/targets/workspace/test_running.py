"""What a job may rely on, as a local process and on Slurm alike."""

import subprocess

import pytest

from runferry.targets.interface import TOO_LATE, Accepted, Deferred, Refused

HOSTILE = "a'b\"c $(touch pwned) `touch pwned` \\ !x é\n#SBATCH --hold\nEOF"


async def test_writing_to_dev_stderr_does_not_empty_the_log(any_target):
    run = await any_target.run("echo one; echo two >/dev/stderr; echo three | tee /dev/stdout")
    assert run.log == "one\ntwo\nthree\nthree\n"


async def test_the_exit_code_is_the_true_one(any_target):
    cases = {"exit 3": 3, "exit 128": 128, "exit 255": 255, "kill -9 $$": 137, "false | true; true": 1}
    runs = await any_target.submit(*map(any_target.prepare, cases))
    await any_target.finish(*runs)
    assert [run.outcome.exitcode for run in runs] == list(cases.values())
    assert {(run.outcome.conclusion, run.outcome.cause) for run in runs} == {("failure", "job")}
    assert "SIGKILL" in runs[3].outcome.reason


async def test_tasks_get_distinct_ranks(any_target):
    script = "echo $RUNFERRY_NODES $RUNFERRY_NODE_RANK $RUNFERRY_RANK $RUNFERRY_LOCAL_RANK ${RUNFERRY_HEAD:?}"
    run = await any_target.run(script, nodes=2, tasks_per_node=2)
    assert {name: data.decode() for name, data in run.streams.items()} == {
        f"rank {rank}": f"2 {rank // 2} {rank} {rank % 2} 127.0.0.1\n" for rank in range(4)
    }


async def test_one_failing_task_fails_the_job_and_ends_the_others(any_target):
    run = await any_target.run('[ "$RUNFERRY_RANK" = 0 ] || exit 7; sleep 600', nodes=2)
    assert (run.outcome.conclusion, run.outcome.exitcode) == ("failure", 7)


async def test_values_stay_text(any_target):
    script = '#!/bin/sh\nprintf "%s|" "$VALUE" "$TOKEN" "$1"'
    run = await any_target.run(
        script=script, env={"VALUE": HOSTILE}, values={"TOKEN": HOSTILE}, args=[HOSTILE]
    )
    assert run.log == f"{HOSTILE}|" * 3
    assert not list(run.folder.rglob("pwned"))


async def test_a_job_gets_the_setup_and_none_of_the_daemons_environment(any_target, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "of-the-daemon")
    await any_target.restart(setup=("module() { echo loaded $2; }", "export -f module"))
    run = await any_target.run("module load cuda; env")
    assert run.log.startswith("loaded cuda\n")
    assert "of-the-daemon" not in run.log
    assert "SSH_CONNECTION" not in run.log


async def test_a_failing_setup_line_fails_the_job(any_target):
    await any_target.restart(setup=("no-such-module load",))
    run = await any_target.run("echo started")
    assert (run.outcome.conclusion, run.outcome.exitcode) == ("failure", 127)
    assert "started" not in run.log


@pytest.mark.parametrize("line", ["exit 0", "exec sh", "trap 'exit 0' EXIT"])
async def test_setup_cannot_turn_a_job_green(any_target, line):
    await any_target.restart(setup=(line,))
    run = await any_target.run("exit 3")
    assert (run.outcome.conclusion, run.outcome.exitcode) == ("failure", 1)
    assert "`setup`" in run.log


async def test_the_options_and_traps_of_setup_stay_its_own(any_target):
    await any_target.restart(setup=("trap 'echo tidied' EXIT", "IFS=,", "set -uCfxo pipefail"))
    run = await any_target.start(script="#!/bin/sh\n#SBATCH -o own.txt\necho ran\n")
    await any_target.follow(lambda: run.outcome, run)
    assert run.outcome.conclusion == "success"
    assert list(run.folder.glob("out/exited.*"))
    await any_target.finish(run)
    assert [line for line in run.log.splitlines() if not line.startswith("+")] == ["ran", "tidied"]


async def test_a_job_that_is_told_to_stop_behind_the_schedulers_back_is_not_green(any_target):
    """As when its node shuts down."""
    run = await any_target.run("trap 'exit 0' TERM; kill 0; sleep 600 & wait")
    assert (run.outcome.conclusion, run.outcome.cause) == ("failure", "job")


async def test_forgetting_secrets_follows_no_link(any_target):
    run = await any_target.run("true")
    outside = run.folder.parents[2] / "outside"
    (run.folder / "job").rename(outside)
    (outside / "private").mkdir()
    (run.folder / "job").symlink_to(outside)
    await any_target.target.release([run.handle])
    assert (outside / "private").exists()


async def test_a_script_runs_under_its_own_shebang_in_its_working_directory(any_target):
    script = '#!/usr/bin/awk -f\nBEGIN { getline line < "note"; print "awk", line }\n'
    run = await any_target.run(script=script, files={"sub/note": "here"}, working_directory="sub")
    assert run.log == "awk here\n"


async def test_jobs_of_one_request_share_a_folder(any_target):
    await any_target.run('echo kept >"$RUNFERRY_SHARED/note"')
    script = 'cat "$RUNFERRY_SHARED/note"'
    runs = await any_target.submit(any_target.prepare(script), any_target.prepare(script, request="other"))
    await any_target.finish(*runs)
    assert [run.outcome.conclusion for run in runs] == ["success", "failure"]


async def test_secrets_lie_only_in_a_private_file_until_released(any_target):
    run = await any_target.start('echo "${#TOKEN} letters"; sleep 600', values={"TOKEN": "s3cr3t-value"})
    await any_target.until_logged(run, "12 letters")
    holders = [path for path in run.folder.rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()]
    assert [path.stat().st_mode & 0o777 for path in holders] == [0o600]
    assert "s3cr3t-value" not in subprocess.check_output(["ps", "axww"], text=True, errors="replace")
    await any_target.cancel(run)
    await any_target.finish(run)
    await any_target.target.release([run.handle])
    assert not holders[0].exists()


async def test_a_secret_that_no_variable_can_hold_refuses_only_its_own_job(any_target):
    bad, good = await any_target.submit(
        any_target.prepare("true", values={"KEY": "a\0b"}), any_target.prepare("true")
    )
    assert bad.answer == Refused("The secret KEY holds a NUL character, which no variable can")
    assert (await any_target.finish(good)).outcome.conclusion == "success"


async def test_a_submit_whose_answer_was_lost_is_found(any_target):
    run = any_target.prepare('echo once >>"$RUNFERRY_SHARED/count"; cat "$RUNFERRY_SHARED/count"')
    [answer] = (await any_target.target.submit([run.launch])).values()
    await any_target.restart()
    [found] = (await any_target.target.find([run.handle])).values()
    assert isinstance(found, Accepted)
    assert found == answer
    assert (await any_target.finish(any_target.adopt(run, found))).log == "once\n"


async def test_a_submit_that_lands_after_it_was_given_up_runs_nothing(any_target):
    run = any_target.prepare('touch "$RUNFERRY_SHARED/ran"')
    assert isinstance((await any_target.target.find([run.handle]))[run.launch.mark], Deferred)
    await any_target.submit(run)
    if isinstance(run.answer, Accepted):
        await any_target.follow(lambda: run.outcome, run)
        assert run.outcome.conclusion == "failure"
    assert isinstance((await any_target.target.find([run.handle]))[run.launch.mark], Deferred)
    assert not list(any_target.scratch.joinpath(any_target.config.workspace).rglob("ran"))


async def test_a_workspace_that_cannot_be_written_defers_the_job(any_target):
    await any_target.restart(workspace="/dev/null/workspace")
    [run] = await any_target.submit(any_target.prepare("true"))
    assert isinstance(run.answer, Deferred)
    assert "/dev/null" in run.answer.reason


async def test_without_a_go_ahead_it_ends_having_run_nothing_and_can_no_longer_get_one(
    local_target, monkeypatch
):
    monkeypatch.setattr("runferry.targets.batch.scripts.GO_AHEAD_SECONDS", 0)
    run = await local_target.run("touch ran", other_targets=("eks",))
    assert run.outcome.conclusion == "failure" and not list(run.folder.glob("work/ran"))
    assert await local_target.target.go_ahead([run.handle]) == {run.launch.mark: TOO_LATE}
