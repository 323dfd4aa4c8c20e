"""Calls to GitHub as the App: tokens, redirects, the budget, and errors sorted by what to do about them.

A `path` beside a repository is relative to it, such as "/deployments".
"""

import asyncio
import hashlib
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

import jwt
import structlog
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from runferry.backoff import Backoff
from runferry.errors import InputError, UnavailableError
from runferry.event_loop import loop_time
from runferry.github.budget import Budget, Cost, Priority
from runferry.github.transport import (
    LimitedError,
    RejectedError,
    Response,
    Transport,
    call_api,
    is_limit_error,
)
from runferry.model.common.base import Clock
from runferry.model.config.sections import GitHubConfig
from runferry.model.data.origin import Repository
from runferry.outage import Outage

log = structlog.get_logger()

RENEW_EARLY_SECONDS = 300
RENEW_NARROW_EARLY_SECONDS = 2400  # git may need its token for a long time
# A new token takes seconds to reach all of GitHub's servers. GitHub advises retries over about this long.
YOUNG_SECONDS = 45
LAGGING_STATUSES = (401, 403, 404)
MAX_PAGES = 20
READ = Cost()

Params = Mapping[str, str | int]
T = TypeVar("T")


def load_app_key(path: Path) -> RSAPrivateKey:
    try:
        key = load_pem_private_key(path.read_bytes(), password=None)
    except OSError as error:
        raise InputError(f"github.private_key_file: cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, RSAPrivateKey):
        raise InputError(f"github.private_key_file: {path} is not the .pem file from the App's settings page")
    return key


def derive_key(key: RSAPrivateKey) -> bytes:
    """32 bytes that only the holder of the App's key can know, for what the daemon stores encrypted."""
    return hashlib.sha256(f"runferry record {key.private_numbers().d:x}".encode()).digest()


def parse_time(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


@dataclass(frozen=True)
class Token:
    """An installation token."""

    text: str
    expires_at: float
    made_at: float  # event loop time

    @property
    def is_young(self) -> bool:
        return loop_time() - self.made_at < YOUNG_SECONDS


class Api:
    """The daemon's connection to GitHub, with a token and a budget for each installation."""

    def __init__(self, config: GitHubConfig, key: RSAPrivateKey, transport: Transport, clock: Clock) -> None:
        self.config = config
        self.transport = transport
        self.outage = Outage("github", clock)
        self.issuer_outage = Outage("oidc", clock)  # another host, which a firewall may block
        self.budgets: defaultdict[int, Budget] = defaultdict(Budget)
        self.installations: dict[int, int] = {}  # by repository id, as last discovered
        self._key = key
        self._clock = clock
        self._base = config.api_url.rstrip("/")
        self._tokens: dict[str, list[Token]] = {}  # the last two, by installation and scope
        self._renewing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._login: str | None = None

    def installation_of(self, repository: Repository) -> int:
        """The App may have been installed anew since a request was admitted."""
        return self.installations.get(repository.id, repository.installation)

    def budget_of(self, repository: Repository) -> Budget:
        return self.budgets[self.installation_of(repository)]

    async def get(self, repository: Repository, path: str, params: Params | None = None) -> Any:
        return (await self.read(repository, path, params)).json()

    async def read(
        self,
        repository: Repository,
        path: str,
        params: Params | None = None,
        etag: str | None = None,
        priority: Priority = Priority.VERDICT,
    ) -> Response:
        """With the `etag` of an earlier reply, the status is 304 if nothing has changed."""
        address = f"/repos/{repository.name}{path}" + (f"?{urlencode(params)}" if params else "")
        return await self.as_installation(
            self.installation_of(repository), "GET", address, etag=etag, priority=priority
        )

    async def pages(self, repository: Repository, path: str, params: Params) -> AsyncIterator[Any]:
        for page in range(1, MAX_PAGES + 1):
            response = await self.read(repository, path, {**params, "per_page": 100, "page": page})
            yield response.json()
            if not response.has_next_page:
                return

    async def write(
        self,
        repository: Repository,
        method: str,
        path: str,
        body: object,
        priority: Priority = Priority.VERDICT,
    ) -> Any:
        cost = Cost(creations=1) if method == "POST" else Cost(updates=1)
        address = f"/repos/{repository.name}{path}"
        installation = self.installation_of(repository)
        return (await self.as_installation(installation, method, address, body, cost, priority)).json()

    async def graphql(
        self,
        installation: int,
        query: str,
        variables: object,
        cost: Cost,
        priority: Priority = Priority.VERDICT,
    ) -> Any:
        """The whole reply, `errors` included: some mutations of a call may have been carried out."""
        body = {"query": query, "variables": variables}
        response = await self.as_installation(installation, "POST", "/graphql", body, cost, priority)
        reply = response.json()
        for error in reply.get("errors") or ():
            if is_limit_error(message := f"{error.get('type', '')} {error.get('message')}"):
                self._push_back(installation, response, cost, message)
                break
        return reply

    async def login(self) -> str:
        """The name under which the App's writes appear."""
        if self._login is None:
            self._login = (await self.as_app("GET", "/app")).json()["slug"] + "[bot]"
        return self._login

    async def with_narrow_token(
        self, repository: Repository, scope: object, use: Callable[[str], Awaitable[T]]
    ) -> T:
        """For another program, whose token can do only what `scope` says. `use` raises RejectedError for a 4xx."""
        return await self._with_token(self.installation_of(repository), use, READ, scope)

    async def as_app(self, method: str, address: str) -> Response:
        return (await self._send(method, address, self._app_token(), None)).checked()

    async def as_installation(
        self,
        installation: int,
        method: str,
        address: str,
        body: object = None,
        cost: Cost = READ,
        priority: Priority = Priority.VERDICT,
        etag: str | None = None,
    ) -> Response:
        budget = self.budgets[installation]
        if obstacle := budget.obstacle(cost, priority, loop_time()):
            raise LimitedError(f"Waiting for {obstacle}")

        async def call(token: str) -> Response:
            began = loop_time()
            budget.spend(cost, began)
            response = await self._send(method, address, token, body, etag)
            budget.spend_time(cost.resource, loop_time() - began, loop_time())
            if quota := response.quota:
                budget.learn(cost.resource, quota, loop_time() + min(quota.reset - self._clock(), 3600))
            if response.is_limited:
                self._push_back(installation, response, cost, response.message)
            return response.checked()

        return await self._with_token(installation, call, cost)

    async def _with_token(
        self, installation: int, use: Callable[[str], Awaitable[T]], cost: Cost, scope: object = None
    ) -> T:
        """GitHub may not know a young token yet, so a call that it refuses is tried again with the same token."""
        backoff, has_renewed = Backoff(longest=8), False
        with self._credentials_of(installation):
            while True:
                token = await self._token(installation, cost, scope)
                was_young = token.is_young
                try:
                    return await use(token.text)
                except RejectedError as error:
                    if was_young and error.status in LAGGING_STATUSES:
                        await backoff.wait()
                    elif error.status == 401 and not has_renewed:  # revoked, or expired by GitHub's clock
                        has_renewed, key = True, _token_key(installation, scope)
                        self._tokens[key] = [each for each in self._tokens[key] if each is not token]
                    else:
                        raise

    @contextmanager
    def _credentials_of(self, installation: int) -> Iterator[None]:
        """A 401 is about the key or the clock, not about the call, so nothing may be given up for it."""
        user = f"installation {installation}"
        try:
            yield
        except RejectedError as error:
            if error.status == 401:
                self.outage.failed(error, user)
                raise UnavailableError(str(error)) from error
            self.outage.worked(user)
            raise
        self.outage.worked(user)

    def _push_back(self, installation: int, response: Response, cost: Cost, message: str) -> None:
        seconds = response.pause_seconds(self._clock())
        self.budgets[installation].push_back(cost, message, seconds, loop_time())
        log.warning("github.limited", installation=installation, seconds=round(seconds), error=message)

    def _app_token(self) -> str:
        """Dated a minute back, and expiring well within GitHub's ten minutes, in case the clocks differ."""
        now = int(self._clock())
        claims = {"iss": str(self.config.app_id), "iat": now - 60, "exp": now + 480}
        return jwt.encode(claims, self._key, algorithm="RS256")

    async def _token(self, installation: int, cost: Cost, scope: object) -> Token:
        """Tokens are renewed early, and the old one serves on while the new one is young."""
        key = _token_key(installation, scope)
        early = RENEW_NARROW_EARLY_SECONDS if scope else RENEW_EARLY_SECONDS
        async with self._renewing[key]:
            tokens = self._tokens.get(key, [])
            if not tokens or self._clock() > tokens[-1].expires_at - early:
                made = await self._new_token(installation, cost, scope)
                tokens = self._tokens[key] = [*tokens[-1:], made]
        old, new = tokens[0], tokens[-1]
        return old if new.is_young and self._clock() < old.expires_at - early / 2 else new

    async def _new_token(self, installation: int, cost: Cost, scope: object) -> Token:
        """A limit on getting the token pauses calls like the one that needs it, which has that `cost`."""
        address = f"/app/installations/{installation}/access_tokens"
        response = await self._send("POST", address, self._app_token(), scope)
        if response.is_limited:
            self._push_back(installation, response, cost, response.message)
        reply = response.checked().json()
        return Token(reply["token"], parse_time(reply["expires_at"]), loop_time())

    async def _send(
        self, method: str, address: str, token: str, body: object, etag: str | None = None
    ) -> Response:
        url = (self._base.removesuffix("/v3") if address == "/graphql" else self._base) + address
        try:
            response = await call_api(self.transport, method, url, token, body, etag)
        except UnavailableError as error:
            self.outage.failed(error)
            raise
        self.outage.worked()
        return response


def _token_key(installation: int, scope: object) -> str:
    return json.dumps([installation, scope])
