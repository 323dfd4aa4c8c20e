"""Everything that exists on this GitHub, and the calls by which a test arranges and inspects it."""

import hashlib
import itertools
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from runferry.sandbox.commits import Changes
from runferry.sandbox.options import Options
from runferry.sandbox.records import (
    Account,
    App,
    Installation,
    Issue,
    Permissions,
    PullRequest,
    StoredCheck,
    StoredDeployment,
    StoredRepository,
)

APP_PERMISSIONS = {
    "metadata": "read",
    "checks": "write",
    "deployments": "write",
    "actions": "read",
    "contents": "read",
    "pull_requests": "read",
    "statuses": "write",
    "issues": "write",
}
ACTIONS_APP_ID = 15368


def generate_key() -> rsa.RSAPrivateKey:
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


@dataclass(eq=False, slots=True)
class ApiCaller:
    """Whom a token stands for."""

    kind: str  # app, installation, workflow, person or anonymous
    account: Account
    budget: str  # callers with the same budget share rate limits
    permissions: Permissions
    app: App | None = None
    installation: Installation | None = None
    repository_ids: frozenset[int] | None = None
    expires_at: float = math.inf
    known_from: float = -math.inf  # until then, its token has not reached GitHub's servers


class World:
    """The accounts, repositories, tokens and App of one sandbox."""

    def __init__(
        self,
        *,
        now: Callable[[], float] = time.time,
        options: Options | None = None,
        url: str = "https://github.test",
        app_id: int = 4242,
        app_key: rsa.RSAPrivateKey | None = None,
        oidc_key: rsa.RSAPrivateKey | None = None,
        seed: str | None = None,
        first_id: int = 100_000,
    ) -> None:
        """With a `seed`, tokens repeat from run to run; without, nobody can guess them."""
        self.now = now
        self.options = options or Options()
        self.url = url
        self.page_key = secrets.token_urlsafe(16)  # stands for a login, on the page of a private repository
        self.created_at = now()
        self.app_key = app_key or generate_key()
        self.oidc_key = oidc_key or generate_key()
        self._seed = seed or secrets.token_hex()
        self.next_id = itertools.count(first_id).__next__
        self._next_lasting_id = itertools.count(1000).__next__  # the same in a sandbox started anew
        self.accounts: dict[str, Account] = {}
        self.app = App(app_id, "runferry", self.account("runferry[bot]", "Bot"), dict(APP_PERMISSIONS))
        self.actions = App(ACTIONS_APP_ID, "github-actions", self.account("github-actions[bot]", "Bot"), {})
        self.installations: dict[str, Installation] = {}  # by owner
        self.repositories: dict[int, StoredRepository] = {}
        self.repository_names: dict[str, StoredRepository] = {}  # in lower case, former names too
        self.callers: dict[str, ApiCaller] = {}  # by token
        self.checks_by_id: dict[int, StoredCheck] = {}
        self.check_listeners: list[Callable[[StoredCheck], None]] = []  # called after each write to a check

    @property
    def page_url(self) -> str:
        return f"{self.url}/?key={self.page_key}"

    @property
    def api_url(self) -> str:
        return f"{self.url}/api/v3" if self.options.enterprise else self.url

    @property
    def graphql_url(self) -> str:
        return f"{self.url}/api/graphql" if self.options.enterprise else f"{self.url}/graphql"

    @property
    def issuer(self) -> str:
        return f"{self.url}/_services/token"

    @property
    def app_id(self) -> int:
        return self.app.id

    @cached_property
    def app_key_pem(self) -> str:
        return self.app_key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        ).decode()

    @property
    def repo(self) -> StoredRepository:
        """The first repository, which is meant wherever none is named."""
        return next(iter(self.repositories.values()))

    def sign(self, text: str) -> str:
        """A value that only this sandbox can make from the text."""
        return hashlib.blake2b(f"{self._seed} {text}".encode(), digest_size=18).hexdigest()

    def issue_token(self, prefix: str, caller: ApiCaller, suffix: str = "") -> str:
        token = prefix + self.sign(f"token {len(self.callers)}") + suffix
        self.callers[token] = caller
        return token

    def expire_tokens(self) -> None:
        """Ends every installation token before its time."""
        for caller in list(self.callers.values()):
            if caller.kind == "installation":
                caller.expires_at = self.now()

    def account(self, login: str, kind: str = "User") -> Account:
        if login.lower() not in self.accounts:
            self.accounts[login.lower()] = Account(self._next_lasting_id(), login, kind)
        return self.accounts[login.lower()]

    def add_person(
        self, login: str, role: str | None = "write", repo: StoredRepository | None = None
    ) -> Account:
        """A person with a `.token`, and a role (read, triage, write, maintain, admin) on a repository."""
        person = self.account(login)
        person.token = person.token or self.issue_token("ghp_", ApiCaller("person", person, login, {}))
        if role:
            (repo or self.repo).roles[person.login] = role
        return person

    def add_repository(
        self, full_name: str, files: Changes | None = None, *, private: bool = False, installed: bool = True
    ) -> StoredRepository:
        """A repository with one commit. Each owner has an installation of its own."""
        login, name = full_name.split("/")
        owner = self.account(login, "Organization")
        repo = StoredRepository(self._next_lasting_id(), owner, name, self.now)
        repo.private, repo.installed = private, installed
        repo.commit({"README.md": f"# {name}\n"} if files is None else files)
        if installed and owner.login not in self.installations:
            permissions = dict(self.app.permissions)
            self.installations[owner.login] = Installation(self._next_lasting_id(), owner, permissions)
        self.repositories[repo.id] = self.repository_names[full_name.lower()] = repo
        return repo

    def rename(self, repo: StoredRepository, name: str) -> None:
        """Gives it another name under the same owner. The old one redirects."""
        repo.name = name
        self.repository_names[repo.full_name.lower()] = repo

    def installation(self, repo: StoredRepository | None = None) -> Installation:
        return self.installations[(repo or self.repo).owner.login]

    def open_issue(self, repo: StoredRepository, title: str, creator: Account) -> Issue:
        issue = Issue(self.next_id(), len(repo.issues) + 1, creator, self.now(), self.now(), title)
        repo.issues[issue.number] = issue
        return issue

    def open_pull(
        self,
        repo: StoredRepository | None = None,
        changes: Changes | None = None,
        *,
        branch: str = "feature",
        author: str = "octocat",
        fork: bool = False,
    ) -> PullRequest:
        repo = repo or self.repo
        issue = self.open_issue(repo, f"Merge {branch}", self.account(author))
        pull = PullRequest(issue, repo, self._fork(repo, author) if fork else repo, branch)
        pull.push(changes)
        repo.pulls[pull.number] = pull
        return pull

    def _fork(self, repo: StoredRepository, owner: str) -> StoredRepository:
        full_name = f"{owner}/{repo.name}"
        fork = self.repository_names.get(full_name.lower()) or self.add_repository(full_name, installed=False)
        fork.fork = True
        fork.commits |= repo.commits
        fork.refs[f"refs/heads/{fork.default_branch}"] = repo.head
        return fork

    def checks(self, repo: StoredRepository | None = None, *, name: str | None = None) -> list[StoredCheck]:
        """Oldest first, from all repositories unless one is named."""
        checks = list(self.checks_by_id.values())
        in_repo = [check for check in checks if repo is None or check.repository_id == repo.id]
        return [check for check in in_repo if name in (None, check.name)]

    def deployments(self, repo: StoredRepository | None = None) -> list[StoredDeployment]:
        return list((repo or self.repo).deployments.values())

    def issues(self, repo: StoredRepository | None = None) -> list[Issue]:
        repo = repo or self.repo
        return [issue for issue in list(repo.issues.values()) if issue.number not in repo.pulls]
