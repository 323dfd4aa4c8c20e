"""What GitHub stores. Times are seconds on the sandbox's clock, unrounded, for benchmarks to read."""

from dataclasses import dataclass, field
from typing import Any

from runferry.sandbox.http.wire import Json

Permissions = dict[str, str]


@dataclass(eq=False, slots=True)
class Account:
    """A user, an organization or a bot."""

    id: int
    login: str
    type: str  # User, Organization or Bot
    token: str = field(default="", repr=False)  # a person's


@dataclass(eq=False, slots=True)
class App:
    """The GitHub App, with the permissions that it asks for."""

    id: int
    slug: str
    bot: Account
    permissions: Permissions


@dataclass(eq=False, slots=True)
class Installation:
    """The App on one account, with the permissions that were granted there."""

    id: int
    account: Account
    permissions: Permissions
    suspended: bool = False


@dataclass(eq=False, slots=True)
class DeploymentStatus:
    """One status of a deployment."""

    id: int
    creator: Account
    created_at: float
    state: str
    description: str = ""
    log_url: str = ""
    environment_url: str = ""


@dataclass(eq=False, slots=True)
class StoredDeployment:
    """A deployment, which is how a request is queued."""

    id: int
    creator: Account
    created_at: float
    updated_at: float
    sha: str
    ref: str
    task: str
    environment: str
    description: str | None
    payload: Any = field(repr=False)
    transient: bool
    production: bool
    statuses: list[DeploymentStatus] = field(default_factory=list)  # oldest first

    @property
    def state(self) -> str | None:
        return self.statuses[-1].state if self.statuses else None


@dataclass(eq=False, slots=True)
class StoredCheck:
    """A check run."""

    id: int
    repository_id: int
    app: App = field(repr=False)
    head_sha: str
    name: str
    created_at: float
    updated_at: float
    status: str = "queued"
    conclusion: str | None = None
    external_id: str = ""
    details_url: str | None = None
    started_at: float | None = None  # these two are as the writer gave them
    completed_at: float | None = None
    concluded_at: float | None = None  # when the first conclusion arrived
    title: str | None = None
    summary: str | None = None
    text: str | None = None
    annotations: list[Json] = field(default_factory=list)
    writes: int = 0


@dataclass(eq=False, slots=True)
class Comment:
    """A comment on an issue or pull request."""

    id: int
    creator: Account
    created_at: float
    body: str
    edited_at: float | None = None


@dataclass(eq=False, slots=True)
class Issue:
    """An issue, or the part of a pull request that is one."""

    id: int
    number: int
    creator: Account
    created_at: float
    updated_at: float
    title: str
    body: str | None = None
    labels: list[str] = field(default_factory=list)
    state: str = "open"
    state_reason: str | None = None
    closed_at: float | None = None
    comments: list[Comment] = field(default_factory=list)
