"""Shared allocations and their steps, on the lab's Slurm."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from runferry.model.data.plan import Allocation, AllocationBody
from runferry.model.data.state import Within
from runferry.targets.slurm import srun
from tests.support.lab import lab_env
from tests.support.slurm import resume_node, slurm
from tests.support.waiting import until, wait_out

pytestmark = pytest.mark.slurm

FOREVER = "echo up; exec sleep 600"
ON_ONE_NODE = """[[ $* == *task.sh ]] && "$REAL" "${@:1:$#-2}" sh -c "[ \\$SLURM_NODEID = 1 ] || bash '${*: -1}'"
exit 233"""


async def allocate(driver, **keys):
    return await driver.start("", body=AllocationBody(), **{"gpus_per_node": 1, "cpus_per_node": 4} | keys)


async def steps(driver, allocation, *jobs):
    """Each job is its commands, or its keys."""
    within = Within(mark=allocation.attempt.mark, native_id=allocation.attempt.native_id)
    shared = Allocation(name="gpu", gpus_per_node=allocation.launch.spec.gpus_per_node)
    runs = []
    for job in jobs:
        keys = {"gpus_per_node": 1} | (job if isinstance(job, dict) else {"run": job})
        run = driver.prepare(allocation=shared, **keys)
        run.launch, run.attempt.within = replace(run.launch, within=within), within
        runs.append(run)
    return await driver.submit(*runs)


async def test_steps_are_packed_and_each_has_gpus_of_its_own(slurm_over_ssh, cluster_folder):
    """Each takes a lock on its GPU, and the first four wait for one another, so they must run at once."""
    driver = slurm_over_ssh
    allocation = await allocate(driver, nodes=2, gpus_per_node=2)
    one = f"""cd {cluster_folder}; gpu=$SLURMD_NODENAME-$CUDA_VISIBLE_DEVICES
        mkdir lock-$gpu; touch seen-$gpu
        until [ $(ls -d seen-* | wc -l) = 4 ]; do sleep 0.1; done
        echo $gpu $SLURM_JOB_ID $SLURM_CPUS_PER_TASK; rmdir lock-$gpu"""
    runs = await steps(driver, allocation, *[one] * 6)
    await driver.finish(*runs)
    assert [run.outcome.conclusion for run in runs] == ["success"] * 6, [run.log for run in runs]
    assert {tuple(run.log.split()[1:]) for run in runs} == {(allocation.attempt.native_id, "2")}

    rank = "echo $RUNFERRY_RANK/$RUNFERRY_NODES $RUNFERRY_HEAD $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES"
    wide, plain = await steps(
        driver,
        allocation,
        {"run": rank, "nodes": 2, "gpus_per_node": 2},
        {
            "run": 'echo "[$CUDA_VISIBLE_DEVICES]" $(cat given)',
            "gpus_per_node": 0,
            "files": {"given": "text"},
        },
    )
    await driver.finish(wide, plain)
    ranks = [wide.streams[f"rank {n}"].decode().split() for n in (0, 1)]
    assert [words[:2] for words in ranks] == [["0/2", "127.0.0.1"], ["1/2", "127.0.0.1"]]
    # Which GPUs the allocation got depends on the other tests' jobs.
    gpus = sorted(f"{node}-{gpu}" for *_, node, visible in ranks for gpu in visible.split(","))
    assert gpus == sorted({run.log.split()[0] for run in runs})
    assert plain.log == "[] text\n"


async def test_a_step_fails_times_out_or_is_cancelled_alone(slurm_here, cluster_folder):
    driver = slurm_here
    allocation = await allocate(driver, gpus_per_node=2)
    cancelled, neighbour = await steps(
        driver,
        allocation,
        "trap 'echo tidied; exit 0' TERM; echo up; sleep 600 & wait",
        f"echo up; until [ -e {cluster_folder}/go ]; do sleep 0.1; done",
    )
    await driver.until_logged(cancelled, "up")
    await driver.until_logged(neighbour, "up")
    waiting, failing, slow = await steps(
        driver, allocation, "echo ran", "exit 3", {"run": FOREVER, "timeout_minutes": 0.01}
    )
    await until((waiting.folder / "job/ready").exists)
    assert (await driver.observe(waiting)).waiting_for == "Allocation gpu: Waiting for room in it"
    await driver.cancel(waiting)
    await driver.finish(waiting)
    await driver.cancel(cancelled)
    await driver.finish(cancelled, failing)
    await driver.finish(slow)
    (cluster_folder / "go").touch()
    await driver.finish(neighbour)

    assert (waiting.outcome.conclusion, waiting.attempt.started_at) == ("cancelled", None)
    assert "ran" not in waiting.log.split()
    assert cancelled.outcome.conclusion == "cancelled" and "tidied" in cancelled.log
    assert (failing.outcome.cause, failing.outcome.exitcode) == ("job", 3)
    assert slow.outcome.conclusion == "timed_out"
    assert neighbour.outcome.conclusion == "success"


async def test_a_small_step_passes_many_that_wait_for_gpus(slurm_here):
    allocation = await allocate(slurm_here)
    hungry = {"run": FOREVER, "cpus_per_node": 1}
    *waiting, small = await steps(slurm_here, allocation, *[hungry] * 18, {"run": "true", "gpus_per_node": 0})
    assert (await slurm_here.finish(small)).outcome.conclusion == "success"
    assert sum((run.folder / "claim").is_symlink() for run in waiting) < 18


async def test_a_step_sees_its_own_share_and_its_srun_stays_within_it(slurm_here):
    driver = slurm_here
    allocation = await allocate(driver, nodes=3, gpus_per_node=2, cpus_per_node=8)
    where = "echo $SLURMD_NODENAME:$CUDA_VISIBLE_DEVICES"
    [neighbour] = await steps(driver, allocation, {"run": f"{where}; {FOREVER}", "nodes": 3})
    await driver.follow(lambda: b"".join(neighbour.streams.values()).count(b"up") == 3, neighbour)
    script = f"""echo $SLURM_JOB_NUM_NODES $SLURM_GPUS_PER_NODE $(scontrol show hostnames)
        srun bash -c '{where}' | sort; srun -N1 -n1 echo one"""
    once = {"launch": "once", "tasks_per_node": 2}
    one, two, greedy, ranks, by_path, left = await steps(
        driver,
        allocation,
        {"run": script, **once},
        {"run": script, "nodes": 2, **once},
        "srun --gres=gpu:1 true",
        {"run": "srun true", "tasks_per_node": 2},
        {
            "run": f"$(type -Pa srun | tail -n 1) -w $SLURMD_NODENAME bash -c '{where}'",
            "gpus_per_node": 0,
        },
        "srun echo alone; srun sh -c 'echo $$ >pid; exec sleep 600' & until [ -s pid ]; do sleep 0.1; done",
    )
    await driver.finish(one, two, greedy, ranks, by_path, left)

    taken = {text.decode().split()[0] for text in neighbour.streams.values() if b"up" in text}
    for run, count in ((one, 1), (two, 2)):
        assert run.outcome.conclusion == "success", run.log
        own, *places, last = run.log.splitlines()
        nodes, gpus, *names = own.split()
        assert (int(nodes), len(names), gpus, last) == (count, count, "1", "one")
        assert [place.split(":")[0] for place in places] == sorted(names * 2)
        assert len(set(places)) == count and not taken & set(places) and "," not in "".join(places)
    assert greedy.outcome.cause == "job" and "its srun cannot ask for GPUs" in greedy.log
    assert ranks.outcome.cause == "job" and b"Add `launch: once`" in b"".join(ranks.streams.values())
    assert (by_path.outcome.conclusion, left.outcome.conclusion) == ("success", "success"), by_path.log
    assert left.log.split().count("alone") == 1
    assert by_path.log.endswith(":\n")
    await until(lambda: not Path("/proc", (left.folder / "work/pid").read_text().strip()).exists())


@pytest.mark.parametrize(
    "call",
    ["srun --job-name=server", "$(type -Pa srun | tail -n 1) -w $SLURMD_NODENAME"],
    ids=["name", "path"],
)
async def test_no_task_of_a_steps_own_srun_outlives_it(slurm_here, call):
    script = f"{call} sh -c 'echo $$ >pid; exec sleep 600' & until [ -s pid ]; do sleep 0.1; done"
    allocation = await allocate(slurm_here, nodes=2)
    run = await slurm_here.finish(*await steps(slurm_here, allocation, {"run": script, "gpus_per_node": 0}))
    assert run.outcome.conclusion == "success", run.log
    await until(
        lambda: not Path("/proc", (run.folder / "work/pid").read_text().strip()).exists(), "its end", 15
    )


@pytest.mark.parametrize(
    ("late", "keys"),
    [(0, {"tasks_per_node": 2}), (1, {"nodes": 2, "launch": "once"})],
    ids=["the node's first task", "the task that holds a node"],
)
async def test_a_step_that_fails_before_all_its_tasks_are_up(slurm_here, cluster_folder, late, keys):
    (cluster_folder / "late.sh").write_text(f"[[ $0:$SLURM_PROCID != */task.sh:{late} ]] || sleep 600\n")
    await slurm_here.restart(setup=(f"export BASH_ENV={cluster_folder}/late.sh",))
    nodes = keys.get("nodes", 1)
    allocation = await allocate(slurm_here, nodes=nodes)
    run = await slurm_here.finish(*await steps(slurm_here, allocation, {"run": "exit 3", **keys}))
    assert (run.outcome.exitcode, bool(run.seen.started_at), len(run.seen.nodes)) == (3, True, nodes), run.log


async def test_an_srun_that_a_build_has_noted_serves_the_step_that_calls_it(slurm_here):
    allocation = await allocate(slurm_here)
    [build] = await steps(slurm_here, allocation, {"run": "type -P srun >mpiexec", "gpus_per_node": 0})
    await slurm_here.finish(build)
    script = f'"$(cat "{build.folder}/work/mpiexec")" printenv CUDA_VISIBLE_DEVICES'
    [test] = await steps(slurm_here, allocation, script)
    await slurm_here.finish(test)
    assert (test.outcome.conclusion, test.log.strip().isdigit()) == ("success", True), test.log


@pytest.mark.workloads
async def test_mpich_runs_in_a_step(slurm_here):
    allocation = await allocate(slurm_here, gpus_per_node=2)
    job = {
        "run": f"{lab_env('workloads')['MPICH_BIN']}/mpiexec -n 2 sh -c 'echo rank $PMI_RANK'",
        "cpus_per_node": 2,
    }
    run = await slurm_here.finish(*await steps(slurm_here, allocation, job))
    assert sorted(run.log.splitlines()) == ["rank 0", "rank 1"]


async def test_a_sites_srun_prolog_is_not_replaced(slurm_here, cluster_folder):
    (cluster_folder / "prolog").write_text(f"#!/bin/sh\ntouch {cluster_folder}/ran\n")
    (cluster_folder / "prolog").chmod(0o755)
    conf = cluster_folder / "slurm.conf"
    conf.write_text(f"Include {os.environ['SLURM_CONF']}\nSrunProlog={cluster_folder}/prolog\n")
    await slurm_here.restart(setup=(f"export SLURM_CONF={conf}",))
    run = await slurm_here.finish(*await steps(slurm_here, await allocate(slurm_here), "true"))
    assert run.outcome.conclusion == "success" and (cluster_folder / "ran").exists(), run.log


@pytest.mark.parametrize(
    ("srun_text", "cause", "runs"),
    [
        ('mkdir "$HERE/once" && exit 233; exec "$REAL" "$@"', None, 1),
        ("exit 1", "cluster", 0),
        ('[[ $* == *task.sh ]] && exit 1; exec "$REAL" "$@"', "job", 0),  # as with an option that it refuses
        (
            ON_ONE_NODE,
            "cluster",
            1,
        ),
    ],
    ids=["once", "always", "only for this job", "on one node"],
)
async def test_srun_cannot_launch(slurm_here, shims, monkeypatch, srun_text, cause, runs):
    """An ordinary job and a step, each with a stand-in for srun of its own."""
    monkeypatch.setattr(srun, "LAUNCH_PATIENCE_SECONDS", 1)
    shims.put("own-srun", f"REAL=/usr/bin/srun HERE=$PWD\n{srun_text}")
    await slurm_here.restart(
        setup=(f'mkdir bin; cp {shims.folder}/own-srun bin/srun; PATH="$PWD/bin:$PATH"',)
    )
    job = {"run": "[ $RUNFERRY_RANK != 0 ] || echo x >>runs", "nodes": 2, "gpus_per_node": 0}
    [step] = await steps(slurm_here, await allocate(slurm_here, nodes=2), job)
    plain = await slurm_here.start(**job)
    await slurm_here.finish(plain, step)
    for run in (plain, step):
        ran = (run.folder / "work/runs").read_text().count("x") if (run.folder / "work/runs").exists() else 0
        assert (run.outcome.cause, ran) == (cause, runs), run.log


async def end_early(driver, end, **keys):
    """Returns the outcome of a step that was running, and that would exit with 0 when told to stop."""
    allocation = await allocate(driver, **keys)
    [running] = await steps(driver, allocation, "trap 'exit 0' TERM; echo up; sleep 600 & wait")
    await driver.until_logged(running, "up")
    [waiting] = await steps(driver, allocation, FOREVER)
    end(allocation.attempt.native_id)
    await driver.finish(running, waiting)
    assert (waiting.outcome, waiting.attempt.started_at) == (running.outcome, None)
    return running.outcome


async def test_someones_scancel_cancels_its_steps(slurm_here, patient_with_slurm):
    outcome = await end_early(slurm_here, lambda job: slurm("scancel", job))
    assert outcome.conclusion == "cancelled" and "Cancelled in Slurm by root" in outcome.reason


@pytest.mark.slow
async def test_its_time_limit_times_its_steps_out(slurm_here):
    """Slurm refuses an end that has passed by the time it hears of it, and looks at limits every 30 s."""
    outcome = await end_early(
        slurm_here, lambda job: slurm("scontrol", "update", f"job={job}", "EndTime=now+10")
    )
    assert (outcome.conclusion, outcome.state) == ("timed_out", "TIMEOUT")


@pytest.mark.slow
async def test_a_step_that_comes_after_its_time_limit_is_timed_out(slurm_here):
    """Slurm refuses new steps from the limit on, though it shows the job as running until it next looks."""
    driver = slurm_here
    allocation = await allocate(driver, gpus_per_node=2)
    [running] = await steps(driver, allocation, FOREVER)
    await driver.until_logged(running, "up")
    slurm("scontrol", "update", f"job={allocation.attempt.native_id}", "EndTime=now+6")
    await wait_out(7)

    [late] = await steps(driver, allocation, "echo ran")
    await driver.finish(late)

    assert (late.outcome.conclusion, late.attempt.started_at) == ("timed_out", None), late.log
    assert late.outcome.reason.startswith("Its allocation gpu ended: Hit its")


@pytest.mark.disruptive
async def test_a_lost_node_is_the_clusters_fault(slurm_here):
    def lose_node(_):
        slurm("scontrol", "update", "nodename=n4", "state=down", "reason=test")

    try:
        outcome = await end_early(slurm_here, lose_node, slurm={"nodelist": "n4"})
    finally:
        await resume_node("n4")
    assert (outcome.cause, outcome.state) == ("cluster", "NODE_FAIL")


async def test_without_a_daemon_it_ends_when_idle_and_results_stand(slurm_here, monkeypatch):
    driver = slurm_here
    monkeypatch.setattr(srun, "IDLE_SECONDS", 2)
    allocation = await allocate(driver, slurm={"hold": True})
    busy, withdrawn = await steps(driver, allocation, "sleep 3; echo done", "echo ran")
    await driver.cancel(withdrawn)
    await driver.finish(withdrawn)
    slurm("scontrol", "release", allocation.attempt.native_id)
    await driver.finish(allocation)
    [late] = await steps(driver, allocation, "echo ran")
    await driver.restart()
    await driver.finish(busy, late)

    assert allocation.outcome.conclusion == "success" and "no step came" in allocation.log
    assert (busy.outcome.conclusion, busy.log) == ("success", "done\n")
    assert (withdrawn.outcome.conclusion, late.outcome.cause) == ("cancelled", "cluster")
    assert not (withdrawn.folder / "work").exists()


async def test_a_suspension_does_not_make_it_idle(slurm_here, monkeypatch):
    driver = slurm_here
    monkeypatch.setattr(srun, "IDLE_SECONDS", 2)
    allocation = await allocate(driver, gpus_per_node=2, slurm={"hold": True})
    [busy] = await steps(driver, allocation, "echo up; until [ -e go ]; do sleep 0.1; done")
    slurm("scontrol", "release", allocation.attempt.native_id)
    await driver.until_logged(busy, "up")

    slurm("scontrol", "suspend", allocation.attempt.native_id)
    await wait_out(5)  # Slurm sends SIGSTOP two seconds after SIGTSTP
    slurm("scontrol", "resume", allocation.attempt.native_id)
    [later] = await steps(driver, allocation, "true")
    await driver.finish(later)
    (busy.folder / "work/go").touch()
    await driver.finish(busy)

    assert [run.outcome.reason for run in (busy, later) if run.outcome.conclusion != "success"] == []


async def test_a_queued_job_shows_slurms_estimate_for_one_query(slurm_here, shims):
    allocation = await allocate(slurm_here, slurm={"begin": "now+2hours"})
    runs = await steps(slurm_here, allocation, "true", "true")
    calls = shims.count("squeue", "sacct", "scontrol")
    await slurm_here.observe(allocation, *runs)
    assert calls() == ["squeue"]
    await slurm_here.follow(lambda: "expected to start by" in runs[0].seen.waiting_for, *runs, seconds=30)
