"""`runferry doctor`."""

import asyncio
import json
import logging
import os
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer
from typer import Option

from runferry.cli.options import OperatorConfig
from runferry.daemon.process.logging import configure_logging
from runferry.errors import InputError
from runferry.operator.places import check_owner, find_config


def command(
    live: Annotated[bool, Option("--live", help="Also make a real round trip. Needs GH_TOKEN.")] = False,
    repo: Annotated[
        str | None, Option(metavar="OWNER/NAME", help="For --live. Default: the config's first.")
    ] = None,
    image: Annotated[
        str, Option("--image", metavar="IMAGE", help="For --live on Kubernetes without default_image.")
    ] = "busybox",
    strict: Annotated[bool, Option("--strict", help="Count warnings as failures.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the findings as JSON.")] = False,
    config: OperatorConfig = None,
) -> None:
    """Test each link from this host to GitHub and the targets, and give the fix for each failure.

    It runs one tiny job on each Slurm target. Exit codes: 0 no failure, 2 a bad config, 3 another failure.

    Example: GH_TOKEN=$(gh auth token) runferry doctor --live
    """
    from runferry.operator.doctor import examination  # both too slow for --help
    from runferry.operator.doctor import live as round_trip

    configure_logging(logging.ERROR)
    report, config_file = examination.Report(quiet=as_json), find_config(config)
    if settings := examination.read(config_file, report):
        check_owner(settings.state_dir)
        person = round_trip.find_person(settings, os.environ, repo) if live else None
        asyncio.run(examination.examine(settings, config_file, report))
        if person and report.count("failure"):
            typer.echo("The round trip waits until these are fixed.", err=True)
        elif person:
            configure_logging(logging.WARNING)
            with redirect_stdout(sys.stderr if as_json else sys.stdout):
                asyncio.run(report.follow("live", round_trip.diagnose(settings, person, image)))
    data = {"version": 1, "findings": report.findings}
    typer.echo(json.dumps(data, indent=2) if as_json else f"\n{report.summary()}")
    if report.count("failure") or (strict and report.count("warning")):
        raise typer.Exit(3 if settings else InputError.exit_code)
