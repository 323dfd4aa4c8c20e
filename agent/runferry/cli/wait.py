"""`runferry wait`."""

from typing import Annotated

import typer

from runferry.cli.options import Out, Queue, Repo
from runferry.client.launch import launch, open_session
from runferry.client.request.compose import QUEUE
from runferry.client.session import Surroundings


def command(
    request: Annotated[str, typer.Argument(metavar="REQUEST", help="The id that `submit` printed.")],
    out: Out = None,
    queue: Queue = QUEUE,
    repo: Repo = None,
) -> None:
    """Follow a request that was posted earlier. A signal stops the following, not the request.

    Exit codes are those of `submit`.

    Example: runferry wait 5f0c2b7e91d4a3c6 --out results
    """

    async def flow(around: Surroundings) -> int:
        async with open_session(around, repo) as session:
            return await session.wait(request.strip(), queue)

    launch(flow, out)
