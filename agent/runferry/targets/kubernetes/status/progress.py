"""Decides what to tell the daemon about one attempt, from its objects, its events and its memo. Pure.

An attempt ends in one of three ways. Its workload reaches a verdict of its own (verdict.py). Or runferry
gives up on it, because it is past its time limit or has stalled for too long (stalls.py), and asks the
daemon to cancel it. Or someone deletes it. The first outcome goes into the memo and stays, but the attempt
counts as ended only once its pods have stopped.
"""

from dataclasses import dataclass

from runferry.model.common.base import Value
from runferry.model.config.sections import KubernetesConfig
from runferry.model.data.outcome import Outcome
from runferry.results.wording import duration
from runferry.targets.health_check import blame_nodes
from runferry.targets.interface import Handle, Observation
from runferry.targets.kubernetes.objects import (
    QUEUE,
    Object,
    born_at,
    conditions_of,
    dig,
    labels_of,
    name_of,
    seconds_of,
    sidecars_of,
    state_of,
    statuses_of,
    uid_of,
)
from runferry.targets.kubernetes.rendering.run_job import HELPERS, MAIN, node_of
from runferry.targets.kubernetes.status import verdict
from runferry.targets.kubernetes.status.describe import explanation
from runferry.targets.kubernetes.status.known import KnownObjects
from runferry.targets.kubernetes.status.stalls import NO_ROOM, Stall, stalls_of
from runferry.targets.kubernetes.workloads import (
    RESOURCES,
    Resource,
    deadline_of,
    is_suspended,
    run_seconds_of,
)

SLACK_SECONDS = 30  # a job that passes this soon after its limit counts, since the daemon looks only so often


class ObjectReference(Value):
    """Names one object by uid, so that a later object of the same name is never mistaken for it."""

    kind: str
    name: str
    uid: str

    @classmethod
    def to(cls, item: Object) -> "ObjectReference":
        return cls(kind=item["kind"], name=name_of(item), uid=uid_of(item))

    @property
    def resource(self) -> Resource:
        return RESOURCES[self.kind]

    @property
    def title(self) -> str:
        return f"{self.kind}/{self.name}"

    @property
    def stub(self) -> Object:
        return {"kind": self.kind, "metadata": {"name": self.name, "uid": self.uid}}


class AttemptMemo(Value):
    """What the daemon stores for an attempt, and hands back with each call."""

    workload: ObjectReference
    companions: tuple[ObjectReference, ...] = ()
    running_since: float | None = None  # by the daemon's clock
    stalls: dict[str, float] = {}  # since when each has lasted, by its key
    verdict: Outcome | None = None  # the workload's, as first seen
    given_up: Outcome | None = None  # runferry's, after a grace time


@dataclass(frozen=True)
class Facts:
    """What is known of one attempt at one moment."""

    seen: KnownObjects
    events: list[Object]
    queue_entry: Object | None
    now: float
    source_stall: Stall | None = None  # why the source does not reach a pod


def observe(config: KubernetesConfig, handle: Handle, facts: Facts) -> Observation:
    notes, seen = AttemptMemo.model_validate(handle.attempt.memo), facts.seen
    if not (notes.verdict or notes.given_up):
        notes = notes.model_copy(update={"verdict": _verdict(handle, notes, facts)})
    if (notes.verdict or seen.deleted) and not remaining_pods(seen, handle):
        unhealthy = {} if handle.spec.manifest else verdict.unhealthy_nodes(seen)
        return blame_nodes(_ended(handle, notes, facts), unhealthy)
    waiting_for = ""
    if seen.workload and not (notes.verdict or notes.given_up or seen.deleted):
        notes, waiting_for = _check_stalls_and_deadline(config, handle, notes, facts, seen.workload)
    started_at = _started_at(seen)
    suspended = bool(seen.workload and is_suspended(seen.workload))
    running = bool(started_at or handle.attempt.started_at) and not suspended
    memo = notes.model_dump(mode="json")
    return Observation(
        phase="running" if running else "queued",
        state="Running" if running else "Suspended" if suspended else "Pending",
        waiting_for=waiting_for or ("" if running else "Its pods are starting"),
        started_at=handle.attempt.started_at or started_at,
        outcome=notes.given_up,
        memo=None if memo == handle.attempt.memo else memo,
    )


def remaining_pods(seen: KnownObjects, handle: Handle) -> list[Object]:
    """Those that keep an attempt from having ended. After a cancel, even finished pods must be gone."""
    if seen.deleted and handle.stopping:
        return seen.present_pods
    return [] if _has_passed(handle, seen) else seen.active_pods


def _has_passed(handle: Handle, seen: KnownObjects) -> bool:
    return not handle.spec.manifest and verdict.have_tasks_passed(seen, handle.spec.nodes or 1)


def _verdict(handle: Handle, notes: AttemptMemo, facts: Facts) -> Outcome | None:
    """The workload's verdict, corrected for the difference between its deadline and its run time."""
    seen, events = facts.seen, facts.events
    outcome = verdict.verdict_of(seen, events)
    if not outcome and _has_passed(handle, seen):
        outcome = Outcome(conclusion="success", state="Complete", exitcode=0)
    if not outcome or not seen.workload or outcome.cause in ("cluster", "lost"):
        return outcome
    longest, limit = _longest_run(handle, seen), run_seconds_of(seen.workload)
    if limit and longest >= limit + (SLACK_SECONDS if outcome.conclusion == "success" else 0):
        return verdict.out_of_time(seen, events)
    if outcome.conclusion != "timed_out":
        return outcome
    if _task_endings(handle, seen) == {"Completed"}:  # its pods only waited for their files to be fetched
        return Outcome(conclusion="success", state="Completed", exitcode=0)
    if reason := _why_it_never_ran(handle, notes, facts, seen.workload):
        return verdict.failure(seen, events, "queue_timeout", reason, "DeadlineExceeded")
    return outcome


def _longest_run(handle: Handle, seen: KnownObjects) -> float:
    """The most seconds that one of the job's own containers ran before it ended."""
    seconds = [0.0]
    for pod in seen.pods.values():
        for name in statuses_of(pod).keys() - sidecars_of(pod) if handle.spec.manifest else [MAIN]:
            start = seconds_of(state_of(pod, name, "terminated.startedAt"))
            end = seconds_of(state_of(pod, name, "terminated.finishedAt"))
            if start and end:
                seconds.append(end - start)
    return max(seconds)


def _task_endings(handle: Handle, seen: KnownObjects) -> set[str]:
    """How the tasks of a `run` job ended, once they have on every node. Otherwise empty."""
    pods = [] if handle.spec.manifest else sorted(seen.pods.values(), key=born_at)
    reasons = {node_of(pod): state_of(pod, MAIN, "terminated.reason") for pod in pods}
    have_all_ended = len(reasons) == (handle.spec.nodes or 1) and all(reasons.values())
    return set(reasons.values()) if have_all_ended else set()


def _why_it_never_ran(handle: Handle, notes: AttemptMemo, facts: Facts, workload: Object) -> str | None:
    """For a workload that the cluster ended at its deadline."""
    if notes.running_since:
        return None
    for pod in facts.seen.pods.values():
        if unscheduled := conditions_of(pod, "False").get("PodScheduled"):
            return f"No node had room for pod {name_of(pod)} before its deadline: {explanation(unscheduled)}"
    if handle.attempt.started_at or _started_at(facts.seen):
        return None
    if NO_ROOM in notes.stalls:
        return "No node or quota had room for its pods before its deadline"
    if facts.seen.pods and deadline_of(workload) != run_seconds_of(workload):
        return f"Its pods did not start within {duration(deadline_of(workload) or 0)}"
    return None


def _ended(handle: Handle, notes: AttemptMemo, facts: Facts) -> Observation:
    outcome = notes.given_up or notes.verdict
    if not outcome and handle.stopping:
        outcome = Outcome(conclusion="cancelled", reason="Cancelled", state="Deleted")
    outcome = outcome or verdict.without_verdict(facts.seen, facts.events, notes.workload.title)
    ends = [seconds_of(dig(status, "state.terminated.finishedAt")) for status in _own_statuses(facts.seen)]
    return Observation(
        phase="ended",
        state=outcome.state,
        started_at=handle.attempt.started_at or _started_at(facts.seen),
        ended_at=max(filter(None, ends)) if ends and all(ends) else facts.now,
        outcome=outcome,
        memo=notes.model_dump(mode="json"),
        nodes=sorted({node for pod in facts.seen.pods.values() if (node := dig(pod, "spec.nodeName"))}),
    )


def _check_stalls_and_deadline(
    config: KubernetesConfig, handle: Handle, notes: AttemptMemo, facts: Facts, workload: Object
) -> tuple[AttemptMemo, str]:
    """Return the memo with its timers brought up to date, and why the attempt waits. It may set `given_up`."""
    seen, events, now = facts.seen, facts.events, facts.now
    if is_suspended(workload):
        entry = facts.queue_entry or {}
        is_inactive = dig(entry, "spec.active") is False
        update: Object = {"running_since": None, "stalls": {}}
        update["given_up"] = verdict.deactivated(list(conditions_of(entry).values()), is_inactive)
        return notes.model_copy(update=update), _queue_reason(workload, facts.queue_entry)
    stalls = [*stalls_of(config, handle.spec, seen, events, now), *filter(None, [facts.source_stall])]
    since = {stall.key: notes.stalls.get(stall.key, now) for stall in stalls}
    running_since, limit = _running_since(notes, facts, workload), run_seconds_of(workload)
    seconds_late = now - running_since - limit if running_since and limit else 0
    given_up = None
    overdue = (stall for stall in stalls if now - since[stall.key] >= stall.grace_seconds)
    if late := next(overdue, None):
        given_up = verdict.failure(seen, events, late.cause, late.reason, late.state, late.pod, late.exitcode)
    elif seconds_late > 0 and _is_working(handle, seen, seconds_late):
        given_up = verdict.out_of_time(seen, events)
    notes = notes.model_copy(update={"running_since": running_since, "stalls": since, "given_up": given_up})
    return notes, stalls[0].reason if stalls else ""


def _running_since(notes: AttemptMemo, facts: Facts, workload: Object) -> float | None:
    """Run time starts once no pod waits for a node or an image, and afresh after a preemption."""
    resumed_at = seconds_of(dig(conditions_of(workload, "False"), "Suspended.lastTransitionTime")) or 0
    if notes.running_since and resumed_at <= notes.running_since:
        return notes.running_since
    pods = facts.seen.active_pods
    is_running = pods and all(_started_at(KnownObjects(pods={"": pod})) for pod in pods)
    return facts.now if is_running and NO_ROOM not in notes.stalls else None


def _is_working(handle: Handle, seen: KnownObjects, seconds_late: float) -> bool:
    """False while pods only wait for their files to be fetched, or the controller is about to give its verdict."""
    return not _task_endings(handle, seen) and (bool(seen.active_pods) or seconds_late > SLACK_SECONDS)


def _queue_reason(workload: Object, entry: Object | None) -> str:
    queue = labels_of(workload).get(QUEUE)
    if not queue:
        return "Its manifest suspends it, and names no Kueue queue that would resume it"
    unmet = conditions_of(entry or {}, "False")
    condition = unmet.get("QuotaReserved") or unmet.get("Admitted")
    return f"In Kueue's queue {queue}" + (f": {explanation(condition)}" if condition else "")


def _own_statuses(seen: KnownObjects) -> list[Object]:
    return [
        status
        for pod in seen.pods.values()
        for name, status in statuses_of(pod).items()
        if name not in HELPERS
    ]


def _started_at(seen: KnownObjects) -> float | None:
    states = [state for status in _own_statuses(seen) for state in status.get("state", {}).values()]
    return min(filter(None, (seconds_of(state.get("startedAt")) for state in states)), default=None)
