"""Settles what goes into a new config: flags first, then what this host has, then questions on a terminal."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer

from runferry.errors import InputError
from runferry.github.api import load_app_key
from runferry.model.common.files import read_text
from runferry.model.common.yaml import MAX_BYTES, read_documents, to_data
from runferry.operator.app import registration_link
from runferry.trust.exposure import SAFE_LAYOUTS

SHARE_QUESTION = (
    "Jobs would run as the daemon's own Unix user. Whoever can push a branch could then read that user's files,\n"
    "take the App's key, forge checks and change the config. Do you trust them all with that?"
)


@dataclass
class Choices:
    """The answers from which `init` writes a config."""

    api_url: str
    state_dir: Path
    repos: list[str]
    personal: bool = False
    issues: bool = False
    app_id: int | None = None
    app_key: Path | None = None
    ssh: str | None = None
    ssh_key: Path | None = None
    known_hosts: Path | None = None
    workspace: str | None = None
    kubeconfig: Path | None = None
    namespace: str | None = None
    find_kubeconfig: bool = True
    local: bool = False
    context: str | None = None
    jobs_share_my_account: bool = False

    @property
    def owner(self) -> str:
        return self.repos[0].partition("/")[0]


def settle(choices: Choices, default_workspace: Path | None) -> None:
    asking = sys.stdin.isatty()
    if not choices.repos and asking:
        choices.repos = typer.prompt("Repositories to serve (OWNER/NAME, with spaces between)").split()
    if not choices.repos:
        raise InputError("Name the repository to serve: --repo OWNER/NAME")
    if bad := [name for name in choices.repos if name.count("/") != 1 or not all(name.split("/"))]:
        raise InputError(f"A repository reads OWNER/NAME or OWNER/*, not {bad[0]!r}")
    if (choices.ssh_key or choices.known_hosts) and not choices.ssh:
        raise InputError("--ssh-key and --known-hosts go with --ssh.")
    _settle_slurm(choices, asking, default_workspace)
    _settle_kubernetes(choices, asking)
    if not (choices.workspace or choices.kubeconfig or choices.local):
        raise InputError(
            "Found neither sbatch nor a kubeconfig. Load Slurm's module, or give --ssh, --kubeconfig or --local."
        )
    runs_here = choices.local or (choices.workspace and not choices.ssh)
    if asking and runs_here and not choices.jobs_share_my_account:
        choices.jobs_share_my_account = typer.confirm(SHARE_QUESTION, default=False)
        if not choices.jobs_share_my_account:
            raise InputError(f"Nothing was written. {SAFE_LAYOUTS}")
    if asking and choices.app_id is None:
        _ask_for_app(choices)


def _settle_slurm(choices: Choices, asking: bool, default_workspace: Path | None) -> None:
    if not (choices.ssh or choices.workspace):
        if not (sbatch := shutil.which("sbatch")):
            return
        typer.echo(f"Found {sbatch}")
    if not choices.workspace:
        default = str(default_workspace) if default_workspace and not choices.ssh else None
        question = "A folder for jobs that the compute nodes can see"
        choices.workspace = typer.prompt(question, default=default) if asking else default
    if not choices.workspace:
        raise InputError("Name a folder for jobs that the compute nodes can see: --workspace DIR")
    if not choices.ssh:
        choices.workspace = str(Path(choices.workspace).expanduser().absolute())


def _settle_kubernetes(choices: Choices, asking: bool) -> None:
    given = choices.kubeconfig
    path = given or Path(
        os.environ.get("KUBECONFIG", "").split(os.pathsep)[0] or Path.home() / ".kube/config"
    )
    if not given and not (choices.find_kubeconfig and os.access(path, os.R_OK)):
        return
    context, namespace = _current_context(path)
    if not given:
        typer.echo(f"Found {path}, with the context {context}")
        if asking and not typer.confirm("Run jobs on that cluster?", default=True):
            return
    if asking and not choices.namespace:
        namespace = typer.prompt("Its namespace for jobs", default=namespace)
    choices.kubeconfig, choices.context = path.absolute(), context
    choices.namespace = choices.namespace or namespace


def _current_context(path: Path) -> tuple[str | None, str]:
    """It is written into the config, so that a later `kubectl config use-context` does not move the jobs."""
    documents = read_documents(read_text(path, str(path), MAX_BYTES), str(path))
    try:
        data: Any = to_data(documents[0], lambda scalar: None if scalar.is_null else scalar.text)
        current = data.get("current-context") or None
        contexts = {each["name"]: each["context"] for each in data.get("contexts") or ()}
        return current, contexts.get(current, {}).get("namespace") or "default"
    except (LookupError, AttributeError, TypeError):
        raise InputError(f"{path} is not a kubeconfig. To do without one, give --no-kubernetes.") from None


def _ask_for_app(choices: Choices) -> None:
    if not choices.personal:
        choices.personal = not typer.confirm(f"Is {choices.owner} an organization?", default=True)
    link = registration_link(choices.api_url, choices.owner, choices.personal, choices.issues)
    typer.echo(f"\nRegister the GitHub App here. The form is filled in:\n\n{link}\n")
    typer.echo('Then press "Generate a private key", copy that file to this host, and press "Install App".\n')
    choices.app_id = typer.prompt("Its App ID (0 to fill it in later)", default=0, type=int) or None
    while choices.app_id and not choices.app_key:
        if not (answer := typer.prompt("Its .pem file (nothing to add it later)", "", show_default=False)):
            return
        try:
            load_app_key(path := Path(answer.strip()).expanduser())
            choices.app_key = path
        except InputError as error:
            typer.echo(error)
