"""Values that are not known when a job is planned: outputs, its cache's path, and the ids of reused jobs.

The plan has a placeholder in each one's place. They are all replaced in one pass, so nothing in a value is read as
an expression or as another placeholder. `JobSpec.awaited` says which output each of its placeholders stands for.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar, cast

from runferry.errors import InputError
from runferry.model.common.base import Value
from runferry.model.common.expressions import MAX_RESULT
from runferry.model.data.plan import JobSpec

V = TypeVar("V", bound=Value)

LOOKUP = re.compile(r"needs\.(?P<key>[\w-]+)\.outputs\.(?P<name>[\w-]+)", re.ASCII)
_NOTHING_AWAITED: dict[str, Any] = {"awaited": {}, "awaited_if": None}


def filled(model: V, values: Mapping[str, str]) -> V:
    """A copy with these values, by placeholder, in all its texts. Raises InputError if they are too long."""
    placeholders, added = re.compile("|".join(map(re.escape, values))), 0

    def value_of(match: re.Match[str]) -> str:
        nonlocal added
        added += len(values[match[0]])
        if added > MAX_RESULT:
            raise InputError("The values that it looks up add up to more than the limit of 1 MiB")
        return values[match[0]]

    return cast(V, _rewritten(model, partial(placeholders.sub, value_of))) if values else model


def mentioned(model: Value, words: Iterable[str]) -> list[str]:
    """Those of these placeholders and variables' names that its texts have, and not only as part of longer ones."""
    text = "\n".join(_texts(model))
    return [word for word in words if word in text and re.search(rf"{re.escape(word)}(?!\w)", text)]


def _texts(data: object) -> Iterator[str]:
    parts = vars(data) if isinstance(data, Value) else data
    if isinstance(parts, dict | list | tuple):
        for item in parts.values() if isinstance(parts, dict) else parts:
            yield from _texts(item)
    elif isinstance(parts, str):
        yield parts


def _rewritten(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, Value):
        return data.model_copy(update=_rewritten(vars(data), change))
    if isinstance(data, dict):
        return {key: _rewritten(item, change) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(_rewritten(item, change) for item in data)
    return change(data) if isinstance(data, str) else data


def split_lookup(lookup: str) -> tuple[str, str]:
    """The job's key and the output's name."""
    _, key, _, name = lookup.split(".")
    return key, name


def with_outputs(spec: JobSpec, values: Mapping[str, str]) -> JobSpec:
    """The job with these values, by lookup, in place of its placeholders. Raises InputError."""
    if reason := why_left_out(spec, values):
        return spec.model_copy(update={"left_out": reason, **_NOTHING_AWAITED})
    by_placeholder = {placeholder: values[lookup] for placeholder, lookup in spec.awaited.items()}
    spec = filled(spec.model_copy(update=_NOTHING_AWAITED), by_placeholder)
    return spec.model_copy(
        update={"slurm": {name: flag_or_text(str(each)) for name, each in spec.slurm.items()}}
    )


def flag_or_text(text: str) -> str | bool:
    """The value of an sbatch option."""
    return {"true": True, "false": False}.get(text.lower(), text)


def with_stand_ins(spec: JobSpec, value: str = "1") -> JobSpec:
    """For judging and showing a job before its outputs are known. A digit fits a name, an image and a count."""
    return filled(spec.model_copy(update=_NOTHING_AWAITED), dict.fromkeys(spec.awaited, value))


def why_left_out(spec: JobSpec, values: Mapping[str, str]) -> str | None:
    """None unless the job's `if` looks up an output, and that leaves it out. Raises InputError."""
    if spec.awaited_if is None:
        return None
    try:
        return spec.awaited_if.why_left_out(values[spec.awaited_if.name])
    except ValueError as problem:
        raise InputError(str(problem)) from None
