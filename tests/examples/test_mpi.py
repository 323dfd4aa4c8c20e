"""The MPI example, through the real client and daemon, with MPICH and ccache on the lab's Slurm."""

import re

import pytest

from tests.support.lab import ROOT
from tests.support.slurm import ssh_settings

pytestmark = [pytest.mark.slurm, pytest.mark.workloads]

RUN_FILE = "examples/mpi/runferry.yml"


async def test_it_runs_on_two_nodes_and_a_later_commit_compiles_from_the_cache(cluster_folder, stack):
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder), **ssh_settings()})
    names = (RUN_FILE, "examples/mpi/Makefile", "examples/mpi/pi.c")
    stack.commit({name: (ROOT / name).read_text() for name in names})
    await stack.start()

    first = await stack.client("submit", RUN_FILE).ended()
    assert first.code == 0, first.output
    assert "4 ranks: pi is 3.14159265" in first.log("test")
    assert re.search(r"Hits: +0 / +1", first.log("build"))

    stack.commit({"README.md": "A change that needs no compiler."})
    second = await stack.client("submit", RUN_FILE, "--only", "build").ended()
    assert second.code == 0, second.output
    assert re.search(r"Hits: +1 / +2", second.log("build"))
