"""The table of routes, and what a route's function is handed: one call, with its caller and repository."""

import hashlib
import math
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar
from urllib.parse import unquote, urlencode

from pydantic import BaseModel, ConfigDict, ValidationError

from runferry.sandbox.http.limits import Limits
from runferry.sandbox.http.wire import ApiError, HttpRequest, HttpResponse, Json, not_found, reply
from runferry.sandbox.records import StoredRepository
from runferry.sandbox.workflows import WorldWithActions
from runferry.sandbox.world import ApiCaller

PER_PAGE, MAX_PER_PAGE = 30, 100
LINK_SECONDS = 300


class Body(BaseModel):
    """A request's JSON. GitHub ignores keys that it does not know, and converts no types."""

    model_config = ConfigDict(strict=True, defer_build=True)


class Dated(Protocol):
    """Anything that has a time of creation."""

    created_at: float


T = TypeVar("T")
BodyT = TypeVar("BodyT", bound=Body)
DatedT = TypeVar("DatedT", bound=Dated)


@dataclass(slots=True)
class Call:
    """One request, with its caller and the parameters from its path."""

    world: WorldWithActions
    limits: Limits
    request: HttpRequest
    caller: ApiCaller
    params: dict[str, str]
    found_repo: StoredRepository | None = None

    @property
    def repo(self) -> StoredRepository:
        if self.found_repo is None:
            raise not_found()
        return self.found_repo

    @property
    def query(self) -> dict[str, str]:
        return self.request.query

    def lookup(self, items: Mapping[int, T], param: str) -> T:
        if (item := items.get(int(self.params[param]))) is None:
            raise not_found()
        return item

    def body(self, model: type[BodyT]) -> BodyT:
        return parse_body(model, self.request.body or b"{}")

    def listed(self, items: Iterable[DatedT]) -> list[DatedT]:
        """Those that a list, which may lag, shows by now."""
        lag = self.world.options.list_lag_seconds
        until = self.world.now() - lag
        return [item for item in items if item.created_at <= until] if lag else list(items)

    def signed_url(self, path: str) -> str:
        """A link that needs no token, for a short while."""
        expires = int(self.world.now()) + LINK_SECONDS
        return f"{self.world.url}{path}?expires={expires}&token={self.world.sign(f'{path} {expires}')}"

    def check_signature(self) -> None:
        expires = self.query.get("expires", "")
        signed = self.query.get("token") == self.world.sign(f"{self.request.path} {expires}")
        if not signed or int(expires) < self.world.now():
            raise not_found()

    def etag(self, content: bytes) -> str:
        """It changes with the token, as GitHub's does."""
        credentials = self.request.headers.get("authorization", "").encode(errors="replace")
        return f'W/"{hashlib.sha256(credentials + content).hexdigest()}"'

    def has(self, etag: str) -> bool:
        return etag.removeprefix("W/") in self.request.headers.get("if-none-match", "")

    def page(
        self,
        items: Sequence[T],
        show: Callable[[T], Json],
        key: str | None = None,
        version: Callable[[T], object] | None = None,
    ) -> HttpResponse:
        """One page of a list. `version` tells an unchanged page without the cost of showing it."""
        size, number = min(self._positive("per_page", PER_PAGE), MAX_PER_PAGE), self._positive("page", 1)
        on_page = items[(number - 1) * size : number * size]
        headers = self._links(number, math.ceil(len(items) / size))
        if version:
            headers["etag"] = self.etag(repr([version(item) for item in on_page]).encode())
            if self.has(headers["etag"]):
                return HttpResponse(304, headers, b"")
        shown = [show(item) for item in on_page]
        return reply({"total_count": len(items), key: shown} if key else shown, headers=headers)

    def _positive(self, name: str, default: int) -> int:
        value = self.query.get(name, "")
        return int(value) if re.fullmatch(r"[1-9][0-9]{0,8}", value) else default

    def _links(self, number: int, last: int) -> dict[str, str]:
        pages = {"prev": number - 1, "first": 1} if number > 1 else {}
        pages |= {"next": number + 1, "last": last} if number < last else {}
        base = self.world.url + self.request.path
        links = [f'<{base}?{urlencode(self.query | {"page": n})}>; rel="{rel}"' for rel, n in pages.items()]
        return {"link": ", ".join(links)} if links else {}


def parse_body(model: type[BodyT], data: bytes | str) -> BodyT:
    try:
        return model.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            raise ApiError(400, "Problems parsing JSON") from None
        place = "/".join(str(part) for part in first["loc"])
        raise ApiError(422, f"Invalid request.\n\nFor '{place}': {first['msg']}.") from None


# A route that returns a function has slow work to do, which a server runs off the event loop.
Handler = Callable[[Call], HttpResponse | Callable[[], HttpResponse]]
Offload = Callable[[Callable[[], HttpResponse]], Awaitable[HttpResponse]]


@dataclass(frozen=True, slots=True)
class Route:
    """A method and path, with its function and the permission that it needs."""

    method: str
    template: str
    pattern: re.Pattern[str]
    handler: Handler
    needs: str  # "scope:level" on a repository, "app" for the App's own JWT, or nothing
    writes: str  # what kind of content it creates
    on_site: bool

    @property
    def name(self) -> str:
        return self.handler.__name__


class Router:
    """Holds the routes, and finds the one for a request."""

    def __init__(self, *, on_site: bool) -> None:
        self.on_site = on_site
        self.routes: list[Route] = []

    def add(self, line: str, needs: str = "", *, writes: str = "") -> Callable[[Handler], Handler]:
        """In the line, `{repo}` is a repository's path, `{x_id}` a number, and `{x*}` may hold slashes."""
        method, template = line.split()
        pattern = re.compile(re.sub(r"\{(\w+\*?)\}|\.", _group, template))

        def register(handler: Handler) -> Handler:
            self.routes.append(Route(method, template, pattern, handler, needs, writes, self.on_site))
            return handler

        return register

    def match(self, method: str, path: str) -> tuple[Route, dict[str, str]] | None:
        for route in self.routes:
            if route.method == method and (found := route.pattern.fullmatch(path)):
                return route, {k: unquote(v) for k, v in found.groupdict().items() if v is not None}
        return None


def _group(placeholder: re.Match[str]) -> str:
    name = placeholder[1]
    if name is None:
        return r"\."
    if name == "repo":
        return r"/(?:repos/(?P<full_name>[^/]+/[^/]+)|repositories/(?P<repository_id>[0-9]{1,18}))"
    if name.endswith("*"):
        return f"(?P<{name[:-1]}>.*)"
    return f"(?P<{name}>[0-9]{{1,18}})" if name.endswith(("_id", "number")) else f"(?P<{name}>[^/]+)"


API = Router(on_site=False)  # below the API's URL: authenticated and rate limited
SITE = Router(on_site=True)  # below the server's URL: git, downloads, OIDC and the page
