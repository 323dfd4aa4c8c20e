"""`runferry cache`."""

import asyncio
from typing import Annotated

import typer

from runferry.cli.options import OperatorConfig
from runferry.errors import InputError, RunferryError
from runferry.operator.places import load_own_config


def command(
    which: Annotated[
        list[str] | None,
        typer.Argument(metavar="[WHICH]...", help="A repository as OWNER/NAME, or a cache's name."),
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove them, unless a job is using them.")] = False,
    config: OperatorConfig = None,
) -> None:
    """List the jobs' caches with their sizes, or clear some.

    Example: runferry cache --clear acme/jax
    """
    from runferry.operator.cleanup import Caches  # the whole daemon: too slow for --help

    if clear and not which:
        raise InputError("--clear needs a repository or a cache's name. `runferry cache` lists them.")
    if not asyncio.run(Caches(load_own_config(config), which or [], clear).run()):
        raise typer.Exit(RunferryError.exit_code)
