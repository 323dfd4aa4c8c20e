"""Real tools that fetch on the login node, or submit jobs themselves, through the whole product."""

import json
import signal

import pytest

from tests.support import workloads
from tests.support.slurm import slurm
from tests.support.waiting import until

pytestmark = [pytest.mark.slurm, pytest.mark.workloads]

# Its jobs' folder is outside the workspace, and they run srun.
SUBMITIT = """
import os, sys, time, submitit
executor = submitit.AutoExecutor(folder=os.environ["RUNFERRY_SHARED"], cluster="slurm")
executor.update_parameters(name="train", timeout_min=5, gpus_per_node=2, slurm_comment="mine")
jobs = executor.map_array(time.sleep, [float(sys.argv[1])] * 2)
print("results", [job.result() for job in jobs])
"""
PLACES = {
    "job": {},
    "step": {"allocation": "few"},
    "login": {"login-node": True},
}
ALLOCATIONS = {"few": {"cpus-per-node": 2}}
CMAKE = {
    "fetch-dependencies.sh": "mkdir deps && echo '#define ANSWER 42' >deps/answer.h && test -z \"$SLURM_JOB_ID\"\n",
    "main.c": '#include "deps/answer.h"\nint main(void) { return ANSWER != 42; }\n',
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.21)
        project(app C)
        add_executable(app main.c)
        enable_testing()
        foreach(number RANGE 1 4)
          add_test(NAME answer${number} COMMAND app)
        endforeach()""",
}
PIPELINE = """
    jobs:
      fetch:
        login-node: true
        matrix: {compiler: [gcc, nvhpc]}
        run: sh fetch-dependencies.sh
      build:
        workspace: fetch
        matrix: {compiler: [gcc, nvhpc]}
        run: cmake -B build && cmake --build build
      test:
        workspace: build
        matrix: {compiler: [gcc, nvhpc], shard: [1, 2, 3, 4]}
        gpus-per-node: 1
        run: ctest --test-dir build -I "$MATRIX_SHARD,,4" --output-junit "$PWD/report-$MATRIX_SHARD.xml"
        tests: report-${{ matrix.shard }}.xml
"""


@pytest.fixture
def cluster(stack, cluster_folder):
    stack.use(dgx=workloads.target(cluster_folder, "torch"))
    stack.policy["login_node"] = True
    return stack


def drivers(seconds):
    return {name: {"run": f"python driver.py {seconds}", **keys} for name, keys in PLACES.items()}


def live_children(cluster):
    workspace = cluster.config["targets"]["dgx"]["workspace"]
    lines = slurm("squeue", "-h", "-r", "-o", "%T %k").splitlines()
    return [line.split()[0] for line in lines if f" mine; runferry parent={workspace}" in line]


async def test_fetch_on_the_login_node_then_build_and_test_with_cmake(cluster):
    client = await cluster.run(PIPELINE, files=CMAKE)
    assert client.code == 0, client.output
    assert [job["tests"]["passed"] for job in client.jobs.values() if job["tests"]] == [1] * 8


async def test_submitits_jobs_run_and_are_listed(cluster):
    client = await workloads.run_jobs(cluster, drivers(1), {"driver.py": SUBMITIT}, allocations=ALLOCATIONS)
    assert client.code == 0
    for name in PLACES:
        assert "results [None, None]" in client.log(name)
        listed = json.loads((await cluster.operate("status", name, "--json")).stdout)["job"]["children"]
        assert [(each["name"], each["state"], each["gpus"]) for each in listed] == [
            ("train", "COMPLETED", 2)
        ] * 2
    assert listed[0]["id"] in (await cluster.operate("status", name)).stdout
    checks = cluster.github.checks(cluster.github.repo)
    assert sum("train: COMPLETED" in check.summary for check in checks) == len(PLACES)


async def test_a_cancel_ends_submitits_jobs_also_after_a_crash(cluster):
    run_file = json.dumps({"jobs": drivers(600), "allocations": ALLOCATIONS})
    client = cluster.submit(run_file, files={"driver.py": SUBMITIT})
    await cluster.start()
    await until(lambda: live_children(cluster) == ["RUNNING"] * 2 * len(PLACES), "all children", 120)
    await cluster.crash()
    client.signal(signal.SIGINT)
    await cluster.daemon.event("request.finished", conclusion="cancelled")
    assert not live_children(cluster)
    assert {each["conclusion"] for each in cluster.events("job.finished")} <= {"cancelled", "skipped"}


async def test_a_steps_child_runs_srun_on_its_own_nodes_however_it_was_submitted(cluster):
    child = "--wait --nodes=2 --gpus-per-node=1 --wrap 'srun printenv SLURMD_NODENAME >>nodes'"
    run = f"sbatch {child}; /usr/bin/sbatch {child}; sort -u nodes | wc -l | grep -vx 1; wc -l <nodes | grep -x 4"
    client = await workloads.run_jobs(
        cluster, {"a": {"allocation": "few", "run": run}}, allocations=ALLOCATIONS
    )
    assert client.code == 0


async def test_a_child_belongs_to_the_job_that_continues_in_the_workspace(cluster):
    outlives = "/usr/bin/sbatch -J late -d afterany:$SLURM_JOB_ID --wrap 'sleep 1; exit 1'"
    jobs = {"build": {"run": "true"}, "test": {"workspace": "build", "run": outlives}}
    client = await workloads.run_jobs(cluster, jobs)
    assert [job["conclusion"] for job in client.jobs.values()] == ["success", "failure"]
    assert "'late'" in client.jobs["test"]["reason"]
