"""`runferry try`."""

from pathlib import Path
from typing import Annotated

import typer

from runferry.cli.options import DefaultTarget, Only, Out, Queue, Secrets, TargetsConfig, Vars, parse_vars
from runferry.client.launch import launch
from runferry.client.request.compose import QUEUE, Order, path_in, read_secrets
from runferry.client.session import Surroundings
from runferry.model.config.load import load_config

EXAMPLE = Path(__file__).with_name("trial") / "example" / "example.yml"


def command(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="The run file. Default: a bundled example.")
    ] = None,
    config: TargetsConfig = None,
    target: DefaultTarget = None,
    web: Annotated[bool, typer.Option("--web", help="Serve a page that shows the checks.")] = False,
    var: Vars = None,
    secret: Secrets = None,
    only: Only = None,
    queue: Queue = QUEUE,
    out: Out = None,
    detach: Annotated[bool, typer.Option("--detach", help="Submit it detached, then wait for it.")] = False,
    keep: Annotated[bool, typer.Option("--keep", help="Leave the jobs' workspaces, and say where.")] = False,
    shell: Annotated[
        bool, typer.Option("--shell", help="Open a shell in place of the commands of the --only job.")
    ] = False,
) -> None:
    """Run a file with no GitHub App and no set-up: client, daemon and a stand-in for GitHub in one process.

    Jobs get the current folder, less what git ignores. Without --config every target is a local process.

    Example: runferry try ci/nightly.yml --config cluster.toml --out results
    """

    async def flow(around: Surroundings) -> int:
        from runferry.cli.trial.run import Trial, run_trial  # the whole daemon: too slow for --help

        base = load_config(config, only_targets=True) if config else None
        root = Path.cwd() if file else EXAMPLE.parent
        variables = parse_vars(var)
        if not file and base and base.targets:  # the example takes its target from a var
            variables.setdefault("TARGET", target or next(iter(base.targets)))
        order = Order(
            file=path_in(root, file or EXAMPLE),
            root=root,
            queue=queue,
            vars=variables,
            only=tuple(only or ()),
            detach=detach,
        )
        if not file:
            around.view.say(f"running the bundled example, {EXAMPLE}")
        secrets = read_secrets(secret or (), around.env)
        return await run_trial(Trial(order, secrets, base, web, keep, target, shell), around)

    launch(flow, out)
