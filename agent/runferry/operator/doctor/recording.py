"""Remembers what was said to GitHub, so that a surprise can be shown without its secrets."""

import re
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from runferry.errors import UnavailableError
from runferry.github.transport import Response, Transport
from runferry.results.markdown import one_line

SHOWN = 4
BODY_BYTES = 1000
_SECRET = re.compile(r'(?<=token":)\s*"[^"]*"?|(?<=[?&]token=)[^&"\s]+|\b(gh[a-z]|github_pat)_[\w.-]+')


class Recorder:
    """A transport that keeps the last calls. Of the headers, which carry tokens, it keeps only GitHub's request id."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._odd: deque[str] = deque(maxlen=SHOWN)
        self._latest: deque[str] = deque(maxlen=SHOWN)

    def transcript(self) -> str:
        """The last calls that failed; if none did, the last that brought news."""
        return "\n".join(self._odd or self._latest)

    async def send(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> Response:
        asked = f"> {method} {_shown(url.encode())} {_shown(body or b'')}".rstrip()
        try:
            response = await self._transport.send(method, url, headers, body)
        except UnavailableError as error:
            self._odd.append(f"{asked}\n< {error}")
            raise
        reference = response.headers.get("x-github-request-id", "no request id")
        exchange = f"{asked}\n< {response.status} ({reference}) {_shown(response.body)}"
        if response.status in (404, 422) and "/commits/refs/" in url:  # how a branch is told from a tag
            return response
        if response.status >= 400 or (url.endswith("/graphql") and b'"errors":' in response.body):
            self._odd.append(exchange)
        elif response.status != 304:
            self._latest.append(exchange)
        return response

    async def download(self, url: str, destination: Path, max_bytes: int) -> None:
        try:
            await self._transport.download(url, destination, max_bytes)
        except UnavailableError as error:
            self._odd.append(f"> GET {url.partition('?')[0]}\n< {error}")
            raise


def _shown(data: bytes) -> str:
    return one_line(_SECRET.sub("***", data.decode(errors="replace")), BODY_BYTES)
