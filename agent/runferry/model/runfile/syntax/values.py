"""Values with a syntax of their own: paths, globs, sizes, times, mounts and images."""

import posixpath
import re

from runferry.model.common.globs import NOT, is_s3
from runferry.model.common.yaml import Node
from runferry.model.data.plan import Mount, TextFile
from runferry.model.runfile.syntax.scope import Scope
from runferry.model.runfile.syntax.shapes import (
    ANY_SCALAR,
    BadValueError,
    Shape,
    many,
    matching,
    one_line,
    or_expression,
    scalar_node,
)

MAX_MINUTES = 525_600  # a year
DECIMAL = r"(?:[0-9]{1,12}(?:\.[0-9]{0,12})?|\.[0-9]{1,12})"

_SIZE = re.compile(rf"({DECIMAL}) ?([KMGT])(?:i?B|i)?", re.IGNORECASE | re.ASCII)
_MOUNT = re.compile(r"([^:,]+?)(?::(/[^:,]*))?(?::(ro|rw))?")
_CLAIM = re.compile(r"pvc:[a-z0-9.-]+(?=:/)")


def inner_path(text: str) -> str:
    """A path or glob that cannot leave the folder it is relative to."""
    if text.startswith(("/", "~")) or ".." in text.split("/"):
        raise BadValueError(
            "must be a relative path that stays inside its folder (no /, ~ or .. to leave by)"
        )
    if "\\" in text:
        raise BadValueError("must have / between folders, not \\")
    return posixpath.normpath(text)


def _glob(text: str) -> str:
    if "://" in text:
        raise BadValueError("must be a path or glob in the job's workspace")
    path = inner_path(text.removeprefix(NOT))
    if text == NOT:
        raise BadValueError("must have a glob after the !")
    if text.startswith(NOT):
        return NOT + path
    return f"./{path}" if path.startswith(NOT) else path  # as `./!name`, a file's own name can start with it


def _glob_or_prefix(text: str) -> str:
    if not is_s3(text):
        return _glob(text)
    if not re.fullmatch(r"!?s3://[A-Za-z0-9][\w.-]+/.+", text) or ".." in text.split("/"):
        raise BadValueError("must be s3://BUCKET/PREFIX, without '..'")
    return text


def glob_list(item: Shape[str], *, may_be_empty: bool = True) -> Shape[tuple[str, ...]]:
    listed = many(item, may_be_empty=may_be_empty)

    def read(node: Node, scope: Scope, key: str) -> tuple[str, ...]:
        globs = listed.read(node, scope, key)
        if globs and all(glob.startswith(NOT) for glob in globs):
            raise node.error(
                f"'{key}' only excludes. Put a glob that names what to take before those with !."
            )
        return globs

    return Shape(read, listed.schema)


def _working_directory(text: str) -> str:
    return posixpath.normpath(text) if text.startswith("/") else inner_path(text)


def _size(text: str) -> int:
    match = _SIZE.fullmatch(text)
    size = int(float(match[1]) * 1024 ** ("KMGT".index(match[2].upper()) + 1)) if match else 0
    if not 1024**2 <= size <= 1024**5:
        raise BadValueError("must be a size with a unit, from 1M to 1024T, such as 512M or 1.5G")
    return size


def _minutes(text: str) -> float:
    if not (re.fullmatch(DECIMAL, text) and 0 < float(text) <= MAX_MINUTES):
        raise BadValueError(
            f"must be a number of minutes above 0 and up to {MAX_MINUTES:,}, such as 30 or 0.5"
        )
    return float(text)


def _mount(text: str) -> Mount:
    claim = _CLAIM.match(text)
    match = _MOUNT.fullmatch(text.removeprefix("pvc:") if claim else text)
    if not match or not (match[2] or text.startswith("/")) or ".." in re.split("[/:]", text):
        raise BadValueError("must be /SOURCE:/DESTINATION or /SOURCE:/DESTINATION:ro, without ',' or '..'")
    if text.startswith(("~", "$")):
        raise BadValueError(
            "must start with a full path or a folder of the workspace: nothing expands ~ or $"
        )
    source = claim[0] if claim else posixpath.normpath(match[1])
    return Mount(
        source=source, destination=posixpath.normpath(match[2] or source), read_only=match[3] == "ro"
    )


def _read_file(node: Node, scope: Scope, key: str) -> TextFile:
    if re.search(r"\$\{\{\s*(job|needs\.[\w-]+)\.id", scalar_node(node, key).text):
        raise node.error("a file's name cannot depend on a job's id: the file is read before there is one.")
    if re.search(r"\$\{\{\s*needs\.[\w-]+\.outputs", scalar_node(node, key).text):
        raise node.error("a file's name cannot depend on an output: the file is read before any job runs.")
    path = INNER_PATH.read(node, scope, key)
    text = scope.read_file(path, node)
    scope.budget.spend(len(text), node)
    return TextFile(path=path, text=text)


INNER_PATH = one_line(inner_path)
GLOB = one_line(_glob)
GLOB_OR_PREFIX = one_line(_glob_or_prefix)
WORKING_DIRECTORY = one_line(_working_directory)
FILE = Shape(_read_file, ANY_SCALAR)
SIZE = one_line(_size, {"type": "string"})
MINUTES = one_line(_minutes, or_expression({"type": "number", "exclusiveMinimum": 0, "maximum": MAX_MINUTES}))
MOUNT = one_line(_mount, {"type": "string"})
IMAGE_NAME = re.compile(r"[\w/.][\w/.:@#+~=-]{0,511}", re.ASCII)
IMAGE = matching(
    IMAGE_NAME.pattern,
    "an image such as ghcr.io/acme/jax:latest, or an image file's path",
    {"type": "string"},
)
