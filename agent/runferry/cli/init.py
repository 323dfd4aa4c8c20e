"""`runferry init`."""

import os
from pathlib import Path
from textwrap import indent
from typing import Annotated

import typer
from typer import Option

from runferry.cli.options import OperatorConfig
from runferry.errors import InputError
from runferry.model.common.files import read_text
from runferry.model.config.load import MAX_BYTES
from runferry.operator import places
from runferry.operator.setup.keep_alive import Keeper


def command(
    repo: Annotated[
        list[str] | None, Option(metavar="OWNER/NAME", help="A repository to serve. May be repeated.")
    ] = None,
    app_id: Annotated[int | None, Option(min=1, metavar="ID", help="If the App is registered.")] = None,
    app_key: Annotated[
        Path | None, Option(metavar="FILE", help="The App's .pem file, to copy and make private.")
    ] = None,
    api_url: Annotated[str, Option(metavar="URL", help="GitHub's API.")] = "https://api.github.com",
    personal: Annotated[
        bool, Option("--personal", help="The owner is a person, not an organization.")
    ] = False,
    issues: Annotated[bool, Option("--issues", help="Let failed runs open issues.")] = False,
    workspace: Annotated[
        str | None, Option(metavar="DIR", help="Slurm: shared with the nodes. Default: ~/runferry-jobs.")
    ] = None,
    ssh: Annotated[str | None, Option(metavar="USER@HOST", help="Slurm: run its commands there.")] = None,
    ssh_key: Annotated[Path | None, Option(metavar="FILE", help="The key for --ssh, to copy.")] = None,
    known_hosts: Annotated[
        Path | None, Option(metavar="FILE", help="The host key for --ssh, to copy.")
    ] = None,
    kubeconfig: Annotated[Path | None, Option(metavar="FILE", help="Default: the one kubectl uses.")] = None,
    namespace: Annotated[str | None, Option(metavar="NAME", help="Default: the context's.")] = None,
    no_kubernetes: Annotated[bool, Option("--no-kubernetes", help="Do not look for a kubeconfig.")] = False,
    local: Annotated[bool, Option("--local", help="Add a target that runs jobs on this host.")] = False,
    jobs_share_my_account: Annotated[
        bool, Option("--jobs-share-my-account", help="Let jobs run as a user who can read the App's key.")
    ] = False,
    keep_alive: Annotated[Keeper, Option(help="What restarts the daemon.")] = Keeper.SYSTEMD,
    system: Annotated[bool, Option("--system", help="As root: set up a system unit, in /etc.")] = False,
    run_as: Annotated[str, Option(metavar="USER", help="The system unit's user.")] = "runferry",
    state_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Default: ~/.local/state/runferry or /var/lib/runferry.")
    ] = None,
    unit_dir: Annotated[Path | None, Option(metavar="DIR", help="Default: where systemd looks.")] = None,
    config: OperatorConfig = None,
) -> None:
    """Write a config for what this host has, a sealing key, and a unit or a cron entry, and print the next steps.

    On a terminal it asks for what the flags leave open. It never overwrites a file.

    Example: runferry init --repo acme/jax --workspace /nfs/ci
    """
    from runferry.operator.setup import installing, texts  # too slow for --help
    from runferry.operator.setup.choices import Choices, settle

    if system and os.geteuid():
        raise InputError("--system needs root. Without it you get a user unit, which needs none.")
    if system and keep_alive is not Keeper.SYSTEMD:
        raise InputError(
            f"--system sets up a systemd unit, so it does not go with --keep-alive {keep_alive}."
        )
    home = installing.Home(
        config_file=(config or (places.SYSTEM_CONFIG if system else places.user_config())).absolute(),
        unit_dir=unit_dir or (places.SYSTEM_UNITS if system else places.user_units()),
        user=installing.system_user(run_as) if system else None,
        keeper=keep_alive,
    )
    choices = Choices(
        api_url=api_url,
        state_dir=(state_dir or (places.SYSTEM_STATE if system else places.user_state())).absolute(),
        repos=repo or [],
        personal=personal,
        issues=issues,
        app_id=app_id,
        app_key=app_key,
        ssh=ssh,
        ssh_key=ssh_key,
        known_hosts=known_hosts,
        workspace=workspace,
        kubeconfig=kubeconfig,
        namespace=namespace,
        find_kubeconfig=not (no_kubernetes or system),  # root's own is not the daemon's
        local=local,
        jobs_share_my_account=jobs_share_my_account,
    )
    try:
        if home.config_file.exists():
            typer.echo(f"{home.config_file} exists, so it counts, and no flag changes it.")
            text = read_text(home.config_file, str(home.config_file), MAX_BYTES)
        else:
            settle(choices, None if system else Path.home() / "runferry-jobs")
            text = texts.config_text(choices)
        settings = installing.draft(text, home.config_file)
        installing.install(home, settings, text, choices)
    except OSError as error:
        raise InputError(f"Cannot use {error.filename}: {error.strerror}") from None
    to_do = installing.instructions(home, settings, choices.personal, has_app=not installing.lacks_app(text))
    for number, text in enumerate(to_do, start=1):
        typer.echo(f"\n{number}. {indent(text, '   ').lstrip()}")
