"""The sandbox itself: takes a request through faults, authentication, limits and permissions to its route.

It opens no socket and reads only the clock that it was handed, so a simulation can drive it on virtual time.
"""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from email.utils import formatdate
from typing import Any
from urllib.parse import urlencode

import runferry.sandbox.routes  # noqa: F401 (fills the routers)
from runferry.errors import RunferryError
from runferry.sandbox.faults import Fault, Faults
from runferry.sandbox.http.auth import ANONYMOUS, authenticate, authorize, is_member
from runferry.sandbox.http.limits import Limits, QuotaExceededError
from runferry.sandbox.http.routing import API, SITE, Call, Offload, Route
from runferry.sandbox.http.wire import ApiError, HttpRequest, HttpResponse, not_found, reply
from runferry.sandbox.workflows import WorldWithActions

API_VERSIONS = ("2022-11-28", "2026-03-10")
LOG_ENTRIES = 100_000
NO_FAULT = Fault()


@dataclass(slots=True)
class Exchange:
    """A line of the request log."""

    time: float  # when the request took effect
    method: str
    path: str
    route: str = ""  # the name of its function, such as create_deployment
    caller: str = ""  # app, installation, workflow, person or anonymous
    status: int = 0  # stays 0 if the connection was dropped


async def _run_inline(work: Callable[[], HttpResponse]) -> HttpResponse:
    return work()


class Sandbox(WorldWithActions):
    """A stand-in for GitHub, which answers requests from the world that it holds."""

    def __init__(self, **settings: Any) -> None:
        """Takes `World`'s settings."""
        super().__init__(**settings)
        self.faults = Faults()
        self.limits = Limits(self)
        self.offload: Offload = _run_inline
        self.observers: list[Callable[[HttpRequest, HttpResponse], None]] = []
        self._request_ids = itertools.count(1)
        self._log: deque[Exchange] = deque(maxlen=LOG_ENTRIES)

    def requests(self, route: str | None = None, *, caller: str | None = None) -> list[Exchange]:
        """The latest requests that were answered or dropped, oldest first."""
        return [e for e in self._log.copy() if route in (None, e.route) and caller in (None, e.caller)]

    async def handle(
        self, method: str, url: str, headers: Mapping[str, str] | None = None, body: bytes | None = None
    ) -> HttpResponse:
        """Answers one request, or raises ConnectionResetError where a fault drops the connection."""
        request = HttpRequest.parse(method, url, headers or {}, body or b"")
        exchange = Exchange(self.now(), request.method, request.path)
        try:
            response = await self._answer_with_faults(request, exchange)
            exchange.status = response.status
        finally:
            self._log.append(exchange)
        response.headers["date"] = formatdate(self.now(), usegmt=True)
        response.headers["x-github-request-id"] = f"{next(self._request_ids):08X}"
        for observer in self.observers:
            observer(request, response)
        return response

    async def _answer_with_faults(self, request: HttpRequest, exchange: Exchange) -> HttpResponse:
        fault = self.faults.next_for(request) or NO_FAULT
        try:
            await _pause(self.options.latency_seconds / 2 + (0 if fault.applied else fault.delay))
            exchange.time = self.now()
            found = self._route(request)
            exchange.route = found[0].name if found else ""
            if not fault.applied:
                fault.strike()
            if found is None:
                raise not_found()
            response = await self._answer(request, *found, exchange)
            if fault.applied:
                await _pause(fault.delay)
                fault.strike()
        except ApiError as error:
            return error.response()
        return response

    def _route(self, request: HttpRequest) -> tuple[Route, dict[str, str]] | None:
        prefix = self.api_url.removeprefix(self.url)
        if self.url + request.path == self.graphql_url:
            return API.match(request.method, "/graphql")
        path = request.path.removeprefix(prefix)
        in_api = request.path.startswith(prefix) and path != "/graphql"
        found = API.match(request.method, path) if in_api else None
        return found or SITE.match(request.method, request.path)

    async def _answer(
        self, request: HttpRequest, route: Route, params: dict[str, str], exchange: Exchange
    ) -> HttpResponse:
        if route.on_site:
            response = await self._run(route, Call(self, self.limits, request, ANONYMOUS, params))
            await _pause(self.options.latency_seconds / 2)
            return response
        version = request.headers.get("x-github-api-version", API_VERSIONS[0])
        if version not in API_VERSIONS:
            raise ApiError(400, f"Unsupported 'X-GitHub-Api-Version' header provided: '{version}'")
        caller = authenticate(self, request.headers.get("authorization"))
        exchange.caller = caller.kind
        with self.limits.in_flight(caller):
            response = await self._metered(route, Call(self, self.limits, request, caller, params))
            await _pause(self.options.latency_seconds / 2)
        return response

    async def _metered(self, route: Route, call: Call) -> HttpResponse:
        resource = "graphql" if route.name == "graphql" else "core"
        free = route.name == "get_rate_limit"
        try:
            if not free:
                self.limits.check_quota(call.caller, resource)
            if resource == "core":
                self.limits.spend_points(call.caller, resource, write=route.method != "GET")
        except QuotaExceededError as error:
            errors = [{"type": "RATE_LIMITED", "message": error.message}]
            response = reply({"errors": errors}) if resource == "graphql" else error.response()
        except ApiError as error:
            response = error.response()
        else:
            response = await self._permitted(route, call)
            unchanged = response.status == 304 and call.caller.kind != "anonymous"
            self.limits.quota(call.caller, resource).used += 0 if free or unchanged else 1
        response.headers.update(self.limits.headers(call.caller, resource))
        return response

    async def _permitted(self, route: Route, call: Call) -> HttpResponse:
        try:
            if route.needs == "app" and call.caller.kind != "app":
                raise ApiError(401, "A JSON web token could not be decoded")
            if route.needs != "app" and call.caller.kind == "app":
                raise ApiError(401, "Bad credentials")
            if route.template.startswith("{repo}") and (moved := self._enter_repository(route, call)):
                return moved
            if route.writes:
                self.limits.spend_content(call.caller, route.writes)
        except ApiError as error:
            return error.response()
        return _conditional(call, await self._run(route, call))

    def _enter_repository(self, route: Route, call: Call) -> HttpResponse | None:
        """Finds the call's repository and checks access to it. Returns the redirect from a former name."""
        name = call.params.get("full_name", "").lower()
        repo = self.repository_names.get(name) if name else call.lookup(self.repositories, "repository_id")
        if repo is None or (repo.private and route.needs != "app" and not is_member(call.caller, repo)):
            raise not_found()
        if name and name != repo.full_name.lower():
            below = call.request.path.split("/repos/", 1)[1].split("/")[2:]
            location = "/".join([f"{self.api_url}/repositories/{repo.id}", *below])
            location += f"?{urlencode(call.query)}" if call.query else ""
            status = 301 if route.method == "GET" else 307
            return reply({"message": "Moved Permanently", "url": location}, status, {"location": location})
        if route.needs != "app":
            authorize(call.caller, repo, *route.needs.split(":"))
        call.found_repo = repo
        return None

    async def _run(self, route: Route, call: Call) -> HttpResponse:
        try:
            answer = route.handler(call)
            return answer if isinstance(answer, HttpResponse) else await self.offload(answer)
        except ApiError as error:
            return error.response()
        except RunferryError as error:  # such as a served folder that has grown too large
            return ApiError(422, str(error)).response()


def _conditional(call: Call, response: HttpResponse) -> HttpResponse:
    if call.request.method != "GET" or response.status != 200:
        return response
    etag = response.headers.get("etag") or call.etag(response.body)
    if call.has(etag):
        return HttpResponse(304, {"etag": etag}, b"")
    response.headers["etag"] = etag
    return response


async def _pause(seconds: float) -> None:
    if seconds:
        await asyncio.sleep(seconds)
