"""The options that several commands share."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated

import typer

from runferry.errors import InputError
from runferry.model.common.wording import quoted, suggestion

Vars = Annotated[
    list[str] | None,
    typer.Option("--var", metavar="NAME=VALUE", help="Set one of the run file's vars. May be repeated."),
]
Only = Annotated[
    list[str] | None,
    typer.Option(
        "--only", metavar="JOB", help="Take just this job (key, name or slug) and its needs. May be repeated."
    ),
]
TargetsConfig = Annotated[
    Path | None,
    typer.Option(
        "--config", metavar="FILE", help="A config.toml, of which only targets and storage are used."
    ),
]
OperatorConfig = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE",
        envvar="RUNFERRY_CONFIG",
        help="Default: ~/.config/runferry/config.toml, else /etc/runferry/config.toml.",
    ),
]


Secrets = Annotated[
    list[str] | None,
    typer.Option("--secret", metavar="NAME", help="Send the variable NAME as a secret. May be repeated."),
]
Queue = Annotated[
    str,
    typer.Option("--queue", metavar="Q", envvar="RUNFERRY_QUEUE", help="The queue that the daemon serves."),
]
Out = Annotated[
    Path | None,
    typer.Option("--out", metavar="DIR", help="Write result.json, logs and artifacts to this folder."),
]
Repo = Annotated[
    str | None,
    typer.Option("--repo", metavar="OWNER/NAME", help="Default: the workflow's, or the git remote `origin`."),
]


def parse_vars(pairs: Iterable[str] | None) -> dict[str, str]:
    """The last value of a name counts. Names and values are checked with the run file."""
    values = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise InputError(f"--var takes NAME=VALUE, but got {quoted(pair)}.")
        values[name] = value
    return values


def check_target(name: str, known: Collection[str]) -> None:
    if name not in known:
        raise InputError(f"The config has no target {quoted(name)}.{suggestion(name, known)}")
