"""The released daemon starts jobs and is killed. This one follows them to their verdicts."""

import subprocess

import pytest

from tests.support.release import only_latest, values_lost_in_opening
from tests.support.stack import stop
from tests.support.waiting import until

pytestmark = pytest.mark.slow

RUN_FILE = """
jobs:
  done:
    run: echo early; echo handed on >"$RUNFERRY_SHARED/note"
  ends-unseen:
    run: echo before; until [ -e FOLDER/killed ]; do sleep 0.1; done; echo after; touch FOLDER/ended; exit 3
  runs-on:
    secrets: TOKEN
    run: |
      echo started >>FOLDER/starts
      echo "before $TOKEN"
      until [ -e FOLDER/upgraded ]; do sleep 0.1; done
      echo "after $TOKEN"
      cp report.txt report.xml
    tests: report.xml
  waits:
    needs: [done, runs-on]
    run: cat "$RUNFERRY_SHARED/note" greeting.txt
"""
FILES = {
    "report.txt": '<testsuite><testcase name="a"/><testcase name="b"><skipped/></testcase></testsuite>',
    "greeting.txt": "from the checkout\n",
}


@pytest.mark.parametrize("kind", ["local", pytest.param("slurm", marks=pytest.mark.slurm)])
async def test_jobs_that_the_release_started_get_their_verdicts(stack, release, kind, tmp_path, request):
    folder = tmp_path
    if kind == "slurm":
        folder = request.getfixturevalue("cluster_folder")
        stack.use(dgx={"kind": "slurm", "workspace": str(folder / "ci"), "poll_seconds": 2})
    stack.client_program = release
    released = await stack.start(release)
    run_file = RUN_FILE.replace("FOLDER", str(folder))
    client = stack.submit(run_file, "--secret=TOKEN", files=FILES, env={"TOKEN": "sealed-value"})
    await stack.completed("runferry / ci / done")
    for name in ("ends-unseen", "runs-on"):
        await stack.shown(f"runferry / ci / {name}", "before")

    released.kill()
    assert not values_lost_in_opening(stack.state_dir)
    (folder / "killed").touch()
    await until((folder / "ended").exists, "a job to end while no daemon runs")
    await stack.start()
    await stack.completed("runferry / ci / ends-unseen")
    (folder / "upgraded").touch()

    assert (await client.ended()).code == 1, client.output
    assert {
        name: (job["conclusion"], job["exitcode"], job["attempts"]) for name, job in client.jobs.items()
    } == {
        "done": ("success", 0, 1),
        "ends-unseen": ("failure", 3, 1),
        "runs-on": ("success", 0, 1),
        "waits": ("success", 0, 1),
    }
    assert {name: client.log(name) for name in client.jobs} == {
        "done": "early\n",
        "ends-unseen": "before\nafter\n",
        "runs-on": "before ***\nafter ***\n",
        "waits": "handed on\nfrom the checkout\n",
    }
    assert client.jobs["runs-on"]["tests"] == {
        "total": 2,
        "passed": 1,
        "failed": 0,
        "errors": 0,
        "skipped": 1,
    }
    assert (folder / "starts").read_text() == "started\n"
    assert len(stack.github.checks(name="runferry: ci")) == 1


SHORTCUTS = """
allocations: {shared: {target: dgx, cpus-per-node: 4}}
jobs:
  reused: {target: dgx, reuse: true, run: echo reused >>FOLDER/starts}
  step:
    allocation: shared
    run: echo step >>FOLDER/starts; echo before; until [ -e FOLDER/upgraded ]; do sleep 0.1; done; echo after
  later-step: {allocation: shared, needs: step, run: echo later-step >>FOLDER/starts}
  moved:
    target: [full, dgx]
    overflow-minutes: 0.02
    run: echo moved >>FOLDER/starts; echo before; until [ -e FOLDER/upgraded ]; do sleep 0.1; done; exit 3
  queued: {target: [full, dgx], overflow-minutes: 60, run: echo queued >>FOLDER/starts}
"""


@pytest.mark.slurm
@only_latest
async def test_allocations_lists_of_targets_and_passes_outlast_an_upgrade(stack, release, cluster_folder):
    slurm = {"kind": "slurm", "workspace": str(cluster_folder / "ci"), "poll_seconds": 2}
    stack.use(dgx=slurm, full=slurm | {"workspace": str(cluster_folder / "full"), "defaults": {"hold": True}})
    stack.client_program = release
    released = await stack.start(release)
    client = stack.submit(SHORTCUTS.replace("FOLDER", str(cluster_folder)))
    await stack.completed("runferry / ci / reused")
    for name in ("step", "moved"):
        await stack.shown(f"runferry / ci / {name}", "before")
    [held] = [line["mark"] for line in released.events("job.offered") if line["job"].startswith("queued")]

    released.kill()
    assert not values_lost_in_opening(stack.state_dir)
    await stack.start()
    (cluster_folder / "upgraded").touch()
    subprocess.run(["scontrol", "release", f"jobname={held}"], check=True)

    assert (await client.ended()).code == 1, client.output
    assert {name: (job["exitcode"], job["attempts"], job["target"]) for name, job in client.jobs.items()} == {
        "reused": (0, 1, "dgx"),
        "step": (0, 1, "dgx"),
        "later-step": (0, 1, "dgx"),
        "moved": (3, 1, "dgx"),
        "queued": (0, 1, "full"),
    }
    assert client.log("step") == "before\nafter\n"
    assert sorted((cluster_folder / "starts").read_text().split()) == sorted(client.jobs)
    assert [line["mark"] for line in stack.daemon.events("job.submitted") if "allocation" in line] == []

    only_reused = SHORTCUTS.partition("  step:")[0].replace("allocations:", "#")
    again = await stack.run(only_reused.replace("FOLDER", str(cluster_folder)))
    assert (again.code, again.jobs["reused"]["reused_from"]) == (0, None), (
        "a release's pass proves too little"
    )


@pytest.mark.kubernetes
async def test_a_pod_that_the_release_started_gets_its_verdict(k8s, stack, release):
    stack.use(eks=k8s.settings())
    stack.client_program = release
    released = await stack.start(release)
    client = stack.submit("jobs: {a: {run: echo before; sleep 8; echo after; exit 3}}")
    await stack.shown("runferry / ci / a", "before")

    released.kill()
    assert not values_lost_in_opening(stack.state_dir)
    await stack.start()

    assert (await client.ended()).code == 1, client.output
    assert (client.jobs["a"]["exitcode"], client.jobs["a"]["attempts"]) == (3, 1)
    assert client.log("a") == "before\nafter\n"
    await until(lambda: k8s.has_no("Job"))
    await stack.let_objects_go()
    await stop(stack.daemon)


@only_latest
async def test_the_changelogs_way_back_leads_to_the_release(stack, release, operate):
    async def run_under(*program):
        daemon = await stack.start(*program)
        await operate("drain", "--undo")
        assert (await stack.run("jobs: {a: {run: echo ran}}")).code == 0
        assert (await operate("drain", "--wait")).code == 0
        await stop(daemon)

    stack.client_program = release
    await run_under(release)
    await run_under()
    [copy] = stack.state_dir.glob("record-format-*.sqlite")
    (stack.state_dir / "record.sqlite-journal").unlink(missing_ok=True)
    copy.replace(stack.state_dir / "record.sqlite")
    await run_under(release)

    assert len(stack.events("job.submitted")) == 3
