"""Turns a job's metric files, TensorBoard's or JSON, into series of values, and finds numbers in a baseline's JSON."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from math import isfinite
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import JsonValue

MAX_JSON_BYTES = 16 * 2**20
MAX_VALUES = 1_000_000  # in all of a job's files
MAX_RESTARTS = 100  # in one file; each goes through all the values so far

_STEP = re.compile(r"[0-9]{1,18}")


@dataclass
class Series:
    """One tag's values in one run: each file's steps and values, in the order in which it logged them."""

    files: dict[str, list[tuple[int, float]]] = field(default_factory=lambda: defaultdict(list))
    numbered: bool = True  # False where the steps are only the places in a JSON list

    def by_step(self) -> dict[int, list[float]]:
        """Values that were logged without steps all share one, and are then numbered in their order."""
        has_steps = len({step for logged in self.files.values() for step, _ in logged}) > 1
        values = defaultdict(list)
        for logged in self.files.values():
            for place, (step, value) in enumerate(logged):
                values[step if has_steps else step + place].append(value)
        return dict(values)


@dataclass
class Readings:
    """What a job's files hold of the gated tags."""

    # tag -> run -> series. A run is a folder of event files, as in TensorBoard, or one JSON file.
    tags: dict[str, dict[str, Series]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(Series))
    )
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    ended_at: dict[str, float] = field(default_factory=dict)  # the time of each file's latest event
    _values: int = 0

    def add(self, tag: str, run: str, file: str, step: int, value: float) -> None:
        self._values += 1
        if self._values > MAX_VALUES:
            raise ValueError(f"the gated tags have more than {MAX_VALUES:,} values")
        self.tags[tag][run].files[file].append((step, value))

    def restart(self, run: str, file: str, step: int) -> None:
        """Drop the values that a restart from this step replaces. A NaN is never dropped.

        A file that was still being written afterwards is another node's, and keeps its values.
        """
        dropped = 0
        for series in (runs[run] for runs in self.tags.values() if run in runs):
            for name, logged in series.files.items():
                if name == file or self.ended_at[name] < self.ended_at[file]:
                    series.files[name] = [each for each in logged if each[0] < step or not isfinite(each[1])]
                    dropped += len(logged) - len(series.files[name])
        if dropped:
            self.notes.append(
                f"{file} restarts at step {step}, which replaces {dropped:,} of the earlier values"
            )


def read_metrics(files: Mapping[str, Path], tags: Collection[str]) -> Readings:
    readings = Readings()
    for name in sorted(files):  # event files are named by their start time
        try:
            if name.lower().endswith(".json"):
                _read_json(readings, name, files[name], tags)
            elif "tfevents" in PurePosixPath(name).name:  # as TensorBoard tells them
                _read_events(readings, name, files[name], tags)
            else:
                readings.notes.append(f"{name} was passed over: metrics are read from *tfevents* and *.json")
        except EOFError:
            readings.notes.append(f"{name} is cut short; the values before the cut were used")
        except (ValueError, OSError) as error:
            readings.problems.append(f"Cannot read metrics from {name}: {error}")
    return readings


def _read_events(readings: Readings, name: str, path: Path, tags: Collection[str]) -> None:
    from runferry.results.metrics_events import read_events  # loads protobuf

    run, restarts = str(PurePosixPath(name).parent), 0
    with path.open("rb") as file:
        for event in read_events(file, tags):
            readings.ended_at[name] = event.time
            if event.is_restart:
                if (restarts := restarts + 1) > MAX_RESTARTS:
                    raise ValueError(f"it restarts more than {MAX_RESTARTS} times")
                readings.restart(run, name, event.step)
            for tag, value in event.numbers:
                readings.add(tag, run, name, event.step, value)


def _read_json(readings: Readings, name: str, path: Path, tags: Collection[str]) -> None:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"it is larger than {MAX_JSON_BYTES // 2**20} MiB")
    document = parse_document(path.read_bytes())
    for tag in tags:
        for place in find(document, tag):
            readings.tags[tag][name].numbered = place.step is not None  # an empty list is still a run
            for index, value in enumerate(numbers(tag, place)):
                readings.add(tag, name, name, index if place.step is None else place.step, value)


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
