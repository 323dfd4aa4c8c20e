"""`${{ needs.KEY.outputs.NAME }}`, whose value is known only when that job has ended.

The plan has a placeholder in the value's place, and `JobSpec.awaited` says which lookup each one stands for.
They are all replaced in one pass, so nothing in a value is read as an expression or as another placeholder.
"""

import re
from collections.abc import Mapping
from typing import Any

from runferry.errors import InputError
from runferry.model.common.base import Value
from runferry.model.common.expressions import MAX_RESULT
from runferry.model.data.plan import JobSpec

LOOKUP = re.compile(r"needs\.(?P<key>[\w-]+)\.outputs\.(?P<name>[\w-]+)", re.ASCII)
FIELDS = ("env", "args", "image", "replace", "set")


def split_lookup(lookup: str) -> tuple[str, str]:
    """The job's key and the output's name."""
    _, key, _, name = lookup.split(".")
    return key, name


def with_outputs(spec: JobSpec, values: Mapping[str, str]) -> JobSpec:
    """The job with these values, by lookup, in place of its placeholders. Raises InputError."""
    if reason := why_left_out(spec, values):
        return spec.model_copy(update={"left_out": reason, "awaited": {}, "awaited_if": None})
    return _filled(spec, values)


def with_stand_ins(spec: JobSpec, value: str = "1") -> JobSpec:
    """For judging and showing a job before its outputs are known. A digit fits a name, an image and a count."""
    return _filled(spec, dict.fromkeys(spec.awaited.values(), value))


def why_left_out(spec: JobSpec, values: Mapping[str, str]) -> str | None:
    """None unless the job's `if` looks up an output, and that leaves it out. Raises InputError."""
    if spec.awaited_if is None:
        return None
    try:
        return spec.awaited_if.why_left_out(values[spec.awaited_if.name])
    except ValueError as problem:
        raise InputError(str(problem)) from None


def _filled(spec: JobSpec, values: Mapping[str, str]) -> JobSpec:
    if not spec.awaited:
        return spec
    placeholders, added = re.compile("|".join(map(re.escape, spec.awaited))), 0

    def value_of(match: re.Match[str]) -> str:
        nonlocal added
        value = values[spec.awaited[match[0]]]
        added += len(value)
        if added > MAX_RESULT:
            raise InputError("The outputs that it looks up add up to more than the limit of 1 MiB")
        return value

    def fill(data: Any) -> Any:
        if isinstance(data, dict):
            return {key: fill(item) for key, item in data.items()}
        if isinstance(data, list | tuple):
            return type(data)(map(fill, data))
        return placeholders.sub(value_of, data) if isinstance(data, str) else data

    def filled(model: Value) -> dict[str, Any]:
        return {name: fill(value) for name, value in model if name in FIELDS}

    body = spec.body and spec.body.model_copy(update=filled(spec.body))
    return spec.model_copy(update={**filled(spec), "body": body, "awaited": {}, "awaited_if": None})
