"""HTTP to GitHub, behind a protocol, so that the daemon can also run against a simulation.

Its errors are sorted by what the caller should do. A plain UnavailableError means that the outcome is unknown.
"""

import asyncio
import json
import ssl
import urllib.request
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self

import aiohttp
from yarl import URL

from runferry.errors import InputError, UnavailableError

API_HEADERS = {
    "Accept": "application/vnd.github+json",
    "Content-Type": "application/json",
    "User-Agent": "runferry",
    "X-GitHub-Api-Version": "2022-11-28",
}
CALL_TIMEOUT = aiohttp.ClientTimeout(total=30, connect=10)

DEFAULT_PAUSE_SECONDS = 60

# The description of the `queued` status by which the daemon tells clients that their requests must wait.
# A status is new content too, so one speaks for all that its repository posts in the next NOTICE_SECONDS.
CONTENT_NOTICE = "GitHub's limit on new content (500 an hour) leaves the daemon no room for more requests yet"
NOTICE_SECONDS = 900


class RejectedError(UnavailableError):
    """GitHub answered 4xx and did nothing. The same call will probably fail again."""

    kind = "rejection"

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"GitHub answered {status}: {message}")
        self.status = status


class LimitedError(UnavailableError):
    """A rate limit, GitHub's or the budget's. Nothing was done; try again later."""

    kind = "limit"


@dataclass(frozen=True)
class Quota:
    """The hourly quota of one token, as a reply's headers give it."""

    limit: int
    remaining: int
    reset: float  # seconds since the epoch


@dataclass(frozen=True)
class Response:
    """A reply from GitHub, or from whatever answered in its place."""

    status: int
    headers: Mapping[str, str]  # names in lower case
    body: bytes

    def json(self) -> Any:
        return self._parsed

    @cached_property
    def _parsed(self) -> Any:
        try:
            return json.loads(self.body)
        except ValueError:
            raise UnavailableError(f"Expected JSON from GitHub, got {self.body[:80]!r}") from None

    @property
    def message(self) -> str:
        """What an error says."""
        try:
            return str(json.loads(self.body)["message"])
        except (ValueError, KeyError, TypeError):
            return self.body[:200].decode(errors="replace")

    @property
    def has_next_page(self) -> bool:
        return 'rel="next"' in self.headers.get("link", "")

    @property
    def quota(self) -> Quota | None:
        """None where limits are off, as on many Enterprise Servers."""
        try:
            return Quota(
                *(int(self.headers[f"x-ratelimit-{name}"]) for name in ("limit", "remaining", "reset"))
            )
        except (KeyError, ValueError):
            return None

    @property
    def is_limited(self) -> bool:
        """For REST. A GraphQL limit can also arrive as a 200: see `is_limit_error`."""
        if self.status == 403:
            return "retry-after" in self.headers or is_limit_error(self.message)
        return self.status == 429

    def pause_seconds(self, now: float) -> float:
        """How long to stay away after a reply that reported a limit."""
        retry_after = self.headers.get("retry-after", "")
        if retry_after.isdigit():
            return int(retry_after)
        if (quota := self.quota) and quota.remaining == 0:
            return min(max(quota.reset - now, 0) + 1, 3600)
        return DEFAULT_PAUSE_SECONDS

    def checked(self) -> Self:
        if self.is_limited:
            raise LimitedError(self.message)
        if self.status >= 400:
            raise RejectedError(self.status, self.message)
        return self


def is_limit_error(text: str) -> bool:
    text = text.lower()
    return any(sign in text for sign in ("rate limit", "rate_limit", "submitted too quickly"))


class Transport(Protocol):
    """A call raises UnavailableError when no reply came. The request may still have been carried out."""

    async def send(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> Response:
        """Follows no redirect."""


async def call_api(
    transport: Transport, method: str, url: str, token: str, body: object = None, etag: str | None = None
) -> Response:
    """A server error is an outage. So is a 200 that is not JSON, such as a proxy's login page."""
    headers = API_HEADERS | {"Authorization": f"Bearer {token}"} | ({"If-None-Match": etag} if etag else {})
    content = None if body is None else json.dumps(body, separators=(",", ":")).encode()
    response = await transport.send(method, url, headers, content)
    # A renamed repository redirects. The token goes along only to the same host.
    moved_to = response.headers.get("location", "")
    if response.status in (301, 307) and moved_to.startswith(f"{URL(url).origin()}/"):
        response = await transport.send(method, moved_to, headers, content)
    if response.status >= 500:
        raise UnavailableError(f"GitHub answered {response.status}")
    if response.status == 200:
        response.json()
    return response


def proxy_for(url: str) -> str | None:
    """HTTPS_PROXY and NO_PROXY. aiohttp's `trust_env` would also send ~/.netrc, which clashes with tokens."""
    address = URL(url)
    on_this_host = address.scheme == "http" and address.host in ("127.0.0.1", "::1", "localhost")
    if on_this_host or urllib.request.proxy_bypass(address.authority):
        return None
    proxy = urllib.request.getproxies().get(address.scheme)
    return proxy if proxy is None or "://" in proxy else f"http://{proxy}"


@asynccontextmanager
async def open_reply(
    session: aiohttp.ClientSession, server: str, method: str, url: str | URL, **options: Any
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Follows no redirect. Errors call the other end `server`, since the address may hold a token or password."""
    try:
        async with session.request(
            method, url, proxy=proxy_for(str(url)), allow_redirects=False, **options
        ) as reply:
            yield reply
    except aiohttp.ClientResponseError as error:  # its text has the address
        raise UnavailableError(f"Cannot reach {server}: {error.status} {error.message}") from None
    except (aiohttp.ClientError, TimeoutError) as error:
        raise UnavailableError(f"Cannot reach {server}: {str(error) or 'no answer in time'}") from error


class HttpTransport:
    """The transport over a real network."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def send(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> Response:
        async with open_reply(
            self._session, str(URL(url).host), method, url, headers=headers, data=body
        ) as reply:
            named = {name.lower(): value for name, value in reply.headers.items()}
            return Response(reply.status, named, await reply.read())


def _trusting(ca_file: Path) -> ssl.SSLContext:
    context = ssl.create_default_context()
    try:
        context.load_verify_locations(ca_file)
    except OSError as error:
        raise InputError(f"{ca_file} is not a readable file of PEM certificates: {error}") from None
    return context


@asynccontextmanager
async def open_transport(ca_file: Path | None = None) -> AsyncIterator[HttpTransport]:
    """`ca_file` is trusted beside the system's certificates, which SSL_CERT_FILE may replace."""
    context = await asyncio.to_thread(_trusting, ca_file) if ca_file else True
    connector = aiohttp.TCPConnector(ssl=context, limit=20)
    async with aiohttp.ClientSession(connector=connector, timeout=CALL_TIMEOUT) as session:
        yield HttpTransport(session)
