"""Calls to GitHub with the caller's own token. Reads are conditional, and wait out limits and outages."""

import asyncio
import math
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlencode

from yarl import URL

from runferry.backoff import backoff_seconds
from runferry.client.caller import Caller, Issuer
from runferry.errors import UnavailableError
from runferry.event_loop import loop_time
from runferry.github.transport import LimitedError, Quota, RejectedError, Response, Transport, call_api
from runferry.model.common.base import Clock
from runferry.results.wording import duration

MAX_STRAY_401S = 5  # one stray answer must not end a request that has run for hours


class CallerApi:
    """The client's connection to GitHub. A `path` is relative to the repository, such as "/deployments"."""

    def __init__(
        self, caller: Caller, transport: Transport, clock: Clock, say: Callable[[str], None]
    ) -> None:
        self.caller = caller
        self.clock = clock
        self.quota: Quota | None = None
        self.limits_hit = 0
        self.response_seconds = 0.0  # a moving average
        self._transport = transport
        self._say = say
        self._known: dict[str, tuple[str, Any]] = {}  # address -> ETag and content
        self._limited_until = 0.0

    async def get(
        self, path: str, params: Mapping[str, str | int] | None = None, until: float = math.inf
    ) -> Any:
        """Returns None for a 404, which GitHub may also say of what was made a moment ago.

        Unchanged content comes back as the same object. An outage that lasts past `until` is an error.
        """
        address = path + (f"?{urlencode(params)}" if params else "")
        failures = stray_401s = 0
        while True:
            await self.wait_out_limit()
            try:
                return await self._get_once(address)
            except LimitedError:
                continue
            except RejectedError as error:
                if error.status == 404:
                    return None
                if error.status != 401 or not self._known:
                    raise
                stray_401s += 1
                if stray_401s > MAX_STRAY_401S:
                    raise UnavailableError(f"{error}. The token has expired, or was revoked") from error
                await asyncio.sleep(stray_401s)
            except UnavailableError as error:
                failures += 1
                await self.pause_after(error, failures, until)

    async def post(self, path: str, body: object) -> Response:
        """One try. After an error other than LimitedError and RejectedError, it may have been carried out."""
        return await self._send("POST", path, body)

    async def proof_of_origin(self, issuer: Issuer, audience: str) -> str:
        url = str(URL(issuer.url).update_query(audience=audience))
        response = await self._transport.send("GET", url, {"Authorization": f"Bearer {issuer.token}"})
        try:
            return str(response.json()["value"])
        except (KeyError, TypeError):
            message = f"Actions gave no OIDC token: {response.status} {response.message}"
            raise UnavailableError(message) from None

    async def wait_out_limit(self) -> None:
        if (seconds := self._limited_until - self.clock()) > 0:
            self._say(f"this token has hit GitHub's rate limit; waiting {duration(seconds)}")
            await asyncio.sleep(seconds)

    async def pause_after(self, error: UnavailableError, failures: int, until: float) -> None:
        left = until - self.clock()
        if left <= 0:
            raise UnavailableError(str(error)) from error
        if failures == 3:
            self._say(f"{error}; trying again")
        await asyncio.sleep(min(backoff_seconds(failures), left))

    async def _get_once(self, address: str) -> Any:
        etag, content = self._known.get(address, ("", None))
        response = await self._send("GET", address, etag=etag)
        if response.status != 304:
            content = response.json()
            self._known[address] = response.headers.get("etag", ""), content
        return content

    async def _send(self, method: str, address: str, body: object = None, etag: str = "") -> Response:
        url, began = f"{self.caller.api_url}/repos/{self.caller.repository}{address}", loop_time()
        response = await call_api(self._transport, method, url, self.caller.token, body, etag)
        self.response_seconds += (min(loop_time() - began, 1) - self.response_seconds) / 8
        self.quota = response.quota or self.quota
        if response.is_limited:
            self._limited_until = self.clock() + max(1, response.pause_seconds(self.clock()))
            self.limits_hit += 1
        elif 300 <= response.status < 400 and response.status != 304:
            raise RejectedError(response.status, response.message)
        return response.checked()
