"""Finds numbers by their dotted names in JSON, be it a job's metrics or a baseline."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import JsonValue

_STEP = re.compile(r"[0-9]{1,18}")


@dataclass(frozen=True, slots=True)
class Place:
    """Where a value lies in a document."""

    holder: dict[str, JsonValue]
    key: str
    step: int | None = None  # where a mapping of steps leads to it

    @property
    def value(self) -> JsonValue:
        return self.holder[self.key]


def parse_document(text: str | bytes) -> JsonValue:
    """An object, or a list of named results."""
    try:
        document: JsonValue = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(document, dict) and not _named_items(document):
        raise ValueError("it is not a JSON object of names and numbers, nor a list of objects with a 'name'")
    return document


def parse_baseline(text: str) -> dict[str, JsonValue]:
    """A list of named results becomes an object with those names as its keys."""
    document = parse_document(text)
    return document if isinstance(document, dict) else _without_repeats(_named_items(document))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, JsonValue]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it has the key {key!r} twice")
    return dict(pairs)


def _named_items(value: JsonValue) -> list[tuple[str, dict[str, JsonValue]]]:
    objects = [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
    return [(name, item) for item in objects if isinstance(name := item.get("name"), str)]


def find(node: JsonValue, name: str, step: int | None = None) -> Iterator[Place]:
    """Every value of that name. An item of a list is reached by its `name`, and a step needs no naming."""
    if not isinstance(node, dict):
        for item_name, item in _named_items(node):
            if name.startswith(f"{item_name}."):
                yield from find(item, name[len(item_name) + 1 :], step)
        return
    is_by_step = step is None and _is_by_step(node)
    for key, value in node.items():
        if key == name and not isinstance(value, dict):
            yield Place(node, key, step)
        elif key == name and isinstance(value, dict) and _is_by_step(value):
            yield from (Place(value, each, int(each)) for each in value)
        elif name.startswith(f"{key}."):
            yield from find(value, name[len(key) + 1 :], step)
        elif is_by_step:
            yield from find(value, name, int(key))


def _is_by_step(mapping: dict[str, JsonValue]) -> bool:
    return all(map(_STEP.fullmatch, mapping))


def numbers(name: str, place: Place) -> list[float]:
    """A number, or a list of them."""
    if place.holder.get("error_occurred") is True or place.holder.get("skipped") is True:
        # Google Benchmark gives such a benchmark the time 0, which would pass any gate.
        raise ValueError(f"{name!r} is of a benchmark that did not run")
    found = []
    for item in place.value if isinstance(place.value, list) else [place.value]:
        if isinstance(item, bool) or not isinstance(item, int | float):
            raise ValueError(f"{name!r} holds {json.dumps(item)[:40]}, which is not a number")
        found.append(float(str(item)))  # by way of text, a huge integer is infinite instead of an error
    return found
