"""`runferry status`."""

import json
import time
from collections.abc import Callable
from typing import Annotated

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live

from runferry.cli.options import OperatorConfig
from runferry.errors import InputError
from runferry.model.common.base import Json
from runferry.operator import status, status_view
from runferry.operator.places import load_config_in_use
from runferry.operator.reading import open_reader

WATCH_SECONDS = 2


def command(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[JOB|REQUEST]", help="An id or its start, a scheduler's id, or a name (the newest)."
        ),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it up to date, until Ctrl-C.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON; with --watch, a line each time.")
    ] = False,
    usage: Annotated[
        bool, typer.Option("--usage", help="Node- and GPU-hours by repository and actor.")
    ] = False,
    flaky: Annotated[
        bool,
        typer.Option("--flaky", help="The worst flaky jobs and tests, with the GPU-hours that they cost."),
    ] = False,
    days: Annotated[
        int, typer.Option(min=1, max=3650, metavar="N", help="The period of --usage or --flaky.")
    ] = 30,
    by: Annotated[status.Grouping | None, typer.Option(help="One line of --usage for each.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print --usage as CSV.")] = False,
    config: OperatorConfig = None,
) -> None:
    """Show the open requests' jobs and why each waits, and the targets' health; or one request or job.

    It also works while the daemon is down.

    Example: runferry status --watch
    """
    for is_wrong, rule in (
        (name is not None and usage, "--usage covers all jobs, so it takes no name."),
        (
            flaky and (name is not None or usage),
            "--flaky covers all jobs, so it takes no name and no --usage.",
        ),
        ((by or as_csv) and not usage, "--by and --csv go with --usage."),
        (as_csv and (as_json or watch), "--csv goes with neither --json nor --watch."),
    ):
        if is_wrong:
            raise InputError(rule)
    settings = load_config_in_use(config)

    def read() -> Json:
        now = time.time()
        with open_reader(settings.state_dir) as reader:
            since = now - days * 86400
            if flaky:
                return status.flaky(reader.histories(since), since, now)
            if usage:
                return status.usage(reader.active_since(since), since, now, by)
            if name is not None:
                return status.details(settings, reader, name, now)
            return status.overview(settings, reader, now)

    if as_csv:
        print(status.as_csv(read()), end="")
        return
    is_overview = not (usage or flaky) and name is None
    view = status_view.usage if usage else status_view.flaky if flaky else status_view.details
    _show(read, None if is_overview else view, watch, as_json)


def _show(
    read: Callable[[], Json], view: Callable[[Json], status_view.View] | None, watch: bool, as_json: bool
) -> None:
    """Without a view it is the overview, which depends on the terminal."""
    console = Console(highlight=False, markup=False)

    def draw() -> Group:
        return Group(*(view(read()) if view else status_view.fitted_overview(read(), console, watch)))

    if watch and console.is_terminal and not as_json:
        _watch(console, lambda: status_view.cropped(draw(), console))
    while True:
        if as_json:
            print(json.dumps(read(), indent=None if watch else 2), flush=True)
        else:
            status_view.show(console, draw())
        if not watch:
            return
        time.sleep(WATCH_SECONDS)


def _watch(console: Console, draw: Callable[[], RenderableType]) -> None:
    with Live(draw(), console=console, screen=True, auto_refresh=False) as live:
        while True:
            time.sleep(WATCH_SECONDS)
            live.update(draw(), refresh=True)
