"""A user's manifest as objects, meaning what it means to kubectl, with the run file's values put in."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from runferry.errors import InputError
from runferry.model.common.expressions import EXPRESSION, substitute
from runferry.model.common.wording import quoted
from runferry.model.common.yaml import (
    MAX_EXPANDED_CHARACTERS,
    Items,
    Node,
    Scalar,
    Table,
    read_documents,
    to_data,
)
from runferry.model.data.plan import ManifestBody
from runferry.targets.interface import Launch
from runferry.targets.kubernetes.objects import (
    LONGEST_LABEL,
    Object,
    digest_of,
    each,
    name_of,
    shorten,
    title_of,
)
from runferry.targets.kubernetes.rendering.edits import Inserted, apply_set, settle
from runferry.targets.kubernetes.rendering.run_job import literal
from runferry.targets.kubernetes.workloads import (
    RESOURCES,
    WORKLOADS,
    longest_tail,
    resource_of,
    templates_of,
)

MAX_OBJECTS = 50

# kubectl reads YAML 1.1.
_BOOLEANS = {
    spelling: truth
    for truth, words in ((True, "y yes true on"), (False, "n no false off"))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
}
_INTEGERS = ((r"[-+]?0[0-7]+", 8), (r"[-+]?(0|[1-9][0-9]*|0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+)", 0))
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?")
_OWN_NAME = re.compile(r"rf-[0-9a-f]{8}-")

_HOLD_LABELS = {"labels", "selector", "labelSelector"}


def manifest_objects(launch: Launch) -> tuple[list[Object], list[str]]:
    """The objects, and notes for the check."""
    manifest = launch.spec.manifest
    assert manifest
    values = _Values(manifest)
    tables = list(_tables(read_documents(manifest.text, manifest.path)))
    if len(tables) > MAX_OBJECTS:
        raise InputError(f"{manifest.path} has more objects than the limit of {MAX_OBJECTS}")
    objects: list[Any] = [to_data(table, values.of) for table in tables]
    if unused := [word for word in manifest.replace if word not in values.replaced]:
        raise InputError(
            f"`replace` word {quoted(unused[0])} matches nothing in the values of {manifest.path}"
        )
    apply_set(objects, manifest.set)
    objects = [_checked(item, table, launch.mark) for item, table in zip(objects, tables, strict=True)]
    if twice := [title for title, count in Counter(map(title_of, objects)).items() if count > 1]:
        raise InputError(f"{manifest.path} has {twice[0]} twice")
    return with_short_names(objects)


class _Values:
    """Looks up expressions and replaces words in one pass, so that nothing that is put in is read again."""

    def __init__(self, manifest: ManifestBody) -> None:
        self.replaced: set[str] = set()
        self._manifest = manifest
        self._added = 0
        words = "|".join(map(re.escape, sorted(manifest.replace, key=len, reverse=True))) or "(?!)"
        self._pattern = re.compile(
            rf"{EXPRESSION.pattern}|(?<![\w$])(?<!\$\{{)(?P<word>{words})(?!\w)", re.DOTALL
        )

    def of(self, scalar: Scalar) -> Any:
        values: list[str] = []

        def value_of(match: re.Match[str]) -> str:
            if word := match["word"]:
                self.replaced.add(word)
                value = self._manifest.replace[word]
            else:
                value = substitute(match[0], self._manifest.lookups, scalar.where)
            self._added += len(value)
            if self._added > MAX_EXPANDED_CHARACTERS:
                raise scalar.error(
                    f"what is put into the manifest is past the limit of {MAX_EXPANDED_CHARACTERS >> 20} MiB."
                )
            values.append(value)
            return value

        text, count = self._pattern.subn(value_of, scalar.text)
        if not count:
            return _as_kubectl_reads(scalar)
        each_value = iter(values)
        return Inserted(text, self._pattern.sub(lambda _: literal(next(each_value)), scalar.text))


def _as_kubectl_reads(scalar: Scalar) -> Any:
    if scalar.is_null or not scalar.plain:
        return None if scalar.is_null else scalar.text
    if scalar.text in _BOOLEANS or len(scalar.text) > 40 or scalar.text.startswith("_"):
        return _BOOLEANS.get(scalar.text, scalar.text)
    digits = scalar.text.replace("_", "")
    for pattern, base in _INTEGERS:
        if re.fullmatch(pattern, digits):
            return int(digits, base)
    if _FLOAT.fullmatch(digits) and math.isfinite(number := float(digits)):
        return int(number) if number.is_integer() else number
    return scalar.text


def _tables(nodes: list[Node]) -> Iterator[Table]:
    for node in nodes:
        if not isinstance(node, Table):
            raise node.error("a Kubernetes object must be a mapping with apiVersion, kind and metadata.")
        kind, items = node.entries.get("kind"), node.entries.get("items")
        if isinstance(kind, Scalar) and kind.text == "List" and isinstance(items, Items):
            yield from _tables(items.items)
        else:
            yield node


def _checked(item: Object, table: Table, mark: str) -> Object:
    resource = RESOURCES.get(str(item.get("kind")))
    if not resource:
        raise table.error(f"kind {quoted(str(item.get('kind')))} is not one of {', '.join(RESOURCES)}.")
    if item.get("apiVersion") != resource.api_version:
        raise table.error(f"a {resource.kind} needs apiVersion {resource.api_version}.")
    item.pop("status", None)
    try:
        item = dict(settle(item, resource.kind))
    except InputError as error:
        raise table.error(str(error)) from None
    metadata = item.setdefault("metadata", {})
    if prefix := metadata.pop("generateName", None):
        metadata.setdefault("name", f"{prefix}{digest_of(mark)}")
    if not _NAME.fullmatch(name_of(item)):
        rule = (
            "a name has lower-case letters, digits, '-' and '.'. `replace` or `set` can fill in a placeholder"
        )
        raise table.error(f"{quoted(name_of(item))} cannot name a {resource.kind}: {rule}.")
    if _OWN_NAME.match(name_of(item)):
        raise table.error(f"names like {quoted(name_of(item))} are kept for runferry's own objects.")
    return item


def with_short_names(objects: list[Object]) -> tuple[list[Object], list[str]]:
    """Shorten the names and label values that Kubernetes would refuse. Returns the objects, and notes.

    A name changes wherever it stands, so that scripts still mean the same object. A label's value changes
    only in labels and selectors: elsewhere the same text may be a branch, or an image's digest.
    """
    names = {name: shorten(name, room) for name, room in sorted(_long_names(objects), reverse=True)}
    templates = [t for item in objects if resource_of(item) in WORKLOADS for t in templates_of(item)]
    values = each([*objects, *templates], "*.metadata.labels.*")
    labels = {text: shorten(text) for text in values if isinstance(text, str) and len(text) > LONGEST_LABEL}
    pattern = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")

    def shortened(value: Any, is_label: bool = False) -> Any:
        if isinstance(value, dict):
            return {key: shortened(item, is_label or key in _HOLD_LABELS) for key, item in value.items()}
        if isinstance(value, list):
            return [shortened(item, is_label) for item in value]
        if is_label and value in labels:
            return labels[value]
        return pattern.sub(lambda match: names[match[0]], value) if isinstance(value, str) else value

    notes = [
        f"{long} is too long for Kubernetes, and became {new}." for long, new in (names | labels).items()
    ]
    return shortened(objects) if notes else objects, notes


def _long_names(objects: list[Object]) -> Iterator[tuple[str, int]]:
    """Each with the room that there is for it."""
    for item in objects:
        is_workload = resource_of(item) in WORKLOADS
        room = LONGEST_LABEL - (longest_tail(item) if is_workload else 0)
        if (is_workload or item["kind"] == "Service") and len(name_of(item)) > room:
            yield name_of(item), room
