"""Decides which waiting jobs one target gets next. The others are told why they wait, or are ended."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from runferry.daemon.attempts.recovery import Recovery
from runferry.daemon.attempts.staging import Sources
from runferry.daemon.coordination.ownership import Ownership
from runferry.daemon.core import transitions
from runferry.daemon.core.context import DaemonContext, TargetState
from runferry.errors import InputError, describe_error
from runferry.model.config.sections import SlurmConfig
from runferry.model.data.outcome import Outcome
from runferry.model.data.state import Job, Request
from runferry.model.rules import allocations, overflow, progress
from runferry.model.rules.slots import apply_limits, is_deferred, share_slots
from runferry.trust.exposure import configured_access, trusted_targets
from runferry.trust.planning import check_again

BATCH_SIZE = 25
MAX_BATCHES = 40  # each is chosen by a pass over all jobs, so past 1,000 jobs they grow


@dataclass
class Slots:
    """One target's `max_jobs` slots. Its methods take all jobs that may run on that target."""

    context: DaemonContext
    target: TargetState
    sources: Sources
    ownership: Ownership
    recovery: Recovery

    def __post_init__(self) -> None:
        # These were admitted before the last reload or restart, and so perhaps under another policy.
        self._unjudged = {job.id for job in self.context.record.jobs() if job.phase != "done"}

    async def end_hopeless(self, jobs: list[Job]) -> None:
        """End the waiting jobs that can never be submitted."""
        context = self.context
        while due := [job for job in jobs if job.id in self._unjudged and job.phase == "waiting"]:
            pairs = [(context.record.request_of(job), job) for job in due]
            for job, reason in zip(due, await asyncio.to_thread(self._why_forbidden, pairs), strict=True):
                self._unjudged.discard(job.id)
                if reason and job.phase == "waiting":
                    transitions.finish_job(context, job, Outcome(conclusion="cancelled", reason=reason))
        why_closed = cache(partial(context.why_closed_to_untrusted, self.target.name))
        for job in jobs:
            if job.stage in ("ready", "offered") and (outcome := self._reason_to_end(job, why_closed)):
                transitions.finish_job(context, job, outcome)

    def _why_forbidden(self, pairs: list[tuple[Request, Job]]) -> list[str | None]:
        reasons: list[str | None] = []
        for request, job in pairs:
            try:
                check_again(self.context.config, request.origin, job)
                reasons.append(None)
            except InputError as error:
                reasons.append(f"The operator's policy has changed. {error}")
            except Exception as error:  # one odd job must not stop its target's loop
                reasons.append(describe_error(error, f"submit:{job.target}", self.context.log(job)))
        return reasons

    def _reason_to_end(self, job: Job, why_closed: Callable[[], str | None]) -> Outcome | None:
        """The outcome of a waiting job that can never be submitted."""
        if (request := self.context.record.request_of(job)).stop:
            return None
        if not request.origin.trusted and (reason := why_closed()):
            return Outcome(conclusion="failure", cause="job", reason=reason)
        if (transfer := self.sources.pending(job, self.target.name)) and transfer.given_up:
            return Outcome(conclusion="failure", cause="job", reason=transfer.problem)
        return overflow.refused_everywhere(job) or progress.queue_timeout(job, self.context.clock())

    def choose(self, mine: list[Job]) -> list[Job]:
        """Return the next batch of jobs to submit, and tell every job that is left waiting why."""
        context, limit = self.context, self.target.config.max_jobs
        ready: defaultdict[str, list[Job]] = defaultdict(list)
        active: Counter[str] = Counter()
        steps: list[Job] = []  # their allocation has the slot, and counts for the limits
        unknown = self._target_of_unknown_account()
        login_node_room = self._login_node_room(mine)
        for job in mine:
            if self._is_here(job):
                active[self._repository(job)] += not job.spec.allocation
            elif job.stage in ("ready", "offered") and self._is_due(job):
                if reason := self._why_held(job, unknown, login_node_room):
                    self._explain(job, reason)
                elif (transfer := self.sources.pending(job, self.target.name)) is None:
                    (steps if job.spec.allocation else ready[self._repository(job)]).append(job)
                elif transfer.problem:
                    self._explain(job, self._outage() or transfer.problem)
        slots = max(0, limit - active.total())
        all_taken = f"All {limit} slots of {self.target.name} are taken (max_jobs)"
        obstacle = self._outage() if slots else all_taken
        requests: defaultdict[str, list[Request]] = defaultdict(list)
        for request in context.record.requests.values():
            requests[request.origin.repository.name].append(request)
        for name, jobs in ready.items():
            jobs.sort(key=lambda job: job.not_before)  # deferred ones last, so that they hold up no other
            ready[name], limited = apply_limits(
                context.config.repo_section(name), requests[name], jobs, self.target.name
            )
            for job in jobs:
                if reason := limited.get(job.id) or obstacle:
                    self._explain(job, reason)
        size = max(BATCH_SIZE, len(mine) // MAX_BATCHES)
        chosen = share_slots(ready, active, min(slots, size))
        surplus = {job.id for job in [*filter(self._is_for_login_node, chosen)][login_node_room:]}
        return steps[:size] + [job for job in chosen if job.id not in surplus]

    def _is_here(self, job: Job) -> bool:
        return any(each.target == self.target.name and each.is_on_cluster for each in job.all_attempts)

    def _is_for_login_node(self, job: Job) -> bool:
        return self.target.config.is_on_login_node(job.spec)

    def _login_node_room(self, jobs: list[Job]) -> int:
        config = self.target.config
        most = config.max_login_node_jobs if isinstance(config, SlurmConfig) else 0
        return max(0, most - sum(map(self._is_here, filter(self._is_for_login_node, jobs))))

    def _why_held(self, job: Job, unknown: str | None, login_node_room: int) -> str | None:
        """`unknown` is a target of trusted jobs that has not yet said whom they run as."""
        if not self.recovery.may_start(job):
            return self._outage() or "The daemon has started, and is asking the targets about it"
        if unknown and not self.context.record.request_of(job).origin.trusted:
            return f"It waits until {unknown} has said which Unix user trusted jobs have there"
        if not login_node_room and self._is_for_login_node(job):
            return f"The login node of {self.target.name} runs as many jobs as max_login_node_jobs allows"
        return None if job.spec.allocation else self.target.drained  # a step's allocation is held instead

    def _is_due(self, job: Job) -> bool:
        """Whether a waiting job may be submitted to this target now, if there is a slot and its source is there."""
        request = self.context.record.request_of(job)
        if request.stop or not self.ownership.may_submit(request):
            return False
        if job.spec.allocation and not allocations.place_for(request, job):
            return False
        name, now = self.target.name, self.context.clock()
        if job.choices and not overflow.may_queue_on(job, name, now, self._is_usable):
            return False
        return not is_deferred(job.choices[name].not_before if job.choices else job.not_before, now)

    def _target_of_unknown_account(self) -> str | None:
        unprobed = [each for each in self.context.targets.values() if not each.access]
        unknown = [each.name for each in unprobed if not configured_access(each.config).account]
        return next((name for name in unknown if name in trusted_targets(self.context.config)), None)

    def _is_usable(self, name: str) -> bool:
        return name in self.context.targets and self.context.targets[name].is_usable

    def _outage(self) -> str | None:
        target = self.target
        if target.access and target.access.reaches_daemon and not self.context.config.jobs_share_my_account:
            return target.outage.error
        return target.outage.error and f"{target.name} does not answer: {target.outage.error}"

    def _repository(self, job: Job) -> str:
        return self.context.record.request_of(job).origin.repository.name

    def _explain(self, job: Job, reason: str) -> None:
        transitions.explain_wait_on(self.context, job, self.target.name, reason)
