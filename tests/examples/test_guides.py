"""The files of the short guides, run as they stand, on a local target."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.support.manual import commands_of, saved_files
from tests.support.operating import blocks_of
from tests.support.run_files import plan_of

PASSES, SKIPS = "def test(): pass\n", "import pytest\n@pytest.mark.skip\ndef test(): pass\n"


@pytest.mark.slow
async def test_the_shards_run_every_file_once_and_one_may_skip_all(stack):
    [run_file] = blocks_of("guides/shard-tests.md", "yaml")
    names = ["a", "b", "c", "d", "e f"]
    files = {f"tests/unit/test_{name}.py": SKIPS if name == "b" else PASSES for name in names}
    env = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    client = await stack.run(f"{run_file}defaults: {json.dumps({'env': env})}", files=files)

    assert client.code == 0, client.output
    counts = {name: (job["tests"]["passed"], job["tests"]["skipped"]) for name, job in client.jobs.items()}
    assert counts == {"test (1/4)": (2, 0), "test (2/4)": (0, 1), "test (3/4)": (1, 0), "test (4/4)": (1, 0)}


@pytest.mark.slow
@pytest.mark.tools
async def test_the_workflows_list_becomes_the_matrix(stack, tmp_path):
    run_file, workflow = blocks_of("guides/generate-a-matrix.md", "yaml")
    _, listing, request = YAML(typ="safe").load(workflow)["jobs"]["models"]["steps"]
    stack.commit({"models/t5.yaml": "small", "models/llama 3.yaml": "large"})
    env = os.environ | {"GITHUB_OUTPUT": str(tmp_path / "outputs")}
    subprocess.run([shutil.which("bash"), "-ec", listing["run"]], cwd=stack.checkout, env=env, check=True)
    models = (tmp_path / "outputs").read_text().strip().removeprefix("models=")
    var = request["with"]["vars"].replace("${{ steps.list.outputs.models }}", models)

    client = await stack.run(run_file, "--var", var, name=request["with"]["file"])

    assert client.code == 0, client.output
    logs = {name: client.log(job["slug"]).split()[-1] for name, job in client.jobs.items()}
    assert logs == {"train (llama 3)": "large", "train (t5)": "small"}


@pytest.mark.slow
async def test_a_baseline_is_recorded_and_a_slow_night_keeps_an_issue_open(stack):
    run_file, workflow, _ = blocks_of("guides/nightly-performance.md", "yaml")
    path = YAML(typ="safe").load(workflow)["jobs"]["nightly"]["steps"][-1]["with"]["file"]
    github = stack.github
    stack.policy["issues"] = True

    async def run(event, speed, baseline):
        train = f"""echo '{{"steps_per_second": [1, {speed}, {speed}]}}' >"$1" """
        stack.commit({"ci/train.sh": train, "ci/baseline.json": baseline})
        client = await stack.run(run_file, name=path, job=github.start_job(event=event))
        return client, [issue.state for issue in github.issues(github.repo)]

    first, issues = await run("workflow_dispatch", 8, "{}")
    assert (first.code, issues) == (1, []), first.output
    baseline = (first.out / "train/baseline.json").read_text()
    slow, issues = await run("schedule", 7.5, baseline)
    assert (slow.code, issues) == (1, ["open"]), slow.output
    good, issues = await run("schedule", 7.9, baseline)
    assert (good.code, issues) == (0, ["closed"]), good.output


def test_the_nightlys_last_step_fits_its_run_file():
    run_file, _, ending = blocks_of("guides/nightly-performance.md", "yaml")
    settings = plan_of(
        run_file.partition("on-failure:")[0] + ending, files={"ci/baseline.json": "{}"}
    ).settings
    assert (settings.publish.only_on_success, settings.promote.image) == (True, "IMAGE")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "last_output"),
    [
        ("first-run.md", "Node 1 read 42"),
        ("guides/generate-a-matrix.md", "train (llama)"),
        ("guides/nightly-performance.md", "train"),
        ("guides/shard-tests.md", "test (4/4)"),
    ],
)
def test_the_commands_work_in_an_empty_folder(tmp_path, page, last_output):
    folder = tmp_path / "empty"
    for name, text in saved_files(page).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    env = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HOME": str(tmp_path)}
    for line in commands_of(page):
        done = subprocess.run(["/bin/sh", "-c", line], cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == line.endswith("# fails"), done.stdout + done.stderr
    assert last_output in done.stdout
