"""Requests and replies as plain values, so that the sandbox needs no socket."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import IO, Any, NamedTuple, Self
from urllib.parse import parse_qsl, urlsplit

Json = dict[str, Any]

DOCUMENTATION_URL = "https://docs.github.com/rest"
LARGE_BYTES = 4 << 20


@dataclass(frozen=True, slots=True)
class HttpRequest:
    """An HTTP request."""

    method: str
    path: str  # still percent-encoded
    query: dict[str, str]
    headers: dict[str, str]  # names in lower case
    body: bytes

    @classmethod
    def parse(cls, method: str, url: str, headers: Mapping[str, str], body: bytes) -> Self:
        parts = urlsplit(url)
        lowered = {name.lower(): value for name, value in headers.items()}
        return cls(method.upper(), parts.path, dict(parse_qsl(parts.query)), lowered, body)


class HttpResponse(NamedTuple):
    """An HTTP response."""

    status: int
    headers: dict[str, str]  # names in lower case
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


class LargeResponse(HttpResponse):
    """A response whose body is in an open file, which the server sends and closes."""

    file: IO[bytes]


def file_reply(file: IO[bytes], content_type: str) -> HttpResponse:
    is_large = file.seek(0, os.SEEK_END) > LARGE_BYTES
    file.seek(0)
    if not is_large:
        with file:
            return HttpResponse(200, {"content-type": content_type}, file.read())
    response = LargeResponse(200, {"content-type": content_type}, b"")
    response.file = file
    return response


def reply(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> HttpResponse:
    all_headers = {"content-type": "application/json; charset=utf-8", **(headers or {})}
    return HttpResponse(status, all_headers, json.dumps(value, separators=(",", ":")).encode())


class ApiError(Exception):
    """A refusal, in GitHub's words."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.headers = headers

    def response(self) -> HttpResponse:
        body = {"message": self.message, "documentation_url": DOCUMENTATION_URL, "status": str(self.status)}
        return reply(body, self.status, self.headers)


def not_found() -> ApiError:
    return ApiError(404, "Not Found")


def timestamp(seconds: float | None) -> str | None:
    """GitHub's form of a time, which drops fractions of a second."""
    if seconds is None:
        return None
    return datetime.fromtimestamp(int(seconds), UTC).isoformat().replace("+00:00", "Z")
