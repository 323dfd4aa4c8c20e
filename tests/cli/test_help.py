"""What the command says of itself."""

import importlib
import os
import re
import shlex
import subprocess
import sys
from importlib.metadata import version

import pytest
import typer
from typer.testing import CliRunner

from runferry.cli.main import COMMANDS
from runferry.cli.options import command_line
from tests.support.lab import ROOT
from tests.support.operating import blocks_of, run_command
from tests.support.stack import RUNFERRY

OPERATIONS = ROOT / "docs/operations.md"
GENERATED = "<!-- The rest is written by: python -m tests.cli.test_help -->\n"


def command_named(name):
    app = typer.Typer(add_completion=False)
    app.command()(importlib.import_module(f"runferry.cli.{COMMANDS[name]}").command)
    return typer.main.get_command(app)


def parse(line):
    """Raises if the command would not take these arguments."""
    name, *arguments = shlex.split(line, comments=True)
    command_named(name).make_context(name, arguments)


def command_row(name, command):
    arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
    flags = [max(each.opts, key=len) for each in command.params if each.param_type_name == "option"]
    yield f"`{' '.join([name, *arguments])}`"
    yield " ".join(command.help.partition("\n\n")[0].split())
    yield ", ".join(f"`{flag}`" for flag in flags if flag != "--config")


def operations_page():
    """With a new table of the operator's commands, which are those that look for the daemon's config."""
    lines = ["", "| Command | What it does | Flags |", "|---|---|---|"]
    for name in COMMANDS:
        command = command_named(name)
        if any(each.envvar == "RUNFERRY_CONFIG" for each in command.params):
            cells = (cell.replace("|", r"\|") for cell in command_row(name, command))
            lines.append(f"| {' | '.join(cells)} |")
    return OPERATIONS.read_text().partition(GENERATED)[0] + GENERATED + "\n".join(lines) + "\n"


def test_the_table_of_commands_is_up_to_date():
    assert OPERATIONS.read_text() == operations_page(), "run: python -m tests.cli.test_help"


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_an_example_that_it_accepts(name):
    assert "Example:" in run_command(COMMANDS[name], "--help").output
    text = importlib.import_module(f"runferry.cli.{COMMANDS[name]}").command.__doc__

    parse(re.search(rf"Example:.*?runferry ({name}\b[^\n&|]*)", text, re.S)[1])


@pytest.mark.parametrize("page", ["setup.md", "operations.md", "guides/serve-several-teams.md"])
def test_the_commands_in_the_manual_are_accepted(page):
    lines = re.findall(rf"\brunferry ((?:{'|'.join(COMMANDS)})\b[^\n|>]*)", "".join(blocks_of(page, "sh")))

    assert lines
    for line in lines:
        parse(line)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_no_type_of_pythons(name):
    command = importlib.import_module(f"runferry.cli.{COMMANDS[name]}").command
    shown = CliRunner().invoke(command_line({name: command}), [name, "--help"]).output
    assert "Usage:" in shown
    assert not re.search(r"<(str|path|int|float|list)|[{}]", shown)


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_import_no_commands_libraries(flag):
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "runferry", flag], capture_output=True, text=True
    )
    assert "runferry.cli.main" in imports.stderr
    assert not re.search(r"\b(typer|pydantic|aiohttp)\b", imports.stderr)


@pytest.mark.slow
def test_version_and_completion():
    def run(*arguments, **env):
        return subprocess.run(
            [*RUNFERRY, *arguments], env=os.environ | env, capture_output=True, text=True
        ).stdout

    overview = run("--help")
    assert all(re.search(rf"^  {name} +\w.*\.$", overview, re.M) for name in COMMANDS)
    assert max(map(len, overview.splitlines())) <= 80
    assert run("--version") == f"runferry {version('runferry')}\n"
    asked = {"_RUNFERRY_COMPLETE": "complete_bash", "COMP_WORDS": "runferry status --wa", "COMP_CWORD": "2"}
    assert run(**asked) == "--watch\n"


if __name__ == "__main__":
    OPERATIONS.write_text(operations_page())
