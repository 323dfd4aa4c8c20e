"""What happens when the lab's Slurm itself is stopped, reconfigured or loses a node."""

import contextlib
import os
import select
import signal
import subprocess

import pytest

from runferry.errors import UnavailableError
from runferry.targets.interface import Accepted, Deferred, Refused
from runferry.targets.slurm import commands
from runferry.targets.slurm.states import observer
from tests.support.lab import LAB, ROOT, lab_env
from tests.support.slurm import nodes_are_up, resume_node, slurm, slurm_jobs
from tests.support.waiting import until

pytestmark = [pytest.mark.slurm, pytest.mark.disruptive]

SLURM = LAB / "slurm"


def pid_of(daemon):
    return int((SLURM / f"run/{daemon}.pid").read_text())


@contextlib.contextmanager
def frozen(daemon):
    pid = pid_of(daemon)
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


async def restart_controller():
    pid = pid_of("slurmctld")
    ended = os.pidfd_open(pid)
    os.kill(pid, signal.SIGTERM)
    await until(lambda: select.select([ended], [], [], 0)[0])
    os.close(ended)
    subprocess.run(["bash", ROOT / "tests/lab/slurm-lab.sh", "start", SLURM, "slurmctld"], check=True)
    await until(nodes_are_up)


@contextlib.asynccontextmanager
async def configured(*lines, without=()):
    conf = SLURM / "etc/slurm.conf"
    original = conf.read_text()
    kept = [line for line in original.splitlines() if not line.startswith(without)]
    conf.write_text("\n".join([*kept, *lines, ""]))
    try:
        await restart_controller()
        yield
    finally:
        conf.write_text(original)
        await restart_controller()


async def test_an_sbatch_that_gave_up_on_a_frozen_controller_is_one_job(slurm_over_ssh):
    runs = [
        slurm_over_ssh.prepare('echo once >>"$RUNFERRY_SHARED/n"; cat "$RUNFERRY_SHARED/n"') for _ in range(2)
    ]
    with frozen("slurmctld"):
        first, second = await slurm_over_ssh.submit(*runs)
    assert (first.answer, type(second.answer)) == (None, Deferred)
    await until(lambda: slurm_jobs(first.launch.mark))
    [found] = (await slurm_over_ssh.target.find([first.handle])).values()
    assert isinstance(found, Accepted)
    assert (await slurm_over_ssh.finish(slurm_over_ssh.adopt(first, found))).log == "once\n"
    assert (slurm_jobs(first.launch.mark), slurm_jobs(second.launch.mark)) == (["COMPLETED"], [])


async def test_frozen_daemons_give_no_verdict_and_logs_still_flow(slurm_over_ssh, monkeypatch):
    run = await slurm_over_ssh.start("echo up; until [ -e go ]; do sleep 0.1; done; echo down")
    await slurm_over_ssh.until_logged(run, "up")
    with frozen("slurmctld"), monkeypatch.context() as patch:
        patch.setattr(commands, "COMMAND_SECONDS", 1)
        (run.folder / "work/go").touch()
        for call in (slurm_over_ssh.target.observe, slurm_over_ssh.target.find):
            with pytest.raises(UnavailableError):
                await call([run.handle])
        await until(lambda: list(run.folder.glob("out/exited.*")))
        await slurm_over_ssh.read(run)
        assert run.log == "up\ndown\n"
    with frozen("slurmdbd"):
        assert (await slurm_over_ssh.finish(run)).outcome.conclusion == "success"


async def test_a_failed_node_is_the_clusters_fault(slurm_here):
    run = await slurm_here.start("echo up; sleep 600", slurm={"nodelist": "n4", "no-requeue": True})
    await slurm_here.until_logged(run, "up")
    slurm("scontrol", "update", "nodename=n4", "state=down", "reason=test")
    try:
        await slurm_here.finish(run)
    finally:
        await resume_node("n4")
    assert (run.outcome.conclusion, run.outcome.cause, run.outcome.state) == (
        "failure",
        "cluster",
        "NODE_FAIL",
    )


async def test_preemption_is_followed_where_slurm_requeues_and_is_the_clusters_fault_where_not(slurm_here):
    script = '[ "$SLURM_RESTART_COUNT" ] || { echo up; sleep 600; }'
    requeued, ended = await slurm_here.submit(
        *(
            slurm_here.prepare(script, slurm={"nodelist": "n1", name: True})
            for name in ("requeue", "no-requeue")
        )
    )
    await slurm_here.follow(lambda: requeued.log and ended.log, requeued, ended)
    urgent = await slurm_here.start(
        "true", slurm={"nodelist": "n1", "partition": "urgent", "exclusive": True}
    )
    await slurm_here.finish(requeued, ended, urgent)
    assert (ended.outcome.cause, ended.outcome.state) == ("cluster", "PREEMPTED")
    assert requeued.outcome.conclusion == "success"
    assert requeued.log.startswith("up\n")


async def test_a_job_that_ends_in_its_grace_time_was_preempted_whatever_its_code(slurm_here):
    place = {"nodelist": "n1", "no-requeue": True}
    script = "#!/bin/sh\nsrun bash -c \"trap 'exit $1' TERM; echo up; sleep 600 & wait\"\n"
    runs = await slurm_here.submit(*(slurm_here.prepare(script=script, args=[n], slurm=place) for n in "01"))
    await slurm_here.follow(lambda: all(run.log for run in runs), *runs)
    slurm("scontrol", "update", "partition=batch", "GraceTime=300")
    try:
        urgent = await slurm_here.start("true", slurm=place | {"partition": "urgent", "exclusive": True})
        await slurm_here.finish(*runs, urgent)
    finally:
        slurm("scontrol", "update", "partition=batch", "GraceTime=0")
    assert [(run.outcome.conclusion, run.outcome.cause) for run in runs] == [("failure", "cluster")] * 2


async def test_slurms_own_time_limit_is_not_green_though_the_script_exits_0(slurm_here):
    run = await slurm_here.start("trap 'exit 0' TERM; echo up; sleep 600 & wait", timeout_minutes=30)
    await slurm_here.until_logged(run, "up")
    # Slurm refuses an end that has passed by the time it hears of it, and looks only twice a minute.
    slurm("scontrol", "update", f"job={run.attempt.native_id}", "EndTime=now+10")
    await slurm_here.finish(run)
    assert (run.outcome.conclusion, run.outcome.cause, run.outcome.state) == ("timed_out", "job", "TIMEOUT")


async def test_a_submit_limit_means_later_and_a_bad_account_means_no(slurm_over_ssh):
    user = lab_env("slurm")["LAB_USER"]
    slurm("sacctmgr", "-i", "add", "account", "limited")
    slurm("sacctmgr", "-i", "add", "user", user, "account=limited", "MaxSubmitJobs=1")
    try:
        async with configured("AccountingStorageEnforce=associations,limits"):
            options = [{"hold": True}, {}, {"account": "nope"}]
            first, second, third = await slurm_over_ssh.submit(
                *(slurm_over_ssh.prepare("true", slurm=each) for each in options)
            )
            await slurm_over_ssh.cancel(first)
            await slurm_over_ssh.finish(first)
            again = await slurm_over_ssh.run("true")
    finally:
        slurm("sacctmgr", "-i", "delete", "user", user)
        slurm("sacctmgr", "-i", "delete", "account", "limited")
    assert (type(second.answer), type(third.answer)) == (Deferred, Refused)
    assert "AssocMaxSubmitJobLimit" in second.answer.reason
    assert "Invalid account" in third.answer.reason
    assert again.outcome.conclusion == "success"


async def test_without_accounting_a_purged_job_is_judged_by_what_it_left(slurm_over_ssh):
    scripts = [
        "true",
        "exit 200",
        "trap 'exit 0' TERM; scancel $SLURM_JOB_ID; sleep 600 & wait",
        "kill -9 $SLURM_TASK_PID",
    ]
    async with configured("MinJobAge=2", without="AccountingStorage"):
        runs = await slurm_over_ssh.submit(*map(slurm_over_ssh.prepare, scripts))
        listed, purged = [await slurm_over_ssh.start("echo up; sleep 600") for _ in range(2)]
        await slurm_over_ssh.follow(lambda: listed.log and purged.log, listed, purged)
        await slurm_over_ssh.cancel(listed, purged)
        await slurm_over_ssh.follow(lambda: listed.is_read, listed, seconds=30)
        await until(lambda: not any(slurm_jobs(run.launch.mark) for run in (*runs, purged)), seconds=120)
        await slurm_over_ssh.observe(purged)  # its first poll since the cancel
        assert [run.outcome.conclusion for run in (listed, purged)] == ["cancelled"] * 2
        for slurm_over_ssh.skew in (0, observer.LOST_SECONDS + 1):
            await slurm_over_ssh.observe(*runs)
        found = {each.subject: each.status for each in await slurm_over_ssh.target.diagnose()}
    assert [(run.outcome.conclusion, run.outcome.cause, run.outcome.exitcode) for run in runs] == [
        ("success", None, 0),
        ("failure", "job", 200),
        ("failure", "lost", None),
        ("failure", "lost", None),
    ]
    assert found["accounting"] == "warning"


async def test_a_job_that_names_no_time_gets_what_its_partition_or_qos_allows(slurm_here):
    slurm("scontrol", "create", "PartitionName=short", "Nodes=ALL", "MaxTime=30")
    slurm("sacctmgr", "-i", "add", "qos", "brief", "MaxWall=20")
    slurm("scontrol", "create", "PartitionName=by-qos", "Nodes=ALL")
    try:
        await until(lambda: "brief" in slurm("scontrol", "show", "assoc_mgr", "flags=qos"))
        slurm("scontrol", "update", "PartitionName=by-qos", "QoS=brief")
        script = "#!/bin/sh\n#SBATCH -p {}\nsqueue -h -j $SLURM_JOB_ID -o %l\n"
        runs = await slurm_here.submit(
            *(slurm_here.prepare(script=script.format(name)) for name in ("short", "by-qos", "batch"))
        )
        await slurm_here.finish(*runs)
    finally:
        await until(lambda: not slurm("squeue", "-h", "-p", "short,by-qos"))
        for name in ("short", "by-qos"):
            slurm("scontrol", "delete", f"PartitionName={name}")
        slurm("sacctmgr", "-i", "delete", "qos", "brief")
    assert [run.log for run in runs] == ["30:00\n", "20:00\n", "6:00:00\n"]
    assert [run.attempt.memo["minutes"] for run in runs] == [30, 20, 360]


async def test_a_job_that_is_held_after_a_failed_prolog_is_the_clusters_fault(slurm_here):
    try:
        async with configured("Prolog=/bin/false"):
            slurm("scontrol", "reconfigure")  # for the nodes
            await until(lambda: "Prolog " in slurm("scontrol", "show", "config") and nodes_are_up())
            run = await slurm_here.start("true", slurm={"nodelist": "n4"})
            try:
                await slurm_here.follow(lambda: run.seen.outcome, run)
            finally:
                await slurm_here.cancel(run)
                await until(lambda: slurm_jobs(run.launch.mark) == ["CANCELLED"])
                slurm("scontrol", "update", "nodename=n4", "state=resume")
    finally:
        slurm("scontrol", "reconfigure")
        await until(nodes_are_up)
    assert (run.seen.outcome.conclusion, run.seen.outcome.cause) == ("failure", "cluster")
    assert "prolog" in run.seen.outcome.reason
