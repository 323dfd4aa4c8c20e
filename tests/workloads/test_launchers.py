"""Real torchrun, MPICH, Open MPI and Lightning on real Slurm. A fault is in the last rank, and the check names it."""

import re

import pytest

from tests.support.workloads import FILES, UNTIL_READY, folder_of, run_jobs, target

pytestmark = [pytest.mark.slurm, pytest.mark.workloads]

TORCHRUN = (
    'torchrun --nnodes "$RUNFERRY_NODES" --node-rank "$RUNFERRY_NODE_RANK" --nproc-per-node 1 '
    '--master-addr "$RUNFERRY_HEAD" --master-port "$RUNFERRY_PORT" train.py'
)
LIGHTNING = """\
from lightning_fabric import Fabric
fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
fabric.print(int(fabric.all_reduce(1, reduce_op="sum")), "ranks")
"""


def with_faults(start, faults, **keys):
    """A job for each fault, side by side. So they also show that jobs on one node get different ports."""
    jobs = {fault: {"run": f"{start} {fault}", "nodes": 2, **keys} for fault in ("none", *faults)}
    jobs["hang"] |= {"run": UNTIL_READY + jobs["hang"]["run"], "silence-minutes": 0.1}
    return jobs


def assert_verdicts(client, ranks, errors):
    assert client.jobs["none"]["conclusion"] == "success"
    assert f"{ranks} ranks" in client.log("none")
    for fault, error in errors.items():
        job = client.jobs[fault]
        assert job["conclusion"] == ("timed_out" if fault == "hang" else "failure")
        assert re.search(error, job["error"]), (fault, job["error"])


async def test_torchrun(stack, cluster_folder):
    stack.use(lab=target(cluster_folder, "torch"))
    errors = {
        "exception": "^rank 1: ValueError: the batch is empty",
        "segfault": "^rank 1: .*(SIGSEGV|Segmentation)",
        "hang": r"^rank 1 is in `load_batch` \(train.py:18\); rank 0 waits in `all_reduce`$",
    }
    assert_verdicts(await run_jobs(stack, with_faults(TORCHRUN, errors)), 2, errors)


@pytest.mark.parametrize(
    ("mpi", "launcher"),
    [
        ("mpich", "mpirun -prepend-pattern '[rank%r]: '"),  # else it names no rank that crashes
        ("mpich", "srun --mpi=pmi2"),
        ("openmpi", "mpirun"),
        ("openmpi", "srun --mpi=pmix"),
    ],
)
async def test_mpi(stack, cluster_folder, mpi, launcher):
    stack.use(lab=target(cluster_folder, mpi))
    errors = {
        "abort": "(?i)^rank 3: .*MPI_Abort",
        "segfault": "^rank 3: .*Segmentation fault",
        "hang": r"^rank 3 is in `read_mesh` \(app.c:10\); ranks 0, 1 and 2 wait in `MPI_Allreduce`$",
    }
    start = f"mpicc -g app.c -o app\n{launcher} ./app"
    jobs = with_faults(start, errors, launch="once", **{"tasks-per-node": 2})
    jobs["step"] = jobs["hang"] | {"allocation": "a"}
    client = await run_jobs(stack, jobs, allocations={"a": {"nodes": 2, "cpus-per-node": 4}})
    assert_verdicts(client, 4, errors)
    assert re.search(errors["hang"], client.jobs["step"]["error"])


async def test_a_job_of_one_task_starts_processes_on_its_cpus_and_another_is_told_what_to_set(
    stack, cluster_folder
):
    stack.use(lab=target(cluster_folder, "openmpi"))
    mpi = "mpicc app.c -o app\nmpirun --bind-to none -np {} ./app none"
    jobs = {
        "lightning": {"gpus-per-node": 2, "run": f"{folder_of('torch')}/python fit.py"},
        "mpi": {"cpus-per-node": 4, "run": mpi.format(2)},
        "step": {"allocation": "a", "cpus-per-node": 4, "run": mpi.format(2)},
        "srun": {"cpus-per-node": 4, "launch": "once", "run": "srun printenv SLURM_NTASKS"},
        "too-many": {"nodes": 2, "launch": "once", "run": mpi.format(4)},
    }
    client = await run_jobs(
        stack, jobs, FILES | {"fit.py": LIGHTNING}, allocations={"a": {"cpus-per-node": 4}}
    )
    for name in ("lightning", "mpi", "step"):
        assert (client.jobs[name]["conclusion"], "2 ranks" in client.log(name)) == ("success", True)
    assert client.log("srun") == "1\n"
    assert "Set `tasks-per-node`" in client.output
