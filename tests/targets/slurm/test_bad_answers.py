"""Real jobs, seen through Slurm commands that fail, lie by omission or chatter."""

import pytest

from runferry.errors import UnavailableError
from runferry.targets.interface import Accepted, Deferred, Failed, Observation, Untraceable
from runferry.targets.slurm import commands
from runferry.targets.slurm.states import observer
from tests.support.slurm import slurm, slurm_jobs
from tests.support.waiting import until

pytestmark = pytest.mark.slurm

FORGETFUL = '"$REAL" "$@" | sed -n 1p'
BROKEN = {"fails": "echo 'error: down' >&2; exit 1", "hangs": "exec sleep 600", "prints nothing": "true"}


async def recorded(run, state, name=None):
    """Accounting may have a short job's end before it has its name."""
    command = ("sacct", "-XnP", "-j", run.attempt.native_id, "-o", "State,JobName")
    await until(lambda: slurm(*command) == f"{state}|{name or run.launch.mark}")


@pytest.mark.parametrize("fault", BROKEN)
async def test_without_an_answer_there_is_no_verdict(slurm_here, shims, monkeypatch, fault):
    run = await slurm_here.start("true")
    await recorded(run, "COMPLETED")
    shims.put("squeue", BROKEN[fault])
    with monkeypatch.context() as patch:
        patch.setattr(commands, "COMMAND_SECONDS", 1)
        with pytest.raises(UnavailableError):
            await slurm_here.observe(run)
    shims.put("squeue", FORGETFUL)
    shims.put("sacct", BROKEN[fault])
    with monkeypatch.context() as patch:
        patch.setattr(commands, "ACCOUNTING_SECONDS", 1)
        for slurm_here.skew in (0, 10_000):
            assert "accounting gives no answer" in (await slurm_here.observe(run)).waiting_for
            assert run.outcome is None
    shims.remove("sacct")
    assert (await slurm_here.observe(run)).outcome.conclusion == "success"


async def test_a_job_that_accounting_does_not_have_yet_is_not_finished(slurm_here, shims):
    run = await slurm_here.start("true")
    await recorded(run, "COMPLETED")
    shims.put("squeue", FORGETFUL)
    shims.put("sacct", FORGETFUL)
    assert (await slurm_here.observe(run)).outcome is None
    slurm_here.skew = observer.LOST_SECONDS + 1
    assert (await slurm_here.observe(run)).outcome.cause == "lost"  # its own word for success is not enough


async def test_a_job_that_accounting_has_as_running_for_ever_is_lost_in_the_end(slurm_here, shims):
    run = await slurm_here.start("sleep 600")
    await recorded(run, "RUNNING")
    shims.put("squeue", FORGETFUL)
    for slurm_here.skew in (0, observer.LOST_SECONDS + 1):
        assert (await slurm_here.observe(run)).outcome is None
    slurm_here.skew = observer.STALE_SECONDS + 1
    assert (await slurm_here.observe(run)).outcome.cause == "lost"


async def test_a_node_failure_that_slurm_has_requeued_since_is_not_a_verdict(slurm_here, shims):
    run = await slurm_here.start("true")
    await recorded(run, "COMPLETED")
    shims.put("squeue", FORGETFUL)
    shims.put("sacct", '"$REAL" "$@" | sed s/COMPLETED/NODE_FAIL/')
    (run.folder / "out/started.0.1").touch()
    assert (await slurm_here.observe(run)).outcome is None
    (run.folder / "out/started.0.1").unlink()
    assert (await slurm_here.observe(run)).outcome.cause == "cluster"


async def test_a_job_that_was_cancelled_just_after_a_requeue_has_ended(slurm_here, shims):
    run = await slurm_here.start("true")
    await recorded(run, "COMPLETED")
    shims.put("squeue", FORGETFUL)
    shims.put("sacct", '"$REAL" "$@" | sed s/COMPLETED/REQUEUED/')
    assert (await slurm_here.observe(run)).outcome is None
    run.stopping = True
    assert (await slurm_here.observe(run)).outcome.conclusion == "cancelled"


async def test_exit_codes_are_true_when_they_come_from_accounting(slurm_here, shims):
    runs = await slurm_here.submit(*(slurm_here.prepare(f"exit {code}") for code in (128, 137, 255)))
    for run in runs:
        await recorded(run, "FAILED")
    shims.put("squeue", FORGETFUL)
    await slurm_here.observe(*runs)
    assert [(run.outcome.conclusion, run.outcome.exitcode) for run in runs] == [
        ("failure", n) for n in (128, 137, 255)
    ]


async def test_an_array_task_that_squeue_forgot_still_counts(slurm_here, shims):
    shims.put("squeue", '"$REAL" "$@" | grep -v "^[0-9]*_0|"')
    run = await slurm_here.run("exit $((1 - SLURM_ARRAY_TASK_ID))", slurm={"array": "0-1"})
    assert run.outcome.reason == "Array task 0: Exited with code 1"


async def test_a_job_that_the_site_renamed_is_found_in_accounting(slurm_here, shims):
    shims.put("sbatch", 'exec "$REAL" "${@/#--job-name=*/--job-name=site|name}"')
    shims.put("squeue", FORGETFUL)
    run = await slurm_here.start("true")
    await recorded(run, "COMPLETED", "site|name")
    await slurm_here.observe(run)
    assert run.outcome.conclusion == "success"


async def test_chatter_around_slurms_answers_is_passed_over(slurm_here, shims):
    for command in ("squeue", "sacct"):
        shims.put(command, 'echo "12 days left"; echo "lua: hi" >&2; "$REAL" "$@"')
    shims.put("sbatch", 'echo "sbatch: lua: quota"; echo 12; "$REAL" --clusters=lab "$@"; echo "bye 3" >&2')
    assert (await slurm_here.run("true")).outcome.conclusion == "success"


async def test_a_timeout_of_an_sbatch_that_went_through_is_adopted(slurm_here, shims):
    shims.put(
        "sbatch", '"$REAL" "$@" >/dev/null; echo "sbatch: error: Socket timed out on send/recv" >&2; exit 1'
    )
    [run] = await slurm_here.submit(slurm_here.prepare("true"))
    assert run.answer is None
    await until(lambda: slurm_jobs(run.launch.mark) == ["COMPLETED"])
    shims.put("squeue", FORGETFUL)
    [found] = (await slurm_here.target.find([run.handle])).values()
    assert isinstance(found, Accepted)
    assert (await slurm_here.finish(slurm_here.adopt(run, found))).outcome.conclusion == "success"


async def test_a_job_that_is_queued_after_all_despite_a_refusal_runs_nothing(slurm_here, shims):
    shims.put(
        "sbatch", '"$REAL" --hold "$@" >"$HERE/id"; echo "sbatch: error: Unable to contact slurm" >&2; exit 1'
    )
    [run] = await slurm_here.submit(slurm_here.prepare('touch "$RUNFERRY_SHARED/ran"'))
    assert isinstance(run.answer, Deferred)
    slurm("scontrol", "release", (shims.folder / "id").read_text().strip())
    await until(lambda: slurm_jobs(run.launch.mark) == ["FAILED"])
    assert not list(shims.folder.joinpath(slurm_here.config.workspace).rglob("ran"))


async def test_an_old_submit_of_which_no_trace_is_left_is_not_made_again(slurm_here):
    run = slurm_here.prepare("true")
    slurm_here.skew = 30 * 24 * 3600
    assert isinstance((await slurm_here.target.find([run.handle]))[run.launch.mark], Untraceable)


async def test_a_refusal_that_will_pass_makes_the_job_wait(slurm_here, shims):
    for words in ("Rate limit exceeded", "System submissions disabled"):
        shims.put("sbatch", f'echo "sbatch: error: Batch job submission failed: {words}" >&2; exit 1')
        [run] = await slurm_here.submit(slurm_here.prepare("true"))
        assert isinstance(run.answer, Deferred)
        assert words in run.answer.reason


async def test_what_slurm_says_of_one_job_costs_only_that_job(slurm_here, shims):
    held = (slurm_here.prepare("true", slurm={"hold": True}) for _ in range(3))
    garbled, odd, good = await slurm_here.submit(*held)
    shims.put("squeue", f'"$REAL" "$@" | sed "/{garbled.launch.mark}/s/PENDING|/PENDING|a new shape/"')
    odd.attempt.memo = {"parts": "many"}
    slurm("scancel", odd.attempt.native_id)
    seen = await slurm_here.target.observe([garbled.handle, odd.handle, good.handle])
    assert [type(seen[run.launch.mark]) for run in (garbled, odd, good)] == [Failed, Failed, Observation]
    assert "cannot read" in seen[garbled.launch.mark].reason

    denied = f"scancel: error: Kill job error on job id {garbled.attempt.native_id}: Access/permission denied"
    shims.put("scancel", f'"$REAL" {good.attempt.native_id}; echo "{denied}" >&2; exit 210')
    failed = await slurm_here.target.cancel([garbled.handle, good.handle])
    assert failed == {garbled.launch.mark: Failed("scancel failed: Access/permission denied")}


async def test_without_accounting_a_cancelled_job_that_slurm_forgot_ends_at_once(slurm_here, shims):
    runs = await slurm_here.submit(
        slurm_here.prepare("echo up; sleep 600"), slurm_here.prepare("true", slurm={"hold": True})
    )
    await slurm_here.until_logged(runs[0], "up")
    await slurm_here.cancel(*runs)
    await until(lambda: all(slurm_jobs(run.launch.mark) == ["CANCELLED"] for run in runs))
    shims.put("squeue", FORGETFUL)
    shims.put("sacct", "echo 'Slurm accounting storage is disabled' >&2; exit 1")
    await slurm_here.observe(*runs)
    assert [(run.outcome.conclusion, run.outcome.exitcode) for run in runs] == [("cancelled", None)] * 2
