"""`runferry sweep`."""

import asyncio
import logging
from typing import Annotated

import typer

from runferry.cli.options import OperatorConfig
from runferry.daemon.process.logging import configure_logging
from runferry.errors import RunferryError
from runferry.operator.places import load_own_config
from runferry.results.tail import printable


def command(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would be removed.")] = False,
    config: OperatorConfig = None,
) -> None:
    """Remove jobs and expired workspaces that carry this daemon's mark and have no live record.

    A running daemon does this by itself. It looks twice, orphan_grace_seconds apart.

    Example: runferry sweep --dry-run
    """
    from runferry.operator.cleanup import sweep  # the whole daemon: too slow for --help

    configure_logging(logging.ERROR)
    if not asyncio.run(sweep(load_own_config(config), dry_run, lambda line: typer.echo(printable(line)))):
        raise typer.Exit(RunferryError.exit_code)
