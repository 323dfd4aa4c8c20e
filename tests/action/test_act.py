"""Real workflow files, run by act in host mode against the sandbox, a real daemon and the lab's Slurm.

Nothing is fetched from github.com: act has a checkout of its own, and upload-artifact is a local stand-in.
"""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.checkout import commit_all, copy_project
from tests.support.lab import ROOT, lab_env
from tests.support.slurm import slurm, ssh_settings
from tests.support.waiting import until

pytestmark = [pytest.mark.tools, pytest.mark.slurm]

HERE = Path(__file__).parent
UPLOAD = re.search(r"actions/upload-artifact@\w+", (ROOT / "action.yml").read_text())[0]

TESTS = """\
name: tests
vars: {WORDS: ""}
jobs:
  unit:
    secrets: [INLINE, FROM_ENV]
    run: |
      echo "words: $WORDS"
      echo "secrets: $INLINE $FROM_ENV, lengths ${#INLINE} ${#FROM_ENV}"
      echo '<testsuite><testcase name="a"/><testcase name="b"><skipped/></testcase></testsuite>' >report.xml
    tests: report.xml
"""
TRAIN = """\
mkdir model && echo "${#HF_TOKEN}" >model/weights
echo loss=0.5 >>"$GITHUB_OUTPUT"
"""


class Act:
    def __init__(self, stack, folder):
        self.stack, self.folder = stack, folder
        self.uploads = folder / "uploads"
        self.uploads.mkdir(parents=True)
        self.project = copy_project(folder / "project")
        self.process = None

    def start(self, workflow, event="push", payload=None, **variables):
        (self.folder / "event.json").write_text(json.dumps(payload or {}))
        self.job = self.stack.github.start_job()
        env = self.job.env | {"UPLOADS": self.uploads, "SHA_REF": self.job.run.sha}
        token = env.pop("GITHUB_TOKEN")
        variables["RUNFERRY_PUBLIC_KEY"] = self.stack.sealing_key.public
        command = [
            *(f"{lab_env('tools')['TOOLS_BIN']}/act", event, "--workflows", HERE / "workflows" / workflow),
            *(("--eventpath", self.folder / "event.json") if payload else ()),
            *("--platform", "ubuntu-latest=-self-hosted", "--container-daemon-socket", "-"),
            *("--no-cache-server", "--action-cache-path", self.folder / "cache"),
            *("--local-repository", f"OWNER/runferry@main={self.project}"),
            *("--local-repository", f"{UPLOAD}={HERE / 'upload-artifact'}"),
            *("--secret", f"GITHUB_TOKEN={token}", "--secret", "INLINE=the-first-secret"),
            *("--secret", "HF_TOKEN=sent-along", "--secret", f"RUNFERRY_REPLY_SECRET={'5a' * 16}"),
            *(f"--env={name}={value}" for name, value in env.items()),
            *(f"--var={name}={value}" for name, value in variables.items()),
        ]
        outer = {name: value for name, value in os.environ.items() if not name.startswith(("GITHUB_", "GH_"))}
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                command,
                cwd=self.stack.checkout,
                env=outer | {"ACT_DISABLE_VERSION_CHECK": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    async def ended(self):
        await until(lambda: self.process.poll() is not None, "act to end", 240)
        self.job.end("success" if self.process.returncode == 0 else "failure")
        return self.process.returncode

    async def run(self, workflow, **variables):
        self.start(workflow, **variables)
        return await self.ended()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def uploaded(self, name):
        return json.loads((self.uploads / name).read_text())

    def step_process(self):
        tasks = Path(f"/proc/{self.process.pid}/task")
        (child,) = [pid for path in tasks.glob("*/children") for pid in path.read_text().split()]
        return int(child)


@pytest.fixture
async def act(stack, cluster_folder, tmp_path, request):
    if request.node.get_closest_marker("s3"):
        request.getfixturevalue("bucket").serve(stack)
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder), **ssh_settings()})
    stack.commit({"ci/tests.yml": TESTS, "train.sh": TRAIN})
    commit_all(stack.checkout)
    await stack.start()
    act = Act(stack, tmp_path / "act")
    yield act
    act.process.kill()
    act.process.wait()
    print(act.log)


async def test_success(act, stack):
    assert await act.run("success.yml") == 0
    outputs = act.uploaded("outputs.json")
    result = act.uploaded("tests/result.json")
    assert (outputs["conclusion"], outputs["request"]) == ("success", result["request"])
    assert [outputs[f"tests-{name}"] for name in ("total", "passed", "failed", "skipped")] == [
        "2",
        "1",
        "0",
        "1",
    ]
    assert outputs["result-file"] == outputs["out"] + "/result.json"
    assert result["jobs"][0]["state"] == "COMPLETED"
    assert (act.uploads / "tests/unit/log.txt").read_text().splitlines() == [
        'words: $(touch injected) "a=b" `id`',
        "secrets: *** ***, lengths 16 17",
    ]
    (unique,) = act.uploads.glob("runferry-*")
    assert all(f"hello from node {rank}" in (unique / "job/log.txt").read_text() for rank in (0, 1))
    assert stack.check("runferry: gpu").conclusion == "success"
    assert "::group::unit" in act.log
    assert "### tests: success" in act.log


async def test_failure(act, stack):
    assert await act.run("failure.yml") == 1
    assert act.uploaded("outputs.json")["conclusion"] == "failure"
    assert act.uploaded("failed/job/status.json") == {
        "state": "FAILED",
        "exitcode": "7",
        "conclusion": "failure",
    }
    assert stack.check("runferry: gpu").conclusion == "failure"
    assert "::set-output:: conclusion=success" not in act.log


async def test_cancel(act, stack):
    act.start("cancel.yml")
    number = (await until(lambda: re.search(r"started as job (\d+)", act.log), seconds=240))[1]
    os.kill(act.step_process(), signal.SIGINT)  # as GitHub's runner does
    assert await act.ended() == 1
    assert "withdrew request" in act.log
    assert act.uploaded("cancelled/result.json")["conclusion"] == "cancelled"
    assert (await stack.completed("runferry: gpu")).conclusion == "cancelled"
    assert slurm("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={number}") == "CANCELLED"


async def test_detach(act, stack, cluster_folder):
    assert await act.run("detach.yml", GO=cluster_folder / "go") == 0
    outputs = act.uploaded("outputs.json")
    assert outputs["conclusion"] == ""
    assert stack.check("runferry: gpu").status != "completed"
    (cluster_folder / "go").touch()
    assert await act.run("wait.yml", REQUEST=outputs["request"]) == 0
    assert (act.uploads / "waited/job/log.txt").read_text() == "after the workflow\n"
    assert stack.check("runferry: gpu").conclusion == "success"


@pytest.mark.s3
async def test_a_second_workflow_fetches_all_that_a_detached_request_left(act, stack):
    assert await act.run(ROOT / "examples/detached/workflow.yml", event="schedule") == 0
    [deployment] = stack.github.deployments()
    await until(lambda: deployment.state == "success")

    payload = {
        "deployment": {"description": deployment.description},
        "deployment_status": {"state": "success"},
    }
    assert (
        await act.run(ROOT / "examples/detached/results.yml", event="deployment_status", payload=payload) == 0
    )

    assert (act.uploads / "results/job/artifacts/model/weights").read_text() == "10\n"
    assert re.search(r'outputs are {"job": ?{"loss": ?"0.5"}}', act.log)
