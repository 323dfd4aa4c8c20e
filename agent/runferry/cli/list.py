"""`runferry list`."""

import json
import re
import time
from typing import Annotated

from rich.console import Console, Group
from typer import Option

from runferry.cli.options import OperatorConfig
from runferry.errors import InputError
from runferry.operator import status, status_view
from runferry.operator.places import load_config_in_use
from runferry.operator.reading import open_reader

LARGEST = 2**62  # SQLite's integers end soon after


def command(
    repo: Annotated[str | None, Option(metavar="OWNER/NAME", help="Of this repository.")] = None,
    actor: Annotated[str | None, Option(metavar="LOGIN", help="By this person or bot.")] = None,
    run: Annotated[int | None, Option(min=1, metavar="ID", help="Of this workflow run.")] = None,
    commit: Annotated[str | None, Option(metavar="SHA", help="For this commit. Its start is enough.")] = None,
    pull: Annotated[int | None, Option(min=1, metavar="N", help="For this pull request.")] = None,
    failed: Annotated[bool, Option("--failed", help="Those that failed, or were refused or lost.")] = False,
    limit: Annotated[int, Option(min=1, metavar="N", help="At most this many.")] = 20,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    config: OperatorConfig = None,
) -> None:
    """List requests, newest first and refused ones too. It also works while the daemon is down.

    Example: runferry list --repo acme/jax --pull 412 --failed
    """
    if commit is not None and not re.fullmatch(r"[0-9a-fA-F]{4,64}", commit):
        raise InputError("--commit takes a commit's hash, or at least its first 4 characters.")
    if max(run or 0, pull or 0, limit) > LARGEST or not f"{repo}{actor}".isprintable():
        raise InputError("A number is too large, or a name holds a character that GitHub does not allow.")
    with open_reader(load_config_in_use(config).state_dir) as reader:
        entries = reader.entries(
            limit + 1, repository=repo, actor=actor, run=run, commit=commit, pull=pull, failed=failed or None
        )
    data = status.listed(entries, limit, time.time())
    if as_json:
        print(json.dumps(data, indent=2))
    else:
        status_view.show(Console(highlight=False, markup=False), Group(*status_view.listed(data)))
