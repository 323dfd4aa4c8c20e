"""The pipeline of docs/guides/cut-queue-time.md, run as it stands on the lab's Slurm."""

import re

import pytest

from tests.support.lab import ROOT
from tests.support.slurm import slurm
from tests.support.waiting import until

PAGE = (ROOT / "docs/guides/cut-queue-time.md").read_text()
PIPELINE = re.search(r"```yaml\n(# ci/pipeline.yml\n.*?)```", PAGE, re.DOTALL)[1]
TEST = """
test -e "$1" || exit
echo "$2" >>{folder}/ran
echo before; until [ -e {folder}/go ]; do sleep 0.1; done; echo after
"""


@pytest.mark.slurm
async def test_it_is_one_slurm_job_that_a_restart_of_the_daemon_does_not_disturb(stack, cluster_folder):
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder / "ci"), "max_jobs": 1})
    files = {"ci/build.sh": 'touch "$1"', "ci/test.sh": TEST.format(folder=cluster_folder)}
    client = stack.submit(PIPELINE, files=files)
    await stack.start()
    ran = cluster_folder / "ran"
    await until(lambda: ran.exists() and len(ran.read_text().split()) == 2, "a shard on each GPU")
    await stack.crash()
    (cluster_folder / "go").touch()

    assert (await client.ended()).code == 0, client.output
    assert sorted(ran.read_text().split()) == ["1", "2", "3", "4"]
    assert {client.log(f"test-{shard}") for shard in range(1, 5)} == {"before\nafter\n"}
    [native_id] = {job["native_id"] for job in client.jobs.values()}
    assert slurm("squeue", "-h", "-t", "all", "-j", native_id, "-o", "%T") == "CANCELLED"
