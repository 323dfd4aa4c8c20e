"""Kubernetes objects as plain dicts: how to look into them, and how runferry marks its own."""

import hashlib
from collections.abc import Iterator
from datetime import datetime
from typing import Any

Object = dict[str, Any]

LABEL_PREFIX = "runferry/"
INSTANCE = LABEL_PREFIX + "instance"
MARK = LABEL_PREFIX + "mark"
WORKLOAD = LABEL_PREFIX + "workload"  # on the one object whose state decides
WORKLOAD_NAME = LABEL_PREFIX + "workload-name"  # an annotation on pods, whose names begin with it
CONTAINERS = LABEL_PREFIX + "containers"  # an annotation on pods: their own, as against injected ones
RUN_SECONDS = LABEL_PREFIX + "run-seconds"  # an annotation on the workload: its limit on run time
QUEUE = "kueue.x-k8s.io/queue-name"

LONGEST_LABEL = 63
_ROOMY_NAME = 52  # leaves room for what controllers append


def dig(value: Any, path: str) -> Any:
    """The value at a dotted path, or None."""
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def each(value: Any, path: str) -> Iterator[Any]:
    """The values at a dotted path, where `*` is every item of a list or mapping. "" is the value itself."""
    key, _, rest = path.partition(".")
    if value is None:
        return
    if not key:
        yield value
    elif key == "*" and isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from each(item, rest)
    elif isinstance(value, dict):
        yield from each(value.get(key), rest)


def ensure(parent: Object, path: str) -> Object:
    """The mapping at a dotted path, made if it is missing."""
    for key in path.split("."):
        parent = parent.setdefault(key, {})
    return parent


def name_of(item: Object) -> str:
    return str(dig(item, "metadata.name") or "")


def title_of(item: Object) -> str:
    return f"{item['kind']}/{name_of(item)}"


def uid_of(item: Object) -> str:
    return str(item["metadata"]["uid"])


def labels_of(item: Object) -> dict[str, str]:
    return dig(item, "metadata.labels") or {}


def annotation_of(item: Object, key: str) -> str:
    return str((dig(item, "metadata.annotations") or {}).get(key) or "")


def is_deleting(item: Object) -> bool:
    return bool(dig(item, "metadata.deletionTimestamp"))


def is_finished(pod: Object) -> bool:
    return dig(pod, "status.phase") in ("Succeeded", "Failed")


def conditions_of(item: Object, status: str = "True") -> dict[str, Object]:
    return {
        entry["type"]: entry for entry in each(item, "status.conditions.*") if entry.get("status") == status
    }


def containers_of(template: Object) -> list[Object]:
    return [*each(template, "spec.initContainers.*"), *each(template, "spec.containers.*")]


def sidecars_of(pod: Object) -> list[str]:
    """The init containers that keep running beside the others."""
    return [entry["name"] for entry in each(pod, "spec.initContainers.*") if entry.get("restartPolicy")]


def statuses_of(pod: Object) -> dict[str, Object]:
    """Container statuses by name, init containers first."""
    statuses = [*each(pod, "status.initContainerStatuses.*"), *each(pod, "status.containerStatuses.*")]
    return {status["name"]: status for status in statuses}


def state_of(pod: Object, container: str, path: str) -> Any:
    """What a container's state holds at a path that starts with `waiting`, `running` or `terminated`."""
    return dig(statuses_of(pod).get(container), f"state.{path}")


def seconds_of(timestamp: str | None) -> float | None:
    """None too for the year 1970, which stands for "never" in a container's state."""
    seconds = datetime.fromisoformat(timestamp).timestamp() if timestamp else 0
    return seconds if seconds > 0 else None


def born_at(item: Object) -> float:
    return seconds_of(dig(item, "metadata.creationTimestamp")) or 0


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def shorten(name: str, room: int = _ROOMY_NAME) -> str:
    """A name that controllers can append to, and that differs wherever the long ones did."""
    room = min(room, _ROOMY_NAME)
    if len(name) <= room:
        return name
    digest = digest_of(name)
    return f"{name[: max(room - len(digest) - 1, 1)].rstrip('-_.')}-{digest}"


def instance_of(mark: str) -> str:
    return mark.split("-")[1]
