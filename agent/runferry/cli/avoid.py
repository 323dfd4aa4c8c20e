"""`runferry avoid`."""

from typing import Annotated

import typer

from runferry.cli.options import OperatorConfig
from runferry.errors import InputError
from runferry.model.common.wording import quoted, suggestion
from runferry.model.config.sections import Config
from runferry.model.rules.bad_nodes import NODE_NAME
from runferry.operator.ordering import give, wait_until_taken
from runferry.operator.places import load_own_config
from runferry.store.control import Control, NodeOrder


def command(
    nodes: Annotated[list[str], typer.Argument(metavar="NODE...", help="As the scheduler names it.")],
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
    for node in nodes:
        if not NODE_NAME.fullmatch(node):
            raise InputError(f"{quoted(node)} is not the name of a node. Give each name in full, one by one.")
    orders = [NodeOrder("clear" if undo else "avoid", target, node) for node in nodes]
    for order in orders:
        control.take_back(order._replace(verb="avoid" if undo else "clear").name)
        give(control, order.name)
    wait_until_taken(control, lambda: not {order.name for order in orders} & control.orders())
    print(f"New jobs on {target} {'may use' if undo else 'avoid'} {', '.join(nodes)}.")


def _cluster(config: Config, name: str | None) -> str:
    clusters = [each for each, section in config.targets.items() if section.kind != "local"]
    if name is None and len(clusters) == 1:
        return clusters[0]
    if name is None or name not in clusters:
        raise InputError(f"--target must name a target that has nodes.{suggestion(name or '', clusters)}")
    return name
