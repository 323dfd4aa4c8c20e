"""States that Kubernetes would sit in for ever. Each gets a grace time, and then fails the job. Pure."""

from collections.abc import Iterator
from dataclasses import dataclass

from runferry.model.config.sections import KubernetesConfig
from runferry.model.data.outcome import Cause
from runferry.model.data.plan import JobSpec
from runferry.targets.kubernetes.objects import (
    CONTAINERS,
    Object,
    annotation_of,
    born_at,
    conditions_of,
    dig,
    each,
    is_deleting,
    name_of,
    seconds_of,
    sidecars_of,
    statuses_of,
    uid_of,
)
from runferry.targets.kubernetes.rendering.run_job import FILES
from runferry.targets.kubernetes.status.describe import explanation, is_passing, last_seen
from runferry.targets.kubernetes.status.known import KnownObjects
from runferry.targets.kubernetes.status.verdict import ContainerFailure
from runferry.targets.kubernetes.workloads import pod_groups

NO_ROOM = "schedule"  # the key of a stall for which no node or quota has room

_CANNOT_START = {
    "ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "ImageInspectError",
    "RegistryUnavailable", "SignatureValidationFailed", "CreateContainerConfigError", "CreateContainerError",
}  # fmt: skip
_CANNOT_SET_UP = {"FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"}
# How JobSet and the MPI operator report children that they cannot create. They keep trying.
_CANNOT_CREATE_CHILD = {
    "JobCreationFailed",
    "HeadlessServiceCreationFailed",
    "PVCCreationFailed",
    "ValidationError",
}
_SETTLED_SECONDS = 120  # a sidecar that has run for this long since its last crash may just be slow to start
_REPEAT_SECONDS = 150  # the kubelet repeats a warning that still holds more often than this


@dataclass(frozen=True)
class Stall:
    """A state in which a workload makes no progress, and the outcome if it outlasts its grace time."""

    key: str  # its grace time runs for as long as some stall has this key
    grace_seconds: float
    cause: Cause
    state: str
    reason: str
    pod: Object | None = None
    exitcode: int | None = None


def stalls_of(
    config: KubernetesConfig, spec: JobSpec, seen: KnownObjects, events: list[Object], now: float
) -> Iterator[Stall]:
    for pod in seen.active_pods:
        if not is_deleting(pod):
            yield from _waiting(config, pod)
            yield from _held_by_sidecar(config, pod, now)
            yield from _not_set_up(config, pod, events, now)
            yield from _kept_alive(config, spec, pod)
    yield from _not_created(config, seen, events)


def _waiting(config: KubernetesConfig, pod: Object) -> Iterator[Stall]:
    scheduled = conditions_of(pod, "False").get("PodScheduled", {})
    if scheduled.get("reason") == "Unschedulable":
        reason = f"No node has room for pod {name_of(pod)}: {explanation(scheduled)}"
        yield Stall(NO_ROOM, config.schedule_grace_seconds, "queue_timeout", "Unschedulable", reason, pod)
    for name, status in statuses_of(pod).items():
        waiting = dig(status, "state.waiting") or {}
        if waiting.get("reason") in _CANNOT_START:
            reason = f"Container {name} of pod {name_of(pod)} cannot start: {explanation(waiting)}"
            yield Stall("start", config.start_grace_seconds, "job", waiting["reason"], reason, pod)


def _held_by_sidecar(config: KubernetesConfig, pod: Object, now: float) -> Iterator[Stall]:
    """The kubelet restarts a native sidecar without end, and starts nothing after it until it is up."""
    for name in sidecars_of(pod) if dig(pod, "status.phase") == "Pending" else ():
        status = statuses_of(pod).get(name, {})
        end = dig(status, "state.terminated") or dig(status, "lastState.terminated")
        has_lasted = now - (seconds_of(dig(status, "state.running.startedAt")) or now) > _SETTLED_SECONDS
        if end and not status.get("started") and not has_lasted:
            reason = f"{ContainerFailure(pod, name, end).reason}. It is a sidecar, and the pod cannot start without it"
            yield Stall("start", config.start_grace_seconds, "job", "CrashLoopBackOff", reason, pod)


def _not_set_up(config: KubernetesConfig, pod: Object, events: list[Object], now: float) -> Iterator[Stall]:
    if "PodReadyToStartContainers" in conditions_of(pod) or dig(pod, "status.phase") != "Pending":
        return
    for event in events:
        holds = event["involvedObject"].get("uid") == uid_of(pod) and now - last_seen(event) < _REPEAT_SECONDS
        if holds and event.get("reason") in _CANNOT_SET_UP:
            cause: Cause = "job" if event["reason"] == "FailedMount" else "cluster"
            reason = f"Pod {name_of(pod)} cannot start: {explanation(event)}"
            yield Stall("start", config.start_grace_seconds, cause, event["reason"], reason, pod)


def _kept_alive(config: KubernetesConfig, spec: JobSpec, pod: Object) -> Iterator[Stall]:
    """The pod's work is over, but another container goes on. A webhook may have put that one first."""
    names = list(each(pod, "spec.containers.*.name"))
    own = annotation_of(pod, CONTAINERS).split() or names
    ends = {name: dig(status, "state.terminated") or {} for name, status in statuses_of(pod).items()}
    left = [name for name in names if not ends.get(name)]
    if not left or FILES in left:
        return
    named = spec.manifest and spec.manifest.main_container
    main = str(named if named in own else own[0])
    end, key, grace = ends.get(main, {}), f"main {uid_of(pod)}", config.sidecar_grace_seconds
    failed = end.get("exitCode") or end.get("reason") == "OOMKilled"
    if failed and dig(pod, "spec.restartPolicy") == "Never":
        reason = f"{ContainerFailure(pod, main, end).reason}, and the containers beside it did not end"
        yield Stall(key, grace, "job", "Failed", reason, pod, end["exitCode"])
    elif set(own).isdisjoint(left):
        reason = (
            f"Pod {name_of(pod)} cannot finish: the cluster added {', '.join(left)}, which does not end. "
            "Turn that injection off, or have it add a native sidecar"
        )
        yield Stall(key, grace, "job", "Failed", reason, pod)


def is_creation_failure(event: Object) -> bool:
    if event["involvedObject"].get("kind") == "Pod":
        return False
    return str(event.get("reason")).startswith("FailedCreate") or _is_about_child(event)


def _is_about_child(event: Object) -> bool:
    reason, message = event.get("reason"), event.get("message", "")
    return reason in _CANNOT_CREATE_CHILD or (reason == "MPIJobFailed" and "created failed" in message)


def _not_created(config: KubernetesConfig, seen: KnownObjects, events: list[Object]) -> Iterator[Stall]:
    event = next(filter(is_creation_failure, events), None)
    if not event or not seen.workload:
        return
    message, state = event.get("message", ""), event["reason"]
    what = "What it needs" if _is_about_child(event) else "A pod"
    reason = f"{what} cannot be created: {explanation(event)}"
    is_hopeless = _is_about_child(event) and not is_passing(message)
    is_invalid = is_hopeless and (state == "ValidationError" or " is invalid: " in message)
    is_overcome = any(born_at(pod) > last_seen(event) for pod in seen.pods.values())
    wanted = sum(count for _, count in pod_groups(seen.workload))
    lacks_pods = len(seen.present_pods) < min(wanted, dig(seen.workload, "spec.completions") or wanted)
    if not (is_invalid or (lacks_pods and not is_overcome)):
        return
    if "exceeded quota" in message:
        yield Stall(NO_ROOM, config.schedule_grace_seconds, "queue_timeout", state, reason)
    else:
        yield Stall("start", 0 if is_hopeless else config.start_grace_seconds, "job", state, reason)
