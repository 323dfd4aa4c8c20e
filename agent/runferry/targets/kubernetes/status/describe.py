"""What `kubectl describe` would have told about an attempt: container states and warnings, in plain words."""

import re
import textwrap
from collections.abc import Iterable, Iterator

from runferry.targets.kubernetes.objects import (
    Object,
    born_at,
    conditions_of,
    dig,
    name_of,
    seconds_of,
    statuses_of,
    uid_of,
)
from runferry.targets.kubernetes.status.known import KnownObjects
from runferry.targets.kubernetes.workloads import makes_job, shape_of

MAX_PODS = 10
MAX_EVENTS = 20

# Words in refusals that pass: a quota or admission plugin that has not caught up, a conflict, an overload,
# or a webhook or server that does not answer.
_PASSING = re.compile(
    r'exceeded quota|status unknown for quota|not yet (ready|synced)|serviceaccount "default" not found'
    r"|the object has been modified|object is being deleted|already exists|too many requests|try again"
    r"|failed calling webhook|connection re(fused|set)|deadline exceeded|timed out|timeout: |i/o timeout|etcdserver:"
    r"|unable to handle the request",
    re.IGNORECASE,
)

Warnings = dict[str, list[Object]]
"""Events by the uid that they are about, and those about any Job under "Job" too."""


def shortened_text(text: object) -> str:
    """Cut between words, since half a secret would not be masked."""
    return textwrap.shorten(
        str(text), width=400, placeholder=" ...", break_on_hyphens=False, break_long_words=False
    )


def explanation(entry: Object) -> str:
    """Conditions, events and container states all have a reason and a message."""
    return shortened_text(": ".join(filter(None, (entry.get("reason"), entry.get("message")))))


def is_passing(refusal: str) -> bool:
    """Whether the same object may be accepted later. One that is invalid never is, whatever text it quotes."""
    return " is invalid: " not in refusal and bool(_PASSING.search(refusal))


def last_seen(event: Object) -> float:
    times = (dig(event, "series.lastObservedTime"), event.get("lastTimestamp"), event.get("eventTime"))
    return seconds_of(next(filter(None, times), None)) or 0


def index_warnings(events: Iterable[Object]) -> Warnings:
    warnings: Warnings = {}
    for event in events:
        about = event["involvedObject"]
        warnings.setdefault(about.get("uid", ""), []).append(event)
        if about.get("kind") == "Job":
            warnings.setdefault("Job", []).append(event)
    return warnings


def events_of(seen: KnownObjects, warnings: Warnings) -> list[Object]:
    """The warnings about the workload, its pods, and the Jobs that its controller made; newest first."""
    if not seen.workload:
        return []
    events = [event for uid in {uid_of(seen.workload), *seen.pods} for event in warnings.get(uid, [])]
    for event in warnings.get("Job", []) if shape_of(seen.workload).jobs else ():
        name = event["involvedObject"]["name"]
        is_near = name.startswith(name_of(seen.workload)) and last_seen(event) >= born_at(seen.workload)
        if is_near and makes_job(seen.workload, name):
            events.append(event)
    return sorted(events, key=last_seen, reverse=True)


def ending_of(terminated: Object) -> str:
    if terminated.get("reason") == "OOMKilled":
        return "ran out of memory" + ("" if terminated["exitCode"] else " (a child process was killed)")
    if terminated.get("reason") in ("StartError", "ContainerCannotRun"):
        return f"could not start: {shortened_text(terminated.get('message', ''))}"
    return f"exited with code {terminated['exitCode']}"


def details(seen: KnownObjects, events: list[Object], first: Object | None = None) -> str:
    """`first` is the pod that the cause lies in."""
    pods = sorted(
        seen.pods.values(), key=lambda pod: (pod is not first, dig(pod, "status.phase") == "Succeeded")
    )
    lines = [line for pod in pods[:MAX_PODS] for line in _pod_lines(pod)]
    if len(pods) > MAX_PODS:
        lines.append(f"And {len(pods) - MAX_PODS} more pods.")
    if events:
        lines.append("Warnings, newest first:")
    for event in events[:MAX_EVENTS]:
        about = event["involvedObject"]
        lines.append(f"  {about.get('kind')}/{about.get('name')}: {explanation(event)}")
    return "\n".join(lines)


def _pod_lines(pod: Object) -> Iterator[str]:
    node = dig(pod, "spec.nodeName")
    yield f"Pod {name_of(pod)}{f' on {node}' if node else ''}: {dig(pod, 'status.phase')}"
    remarks = (
        pod.get("status"),
        conditions_of(pod).get("DisruptionTarget"),
        conditions_of(pod, "False").get("PodScheduled"),
    )
    yield from (f"  {text}" for remark in remarks if remark and (text := explanation(remark)))
    for name, status in statuses_of(pod).items():
        if terminated := dig(status, "state.terminated"):
            state = f"exit code {terminated['exitCode']}, {explanation(terminated)}"
        elif waiting := dig(status, "state.waiting"):
            state = f"waiting, {explanation(waiting)}"
        else:
            state = "running"
        restarts = f" (restarts: {status['restartCount']})" if status.get("restartCount") else ""
        yield f"  {name}: {state}{restarts}"
