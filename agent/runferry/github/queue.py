"""The queue of requests: a repository's deployments, and their statuses."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from runferry.errors import UnavailableError
from runferry.github.api import Api, Params, parse_time
from runferry.github.budget import Cost, Priority
from runferry.model.data.origin import Repository
from runferry.model.protocol.payload import TASK

PAGE_SIZE = 30  # a payload can take 60 KB
MAX_PAGES = 30
OVERLAP_SECONDS = 300  # a deployment may appear in the list later than a newer one

MAX_REPOSITORIES_PER_QUERY = 100
LATEST_QUERY = """query($ids: [ID!]!, $queue: String!) { nodes(ids: $ids) { ... on Repository {
    deployments(environments: [$queue], orderBy: {field: CREATED_AT, direction: ASC}, last: 5) {
        nodes { databaseId updatedAt }
    }
} } }"""

Deployment = dict[str, Any]


@dataclass
class Cursor:
    """Which deployments have been dealt with: all up to `floor`, and those in `seen`."""

    floor: int = 0
    seen: set[int] = field(default_factory=set)

    def __contains__(self, deployment_id: int) -> bool:
        return deployment_id <= self.floor or deployment_id in self.seen

    def advance(self, listed: list[Deployment], now: float) -> None:
        for deployment in sorted(listed, key=lambda each: each["id"]):
            if deployment["id"] not in self or parse_time(deployment["created_at"]) > now - OVERLAP_SECONDS:
                break
            self.floor = max(self.floor, deployment["id"])
        self.seen = {each for each in self.seen if each > self.floor}


class DeploymentQueue:
    """Lists one repository's deployments. GitHub does not promise the newest first, so either order works."""

    def __init__(self, api: Api, repository: Repository) -> None:
        self.repository = repository
        self._api = api
        self._front = 1  # the page on which a new deployment will appear
        self._etag: str | None = None

    async def poll(self, floor: int) -> list[Deployment] | None:
        """Everything newer than `floor`, and some that is not. None if nothing has changed."""
        listed: list[Deployment] = []
        query: Params = {"environment": self._api.config.queue, "task": TASK, "per_page": PAGE_SIZE}
        front, front_etag = self._front, None
        for page in range(self._front, self._front + MAX_PAGES):
            params = {**query, "page": page}
            etag = self._etag if page == self._front else None
            response = await self._api.read(self.repository, "/deployments", params, etag, Priority.POLL)
            if response.status == 304:
                return None
            found = response.json()
            listed += found
            oldest_first = self._front > 1 or (len(listed) > 1 and listed[0]["id"] < listed[-1]["id"])
            if oldest_first or page == 1:
                front, front_etag = page, response.headers.get("etag")
            if len(found) < PAGE_SIZE or not (oldest_first or found[-1]["id"] > floor):
                break
            if oldest_first:
                front, front_etag = page + 1, None
        self._front, self._etag = front, front_etag
        return listed

    def forget(self) -> None:
        """Have the next poll list everything again."""
        self._front, self._etag = 1, None


async def latest_deployments(api: Api, repositories: Sequence[Repository]) -> dict[int, dict[int, str]]:
    """For each repository's id, its last few deployments: their ids, and when each last changed.

    One call answers for up to MAX_REPOSITORIES_PER_QUERY of one installation, less any that GitHub cannot read.
    """
    variables = {"ids": [repository.node_id for repository in repositories], "queue": api.config.queue}
    installation = api.installation_of(repositories[0])
    reply = await api.graphql(installation, LATEST_QUERY, variables, Cost("graphql"), Priority.POLL)
    nodes = (reply.get("data") or {}).get("nodes") or []
    if not any(nodes):
        raise UnavailableError(f"GitHub listed no repository's deployments: {reply.get('errors')}"[:500])
    return {
        repository.id: {
            each["databaseId"]: each["updatedAt"] for each in node["deployments"]["nodes"] if each
        }
        for repository, node in zip(repositories, nodes, strict=True)
        if node
    }


def statuses_path(deployment_id: int) -> str:
    return f"/deployments/{deployment_id}/statuses"


def answers_by(login: str, statuses: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The statuses with which the App accepted, refused or ended a request, oldest first."""
    ours = (status for status in statuses if (status["creator"] or {}).get("login") == login)
    return sorted((status for status in ours if status["state"] != "queued"), key=lambda status: status["id"])


def withdrawn_by(statuses: list[dict[str, Any]]) -> str | None:
    """Who posted `inactive`, which takes the right to post a request in the first place."""
    for status in statuses:
        if status["state"] == "inactive":
            return str((status.get("creator") or {}).get("login", "someone"))
    return None


async def post_status(
    api: Api,
    repository: Repository,
    deployment_id: int,
    state: str,
    description: str,
    log_url: str | None = None,
    priority: Priority = Priority.VERDICT,
) -> None:
    # GitHub refuses 4-byte characters.
    line = "".join(c for c in " ".join(description.split()) if ord(c) <= 0xFFFF)
    line = line if len(line) <= 140 else line[:139] + "…"
    body = {"state": state, "description": line, "auto_inactive": False}
    if log_url:
        body["log_url"] = log_url
    await api.write(repository, "POST", statuses_path(deployment_id), body, priority)
