"""`runferry serve`: the daemon."""

import asyncio
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from runferry.cli.options import OperatorConfig
from runferry.errors import RunferryError
from runferry.model.config.load import load_config
from runferry.operator.places import check_owner, find_config

STANDBY = "Wait while another daemon runs, and then take over. Exit if this host has a standby already."


def command(
    log_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Log there, not to stderr. It is rotated at 10 MB.")
    ] = None,
    config: OperatorConfig = None,
    standby: Annotated[bool, typer.Option("--standby", help=STANDBY)] = False,
) -> None:
    """Run the daemon: take requests from GitHub and run their jobs.

    SIGTERM stops it and leaves the jobs running. SIGHUP reloads the config. Exit codes: 0 it was stopped,
    2 a bad config, 3 any other failure.

    Example: runferry serve --config /etc/runferry/config.toml
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the daemon can reload
    sys.modules.setdefault("rich", None)  # type: ignore[arg-type]  # structlog would load it: 3 MB, never used
    os.environ.setdefault("FROZENLIST_NO_EXTENSIONS", "1")  # saves 1 MB that only aiohttp's hooks would use
    import structlog

    from runferry.daemon.process.logging import configure_logging

    configure_logging(file=log_file)
    log = structlog.get_logger()
    try:
        from runferry.daemon.process.service import serve

        # One start with sudo would leave files that lock the real daemon out.
        check_owner(load_config(find_config(config)).state_dir)
        asyncio.run(serve(find_config(config), standby))
    except RunferryError as error:
        log.error("daemon.failed", error=str(error))
        raise typer.Exit(error.exit_code) from None
    except Exception as error:
        log.exception("daemon.failed", error=repr(error))
        raise typer.Exit(RunferryError.exit_code) from None
