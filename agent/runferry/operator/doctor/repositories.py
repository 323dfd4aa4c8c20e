"""The App on each listed repository: installation, permissions, quota, and workflows that it would set off."""

import asyncio
import base64
import re
import time
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote

from runferry.errors import InputError
from runferry.github import queue
from runferry.github.api import Api, parse_time
from runferry.github.errors import LimitedError, RejectedError
from runferry.github.installations import Installations
from runferry.github.source.fetcher import TARBALL_LACKS, SourceFetcher
from runferry.model.common.yaml import read_documents, to_data
from runferry.model.config.sections import Config
from runferry.model.data.origin import Repository
from runferry.model.protocol.acceptance import DaemonName
from runferry.model.protocol.payload import TASK
from runferry.operator.app import ISSUES, PERMISSIONS
from runferry.results.wording import duration
from runferry.store import database, queries
from runferry.targets.interface import Diagnosis

LOW_QUOTA = 0.25  # the daemon stops polling at about a fifth, and keeps the rest for verdicts
MAX_REPOSITORIES = 20  # each costs a call for each of its workflows
TRIGGERS = {"deployment", "deployment_status"}
FILTER = re.compile(r"github\.event\.deployment(_status)?\.(task|environment)\b")
QUOTA_FIX = "Wait for the hour to end. If it recurs, give this daemon an App that nothing else uses."


async def diagnose(config: Config, api: Api, install_link: str) -> AsyncIterator[Diagnosis]:
    try:
        installations = Installations(api)
        installed = await installations.repositories({name.lower().split("/")[0] for name in config.repos})
        for unanswered in installations.unanswered.values():
            raise unanswered
        served = [repository for repository in installed if config.repo_section(repository.name)]
        names = {repository.name.lower() for repository in served}
        names |= {f"{name.partition('/')[0]}/*" for name in names}
        for name in config.repos:
            if name.lower() not in names:
                detail = f"The App is not installed on {name}, or is suspended there"
                yield Diagnosis("installation", "failure", detail, f"Install it: {install_link}")
        for installation in dict.fromkeys(repository.installation for repository in served):
            yield (quota := _quota(api, installation))
            if quota.status == "failure":
                return
        for repository in served[:MAX_REPOSITORIES]:
            yield (permissions := await _permissions(config, api, repository))
            if permissions.status == "ok":
                yield await _workflows(api, repository)
                yield await _checkout(config, api, repository)
                if duplicate := await _other_daemon(config, api, repository):
                    yield duplicate
        if len(served) > MAX_REPOSITORIES:
            detail = f"Only {MAX_REPOSITORIES} of {len(served)} were examined"
            yield Diagnosis(
                "repositories", "warning", detail, "Run doctor on a config that lists the others."
            )
    except LimitedError as error:
        yield Diagnosis("quota", "failure", str(error), QUOTA_FIX)


async def _other_daemon(config: Config, api: Api, repository: Repository) -> Diagnosis | None:
    """Looks at who accepted the last day's latest requests."""
    created_at = await asyncio.to_thread(_record_created_at, config)
    params: dict[str, str | int] = {"environment": config.github.queue, "task": TASK, "per_page": 3}
    for deployment in await api.get(repository, "/deployments", params):
        for status in queue.answers_by(
            await api.login(), await api.get(repository, queue.statuses_path(deployment["id"]))
        ):
            name, at = DaemonName.in_status(status["description"]), parse_time(status["created_at"])
            if (
                name
                and name.record_created_ms != int(created_at * 1000)
                and at > max(created_at, time.time() - 86400)
            ):
                detail = f"Daemon {name} has accepted requests of {repository.name} with this App and queue"
                return Diagnosis("other daemon", "warning", detail, "Stop one, or give each its own `queue`.")
    return None


def _record_created_at(config: Config) -> float:
    with database.reading(config.state_dir) as connection:
        return queries.created_at(connection)


def _quota(api: Api, installation: int) -> Diagnosis:
    quota = api.budgets[installation].quotas.get("core")
    if quota is None:
        return Diagnosis("quota", "ok", "This GitHub sets no limit")
    detail = (
        f"{quota.remaining:,} of {quota.limit:,} calls left for {duration(max(0, quota.reset - time.time()))}"
    )
    if quota.remaining < quota.limit * LOW_QUOTA:
        return Diagnosis("quota", "failure", detail, QUOTA_FIX)
    return Diagnosis("quota", "ok", detail)


async def _permissions(config: Config, api: Api, repository: Repository) -> Diagnosis:
    installation = (await api.as_app("GET", f"/repos/{repository.name}/installation")).json()
    section, granted = config.repo_section(repository.name), installation["permissions"]
    needed = PERMISSIONS | (ISSUES if section and any(each.issues for each in section.all_policies()) else {})
    missing = [
        f"{name}: {level}" for name, level in needed.items() if granted.get(name) not in (level, "write")
    ]
    if not missing:
        return Diagnosis("installation", "ok", f"{repository.name} grants all that is needed")
    fix = f"Add them under Permissions in the App's settings, then accept them at {installation['html_url']}"
    return Diagnosis(
        "permissions", "failure", f"On {repository.name} the App lacks {', '.join(missing)}", fix
    )


async def _checkout(config: Config, api: Api, repository: Repository) -> Diagnosis:
    obstacle = await SourceFetcher(config, api, use_git=True).obstacle(repository)
    if obstacle is None:
        return Diagnosis("checkout", "ok", f"git can fetch {repository.name}")
    detail = (
        f"git cannot fetch {repository.name}: {obstacle}. {TARBALL_LACKS}. They fail if `export-ignore` leaves "
        "files out, or if they ask for `fetch-depth`, `submodules` or `lfs`"
    )
    return Diagnosis(
        "checkout", "warning", detail, f"Install git 2.31 or later, and let it reach {repository.html_url}"
    )


async def _workflows(api: Api, repository: Repository) -> Diagnosis:
    try:
        listed = await api.get(repository, "/contents/.github/workflows")
    except RejectedError as error:
        if error.status != 404:
            raise
        listed = []
    files = [
        each["path"] for each in listed if each["type"] == "file" and re.search(r"\.ya?ml$", each["path"])
    ]
    triggered = []
    for path in files:
        content = (await api.get(repository, f"/contents/{quote(path)}"))["content"]
        if is_triggered(base64.b64decode(content).decode("utf-8-sig", errors="replace")):
            triggered.append(path)
    if not triggered:
        return Diagnosis("workflows", "ok", f"None in {repository.name} reacts to runferry's deployments")
    detail = f"In {repository.name}, each request would also start {', '.join(triggered)}"
    return Diagnosis(
        "workflows", "failure", detail, "Give its jobs `if: github.event.deployment.task != 'runferry'`."
    )


def is_triggered(workflow: str) -> bool:
    """A workflow that looks at the deployment's task or environment is taken to leave ours alone."""
    if "deployment" not in workflow or FILTER.search(workflow):
        return False
    try:
        data: Any = to_data(read_documents(workflow, "workflow")[0])
        events = data["on"]
        return not TRIGGERS.isdisjoint([events] if isinstance(events, str) else events)
    except (InputError, LookupError, TypeError):  # GitHub would not run it either
        return False
