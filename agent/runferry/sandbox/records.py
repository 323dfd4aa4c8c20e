"""What GitHub stores. Times are seconds on the sandbox's clock, unrounded, for benchmarks to read."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from runferry.sandbox.commits import Changes, Commit, Files, apply_changes
from runferry.sandbox.git_folder import GitFolder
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


class StoredRepository:
    """One repository of the sandbox."""

    def __init__(self, number: int, owner: Account, name: str, now: Callable[[], float]) -> None:
        self.id = number
        self.owner = owner
        self.name = name
        self.now = now
        self.created_at = now()
        self.private = False
        self.installed = True  # whether the App may see it
        self.fork = False
        self.has_issues = True
        self.default_branch = "main"
        self.refs: dict[str, Commit] = {}
        self.commits: dict[str, Commit] = {}
        self.git_folder = GitFolder()
        self.edited_files: Callable[[], list[str]] = list  # of a served folder, since its commit was made
        self.roles: dict[str, str] = {}  # login: read, triage, write, maintain or admin
        self.pulls: dict[int, PullRequest] = {}
        self.deployments: dict[int, StoredDeployment] = {}
        self.checks_by_commit: defaultdict[str, list[StoredCheck]] = defaultdict(list)
        self.issues: dict[int, Issue] = {}  # by number; pull requests are among them, as on GitHub

    def __repr__(self) -> str:
        return f"<Repository {self.full_name}>"

    @property
    def full_name(self) -> str:
        return f"{self.owner.login}/{self.name}"

    @property
    def head(self) -> Commit:
        return self.refs[f"refs/heads/{self.default_branch}"]

    @property
    def sha(self) -> str:
        return self.head.sha

    def commit(self, changes: Changes | None = None, *, branch: str | None = None, message: str = "") -> str:
        """Commits on a branch, which starts from the default branch if it is new. Returns the id."""
        ref = f"refs/heads/{branch or self.default_branch}"
        parent = self.refs.get(ref) or self.refs.get(f"refs/heads/{self.default_branch}")
        files = apply_changes(parent.files if parent else {}, changes or {})
        parents = (parent,) if parent else ()
        return self.write(ref, files, parents, message or f"Change {ref} of {self.full_name}").sha

    def tag(self, name: str, ref: str = "HEAD") -> None:
        self.refs[f"refs/tags/{name}"] = self.require(ref)

    def write(self, ref: str, files: Files, parents: tuple[Commit, ...], message: str) -> Commit:
        commit = Commit(files, parents, message, self.now())
        self.refs[ref] = self.commits[commit.sha] = commit
        return commit

    def resolve(self, ref: str) -> Commit | None:
        if ref == "HEAD":
            return self.head
        for prefix in ("", "refs/", "refs/heads/", "refs/tags/"):
            if commit := self.refs.get(prefix + ref):
                return commit
        return self.commits.get(ref)

    def require(self, ref: str) -> Commit:
        if commit := self.resolve(ref):
            return commit
        raise KeyError(f"{self.full_name} has no ref {ref}")


@dataclass(eq=False)
class PullRequest:
    """A pull request, from a branch of the repository or of a fork."""

    issue: Issue
    repository: StoredRepository
    head_repository: StoredRepository  # another one if it comes from a fork
    branch: str
    changes: Changes = field(default_factory=dict)
    merged: bool = False
    mergeable: bool | None = True  # None while GitHub has yet to find out

    @property
    def number(self) -> int:
        return self.issue.number

    @property
    def head_sha(self) -> str:
        return self.repository.refs[f"refs/pull/{self.number}/head"].sha

    @property
    def merge_sha(self) -> str:
        return self.repository.refs[f"refs/pull/{self.number}/merge"].sha

    def push(self, changes: Changes | None = None) -> str:
        """Adds a commit, and with it a new merge commit. Returns the new head's id."""
        base, pull_ref = self.repository.head, f"refs/pull/{self.number}"
        self.changes = {**self.changes, **(changes or {})}
        head = self.head_repository.commits[self.head_repository.commit(changes, branch=self.branch)]
        self.repository.commits[head.sha] = self.repository.refs[f"{pull_ref}/head"] = head
        files = apply_changes(base.files, self.changes)
        self.repository.write(f"{pull_ref}/merge", files, (base, head), f"Merge {head.sha} into {base.sha}")
        self.issue.updated_at = self.repository.now()
        return head.sha

    def close(self, *, merged: bool = False) -> None:
        self.issue.state = "closed"
        self.issue.closed_at = self.issue.updated_at = self.repository.now()
        self.merged = merged
        if merged:
            self.repository.commit(self.changes, message=f"{self.issue.title} (#{self.number})")
