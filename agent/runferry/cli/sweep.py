"""`runferry sweep`."""

import asyncio
from typing import Annotated

import typer

from runferry.cli.options import OperatorConfig
from runferry.errors import RunferryError
from runferry.operator.places import load_own_config


def command(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would be removed.")] = False,
    config: OperatorConfig = None,
) -> None:
    """Remove jobs and expired workspaces that carry this daemon's mark and have no live record.

    A running daemon does this by itself. It looks twice, orphan_grace_seconds apart.

    Example: runferry sweep --dry-run
    """
    from runferry.operator.cleanup import sweep  # the whole daemon: too slow for --help

    if not asyncio.run(sweep(load_own_config(config), dry_run)):
        raise typer.Exit(RunferryError.exit_code)
