"""The released daemon starts jobs and is killed. This one follows them to their verdicts."""

import pytest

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
