"""The daemon sees the workspace through a model of NFS's caches, while the nodes see it as it is."""

import subprocess
from pathlib import Path

import pytest

from runferry.targets.interface import LeaseHeldError
from tests.support.file_faults import STALE_VIEW
from tests.support.slurm import Driver
from tests.support.stack import RUNFERRY
from tests.support.waiting import until

pytestmark = pytest.mark.tools


@pytest.mark.slurm
async def test_logs_markers_and_reports_are_found_in_a_folder_that_the_job_makes(stack, cluster_folder):
    """With an hour between polls, only the job's markers can tell the daemon that it has ended."""
    (cluster_folder / "ci").mkdir()
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder / "ci"), "poll_seconds": 3600})
    await stack.spawn_daemon((STALE_VIEW, cluster_folder / "ci", *RUNFERRY)).event("daemon.started")
    client = stack.submit(f"""
        jobs:
          a:
            logs: [results/*.log, late.log]
            tests: results/junit.xml
            run: |
              echo waiting; until [ -e {cluster_folder}/go ]; do sleep 0.05; done
              mkdir results; echo followed >results/a.log; echo named >late.log
              echo '<testsuite><testcase name="t"/></testsuite>' >results/junit.xml; echo last
    """)
    await stack.shown("runferry / ci / a", "waiting")
    (cluster_folder / "go").touch()
    assert (await client.ended()).code == 0, client.output
    assert sorted(client.log("a").splitlines()) == [
        "[late.log] named",
        "[results/a.log] followed",
        "last",
        "waiting",
    ]


async def test_the_lease_passes_between_hosts_that_each_have_their_own_cache(local_target):
    workspace = Path(local_target.config.workspace)
    workspace.mkdir()
    with subprocess.Popen([STALE_VIEW, workspace, "cat"], stdin=subprocess.PIPE) as view:
        await until(lambda: Path(f"/proc/{view.pid}/comm").read_text() == "cat\n")
        other = Driver(local_target.config, local_target.scratch)
        other.instance = local_target.instance
        await other.restart(workspace=f"/proc/{view.pid}/root{workspace}")
        hosts = {"cached": other.target, "fresh": local_target.target}
        for holder, rival in [("cached", "fresh"), ("fresh", "cached")] * 2:
            for _ in range(2):
                await hosts[holder].hold_lease(holder, 60)
                with pytest.raises(LeaseHeldError, match=holder):
                    await hosts[rival].hold_lease(rival, 60)
            await hosts[holder].hold_lease(holder, 0)
