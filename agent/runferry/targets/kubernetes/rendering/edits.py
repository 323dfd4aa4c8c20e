"""Changes to parsed objects: `set` by path, the `kubernetes` patch, and the types of what they put in."""

import json
import re
from collections.abc import Sequence
from typing import Any, Self

from runferry.errors import InputError
from runferry.model.common.wording import quoted, suggestion
from runferry.targets.kubernetes.objects import Object, name_of
from runferry.targets.kubernetes.rendering.run_job import literal

_OBJECT = re.compile(r"""(?P<kind>\w+)(?:/(?:"(?P<quoted>[^"]+)"|(?P<name>[^.\[]+)))?(?=[.\[])""")
_PART = re.compile(r"""\.(?P<key>[^.\[\]"]+)|\[(?P<index>\d{1,6}|\*)\]|\.?\[?["'](?P<quoted>[^"']+)["']\]?""")

PathPart = str | int | slice


def apply_set(objects: Sequence[Object], edits: dict[str, Any]) -> None:
    """Objects are chosen by the names that they had before any edit, so the order of edits does not matter."""
    named = [(item, name_of(item)) for item in objects]
    for key, value in edits.items():
        kind, name, parts = _parse(key)
        chosen = [item for item, own in named if item.get("kind") == kind and name in (None, own)]
        try:
            if not chosen:
                known = [f"{item.get('kind')}/{own}" for item, own in named]
                raise LookupError(
                    f"the manifest has no such object.{suggestion(key.partition('.')[0], known)}"
                )
            for item in chosen:
                _put(item, parts, value)
        except LookupError as error:
            raise InputError(f"`set` key {key!r} matches nothing: {error}") from None


def patch(base: Any, changes: Any) -> Any:
    """Mappings merge, and null removes. Lists of mappings merge by `mountPath` or `name`, and else grow."""
    if isinstance(base, dict) and isinstance(changes, dict):
        return base | {key: patch(base.get(key), value) for key, value in changes.items()}
    if not (_is_list_of_mappings(base) and _is_list_of_mappings(changes)):
        return changes
    items = list(base)
    for item in changes:
        key = "mountPath" if "mountPath" in item else "name"
        names = [known.get(key) for known in items]
        if key in item and item[key] in names:
            index = names.index(item[key])
            items[index] = patch(items[index], item)
        else:
            items.append(item)
    return items


def _is_list_of_mappings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _parse(key: str) -> tuple[str, str | None, list[PathPart]]:
    start = _OBJECT.match(key)
    parts: list[PathPart] = []
    position = start.end() if start else 0
    while part := _PART.match(key, position):
        index, position = part["index"], part.end()
        parts.append(slice(None) if index == "*" else int(index) if index else part["key"] or part["quoted"])
    if not start or position < len(key):
        raise InputError(
            f'`set` key {key!r} does not read Kind[/name].a.b[0]. Write a key with dots as ["a.b"].'
        )
    return start["kind"], start["quoted"] or start["name"], parts


def _put(parent: Any, parts: list[PathPart], value: Any) -> None:
    """Only the last key may be new, so that a typing error on the way is caught."""
    part, *rest = parts
    places: Sequence[Any] = [part]
    if isinstance(part, slice):
        if not (parent and isinstance(parent, dict | list)):
            raise LookupError("there are no items at [*].")
        places = list(parent) if isinstance(parent, dict) else range(len(parent))
    elif isinstance(part, int) and not (isinstance(parent, list) and part < len(parent)):
        raise LookupError(f"there is no item [{part}].")
    elif isinstance(part, str) and not (isinstance(parent, dict) and (part in parent or not rest)):
        raise LookupError(
            f"there is no {quoted(part)}.{suggestion(part, parent if isinstance(parent, dict) else ())}"
        )
    for place in places:
        if rest:
            _put(parent[place], rest, value)
        else:
            parent[place] = as_inserted(value)


class Inserted(str):
    """Text that runferry put in place of a whole value. It becomes a number or boolean where one is wanted."""

    for_kubelet: str  # the same with what was put in escaped, for a field that the kubelet expands

    def __new__(cls, text: str, for_kubelet: str | None = None) -> Self:
        self = super().__new__(cls, text)
        self.for_kubelet = for_kubelet or literal(text)
        return self


# The types that Kubernetes wants where runferry looks or inserts. The API server checks all the others.
_FREE_MAPS = {
    "labels", "annotations", "data", "stringData", "binaryData", "nodeSelector", "matchLabels", "limits", "requests",
    "volumeAttributes",
}  # fmt: skip
_TEXTS = {"value", "command", "args", "image", "name", "generateName", "subdomain", "workingDir"}
_MAPPINGS = _FREE_MAPS | {
    "metadata",
    "spec",
    "template",
    "runPolicy",
    "securityContext",
    "resources",
    "selector",
}
_LISTS = {
    "containers", "initContainers", "ephemeralContainers", "volumes", "env", "imagePullSecrets", "sources",
    "replicatedJobs", "schedulingGates", "volumeMounts",
}  # fmt: skip
_EXPANDED_BY_KUBELET = re.compile(
    r"(ontainers\[\d+\]\.(env\[\d+\]\.value|(\w+Probe\.exec\.)?(command|args)\[\d+\]))$"
)
_COUNTS = {"parallelism", "completions", "replicas", "activeDeadlineSeconds", "terminationGracePeriodSeconds"}
_NUMBER = re.compile(
    r"(.+(Seconds|Port|Threshold|Replicas|Restarts|Index|Indexes)|port|replicas|parallelism|completions|priority"
    r"|backoffLimit|ttlSecondsAfterFinished|slotsPerWorker|defaultMode|mode|weight|maxSkew|minDomains"
    r"|runAsUser|runAsGroup|fsGroup|supplementalGroups|succeededCount|minAvailable)"
)
_BOOLEANS = {
    "suspend", "privileged", "hostNetwork", "hostPID", "hostIPC", "hostUsers", "readOnly", "optional", "stdin", "tty",
    "runAsNonRoot", "allowPrivilegeEscalation", "readOnlyRootFilesystem", "automountServiceAccountToken", "immutable",
    "shareProcessNamespace", "enableServiceLinks", "publishNotReadyAddresses", "enableDNSHostnames",
    "setHostnameAsFQDN",
}  # fmt: skip


def settle(value: Any, path: str, key: str = "") -> Any:
    """A copy without nulls, with inserted text as the type that its field wants. Raises InputError."""
    if key in _MAPPINGS and not isinstance(value, dict):
        raise InputError(f"{path} must be a mapping")
    if key in _LISTS and not _is_list_of_mappings(value):
        raise InputError(f"{path} must be a list of mappings")
    if key in _FREE_MAPS or (key == "selector" and "matchLabels" not in value):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, dict) and key not in _COUNTS:
        return {
            name: settle(item, f"{path}.{name}", name) for name, item in value.items() if item is not None
        }
    if isinstance(value, list) and key not in _COUNTS:
        inner = "" if key in _LISTS else key
        return [settle(item, f"{path}[{index}]", inner) for index, item in enumerate(value)]
    return _settle_scalar(value, path, key)


def as_inserted(value: Any) -> Any:
    """A value from the run file, with scalars as text, so that the field decides what they become."""
    if isinstance(value, dict):
        return {name: as_inserted(item) for name, item in value.items()}
    if isinstance(value, list):
        return [as_inserted(item) for item in value]
    return value if value is None else Typed(value)


class Typed(Inserted):
    """A scalar from the run file. It keeps its own type in a field that is not known to want another."""

    original: Any

    def __new__(cls, original: Any) -> "Typed":
        self = super().__new__(cls, original if isinstance(original, str) else json.dumps(original))
        self.original = original
        return self


def _settle_scalar(value: Any, path: str, key: str) -> Any:
    if isinstance(value, Inserted):
        if _EXPANDED_BY_KUBELET.search(path):
            value = value.for_kubelet
        elif _NUMBER.fullmatch(key) and re.fullmatch(r"-?[0-9]{1,18}", value):
            value = int(value, 8 if re.fullmatch(r"0[0-7]+", value) else 10)
        elif key in _BOOLEANS and value in ("true", "false"):
            value = value == "true"
        elif isinstance(value, Typed) and key not in _TEXTS:
            value = value.original
    if key in _COUNTS and (type(value) is not int or value < 0):
        raise InputError(f"{path} must be a whole number, not {value!r}")
    return _plain(value)


def _plain(value: Any) -> Any:
    return str(value) if isinstance(value, str) else value
