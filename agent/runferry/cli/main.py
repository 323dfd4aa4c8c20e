"""The `runferry` command. Each subcommand's module is imported only when it is needed, for a quick start."""

import importlib
import io
import sys
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

from runferry.cli.workflow_commands import disable_workflow_commands
from runferry.errors import RunferryError
from runferry.results.tail import printable

COMMANDS = {
    "try": "try_",
    "check": "check",
    "submit": "submit",
    "wait": "wait",
    "results": "results",
    "init": "init",
    "doctor": "doctor",
    "serve": "serve",
    "status": "status",
    "logs": "logs",
    "cancel": "cancel",
    "drain": "drain",
    "reload": "reload",
    "rotate-key": "rotate_key",
    "avoid": "avoid",
    "sweep": "sweep",
    "cache": "cache",
    "sandbox": "sandbox",
}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"runferry {version('runferry')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Run GitHub CI jobs on Slurm and Kubernetes clusters."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # users' text may not fit the locale
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    named = [name for name in sys.argv[1:2] if name in COMMANDS]
    for name in named or COMMANDS:
        app.command(name)(importlib.import_module(f"runferry.cli.{COMMANDS[name]}").command)
    try:
        app(prog_name="runferry")
    except RunferryError as error:
        _fail(error, error.exit_code)
    except OSError as error:  # a full disk, a stale mount
        _fail(error, RunferryError.exit_code)


def _fail(error: Exception, code: int) -> NoReturn:
    print(disable_workflow_commands(printable(f"runferry: {error}")), file=sys.stderr)
    sys.exit(code)
