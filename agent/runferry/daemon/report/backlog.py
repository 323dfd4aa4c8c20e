"""The checks that one installation is behind on, and which of them go into the next call."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from runferry.daemon.report.content import PendingCheck
from runferry.github.budget import Budget, Cost, Priority
from runferry.model.rules import progress

MAX_SUMMARIES_PER_BATCH = 4  # they are slow to render
MAX_ROWS_PER_BATCH = 100  # past this many jobs in its summaries, those that have only new log lines wait
MAX_NEW_CHECKS_PER_REQUEST = 20  # any further ones give way to those of other requests
TIGHT_QUOTA_SECONDS = 2  # when the quota spares a call less often, jobs' verdicts wait to share one


@dataclass(frozen=True)
class WritePriority:
    """A class of writes: which share of the budget they may use, and whether they are sent at once."""

    name: str
    share: Priority
    is_urgent: bool  # the others wait for the installation's next turn, about once a second


NEW_SUMMARY = WritePriority("new summary", Priority.VERDICT, True)
JOB_VERDICT = WritePriority("job verdict", Priority.FAILURE, True)
NEW_FAILED = WritePriority("new, failed", Priority.FAILURE, True)
NEW_DONE = WritePriority("new, done", Priority.CHECK, True)
VERDICT = WritePriority("verdict", Priority.VERDICT, True)
NEW_RUNNING = WritePriority("new, running", Priority.CHECK, False)
STATE = WritePriority("state", Priority.CHECK, False)
NEW_SURPLUS = WritePriority("new, one of many", Priority.CHECK, False)
NEW_WAITING = WritePriority("new, waiting", Priority.TAIL, False)
TAIL = WritePriority("tail", Priority.TAIL, False)
ORDER = (
    NEW_SUMMARY, JOB_VERDICT, NEW_FAILED, NEW_DONE, VERDICT, NEW_RUNNING, STATE, NEW_SURPLUS, NEW_WAITING, TAIL,
)  # fmt: skip
COUNTED = (NEW_DONE, NEW_RUNNING)  # towards MAX_NEW_CHECKS_PER_REQUEST


def priority_of(pending: PendingCheck, only_log: bool) -> WritePriority:
    job, check = pending.job, pending.check
    if check.id is None:
        if job is None:
            return NEW_SUMMARY
        if pending.is_final:
            return NEW_FAILED if progress.has_failed(job) else NEW_DONE
        return NEW_RUNNING if job.phase in ("running", "ending") else NEW_WAITING
    if pending.is_final and not check.closed:
        return JOB_VERDICT if job else VERDICT
    return TAIL if only_log else STATE


class Backlog:
    """One installation's pending checks, in a queue for each priority. A check is in it at most once."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._queues: dict[WritePriority, dict[str, PendingCheck]] = {priority: {} for priority in ORDER}
        self._priorities: dict[str, WritePriority] = {}
        self._counted: Counter[str] = Counter()  # by request id
        self.next_turn = 0.0  # event loop time

    def __contains__(self, external_id: str) -> bool:
        return external_id in self._priorities

    def add(self, pending: PendingCheck, only_log: bool = False) -> None:
        """A check that is queued already keeps its place and its history of failures."""
        key, earlier = pending.external_id, self._priorities.get(pending.external_id)
        if earlier and only_log:
            return
        pending = self._queues[earlier][key] if earlier else pending
        priority = priority_of(pending, only_log)
        if (
            priority in COUNTED
            and earlier not in COUNTED
            and self._counted[pending.request.id] >= MAX_NEW_CHECKS_PER_REQUEST
        ):
            priority = NEW_SURPLUS
        if earlier is not priority:
            self.remove(key)
            self._counted[pending.request.id] += priority in COUNTED
            self._queues[priority][key], self._priorities[key] = pending, priority

    def remove(self, external_id: str) -> None:
        if priority := self._priorities.pop(external_id, None):
            request_id = self._queues[priority].pop(external_id).request.id
            self._counted[request_id] -= priority in COUNTED
            if not self._counted[request_id]:
                del self._counted[request_id]

    def batch(self, now: float, only_urgent: bool) -> list[PendingCheck]:
        """A check whose last write failed goes alone, so that it cannot take others down with it."""
        batch: list[PendingCheck] = []
        creations = summaries = rows = 0
        for priority in self._urgent(now) if only_urgent else ORDER:
            for pending in self._due(priority, now):
                is_new, is_summary = pending.check.id is None, pending.job is None
                is_full = summaries == MAX_SUMMARIES_PER_BATCH or (
                    priority is TAIL and rows >= MAX_ROWS_PER_BATCH
                )
                if (pending.backoff.failures and batch) or (is_summary and is_full):
                    continue
                new = creations + 1 if is_new else 0  # an update does not wait for room for creations
                if not self._budget.allows(Cost("graphql", new, len(batch) + 1 - new), priority.share, now):
                    break
                batch.append(pending)
                creations, summaries = creations + is_new, summaries + is_summary
                rows += len(pending.request.jobs) * is_summary
                if pending.backoff.failures or len(batch) >= self._budget.batch_size(now):
                    return batch
        return batch

    def _urgent(self, now: float) -> list[WritePriority]:
        if self._budget.seconds_per_spare_call(now) > TIGHT_QUOTA_SECONDS:
            return [NEW_SUMMARY, VERDICT]
        return [priority for priority in ORDER if priority.is_urgent]

    def _due(self, priority: WritePriority, now: float) -> Iterator[PendingCheck]:
        return (each for each in self._queues[priority].values() if each.backoff.not_before <= now)
