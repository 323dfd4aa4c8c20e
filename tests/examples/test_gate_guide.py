"""The example of a pull request gate and its guide, run as they stand."""

import pytest
from ruamel.yaml import YAML

from runferry.cli.action import Inputs
from tests.support.lab import ROOT
from tests.support.operating import blocks_of

FILES = {str(path.relative_to(ROOT)): path.read_text() for path in (ROOT / "examples/gate").iterdir()}
RUN_FILE, WORKFLOW = FILES["examples/gate/runferry.yml"], FILES["examples/gate/workflow.yml"]
FLAKY = """
echo "$2" >>{folder}/ran
! {{ [ "$2" = 3 ] && mkdir {folder}/failed-once; }}
"""


def test_the_guide_shows_the_examples_files():
    assert blocks_of("guides/gate-pull-requests.md", "yaml") == [RUN_FILE, WORKFLOW]


@pytest.mark.slow
async def test_a_flaky_shard_fails_the_gate_and_a_rerun_of_it_alone_passes(stack, tmp_path):
    workflow = YAML(typ="safe").load(WORKFLOW)
    inputs = Inputs(workflow["jobs"]["gate"]["steps"][-1]["with"])
    inputs.check_choice()
    files = dict(FILES)
    files["examples/gate/build.sh"] += f"echo build >>{tmp_path}/ran"
    files["examples/gate/test.sh"] += FLAKY.format(folder=tmp_path)
    stack.commit(files)
    pull = stack.github.open_pull()
    job = stack.github.start_job(pull=pull, permissions=workflow["permissions"])

    first = await stack.run(RUN_FILE, name=inputs.text("file"), job=job)
    assert first.code == 1, first.output
    assert "**Re-run failed jobs**" in stack.check("runferry: gate").summary

    second = await stack.run(RUN_FILE, name=inputs.text("file"), job=job.run.rerun())
    assert second.code == 0, second.output
    check = stack.check("runferry: gate")
    assert (check.conclusion, check.head_sha) == ("success", pull.head_sha)
    assert sorted((tmp_path / "ran").read_text().split()) == ["1", "2", "3", "3", "4", "build"]
