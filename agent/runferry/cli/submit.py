"""`runferry submit`."""

from pathlib import Path
from typing import Annotated

import typer

from runferry.cli.options import Only, Out, Queue, Repo, Secrets, Vars, parse_vars
from runferry.client.caller import find_root
from runferry.client.launch import launch, open_session
from runferry.client.request.compose import ACCEPT_SECONDS, QUEUE, Order, path_in, read_secrets
from runferry.client.session import Surroundings


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The run file.")],
    var: Vars = None,
    secret: Secrets = None,
    only: Only = None,
    name_suffix: Annotated[
        str, typer.Option(metavar="TEXT", help="Add this to the request's name, as in `ci (TEXT)`.")
    ] = "",
    queue: Queue = QUEUE,
    out: Out = None,
    detach: Annotated[bool, typer.Option("--detach", help="Exit once the daemon has accepted it.")] = False,
    public_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="RUNFERRY_PUBLIC_KEY", help="The daemon's key, for --secret."),
    ] = None,
    accept_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="Withdraw it if no daemon has taken it by then.")
    ] = ACCEPT_SECONDS,
    repo: Repo = None,
    ref: Annotated[
        str | None,
        typer.Option("--ref", metavar="REF", help="A branch, tag or commit. Default: this clone's."),
    ] = None,
) -> None:
    """Post a request, follow it and relay its logs. SIGINT or SIGTERM cancels it.

    The token comes from GH_TOKEN or GITHUB_TOKEN. Exit codes: 0 success, 1 the request did not succeed,
    2 bad input or a refusal, 3 no daemon or no GitHub, 130 a signal.

    Example: runferry submit ci/nightly.yml --var IMAGE=ghcr.io/acme/jax:latest --out results
    """

    async def flow(around: Surroundings) -> int:
        root = find_root(file)
        order = Order(
            file=path_in(root, file),
            root=root,
            queue=queue,
            ref=ref,
            vars=parse_vars(var),
            secrets=read_secrets(secret or (), around.env),
            public_key=public_key,
            only=tuple(only or ()),
            name_suffix=name_suffix,
            detach=detach,
            accept_seconds=accept_timeout,
        )
        async with open_session(around, repo) as session:
            return await session.submit(order)

    launch(flow, out)
