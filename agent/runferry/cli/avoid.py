"""`runferry avoid`."""

import asyncio
import re
from typing import Annotated

import typer

from runferry.cli.options import OperatorConfig
from runferry.errors import InputError, UnavailableError
from runferry.model.common.wording import quoted, suggestion
from runferry.model.config.sections import Config
from runferry.model.rules.bad_nodes import NODE_NAME
from runferry.operator.ordering import give, wait_until_taken
from runferry.operator.places import load_own_config
from runferry.operator.targets import connected
from runferry.results.tail import printable
from runferry.store.control import Control, NodeOrder
from runferry.targets.slurm import hostlist

MAX_NODES = 1000
HOSTLIST = re.compile(r"(?:[\w.,-]|\[\d{1,9}(?:[-,]\d{1,9})*\])+", re.ASCII)


def command(
    nodes: Annotated[
        list[str],
        typer.Argument(metavar="NODE...", help="As the scheduler names it, or a list such as n[1-4]."),
    ],
    target: Annotated[str | None, typer.Option(help="Needed if there are several clusters.")] = None,
    undo: Annotated[
        bool, typer.Option("--undo", help="Use the node again, and forget its failures.")
    ] = False,
    config: OperatorConfig = None,
) -> None:
    """Keep new jobs off a node until --undo, unless they can run nowhere else. The node is not drained.

    --undo also clears a node that failed its health check.

    Example: runferry avoid dgx07 --target dgx
    """
    settings = load_own_config(config)
    target, control = _cluster(settings, target), Control(settings.state_dir)
    named, nodes = ", ".join(nodes), _expand(nodes)
    if not undo:
        asyncio.run(_require_known(settings, target, nodes))
    orders = [NodeOrder("clear" if undo else "avoid", target, node) for node in nodes]
    for order in orders:
        control.take_back(order._replace(verb="avoid" if undo else "clear").name)
        give(control, order.name)
    wait_until_taken(control, lambda: not {order.name for order in orders} & control.orders())
    print(f"New jobs on {target} {'may use' if undo else 'avoid'} {named}.")


def _expand(words: list[str]) -> list[str]:
    if hostlist.count(",".join(words)) > MAX_NODES:
        raise InputError(f"It takes at most {MAX_NODES:,} nodes at a time.")
    for word in words:
        names = hostlist.expand(word) if HOSTLIST.fullmatch(word) else []
        if not (names and all(map(NODE_NAME.fullmatch, names))):
            raise InputError(f"{quoted(word)} is neither the name of a node nor a list such as n[1-4,7].")
    return hostlist.expand(",".join(words))


async def _require_known(config: Config, name: str, nodes: list[str]) -> None:
    """A cluster that is down, or does not let this account see its nodes, is no reason to refuse the order."""
    try:
        async with connected(config, name) as target:
            unknown = await target.unknown_nodes(nodes)
    except UnavailableError as error:
        typer.echo(printable(f"runferry: the names could not be checked: {error}"), err=True)
        return
    if unknown:
        raise InputError(f"{name} has no node {', '.join(unknown[:10])}, so nothing was changed.")


def _cluster(config: Config, name: str | None) -> str:
    clusters = [each for each, section in config.targets.items() if section.kind != "local"]
    if name is None and len(clusters) == 1:
        return clusters[0]
    if name is None or name not in clusters:
        raise InputError(f"--target must name a target that has nodes.{suggestion(name or '', clusters)}")
    return name
