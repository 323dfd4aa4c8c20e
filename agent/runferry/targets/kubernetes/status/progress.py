"""From what has been seen of an attempt, and what its memo holds, to an observation. Pure."""

from dataclasses import dataclass

from pydantic import AliasChoices, Field

from runferry.model.base import Value
from runferry.model.config import KubernetesConfig
from runferry.model.outcome import Outcome
from runferry.targets.interface import Handle, Observation
from runferry.targets.kubernetes.objects import (
    QUEUE,
    Object,
    conditions_of,
    dig,
    labels_of,
    name_of,
    seconds_of,
    statuses_of,
    uid_of,
)
from runferry.targets.kubernetes.rendering.run_job import HELPERS, MAIN, node_of
from runferry.targets.kubernetes.status import verdict
from runferry.targets.kubernetes.status.describe import explanation
from runferry.targets.kubernetes.status.known import KnownObjects
from runferry.targets.kubernetes.status.stalls import Stall, stalls_of
from runferry.targets.kubernetes.workloads import RESOURCES, Resource, deadline_of, is_suspended

DEADLINE_SLACK_SECONDS = 30  # the workload's own deadline comes first; a JobSet's restarts would renew it


class Reference(Value):
    """Names one object by uid, so that a later object of the same name is never mistaken for it."""

    kind: str
    name: str
    uid: str

    @classmethod
    def to(cls, item: Object) -> "Reference":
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

    workload: Reference
    companions: tuple[Reference, ...] = ()
    admitted_at: float | None = None
    # Since when each stall has lasted, by its key. Earlier releases stored this as `troubles`.
    stalls: dict[str, float] = Field({}, validation_alias=AliasChoices("stalls", "troubles"))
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
        notes = notes.model_copy(update={"verdict": _verdict(handle, facts)})
    if (notes.verdict or seen.deleted) and not remaining_pods(seen, handle):
        return _ended(handle, notes, facts)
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
    return seen.present_pods if seen.deleted and handle.stopping else seen.active_pods


def _verdict(handle: Handle, facts: Facts) -> Outcome | None:
    """A `run` job is not late if the deadline only caught its pods waiting for their files to be fetched."""
    outcome = verdict.verdict_of(facts.seen, facts.events)
    if outcome and outcome.conclusion == "timed_out" and not handle.spec.manifest:
        done = {node_of(pod) for pod in facts.seen.pods.values() if _tasks_succeeded(pod)}
        if len(done) == (handle.spec.nodes or 1):
            return Outcome(conclusion="success", state="Completed", exitcode=0)
    return outcome


def _tasks_succeeded(pod: Object) -> bool:
    return bool(dig(statuses_of(pod).get(MAIN), "state.terminated.reason") == "Completed")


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
    )


def _check_stalls_and_deadline(
    config: KubernetesConfig, handle: Handle, notes: AttemptMemo, facts: Facts, workload: Object
) -> tuple[AttemptMemo, str]:
    seen, events, now = facts.seen, facts.events, facts.now
    if is_suspended(workload):
        update: Object = {"admitted_at": None, "stalls": {}, "given_up": _out_of_kueues_time(facts)}
        return notes.model_copy(update=update), _queue_reason(workload, facts.queue_entry)
    stalls = [*stalls_of(config, handle.spec, seen, events, now), *filter(None, [facts.source_stall])]
    since = {stall.key: notes.stalls.get(stall.key, now) for stall in stalls}
    resumed_at = seconds_of(dig(conditions_of(workload, "False"), "Suspended.lastTransitionTime")) or 0
    admitted_at = max(notes.admitted_at or now, min(resumed_at, now))  # a preemption may have gone unseen
    given_up = None
    overdue = (stall for stall in stalls if now - since[stall.key] >= stall.grace_seconds)
    if late := next(overdue, None):
        given_up = verdict.failure(seen, events, late.cause, late.reason, late.state, late.pod, late.exitcode)
    elif (deadline := deadline_of(workload)) and now > admitted_at + deadline + DEADLINE_SLACK_SECONDS:
        given_up = verdict.out_of_time(seen, events)
    notes = notes.model_copy(update={"admitted_at": admitted_at, "stalls": since, "given_up": given_up})
    return notes, stalls[0].reason if stalls else ""


def _out_of_kueues_time(facts: Facts) -> Outcome | None:
    """Kueue enforces its own limit by suspending the workload for good."""
    evicted = conditions_of(facts.queue_entry or {}).get("Evicted", {})
    if "MaximumExecutionTimeExceeded" not in evicted.get("reason", ""):
        return None
    reason = "Hit the limit in its label kueue.x-k8s.io/max-exec-time-seconds"
    return Outcome(conclusion="timed_out", cause="job", reason=reason, state=evicted["reason"])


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
