"""`runferry cancel`."""

import math
from functools import partial
from typing import Annotated

import typer

from runferry.cli.options import OperatorConfig, check_target
from runferry.errors import InputError, UnavailableError
from runferry.model.common.wording import quoted
from runferry.operator.ordering import give, wait_for
from runferry.operator.places import load_config_in_use
from runferry.operator.reading import open_reader
from runferry.results.tail import printable
from runferry.store.control import Control, cancel_order


def command(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[JOB|REQUEST]...", help="An id or its start, a scheduler's id, or a name."),
    ] = None,
    repo: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="All open requests of this repository.")
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="All jobs on this target; with --repo, only that one's."),
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Return once the cluster has confirmed it.")] = False,
    config: OperatorConfig = None,
) -> None:
    """Cancel requests, with all their jobs and any bisection, or single jobs.

    A name that fits more than one is refused. Exit code 3 means that the daemon is down, and will do it
    when it starts.

    Example: runferry cancel 4711 --wait
    """
    if bool(names) == (repo is not None or target is not None):
        raise InputError("Name the jobs or requests to cancel, or else give --repo or --target.")
    settings = load_config_in_use(config)
    if target is not None:
        check_target(target, settings.targets)
    control = Control(settings.state_dir)
    with open_reader(settings.state_dir) as reader:
        chosen = [reader.find_live(name) for name in names] if names else reader.select_live(repo, target)
        if not chosen:
            if repo is not None and not settings.repo_section(repo):
                raise InputError(f"The config does not list {quoted(repo)}, and it has no open request.")
            print("There is nothing to cancel.")
            return
        orders = {cancel_order("job" if each.job else "request", each.id) for each in chosen}
        for order in orders:
            give(control, order)
        if not wait_for(control, lambda: not orders & control.orders()):
            raise UnavailableError(
                "Nothing is cancelled yet, since the daemon is down or held up. "
                "The order is stored, and it will carry it out. See: runferry status"
            )
        for each in chosen:
            print(printable(f"Cancelling {each}"), flush=True)
        if wait:
            have_ended = partial(reader.ask_again, lambda latest: all(map(latest.has_ended, chosen)))
            if not wait_for(control, have_ended, math.inf):
                raise UnavailableError("The daemon stopped before the cluster confirmed it.")
            print("Done: nothing of it runs any more.")
