"""Why a workload ended, from its condition and its pods. Pure."""

from dataclasses import dataclass
from functools import partial

from runferry.model.data.outcome import Cause, Outcome
from runferry.results.wording import duration
from runferry.targets.kubernetes.objects import (
    Object,
    born_at,
    conditions_of,
    containers_of,
    dig,
    each,
    is_deleting,
    name_of,
    seconds_of,
    sidecars_of,
    state_of,
    statuses_of,
    uid_of,
)
from runferry.targets.kubernetes.rendering.nodes import UNHEALTHY_CODE
from runferry.targets.kubernetes.rendering.run_job import CHECK_AFTER, CHECK_BEFORE, FILES, node_of
from runferry.targets.kubernetes.status.describe import details, ending_of, explanation
from runferry.targets.kubernetes.status.known import KnownObjects
from runferry.targets.kubernetes.workloads import run_seconds_of, shape_of

# Reasons with which a kubelet turns a pod away or gives it up, through no fault of the pod.
_NODE_REASONS = (
    "NodeLost",
    "NodeShutdown",
    "Shutdown",
    "Terminated",
    "NodeAffinity",
    "UnexpectedAdmission",
    "OutOf",
)


@dataclass(frozen=True)
class ContainerFailure:
    """A container that failed by itself."""

    pod: Object
    container: str
    terminated: Object

    @property
    def reason(self) -> str:
        reason = f"Container {self.container} of pod {name_of(self.pod)} {ending_of(self.terminated)}"
        own = next((c for c in containers_of(self.pod) if c.get("name") == self.container), None)
        if self.terminated.get("reason") == "OOMKilled" and (limit := dig(own, "resources.limits.memory")):
            return f"{reason}: its limit is {_in_binary_units(str(limit))}"
        return reason

    @property
    def at(self) -> float:
        return seconds_of(self.terminated.get("finishedAt")) or 0

    def outcome(self, seen: KnownObjects, events: list[Object]) -> Outcome:
        state = "OOMKilled" if self.terminated.get("reason") == "OOMKilled" else "Failed"
        return failure(seen, events, "job", self.reason, state, self.pod, self.terminated["exitCode"])


def _in_binary_units(quantity: str) -> str:
    """A `run` job's limit is a number of bytes."""
    is_whole = quantity.isdecimal() and int(quantity) % 2**20 == 0
    return f"{int(quantity) >> 20}Mi" if is_whole else quantity


def verdict_of(seen: KnownObjects, events: list[Object]) -> Outcome | None:
    """None until the workload's own state says that it is over."""
    if not seen.workload:
        return None
    shape = shape_of(seen.workload)
    states = conditions_of(seen.workload) | {
        dig(seen.workload, "status.phase"): seen.workload.get("status", {})
    }
    if condition := next((states[word] for word in shape.failed if word in states), None):
        reasons = [condition.get("reason"), *(event.get("reason") for event in events)]
        if "DeadlineExceeded" in reasons or "longer than specified deadline" in condition.get("message", ""):
            return out_of_time(seen, events)
        return _failure(seen, events, explanation(condition))
    word = next((word for word in shape.succeeded if word in states), None)
    return _success(seen, events, word) if word else None


def have_tasks_passed(seen: KnownObjects, nodes: int) -> bool:
    """Whether a `run` job has plainly passed on every node. Its pods and its Job each take a second more to say so."""

    def has_passed(pod: Object) -> bool:
        names = {each["name"] for each in containers_of(pod)}
        if uid_of(pod) in seen.emptied:
            names.discard(FILES)
        ends = (state_of(pod, name, "terminated.reason") for name in names)
        is_stopped = is_deleting(pod) or _disruptor(pod) or dig(pod, "status.phase") == "Failed"
        return not is_stopped and all(end == "Completed" for end in ends)

    pods = seen.pods.values()
    return len({*map(node_of, pods)}) == nodes and all(map(has_passed, pods))


def out_of_time(seen: KnownObjects, events: list[Object]) -> Outcome:
    limit = duration(run_seconds_of(seen.workload)) if seen.workload else "run time"
    pending = any(dig(pod, "status.phase") == "Pending" for pod in seen.pods.values())
    reason = f"Hit its limit of {limit}" + (" before all its pods had started" if pending else "")
    return Outcome(
        conclusion="timed_out",
        cause="job",
        reason=reason,
        state="DeadlineExceeded",
        details=details(seen, events),
    )


def deactivated(conditions: list[Object], is_inactive: bool = False) -> Outcome | None:
    """The outcome if Kueue has stopped the workload for good, which its conditions or `spec.active` show."""
    for condition in conditions:
        if "MaximumExecutionTimeExceeded" in condition.get("reason", ""):
            reason = "Hit the limit in its label kueue.x-k8s.io/max-exec-time-seconds"
            return Outcome(conclusion="timed_out", cause="job", reason=reason, state=condition["reason"])
    said = [explanation(entry) for entry in conditions if "Deactivated" in entry.get("reason", "")]
    if not (said or is_inactive):
        return None
    reason = ": ".join(["Its Kueue workload was deactivated", *said[:1]])
    return Outcome(conclusion="failure", cause="lost", reason=reason, state="Deactivated")


def unhealthy_nodes(seen: KnownObjects) -> dict[str, str]:
    """The nodes that failed the health check, each with the evidence.

    Call it only for a `run` job, since a manifest could give a container of its own the name of the
    check's.
    """
    return {
        pod["spec"]["nodeName"]: end.get("message", "")
        for pod in seen.pods.values()
        for name in (CHECK_BEFORE, CHECK_AFTER)
        if (end := state_of(pod, name, "terminated")) and end["exitCode"] == UNHEALTHY_CODE
    }


def without_verdict(seen: KnownObjects, events: list[Object], title: str) -> Outcome:
    """The workload is gone, and nobody saw it end."""
    if seen.workload and seen.workload["kind"] == "Pod" and (evicted := _disruption(seen, events)):
        return evicted
    reason = f"{title} was deleted before it had a verdict"
    return Outcome(conclusion="failure", cause="lost", reason=reason, details=details(seen, events))


def failure(
    seen: KnownObjects,
    events: list[Object],
    cause: Cause,
    reason: str,
    state: str,
    pod: Object | None = None,
    exitcode: int | None = None,
) -> Outcome:
    text = details(seen, events, pod)
    return Outcome(
        conclusion="failure", cause=cause, reason=reason, state=state, exitcode=exitcode, details=text
    )


def _success(seen: KnownObjects, events: list[Object], word: str) -> Outcome:
    """A pod also succeeds when only a child was killed, or when its script answers SIGTERM with `exit 0`."""
    succeeded = [pod for pod in seen.pods.values() if dig(pod, "status.phase") == "Succeeded"]
    if pod := next(iter(_cut_short(seen, succeeded, word)), None):
        reason = f"Pod {name_of(pod)} was deleted while it ran, and exited with code 0"
        evicted = _disruption(KnownObjects(pods={"": pod}), events)
        return evicted or failure(seen, events, "lost", reason, word, pod)
    for pod in succeeded:
        for name, status in statuses_of(pod).items():
            if dig(status, "state.terminated.reason") == "OOMKilled":
                return ContainerFailure(pod, name, status["state"]["terminated"]).outcome(seen, events)
    return Outcome(conclusion="success", state=word, exitcode=0)


def _cut_short(seen: KnownObjects, succeeded: list[Object], word: str) -> list[Object]:
    """The pods that were stopped from outside, and on which the workload's success rests all the same."""
    stopped = [pod for pod in succeeded if is_deleting(pod) or _disruptor(pod)]
    if counted := dig(seen.workload, "status.succeeded"):
        return stopped if len(succeeded) - len(stopped) < counted else []
    decided_at = seconds_of(dig(conditions_of(seen.workload or {}), f"{word}.lastTransitionTime")) or 0
    newest = max(map(born_at, seen.pods.values()), default=0)

    def counts(pod: Object) -> bool:
        """Not if the controller cleaned it up after the success, or has made pods since it began."""
        return _latest(pod, "finishedAt") < decided_at and newest <= _latest(pod, "startedAt")

    return [pod for pod in stopped if _disruptor(pod) or counts(pod)]


def _latest(pod: Object, key: str) -> float:
    times = each(pod, f"status.containerStatuses.*.state.terminated.{key}")
    return max((seconds_of(time) or 0 for time in times), default=0)


def _failure(seen: KnownObjects, events: list[Object], said: str) -> Outcome:
    failed = min(_container_failures(seen), key=lambda failed: failed.at, default=None)
    if evicted := _disruption(seen, events, failed):
        return evicted
    blame = partial(failure, seen, events)
    for pod in seen.pods.values():
        if dig(pod, "status.reason") == "Evicted" and not _disruptor(pod):  # over a limit of its own
            return blame("job", f"Pod {name_of(pod)}: {explanation(pod['status'])}", "Evicted", pod)
    if failed:
        return failed.outcome(seen, events)
    if deleted := next(filter(is_deleting, seen.pods.values()), None):
        return blame("lost", f"Pod {name_of(deleted)} was deleted ({said})", "Failed", deleted)
    if "BackoffLimitExceeded" in said:
        return blame("lost", f"A pod failed and was gone before it was seen ({said})", "Failed")
    return blame("job", said or "The workload failed", "Failed")


def _container_failures(seen: KnownObjects) -> list[ContainerFailure]:
    """Containers that a deletion or eviction stopped are left out, as are sidecars, which the kubelet stops."""
    failures = []
    for pod in seen.pods.values():
        stopped = is_deleting(pod) or _disruptor(pod)
        for name, status in statuses_of(pod).items():
            terminated = dig(status, "lastState.terminated") if status.get("restartCount") else None
            terminated = terminated if stopped else dig(status, "state.terminated") or terminated
            if terminated and terminated["exitCode"] and name not in sidecars_of(pod):
                failures.append(ContainerFailure(pod, name, terminated))
    return failures


def _disruptor(pod: Object) -> Object | None:
    if str(dig(pod, "status.reason")).startswith(_NODE_REASONS):
        return dict(pod["status"])
    conditions = conditions_of(pod)
    return conditions.get("DisruptionTarget") or conditions.get("TerminationTarget")  # the latter is Kueue's


def _disruption(
    seen: KnownObjects, events: list[Object], failed: ContainerFailure | None = None
) -> Outcome | None:
    """The cluster's fault, unless the job had failed by itself already, or did so in a later pod."""
    for pod in seen.pods.values():
        cause = _disruptor(pod)
        at = seconds_of(dig(cause, "lastTransitionTime"))
        if cause and (not failed or not at or born_at(failed.pod) <= at <= failed.at):
            if deactivation := deactivated([cause]):
                return deactivation
            reason = f"The cluster stopped pod {name_of(pod)}: {explanation(cause)}"
            return failure(seen, events, "cluster", reason, cause.get("reason", "Evicted"), pod)
    return None
