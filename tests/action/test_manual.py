"""Holds the examples and tables of the README and the workflows page to the action and the client."""

import importlib
import re

import pytest
import typer
from ruamel.yaml import YAML

from runferry.cli.action import Inputs
from runferry.cli.main import COMMANDS
from runferry.client.output.out import RESULT_FIELDS
from tests.support.lab import ROOT
from tests.support.manual import names_in, names_under, rows_under
from tests.support.run_files import plan_of

PERMISSIONS = {"contents": "read", "deployments": "write", "id-token": "write", "checks": "read"}
ACTION = YAML(typ="safe").load(ROOT / "action.yml")
INPUTS = ACTION["inputs"]
EXAMPLES = {
    f"{page} {number}": text
    for page in ("README.md", "docs/workflows.md")
    for number, text in enumerate(re.findall(r"```yaml\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
}
WORKFLOWS = {name: text for name, text in EXAMPLES.items() if "uses:" in text}
RUN_FILES = {name: text for name, text in EXAMPLES.items() if name not in WORKFLOWS}


@pytest.mark.parametrize("text", RUN_FILES.values(), ids=RUN_FILES)
def test_a_run_file_is_valid(text):
    assert plan_of(text).jobs


@pytest.mark.parametrize("text", WORKFLOWS.values(), ids=WORKFLOWS)
def test_a_workflow_step_is_one_that_the_action_takes(text):
    part = YAML(typ="safe").load(re.sub(r"\$\{\{.*?\}\}", "value", text))
    job = part if isinstance(part, dict) else {"permissions": PERMISSIONS, "steps": part}
    assert job["permissions"] == PERMISSIONS
    (given,) = [step["with"] for step in job["steps"] if "/runferry@" in step["uses"]]
    assert given.keys() <= INPUTS.keys()
    inputs = Inputs(given)
    inputs.check_choice()
    inputs.table("vars")
    if "file" not in given:
        assert plan_of(inputs.single_job("gpu", list(inputs.secrets({})))).jobs


def test_the_readmes_step_fits_its_run_file():
    step = YAML(typ="safe").load(EXAMPLES["README.md 0"])["steps"][-1]
    variables = Inputs(step["with"]).table("vars")
    assert plan_of(EXAMPLES["README.md 1"], vars=variables).jobs[0].image == variables["IMAGE"]


def test_the_tables_have_exactly_the_actions_inputs_and_outputs():
    assert names_under("workflows.md", "Input") == INPUTS.keys()
    assert names_under("workflows.md", "Output") == ACTION["outputs"].keys()
    cells = {name: row[1] for row in rows_under("workflows.md", "Input") for name in names_in(row[0])}
    for name, entry in INPUTS.items():
        if "default" in entry:
            assert cells[name].strip("`") == entry["default"].strip("${ }"), name


def flags_of(name):
    app = typer.Typer(add_completion=False)
    app.command()(importlib.import_module(f"runferry.cli.{COMMANDS[name]}").command)
    return [flag for param in typer.main.get_command(app).params for flag in param.opts if flag[0] == "-"]


def test_the_table_has_exactly_the_flags_of_the_users_commands():
    rows = rows_under("workflows.md", "Flag")
    documented = {(name, flag) for row in rows for flag in names_in(row[0]) for name in names_in(row[1])}
    commands = ("submit", "wait", "try", "check", "results", "sandbox")
    assert documented == {(name, flag) for name in commands for flag in flags_of(name)}


def test_the_table_has_exactly_the_fields_of_a_jobs_result():
    assert names_under("workflows.md", "Field of a job") == RESULT_FIELDS
