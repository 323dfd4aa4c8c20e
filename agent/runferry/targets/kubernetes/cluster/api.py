"""Calls to one namespace of a cluster, with plain dicts in and out.

kubernetes-asyncio sets up TLS and the connections. Its generated models are not used: they are slow, and
drop the fields that they do not know.
"""

import asyncio
import contextlib
import json
import math
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import aiohttp
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.client.rest import RESTClientObject
from kubernetes_asyncio.config import load_incluster_config
from multidict import CIMultiDict

from runferry.errors import UnavailableError
from runferry.event_loop import loop_time
from runferry.model.config.sections import KubernetesConfig
from runferry.targets.kubernetes.cluster.kubeconfig import Headers, Kubeconfig
from runferry.targets.kubernetes.objects import Object, name_of, uid_of
from runferry.targets.kubernetes.workloads import Resource, resource_of

CALL_SECONDS = 30  # the server is told so too, and gives up on the call by then
RENEW_SECONDS = 60
STARTING_SECONDS = 60  # a server that has just started forbids everything, until it has read its roles
METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_NO_ANSWER = (aiohttp.ClientError, TimeoutError, ConnectionError, json.JSONDecodeError)


class KubernetesError(UnavailableError):
    """The server answered, and said no."""

    def __init__(self, status: int, body: bytes) -> None:
        try:
            content = dict(json.loads(body))
        except (ValueError, TypeError):
            content = {"message": body[:300].decode(errors="replace").strip()}
        super().__init__(f"Kubernetes answered {status}: {content.get('message')}")
        self.status = status
        self.reason = str(content.get("reason", ""))


@contextlib.contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    try:
        yield
    except KubernetesError as error:
        if error.status not in statuses:
            raise


class KubernetesApi:
    """A client for the target's namespace. Every failure is an UnavailableError."""

    def __init__(self, config: KubernetesConfig) -> None:
        self._config = config
        self._settings: Any = None
        self._kubeconfig = config.kubeconfig and Kubeconfig(config.kubeconfig, config.context)
        self._headers: Headers = []
        self._clients: dict[object, Any] = {}  # by the TLS files, which an exec plugin may renew
        self._renew_at = 0.0
        self._rejected = False
        self._unreachable_at = -math.inf
        self._renewing = asyncio.Lock()

    async def close(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].close()

    def path(self, resource: Resource, *rest: str) -> str:
        root = "apis" if resource.group else "api"
        return "/".join(
            ["", root, resource.api_version, "namespaces", self._config.namespace, resource.plural, *rest]
        )

    async def call(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        *,
        accept: str = "application/json",
        **query: str,
    ) -> Object:
        timeout = aiohttp.ClientTimeout(total=CALL_SECONDS + 5)
        query["timeout"] = f"{CALL_SECONDS}s"
        async with self._open(method, path, query, timeout, body, accept) as response:
            return dict(json.loads(await response.read()))

    async def get(self, resource: Resource, name: str) -> Object | None:
        with ignoring(404):
            return await self.call("GET", self.path(resource, name))
        return None

    async def list(
        self, resource: Resource, *, accept: str = "application/json", **query: str
    ) -> tuple[list[Object], str]:
        """The objects, and the version to watch from."""
        items: list[Object] = []
        while True:
            page = await self.call("GET", self.path(resource), None, accept=accept, limit="500", **query)
            items += [
                item | {"kind": resource.kind, "apiVersion": resource.api_version}
                for item in page.get("items") or []
            ]
            if not page["metadata"].get("continue"):
                return items, page["metadata"]["resourceVersion"]
            query["continue"] = page["metadata"]["continue"]

    async def create(self, item: Object) -> Object:
        return await self.call("POST", self.path(resource_of(item)), item, fieldValidation="Strict")

    async def delete(self, item: Object) -> None:
        """Delete this very object and what it owns, never a later one of the same name."""
        options = {"propagationPolicy": "Background", "preconditions": {"uid": uid_of(item)}}
        with ignoring(404, 409):
            await self.call("DELETE", self.path(resource_of(item), name_of(item)), options)

    @contextlib.asynccontextmanager
    async def stream(
        self, path: str, query: dict[str, str], quiet_seconds: float
    ) -> AsyncIterator[aiohttp.StreamReader]:
        timeout = aiohttp.ClientTimeout(connect=CALL_SECONDS, sock_read=quiet_seconds)
        async with self._open("GET", path, query, timeout) as response:
            yield response.content

    @contextlib.asynccontextmanager
    async def socket(
        self, path: str, query: Sequence[tuple[str, str]]
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        client, headers = await self._credentials()
        with self._as_unavailable():
            async with asyncio.timeout(CALL_SECONDS):
                socket = await client.pool_manager.ws_connect(
                    self._settings.host + path,
                    params=query,
                    headers=headers,
                    protocols=["v4.channel.k8s.io"],
                    proxy=client.proxy,
                    server_hostname=client.server_hostname,
                )
            try:
                async with socket:
                    yield socket
            finally:
                # aiohttp keeps the error of a socket that the server closed first. Its traceback refers back
                # to the socket, so the connection's buffers would stay until a full garbage collection.
                if error := socket.exception():
                    error.__traceback__ = None

    @contextlib.asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        query: dict[str, str],
        timeout: aiohttp.ClientTimeout,
        body: Object | None = None,
        accept: str = "application/json",
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        with self._as_unavailable():
            for last_try in (False, True):
                client, headers = await self._credentials()
                headers["Accept"] = accept
                if method == "PATCH":
                    headers["Content-Type"] = "application/merge-patch+json"
                url = self._settings.host + path
                response = await client.request(
                    method, url, query, headers, body, _preload_content=False, _request_timeout=timeout
                )
                async with response:
                    if response.status == 401 and not last_try:
                        self._rejected = True
                        continue
                    if response.status >= 300:
                        raise KubernetesError(response.status, await response.read())
                    yield response
                    return

    @contextlib.contextmanager
    def _as_unavailable(self) -> Iterator[None]:
        try:
            yield
        except (KubernetesError, *_NO_ANSWER) as error:
            if isinstance(error, aiohttp.ClientConnectorError):
                self._unreachable_at = loop_time()
            may_be_starting = loop_time() - self._unreachable_at < STARTING_SECONDS
            if may_be_starting and getattr(error, "status", None) == 403:
                raise UnavailableError(f"The API server may still be starting. {error}") from None
            if isinstance(error, KubernetesError):
                raise
            raise UnavailableError(f"No answer from Kubernetes: {str(error) or 'timed out'}") from error

    async def _credentials(self) -> tuple[Any, CIMultiDict[str]]:
        async with self._renewing:
            now = loop_time()
            try:
                if self._rejected or now >= self._renew_at:
                    async with asyncio.timeout(CALL_SECONDS):
                        await self._load()
                    self._rejected, self._renew_at = False, now + RENEW_SECONDS
                client = self._client()
            except Exception as error:  # the library lets any error of a bad file or plugin through
                source = self._config.kubeconfig or "the pod's service account"
                raise UnavailableError(
                    f"Cannot get credentials from {source}: {str(error) or 'timed out'}"
                ) from error
        return client, CIMultiDict([("User-Agent", "runferry"), *self._headers])

    async def _load(self) -> None:
        settings, headers = Configuration(), []
        # Python 3.13 would refuse the CA of an older cluster, which has no key identifiers. kubectl takes it.
        settings.disable_strict_ssl_verification = True
        if self._kubeconfig:
            headers = await self._kubeconfig.load(settings, self._rejected)
        else:
            load_incluster_config(settings, try_refresh_token=False)
        if token := settings.api_key.get("BearerToken"):
            headers.append(("Authorization", token.strip()))
        self._settings, self._headers = settings, headers

    def _client(self) -> Any:
        settings = self._settings
        key = (settings.ssl_ca_cert, settings.cert_file, settings.key_file)
        if key not in self._clients:
            # No limit: with one, open log streams would starve every other call.
            self._clients[key] = RESTClientObject(settings, maxsize=0)
        return self._clients[key]
