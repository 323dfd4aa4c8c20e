"""The file of docs/guides/torchrun-and-mpi.md, run as it stands on real Slurm. torchrun is a stand-in."""

import pytest

from tests.support.operating import blocks_of
from tests.support.slurm import ssh_settings

MAKE = """#!/bin/sh
mkdir "$CCACHE_DIR" # fails if it is run twice
printf '#!/bin/sh\\necho "task $SLURM_PROCID of $SLURM_NTASKS"' >"$1" && chmod +x "$1"
"""


@pytest.mark.slurm
async def test_torchrun_starts_on_each_node_and_srun_once(stack, cluster_folder):
    [run_file] = blocks_of("guides/torchrun-and-mpi.md", "yaml")
    for name, text in {"make": MAKE, "torchrun": '#!/bin/sh\necho "torchrun $*"\n'}.items():
        (cluster_folder / name).write_text(text)
        (cluster_folder / name).chmod(0o755)
    settings = {"workspace": str(cluster_folder / "w"), "setup": [f"PATH={cluster_folder}:$PATH"]}
    stack.use(lab={"kind": "slurm", **settings, **ssh_settings()})

    client = await stack.run(run_file)

    assert client.code == 0, client.output
    assert sorted(client.log("mpi").splitlines()) == [f"task {rank} of 4" for rank in range(4)]
    for rank in (0, 1):
        assert f"[rank {rank}] torchrun --nnodes 2 --node-rank {rank} " in client.log("torch")
    assert len(list(cluster_folder.glob("w/*/caches/lab.*.default-branch/ccache"))) == 1
