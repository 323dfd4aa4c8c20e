"""The file of docs/guides/torchrun-and-mpi.md, run as it stands with real torchrun and MPI on real Slurm."""

import re

import pytest

from tests.support.operating import blocks_of
from tests.support.workloads import FILES, target


@pytest.mark.slurm
@pytest.mark.workloads
@pytest.mark.parametrize(("mpi", "only"), [("mpich", ()), ("openmpi", ("--only", "mpi"))])
async def test_torchrun_starts_on_each_node_and_mpirun_once(stack, cluster_folder, mpi, only):
    [run_file] = blocks_of("guides/torchrun-and-mpi.md", "yaml")
    stack.use(lab=target(cluster_folder, "torch", mpi))

    client = await stack.run(run_file, *only, files=FILES)

    assert client.code == 0, client.output
    assert "4 ranks" in client.log("mpi")
    assert only or re.search(r"\[rank 1\] ([2-9]|\d\d+) ranks", client.log("torch"))
    assert len(list(cluster_folder.glob("*/caches/lab.*.default-branch/ccache"))) == 1
