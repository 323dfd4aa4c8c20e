"""The run files of docs/guides/cut-queue-time.md, run as they stand."""

import pytest

from tests.support.manual import saved_files
from tests.support.slurm import slurm
from tests.support.waiting import until

FILES = saved_files("guides/cut-queue-time.md")
APP = """
echo "$1" >>{folder}/ran
echo before; until [ -e {folder}/go ]; do sleep 0.1; done; echo after
"""


@pytest.mark.slurm
async def test_it_is_one_slurm_job_that_a_restart_of_the_daemon_does_not_disturb(stack, cluster_folder):
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder / "ci"), "max_jobs": 1})
    files = {"ci/app.sh": APP.format(folder=cluster_folder)}
    client = stack.submit(FILES["ci/pipeline.yml"], files=files)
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


@pytest.mark.slow
async def test_the_job_with_a_list_names_the_target_that_ran_it(stack, tmp_path):
    stack.use(**{name: {"kind": "local", "workspace": str(tmp_path / name)} for name in ("dgx", "spare")})
    client = await stack.run(FILES["ci/smoke.yml"])
    assert (client.code, client.jobs["smoke"]["target"]) == (0, "dgx"), client.output


@pytest.mark.slow
async def test_a_change_elsewhere_reuses_the_build_and_runs_the_test(stack):
    first = await stack.run(FILES["ci/reuse.yml"], files={"ci/app.sh": FILES["ci/app.sh"]})
    second = await stack.run(FILES["ci/reuse.yml"], files={"notes.txt": "changed"})
    assert (first.code, second.code) == (0, 0), second.output
    assert [job["reused_from"] for job in second.result["jobs"]] == [first.result["request"], None]
