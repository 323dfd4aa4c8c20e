"""The way to GitHub (proxy, clock, key, the issuer of tokens), and then the App on each listed repository."""

import asyncio
import base64
import re
import time
from collections.abc import AsyncIterator
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote

from yarl import URL

from runferry.errors import InputError, RunferryError, UnavailableError
from runferry.github import queue
from runferry.github.api import Api, load_app_key, parse_time
from runferry.github.installations import Installations
from runferry.github.source.fetcher import SourceFetcher
from runferry.github.source.git import OLDEST_GIT
from runferry.github.transport import (
    API_HEADERS,
    LimitedError,
    RejectedError,
    Response,
    Transport,
    open_transport,
    proxy_for,
)
from runferry.model.common.yaml import read_documents, to_data
from runferry.model.config.sections import Config
from runferry.model.data.origin import Repository
from runferry.model.protocol.payload import TASK
from runferry.model.protocol.texts import DaemonName
from runferry.operator.app import ISSUES, PERMISSIONS, STATUSES, site_of
from runferry.results.wording import duration
from runferry.store import database, queries
from runferry.targets.interface import Diagnosis
from runferry.trust.oidc import issuer_of

MAX_SKEW_SECONDS = 30  # tokens and accept-by times allow 60
LOW_QUOTA = 0.25  # the daemon stops polling at about a fifth, and keeps the rest for verdicts
MAX_REPOSITORIES = 20  # each costs a call for each of its workflows
TRIGGERS = {"deployment", "deployment_status"}
FILTER = re.compile(r"github\.event\.deployment(_status)?\.(task|environment)\b")
QUOTA_FIX = "Wait for the hour to end. If it recurs, give this daemon an App that nothing else uses."


async def diagnose(config: Config) -> AsyncIterator[Diagnosis]:
    """Each check needs those before it."""
    try:
        async with open_transport(config.github.ca_file) as transport:
            async for diagnosis in _in_order(config, transport):
                yield diagnosis
    except InputError as error:
        yield Diagnosis("CA file", "failure", str(error), "Correct `ca_file` in [github].")
    except RunferryError as error:
        yield Diagnosis("GitHub", "failure", str(error), "Try again, and look at GitHub's status page.")


async def _in_order(config: Config, transport: Transport) -> AsyncIterator[Diagnosis]:
    url = config.github.api_url.rstrip("/")
    try:
        response = await transport.send("GET", f"{url}/rate_limit", API_HEADERS)
    except UnavailableError as error:
        yield _unreachable(url, error)
        return
    yield Diagnosis("connection", "ok", f"{url} answers{_by_way_of(url)}")
    yield _clock(response)
    yield await _issuer(config, transport)
    try:
        api = Api(config.github, load_app_key(config.github.private_key_file), transport, time.time)
        app = (await api.as_app("GET", "/app")).json()
    except InputError as error:
        fix = 'Press "Generate a private key" on the App\'s settings page, and put the file there.'
        yield Diagnosis("App key", "failure", str(error), fix)
    except RejectedError as error:
        fix = f"Check `api_url`, and that `app_id` and the key are of one App in the settings at {site_of(url)}."
        yield Diagnosis("App", "failure", str(error), fix)
    else:
        yield Diagnosis("App", "ok", f"The key is that of {app['slug']} ({app['id']})")
        async for diagnosis in _repositories(config, api, f"{app['html_url']}/installations/new"):
            yield diagnosis


def _by_way_of(url: str) -> str:
    proxy = proxy_for(url)
    return f" through the proxy {URL(proxy).with_user(None)}" if proxy else ""


def _unreachable(url: str, error: UnavailableError) -> Diagnosis:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return Diagnosis("connection", "failure", str(error), "Set `ca_file` in [github] to your site's CA.")
    if proxy_for(url):
        fix = "Correct HTTPS_PROXY, or name the host in NO_PROXY: here, and in the unit's `environment` file."
        return Diagnosis("proxy", "failure", f"No answer{_by_way_of(url)}: {error}", fix)
    fix = "Check `api_url`. If this host needs a proxy, set HTTPS_PROXY: here, and in the unit's `environment` file."
    return Diagnosis("connection", "failure", str(error), fix)


def _clock(response: Response) -> Diagnosis:
    try:
        ahead = time.time() - parsedate_to_datetime(response.headers.get("date", "")).timestamp()
    except ValueError:
        return Diagnosis("clock", "warning", "GitHub's reply has no date to compare with", "Check `api_url`.")
    if abs(ahead) <= MAX_SKEW_SECONDS:
        return Diagnosis("clock", "ok", f"Within {MAX_SKEW_SECONDS} s of GitHub's")
    detail = (
        f"It is {abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} GitHub's, so tokens get refused"
    )
    return Diagnosis("clock", "failure", detail, "Ask an admin to turn on NTP: timedatectl set-ntp true")


async def _issuer(config: Config, transport: Transport) -> Diagnosis:
    issuer = issuer_of(config.github)
    try:
        response = await transport.send("GET", f"{issuer}/.well-known/openid-configuration", {})
        if response.status == 200 and "jwks_uri" in response.json():
            return Diagnosis("OIDC issuer", "ok", f"{issuer} answers")
        detail = f"{issuer} answered {response.status}, and names no signing keys"
    except UnavailableError as error:
        detail = str(error)
    fix = f"No workflow's request can be verified. Allow {URL(issuer).host} in the firewall, or set `oidc_issuer`."
    return Diagnosis("OIDC issuer", "failure", detail, fix)


async def _repositories(config: Config, api: Api, install_link: str) -> AsyncIterator[Diagnosis]:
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
        statuses = await api.get(repository, queue.statuses_path(deployment["id"]))
        for status in queue.answers_by(await api.login(), statuses):
            name, at = DaemonName.in_status(status["description"]), parse_time(status["created_at"])
            is_another = name and name.record_created_ms != int(created_at * 1000)
            if is_another and at > max(created_at, time.time() - 86400):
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
    if not missing and granted.items() >= STATUSES.items():
        return Diagnosis("installation", "ok", f"{repository.name} grants all that is needed")
    fix = f"Add them under Permissions in the App's settings, then accept them at {installation['html_url']}"
    if not missing:
        detail = "Without statuses: write, branch protection cannot name the App as a required check's source"
        return Diagnosis("permissions", "warning", f"{detail} on {repository.name}", fix)
    return Diagnosis(
        "permissions", "failure", f"On {repository.name} the App lacks {', '.join(missing)}", fix
    )


async def _checkout(config: Config, api: Api, repository: Repository) -> Diagnosis:
    obstacle = await SourceFetcher(config, api).obstacle(repository)
    if obstacle is None:
        return Diagnosis("checkout", "ok", f"git can fetch {repository.name}")
    fix = f"Install git {OLDEST_GIT} or later on the daemon's host, and let it reach {repository.html_url}"
    return Diagnosis("checkout", "failure", f"git cannot fetch {repository.name}: {obstacle}", fix)


async def _workflows(api: Api, repository: Repository) -> Diagnosis:
    # It goes down folder by folder, since a 404 would be believed only once the token is no longer young.
    try:
        listed = await api.get(repository, "/contents")
    except RejectedError as error:
        if error.status != 404:  # which an empty repository gives
            raise
        listed = []
    for folder in (".github", ".github/workflows"):
        is_there = any(each["path"] == folder and each["type"] == "dir" for each in listed)
        listed = await api.get(repository, f"/contents/{folder}") if is_there else []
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
