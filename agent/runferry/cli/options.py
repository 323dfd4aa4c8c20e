"""The options that several commands share, and how their help looks."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from runferry.errors import InputError
from runferry.model.common.wording import quoted, suggestion
from runferry.model.data.plan import Plan
from runferry.model.runfile.plan import assign_targets, target_owner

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
DefaultTarget = Annotated[
    str | None, typer.Option("--target", metavar="NAME", help="The target of the jobs that name none.")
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


class _PlainCommand(TyperCommand):
    """Its help names values by their metavars alone, and not by Python's types."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (each for each in self.params if each.param_type_name == "argument")
        return ["[OPTIONS]", *(str(each.metavar) for each in arguments)]

    def get_help(self, ctx: Any) -> str:
        def plain(match: re.Match[str]) -> str:
            value = "" if not match[1].startswith("-") else " N" if "int" in match[2] else " NAME"
            return f"{match[1]}{value}".ljust(len(match[0]))

        return re.sub(
            r"(?m)(?<=^  )(\S+) <(str|path|int[ \w]*|float[ \w]*|list\[\w+\])>", plain, super().get_help(ctx)
        )


def command_line(commands: Mapping[str, Callable[..., None]]) -> typer.Typer:
    app = typer.Typer(pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(lambda: None)  # or a single command would lose its name
    for name, command in commands.items():
        app.command(name, cls=_PlainCommand)(command)
    return app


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


def with_targets(plan: Plan, known: Collection[str], default: str | None) -> Plan:
    """The daemon goes by the repository's policy, of which a command knows nothing. `--target` stands in for it."""
    if default:
        check_target(default, known)
    elif len(known) > 1 and (
        job := next((job for job in plan.jobs if not job.target and not job.left_out), None)
    ):
        choices = ", ".join(sorted(known))
        raise InputError(f"{job.where}: {target_owner(job)} names no target. Give --target: {choices}.")
    return assign_targets(plan, known, default)
