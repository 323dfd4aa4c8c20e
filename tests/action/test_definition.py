"""action.yml, its inputs, and the workflows that use it."""

import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from ruamel.yaml import YAML

from runferry.cli.action import JOB_INPUTS, Inputs, workflow_job_name
from runferry.errors import InputError
from runferry.model.data.origin import github_context
from runferry.model.runfile.files import draft_submission
from runferry.model.runfile.keys.job import JOB
from runferry.model.runfile.plan import make_plan
from tests.support.lab import ROOT, lab_env

ACTION = YAML(typ="safe").load(ROOT / "action.yml")
WORKFLOWS = [
    *sorted(ROOT.glob("examples/*/workflow.yml")),
    ROOT / "examples/forks/approval.yml",
    ROOT / "examples/detached/results.yml",
    *sorted(Path(__file__).parent.glob("workflows/*")),
]
each_workflow = pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: f"{path.parent.name}/{path.name}")


@each_workflow
def test_a_workflow_uses_only_inputs_and_outputs_that_exist(path):
    jobs = YAML(typ="safe").load(path)["jobs"].values()
    steps = [step for job in jobs for step in job.get("steps", ()) if "/runferry@" in step.get("uses", "")]
    assert steps
    for step in steps:
        assert step["with"].keys() <= ACTION["inputs"].keys()
        Inputs(step["with"]).check_choice()
        used = re.findall(rf"steps\.{step.get('id')}\.outputs\.([\w-]+)", path.read_text())
        assert set(used) <= ACTION["outputs"].keys()


@pytest.mark.tools
@pytest.mark.parametrize(
    "path",
    [*WORKFLOWS, ROOT / ".github/workflows/test.yml"],
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_actionlint_accepts_a_workflow(path):
    linted = subprocess.run(
        [f"{lab_env('tools')['TOOLS_BIN']}/actionlint", path], capture_output=True, text=True
    )
    assert (linted.returncode, linted.stdout) == (0, "")


def test_a_failed_upload_does_not_fail_the_step():
    assert [step.get("continue-on-error") for step in ACTION["runs"]["steps"]] == [None, None, True]


def test_no_expression_is_put_into_a_shell_command():
    assert not [step for step in ACTION["runs"]["steps"] if "${{" in step.get("run", "")]


def test_the_inputs_of_a_single_job_are_keys_of_a_run_file():
    assert set(JOB_INPUTS) <= ACTION["inputs"].keys() & JOB.keys.keys()
    assert list(ACTION["inputs"]).index("name") + len(JOB_INPUTS) == len(ACTION["inputs"])


def test_the_pins_are_what_the_client_imports_and_satisfy_the_project():
    lines = (ROOT / "action/requirements.txt").read_text().splitlines()[1:]
    pins = dict(line.split("==") for line in lines)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, project["dependencies"]):
        version = pins.get(canonicalize_name(requirement.name))
        assert version is None or version in requirement.specifier

    script = (
        "import sys; old = set(sys.modules); import runferry.cli.action; print(*sys.modules.keys() - old)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    owners = metadata.packages_distributions()
    imported = {canonicalize_name(name) for module in modules for name in owners.get(module, ())}
    assert {"aiohttp", "pydantic"} <= imported - {"runferry"} <= pins.keys()


def test_a_single_job_keeps_every_value_as_it_was_typed():
    script = "echo '\"é\" 😀: #x'\n\techo \\ $HOME"
    inputs = Inputs(
        {
            "run": script + "\n",
            "nodes": "2",
            "timeout-minutes": "0.5",
            "checkout": "false",
            "image": "ghcr.io/acme/jax:3.10",
            "credentials": "username=ci\r\npassword-secret=PULL\r\n",
            "env": "A=3.10\n\nB = x=y",
            "slurm": "exclusive=true\npartition=batch",
            "artifacts": "*.txt\n out/** ",
            "target": "",
        }
    )
    text = inputs.single_job(workflow_job_name("gpu", {"n": 8, "test": "unit"}), ["PULL", "HF"])
    plan = make_plan(draft_submission("job.yml", {"job.yml": text}, {}, ()), github_context({}))
    (job,) = plan.jobs
    assert plan.settings.name == "gpu (8, unit)"
    assert (job.run.text, job.nodes, job.timeout_minutes, job.checkout, job.target) == (
        script,
        2,
        0.5,
        None,
        None,
    )
    assert (job.env["A"], job.env["B"], job.artifacts) == ("3.10", "x=y", ("*.txt", "out/**"))
    assert job.slurm == {"exclusive": True, "partition": "batch"}
    assert (job.secrets, job.credentials.password_secret) == (("HF",), "PULL")


BAD = {
    "nothing to run": ({}, Inputs.check_choice, "give the input file"),
    "a file and a job": ({"file": "a", "nodes": "2"}, Inputs.check_choice, "nodes cannot be used with"),
    "waiting and a file": ({"file": "a", "wait": "id"}, Inputs.check_choice, "file cannot be used with"),
    "a flag": ({"detach": "yes"}, lambda inputs: inputs.flag("detach"), "true or false"),
    "vars as YAML": ({"vars": "A=1\nB: 2"}, lambda inputs: inputs.table("vars"), "line 2"),
    "an unset secret": ({"secrets": "A"}, lambda inputs: inputs.secrets({}), "line 1"),
    "a padded secret": ({"secrets": "A=x\nhunter2=="}, lambda inputs: inputs.secrets({}), "line 2"),
    "a secret of two lines": ({"secrets": "A=x\nhunter2="}, lambda inputs: inputs.secrets({}), "line 2"),
}


@pytest.mark.parametrize(("values", "read", "message"), BAD.values(), ids=BAD)
def test_bad_inputs_are_named(values, read, message):
    with pytest.raises(InputError, match=message) as raised:
        read(Inputs(values))
    assert "hunter2" not in str(raised.value)
