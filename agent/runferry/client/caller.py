"""Who is asking: a workflow job, or a person in a clone."""

import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from yarl import URL

from runferry.errors import InputError
from runferry.model.common.base import Json

Environment = Mapping[str, str]

_REPOSITORY = re.compile(r"[\w.-]+/[\w.-]+", re.ASCII)
_REMOTE = re.compile(r"[:/]([\w.-]+/[\w.-]+?)(?:\.git)?/?$", re.ASCII)


@dataclass(frozen=True)
class Caller:
    """The GitHub that the client talks to, the repository, and the token that it uses."""

    api_url: str
    repository: str
    token: str = field(repr=False)
    app_id: int | None = None

    def heeds(self, app: Json) -> bool:
        """Whether this App's word counts. If the caller has named one, no other's does."""
        return self.app_id in (None, app["id"])


@dataclass(frozen=True)
class Issuer:
    """Where a workflow job gets the token that proves its origin."""

    url: str
    token: str = field(repr=False)


def in_workflow(env: Environment) -> bool:
    return env.get("GITHUB_ACTIONS") == "true"


def find_caller(env: Environment, repository: str | None) -> Caller:
    token = (env.get("GH_TOKEN") or env.get("GITHUB_TOKEN") or "").strip()
    if not re.fullmatch(r"[!-~]+", token):
        example = "${{ github.token }}" if in_workflow(env) else "$(gh auth token)"
        raise InputError(f"a GitHub token is needed: set GH_TOKEN to {example}")
    repository = repository or env.get("GITHUB_REPOSITORY") or _origin_remote()
    if not _REPOSITORY.fullmatch(repository):
        raise InputError(f"the repository should read OWNER/NAME, not {repository!r}")
    app_id = env.get("RUNFERRY_APP_ID", "").strip()
    if app_id and not app_id.isdecimal():
        raise InputError(f"RUNFERRY_APP_ID should be the App's number, not {app_id!r}")
    return Caller(
        api_url=_api_url(env),
        repository=repository,
        token=token,
        app_id=int(app_id) if app_id else None,
    )


def find_issuer(env: Environment) -> Issuer | None:
    url, token = env.get("ACTIONS_ID_TOKEN_REQUEST_URL"), env.get("ACTIONS_ID_TOKEN_REQUEST_TOKEN")
    if url and token:
        return Issuer(url, token)
    if in_workflow(env):
        raise InputError(
            "this job cannot prove its origin: give it `permissions: {id-token: write}`. "
            "A pull request from a fork never gets that permission"
        )
    return None


def find_root(file: Path) -> Path:
    """The folder that a run file's paths are relative to: this clone, else the file's, else this folder."""
    tops = (git("-C", str(folder), "rev-parse", "--show-toplevel") for folder in (Path(), file.parent))
    return Path(next(filter(None, tops), Path.cwd()))


def git(*arguments: str) -> str:
    """What git printed; nothing where it failed or is not installed."""
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, text=True, timeout=30, check=True)
    except (OSError, ValueError, subprocess.SubprocessError):
        return ""
    return done.stdout.strip()


def _api_url(env: Environment) -> str:
    text = (env.get("GITHUB_API_URL") or "https://api.github.com").strip().rstrip("/")
    with suppress(ValueError):
        if (url := URL(text)).scheme in ("http", "https") and url.host:
            return text
    raise InputError(f"GITHUB_API_URL should read https://HOST/api/v3, not {text!r}")


def _origin_remote() -> str:
    found = _REMOTE.search(git("remote", "get-url", "origin"))
    if not found:
        raise InputError("no git remote `origin` names a repository here: use --repo OWNER/NAME")
    return found[1]
