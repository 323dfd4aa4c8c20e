"""JSON as it travels through GitHub: gzip, then base64. Requests and replies both use it."""

import base64
import gzip
import zlib
from io import BytesIO
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from runferry.errors import InputError

Model = TypeVar("Model", bound=BaseModel)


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
