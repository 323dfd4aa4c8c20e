"""`runferry logs`."""

import sys
from typing import Annotated

import typer

from runferry.cli.options import OperatorConfig
from runferry.operator.places import load_config_in_use
from runferry.operator.reading import job_of, open_reader, read_log
from runferry.results.tail import LineBuffer, readable
from runferry.store.spool import Spool


def command(
    name: Annotated[
        str,
        typer.Argument(metavar="JOB", help="An id or its start, a scheduler's id, or a name (the newest)."),
    ],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the job ends.")] = False,
    config: OperatorConfig = None,
) -> None:
    """Print a job's log, with secrets masked. It also works while the daemon is down.

    A terminal gets it without escape sequences. A pipe or file gets the stored bytes.

    Example: runferry logs 4711 --follow
    """
    settings = load_config_in_use(config)
    spool = Spool(settings.state_dir, settings.housekeeping.max_log_mb << 20)
    lines = LineBuffer()
    with open_reader(settings.state_dir) as reader:
        job = job_of(reader.find(name))
        if not job.log.size and not follow:
            typer.echo(f"runferry: {job.id} has written nothing. See: runferry status {job.id}", err=True)
        for chunk in read_log(reader, spool, job, follow):
            typer.echo(readable(lines.feed(chunk)) if sys.stdout.isatty() else chunk, nl=False)
    typer.echo(readable(lines.flush()), nl=False)
