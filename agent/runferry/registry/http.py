"""Authenticated calls to one image registry. Nothing that it answers can send the login elsewhere."""

import asyncio
import base64
import dataclasses
import json
import ssl
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from urllib.request import parse_http_list, parse_keqv_list

import aiohttp
from yarl import URL

from runferry.errors import InputError, UnavailableError
from runferry.github.transport import open_reply
from runferry.model.common.images import DOCKER_HUB, HUB_AUTH, HUB_REGISTRY
from runferry.model.config.sections import RegistryConfig

MAX_ANSWER_BYTES = 8 * 2**20
MAX_REDIRECTS = 5
REDIRECTS = (301, 302, 303, 307, 308)
BUSY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
TIMEOUT = aiohttp.ClientTimeout(total=30, sock_connect=10)


@dataclass(frozen=True)
class Answer:
    """A registry's reply to one call."""

    status: int
    headers: Mapping[str, str]
    body: bytes
    next_page: URL | None
    redirect: Mapping[str, str] | None = None  # the registry's own headers, if it sent the call elsewhere

    @property
    def complaint(self) -> str:
        try:
            return f"{self.status} ({json.loads(self.body)['errors'][0]['message']:.200})"
        except (ValueError, LookupError, TypeError):
            return str(self.status)


class RegistryHttp:
    """Makes calls to one registry, and keeps the tokens that it grants."""

    def __init__(
        self, session: aiohttp.ClientSession, host: str, config: RegistryConfig, password: str
    ) -> None:
        self.host = host
        self._session = session
        self._config = config
        address = HUB_REGISTRY if host == DOCKER_HUB else host
        self._base = URL(f"{'http' if config.plain_http else 'https'}://{address}")
        login = base64.b64encode(f"{config.username}:{password}".encode()).decode()
        self._login = {"Authorization": f"Basic {login}"} if config.username else {}
        self._grants: dict[tuple[str, ...], dict[str, str]] = {}  # the header that served these scopes last

    async def call(
        self,
        method: str,
        path: str,
        scopes: tuple[str, ...],
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
    ) -> Answer:
        """Returns a success or a 404. Raises InputError for a refusal, UnavailableError for no answer."""
        url = URL(f"{self._base}{path}")
        answer = await self._send(method, url, {**(headers or {}), **self._grants.get(scopes, {})}, body)
        if answer.status == HTTPStatus.UNAUTHORIZED:
            self._grants[scopes] = await self._authorise(answer.headers.get("WWW-Authenticate", ""), scopes)
            answer = await self._send(method, url, {**(headers or {}), **self._grants[scopes]}, body)
        if answer.status in REDIRECTS and method in ("GET", "HEAD") and "/manifests/" in path:
            answer = await self._follow(method, url, headers or {}, answer)
        if answer.status != HTTPStatus.NOT_FOUND:
            self._require_success(answer, f"{method} {url.path}")
        return answer

    async def _follow(self, method: str, url: URL, headers: Mapping[str, str], first: Answer) -> Answer:
        """Follow redirects over HTTPS, without the login."""
        answer, tls = first, await asyncio.to_thread(self._tls_for_redirects)
        for _ in range(MAX_REDIRECTS):
            try:
                # As it is written, since quoting it again would break its signature.
                url = url.join(URL(answer.headers["Location"], encoded=True)).with_user(None)
            except (KeyError, ValueError):
                raise InputError(f"The registry {self.host} redirects to no valid address") from None
            if url.scheme != "https":
                raise InputError(f"The registry {self.host} redirects to {url.host} without TLS")
            answer = await self._send(method, url, headers, tls=tls)
            if answer.status not in REDIRECTS:
                return dataclasses.replace(answer, redirect=first.headers)
        raise InputError(f"The registry {self.host} redirects more than {MAX_REDIRECTS} times")

    def _tls_for_redirects(self) -> ssl.SSLContext:
        """A registry with a CA of its own may redirect to a public file store, so both are trusted."""
        context = ssl.create_default_context()
        if self._config.ca_file:
            context.load_verify_locations(self._config.ca_file)
        return context

    def _require_success(self, answer: Answer, what: str) -> None:
        message = f"The registry {self.host} answered {answer.complaint} to {what}"
        if answer.redirect is not None:
            message += ", at the address that it redirects to"
        if answer.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise InputError(f'{message}. The operator should check the login in [registries."{self.host}"]')
        if answer.status in BUSY or answer.status >= 500:
            raise UnavailableError(message)
        if answer.status >= 300:
            raise InputError(message)

    async def _authorise(self, challenge: str, scopes: Sequence[str]) -> dict[str, str]:
        scheme, _, parameters = challenge.partition(" ")
        if scheme.lower() != "bearer":
            return self._login
        try:
            fields = parse_keqv_list(parse_http_list(parameters))
            realm = self._trusted(URL(fields["realm"]))
            query = [("service", fields.get("service", "")), *(("scope", scope) for scope in scopes)]
            answer = await self._send("GET", realm.extend_query(query), self._login)
            self._require_success(answer, "a request for a token")
            grant = json.loads(answer.body)
            return {"Authorization": f"Bearer {grant.get('token') or grant['access_token']}"}
        except (ValueError, LookupError, AttributeError):
            raise UnavailableError(f"The registry {self.host} gave no usable token") from None

    def _trusted(self, realm: URL) -> URL:
        auth_host = self._config.auth_host or (HUB_AUTH if self.host == DOCKER_HUB else None)
        if realm.host_port_subcomponent not in (self._base.host_port_subcomponent, auth_host):
            raise InputError(
                f"The registry {self.host} wants its login sent to {realm.host_port_subcomponent}. "
                f'If that is right, the operator should set auth_host in [registries."{self.host}"]'
            )
        if realm.scheme not in ("https", self._base.scheme):
            raise InputError(f"The registry {self.host} wants its login sent without TLS")
        return realm.with_user(None)

    async def _send(
        self,
        method: str,
        url: URL,
        headers: Mapping[str, str],
        body: bytes | None = None,
        tls: ssl.SSLContext | bool = True,
    ) -> Answer:
        server = f"the registry {self.host}"
        async with open_reply(
            self._session, server, method, url, headers=headers, data=body, ssl=tls, timeout=TIMEOUT
        ) as response:
            content = bytearray()
            async for chunk in response.content.iter_any():
                content += chunk
                if len(content) > MAX_ANSWER_BYTES:
                    raise InputError(f"The registry {self.host} sent more than 8 MiB in one answer")
            following = response.links.get("next")
            next_page = URL(following["url"]) if following else None
            return Answer(response.status, response.headers, bytes(content), next_page)
