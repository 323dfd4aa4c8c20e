"""`runferry logs`."""

import sys
from typing import Annotated

import typer

from runferry.cli.options import OperatorConfig
from runferry.model.data.state import Job
from runferry.operator.places import load_config_in_use
from runferry.operator.reading import Reader, Selection, failed_jobs, job_of, open_reader, read_log
from runferry.results.tail import LineBuffer, readable
from runferry.store.spool import Spool


def command(
    name: Annotated[
        str,
        typer.Argument(
            metavar="JOB|REQUEST", help="An id or its start, a scheduler's id, or a name (the newest)."
        ),
    ],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the job ends.")] = False,
    tail: Annotated[int | None, typer.Option(min=0, metavar="N", help="Start at the last N lines.")] = None,
    failed: Annotated[
        bool, typer.Option("--failed", help="Print the log of each job of this request that failed.")
    ] = False,
    config: OperatorConfig = None,
) -> None:
    """Print a job's log, with secrets masked. It also works while the daemon is down.

    A terminal gets it without escape sequences. A pipe or file gets the stored bytes.

    Example: runferry logs 4711 --follow
    """
    settings = load_config_in_use(config)
    spool = Spool(settings.state_dir, settings.housekeeping.max_log_mb << 20)
    with open_reader(settings.state_dir) as reader:
        found = reader.find(name)
        jobs = failed_jobs(found) if failed else [job_of(found)]
        if not jobs:
            typer.echo(f"runferry: nothing of the {found} has failed.", err=True)
        for job in jobs:
            if failed:
                typer.echo("\n" * (job is not jobs[0]) + f"==> {Selection(found.request, job)} <==")
            _print_log(reader, spool, job, follow, tail)


def _print_log(reader: Reader, spool: Spool, job: Job, follow: bool, tail: int | None) -> None:
    if not job.log.size and not follow:
        typer.echo(f"runferry: {job.id} has written nothing. See: runferry status {job.id}", err=True)
    lines = LineBuffer()
    for chunk in read_log(reader, spool, job, follow, tail):
        typer.echo(readable(lines.feed(chunk)) if sys.stdout.isatty() else chunk, nl=False)
    typer.echo(readable(lines.flush()), nl=False)
