"""Verifies the token by which GitHub Actions says which workflow run made a request."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import urlsplit

import jwt
from pydantic import ValidationError

from runferry.errors import InputError, UnavailableError
from runferry.model.common.base import Clock, Value
from runferry.model.config.sections import GitHubConfig

KEYS_LAST_SECONDS = 3600
REFETCH_SECONDS = 5  # made-up key ids cost the issuer one request in this time
LEEWAY_SECONDS = 30  # between GitHub's own services


class Claims(Value):
    """The claims of a workflow's token that runferry uses."""

    iat: float
    exp: float
    repository_id: int
    sha: str
    ref: str
    event_name: str
    actor: str
    run_id: int
    run_attempt: int
    run_number: int | None = None
    check_run_id: int | None = None
    workflow: str = ""
    workflow_ref: str = ""
    base_ref: str = ""
    head_ref: str = ""


def issuer_of(github: GitHubConfig) -> str:
    if github.oidc_issuer:
        return github.oidc_issuer.rstrip("/")
    url = urlsplit(github.api_url)
    host = url.hostname or ""
    if host == "api.github.com":
        return "https://token.actions.githubusercontent.com"
    if host.startswith("api.") and host.endswith(".ghe.com"):
        return f"https://token.actions.{host.removeprefix('api.')}"
    return f"{url.scheme}://{url.netloc}/_services/token"


class Verifier:
    """Checks tokens against one issuer's signing keys, which it fetches and keeps for an hour."""

    def __init__(self, issuer: str, fetch: Callable[[str], Awaitable[Any]], clock: Clock) -> None:
        self._issuer = issuer
        self._fetch = fetch
        self._clock = clock
        self._keys: dict[str, jwt.PyJWK] = {}
        self._asked_at = -math.inf
        self._fetched_at = -math.inf
        self._lock = asyncio.Lock()

    async def verify(self, token: str, audience: str, at: float) -> Claims:
        """`at` is when the deployment was made: a token lives for minutes, and the daemon may be late."""
        try:
            key = await self._key(jwt.get_unverified_header(token).get("kid", ""), at)
            claims = Claims.model_validate(self._decode(token, key, audience))
        except jwt.InvalidSignatureError:
            raise InputError(f"token: its signature is not that of {self._issuer}") from None
        except jwt.InvalidAudienceError:
            raise InputError("token: its audience is another request than this one") from None
        except jwt.InvalidIssuerError:
            raise InputError(f"token: its issuer is not {self._issuer} (see github.oidc_issuer)") from None
        except (jwt.PyJWTError, ValidationError, UnicodeError):
            raise InputError("token: it is not an OIDC token of GitHub Actions") from None
        if at > claims.exp + LEEWAY_SECONDS:
            raise InputError(f"token: it expired {at - claims.exp:.0f} s before the deployment was made")
        if at < claims.iat - LEEWAY_SECONDS:
            raise InputError("token: it was issued after the deployment was made")
        return claims

    def _decode(self, token: str, key: jwt.PyJWK, audience: str) -> dict[str, Any]:
        return jwt.decode(
            token,
            key.key,
            algorithms=["RS256"],
            audience=audience,
            issuer=[self._issuer],
            options={"verify_exp": False, "verify_nbf": False, "verify_iat": False},
        )

    async def _key(self, key_id: str, at: float) -> jwt.PyJWK:
        if not self._settles(key_id, at):
            async with self._lock:
                if not self._settles(key_id, at):
                    await self._refresh()
        if key_id not in self._keys:
            raise InputError(f"token: it is signed with a key that {self._issuer} does not list")
        return self._keys[key_id]

    def _settles(self, key_id: str, at: float) -> bool:
        """Whether the keys at hand give the answer. Only a list newer than the token proves a key unknown."""
        if key_id in self._keys:
            return self._clock() - self._fetched_at < KEYS_LAST_SECONDS
        return self._fetched_at > at + 1  # `at` is cut to whole seconds

    async def _refresh(self) -> None:
        now = self._clock()
        if 0 <= now - self._asked_at < REFETCH_SECONDS:
            raise UnavailableError(f"waiting to ask {self._issuer} for its keys again")
        self._asked_at = now
        try:
            discovery = await self._fetch(f"{self._issuer}/.well-known/openid-configuration")
            keys = jwt.PyJWKSet((await self._fetch(discovery["jwks_uri"]))["keys"]).keys
        except (jwt.PyJWTError, KeyError, TypeError, AttributeError) as error:
            raise UnavailableError(f"{self._issuer} did not answer with its signing keys") from error
        self._keys = {key.key_id: key for key in keys if key.key_id}
        self._fetched_at = now
