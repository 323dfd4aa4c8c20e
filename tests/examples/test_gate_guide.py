"""The files of docs/guides/gate-pull-requests.md, run as they stand."""

import re

import pytest
from ruamel.yaml import YAML

from runferry.client.action_inputs import Inputs
from tests.support.lab import ROOT

PAGE = (ROOT / "docs/guides/gate-pull-requests.md").read_text()
RUN_FILE, WORKFLOW = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
TEST = """
test -e "$1" || exit
echo "$2" >>{folder}/ran
failure='<failure message="flaky"/>'
[ "$2" = 3 ] && mkdir {folder}/failed-once || failure=
echo "<testsuite><testcase name='shard$2'>$failure</testcase></testsuite>" >"$3"
"""


@pytest.mark.slow
async def test_a_flaky_shard_fails_the_gate_and_a_rerun_of_it_alone_passes(stack, tmp_path):
    workflow = YAML(typ="safe").load(WORKFLOW)
    inputs = Inputs(workflow["jobs"]["gate"]["steps"][-1]["with"])
    inputs.check_choice()
    stack.commit(
        {
            "ci/build.sh": f'echo build >>{tmp_path}/ran; touch "$1"',
            "ci/test.sh": TEST.format(folder=tmp_path),
        }
    )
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
