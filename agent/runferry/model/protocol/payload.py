"""A request on the wire: the payload of a deployment. docs/protocol.md describes it.

JSON travels through GitHub in gzip and then base64, in replies too.
"""

import base64
import gzip
import hashlib
import json
import zlib
from dataclasses import dataclass
from io import BytesIO
from typing import TypeVar

from pydantic import BaseModel, JsonValue, StrictInt, ValidationError

from runferry.errors import InputError
from runferry.model.common.base import Value
from runferry.model.data.submission import Submission

# Raise it when a submission gets a field that must not be ignored, or a run file changes its meaning.
# An older daemon then refuses the request and cannot misread it. Every older version is still read.
VERSION = 3
TASK = "runferry"  # of the deployment
MAX_BYTES = 60_000
MAX_INFLATED_BYTES = 2_000_000
Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class Envelope:
    """A payload that has been unpacked, and not yet verified."""

    submission: Submission
    token: str | None  # the workflow's OIDC token; a person has none
    audience: str  # what that token must have been issued for


class _Versioned(Value):
    """The one field that a payload of any version has. It is read first."""

    version: StrictInt


class _Payload(Value):
    """The other fields of a payload: the packed submission, and the token that vouches for it."""

    body: str
    token: str | None = None


def write_body(submission: Submission) -> str:
    text = submission.model_dump_json()
    if (size := len(text.encode())) > MAX_INFLATED_BYTES:
        raise _too_large(submission, f"{size:,} bytes, and the limit is {MAX_INFLATED_BYTES:,}")
    body = pack(text)
    if len(body) > MAX_BYTES:
        raise _too_large(submission, f"{len(body):,} bytes compressed, and the limit is {MAX_BYTES:,}")
    return body


def audience_of(body: str) -> str:
    return f"runferry:{hashlib.sha256(body.encode()).hexdigest()}"


def write_payload(body: str, token: str | None = None) -> dict[str, JsonValue]:
    payload: dict[str, JsonValue] = {"version": VERSION, "body": body}
    if token is not None:
        payload["token"] = token
    _check_size(_as_text(payload))
    return payload


def read_payload(raw: object) -> Envelope:
    """Read a payload that anyone may have written. GitHub hands it back as an object or as a string."""
    text = _as_text(raw)
    _check_size(text)
    version = parse(text, _Versioned, "the payload").version
    if not 1 <= version <= VERSION:
        raise InputError(f"the payload has version {version}, and this daemon reads versions 1 to {VERSION}")
    payload = parse(text, _Payload, "the payload")
    submission = unpack(payload.body, Submission, "the payload's body", MAX_INFLATED_BYTES)
    return Envelope(submission, payload.token, audience_of(payload.body))


def _as_text(raw: object) -> bytes:
    try:
        text = raw if isinstance(raw, str) else json.dumps(raw, separators=(",", ":"))
        return text.encode()
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError("the payload is not JSON") from error


def _check_size(text: bytes) -> None:
    if len(text) > MAX_BYTES:
        raise InputError(f"the payload has {len(text):,} bytes, and the limit is {MAX_BYTES:,}")


def _too_large(submission: Submission, figures: str) -> InputError:
    largest = max(submission.files, key=lambda path: len(submission.files[path]), default=submission.file)
    return InputError(
        f"the request has {figures}. Its largest file is {largest}: "
        "let the job read large files from its checkout instead"
    )


def pack(text: str) -> str:
    return base64.b64encode(gzip.compress(text.encode(errors="replace"), 6, mtime=0)).decode()


def unpack(packed: str, model: type[Model], what: str, max_bytes: int) -> Model:
    """Read what anyone may have written. `what` names it in the error."""
    try:
        with gzip.open(BytesIO(base64.b64decode(packed))) as stream:
            data = stream.read(max_bytes + 1)
    except (ValueError, OSError, EOFError, zlib.error) as error:
        raise InputError(f"{what} is not gzip in base64") from error
    if len(data) > max_bytes:
        raise InputError(f"{what} inflates to more than {max_bytes:,} bytes")
    return parse(data, model, what)


def parse(data: str | bytes, model: type[Model], what: str) -> Model:
    try:
        return model.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))[:80]
        raise InputError(f"{what} is not valid: {field}{': ' if field else ''}{first['msg']}") from error
