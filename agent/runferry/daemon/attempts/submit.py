"""Hands one target its jobs, each exactly once.

An attempt is stored before it is submitted. One that stays `submitting`, after a crash or an answer
that never came, is looked for under its mark, and is submitted again only on proof that it never ran.
The go-ahead for a job with a list of targets is settled in the same way.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import structlog

from runferry.daemon.attempts.recheck import Recheck
from runferry.daemon.attempts.staging import Sources
from runferry.daemon.coordination.ownership import Ownership
from runferry.daemon.core import candidates, transitions
from runferry.daemon.core.calls import Calls
from runferry.daemon.core.context import DaemonContext, TargetState, handle_of
from runferry.daemon.core.loops import repeat, scan_spacing
from runferry.daemon.verdict import bad_nodes
from runferry.errors import InputError, UnavailableError, describe_bug
from runferry.event_loop import loop_time
from runferry.model.data.outcome import Outcome
from runferry.model.data.state import Attempt, Job, Request
from runferry.model.rules import allocations, overflow, progress
from runferry.model.rules.caches import cache_name
from runferry.model.rules.repository_limits import apply_limits
from runferry.model.rules.sharing import share_slots
from runferry.store.cache_uses import CacheUses
from runferry.targets.interface import (
    Accepted,
    Deferred,
    Failed,
    Handle,
    Launch,
    Refused,
    Untraceable,
    last_serials,
)
from runferry.trust.secrets import job_secrets

log = structlog.get_logger()

BATCH_SIZE = 25
MAX_BATCHES = 40  # each is chosen by a pass over all jobs, so past 1,000 jobs they grow
LONGEST_DEFERRAL_SECONDS = 60

Answer = Accepted | Refused | Deferred | Untraceable


class Submitter:
    """The loop that shares out one target's free slots and submits the jobs that get them."""

    def __init__(
        self,
        context: DaemonContext,
        target: TargetState,
        tasks: asyncio.TaskGroup,
        sources: Sources,
        ownership: Ownership,
    ) -> None:
        self._ownership = ownership
        self._context = context
        self._target = target
        self._sources = sources
        self._recheck = Recheck(context)
        self._wake = context.record.wake_on_change()
        self._finds = Calls(context, target, tasks, "find", self._settle, self._take_found, self._give_up)
        # By job, the last serial that the target showed at the start. A restored record lacks the later submits.
        has_old_jobs = any(
            job.phase != "done" and target.name in job.spec.targets for job in context.record.jobs()
        )
        self._serials: dict[str, int] | None = None if has_old_jobs else {}
        self._looked_for: set[str] = set()  # the marks of the last `find`
        self._find_after = 0.0  # event loop time
        self._submit_after = 0.0

    async def run(self) -> None:
        target = self._target
        await repeat(self._context, f"submit:{target.name}", self._step, self._wake, target.outage)

    async def _step(self) -> float | None:
        """Do the first thing that is due: settle unanswered submits, learn what the target has from before,
        or submit a batch.
        """
        name = self._target.name
        mine = [job for job in self._context.record.jobs() if job.target == name or name in job.choices]
        await self._recheck.end_forbidden(mine)
        for job in mine:
            if job.phase == "waiting" and (outcome := self._reason_to_end(job)):
                transitions.finish_job(self._context, job, outcome)
        unsettled = [
            (job, handle_of(job)) for job in mine if job.phase == "submitting" and job.target == name
        ]
        unsettled += [
            each for each in self._context.candidates_on(self._target) if not each[1].attempt.native_id
        ]
        chosen = self._choose(mine)
        if self._target.leased:
            is_new = any(handle.mark not in self._looked_for for _, handle in unsettled)
            if unsettled and (is_new or loop_time() >= self._find_after):
                await self._find(unsettled)
                return 0
            if chosen and self._serials is None:
                self._serials = last_serials(await self._target.backend.leftovers())
                return 0
            if chosen and loop_time() >= self._submit_after:
                await self._submit(chosen)
                return 0
        await asyncio.sleep(scan_spacing(len(mine)))
        return 1 if unsettled or any(job.phase == "waiting" for job in mine) else None

    def _reason_to_end(self, job: Job) -> Outcome | None:
        """The outcome of a waiting job that can never be submitted."""
        if job.ready_at is None or self._context.record.request_of(job).stop:
            return None
        if (transfer := self._sources.pending(job, self._target.name)) and transfer.given_up:
            return Outcome(conclusion="failure", cause="job", reason=transfer.problem)
        return overflow.refused_everywhere(job) or progress.queue_timeout(job, self._context.clock())

    def _choose(self, mine: list[Job]) -> list[Job]:
        """Return the next batch of jobs to submit, and tell every job that is left waiting why."""
        context, limit = self._context, self._target.config.max_jobs
        ready: defaultdict[str, list[Job]] = defaultdict(list)
        active: Counter[str] = Counter()
        steps: list[Job] = []  # their allocation has the slot, and counts for the limits
        for job in mine:
            if self._has_slot(job):
                active[self._repository(job)] += not job.spec.allocation
            elif job.phase == "waiting" and self._is_due(job):
                if self._target.drained and not job.spec.allocation:  # a step's allocation is held instead
                    self._explain(job, self._target.drained)
                elif (transfer := self._sources.pending(job, self._target.name)) is None:
                    (steps if job.spec.allocation else ready[self._repository(job)]).append(job)
                elif transfer.problem:
                    self._explain(job, self._outage() or transfer.problem)
        slots = max(0, limit - active.total())
        obstacle = self._obstacle(slots)
        requests: defaultdict[str, list[Request]] = defaultdict(list)
        for request in context.record.requests.values():
            requests[request.origin.repository.name].append(request)
        for name, jobs in ready.items():
            jobs.sort(key=lambda job: job.not_before)  # deferred ones last, so that they hold up no other
            ready[name], limited = apply_limits(context.config.repo_section(name), requests[name], jobs)
            for job in jobs:
                if reason := limited.get(job.id) or obstacle:
                    self._explain(job, reason)
        size = max(BATCH_SIZE, len(mine) // MAX_BATCHES)
        return steps[:size] + share_slots(ready, active, min(slots, size))

    def _has_slot(self, job: Job) -> bool:
        if job.phase in progress.ON_CLUSTER:
            return job.target == self._target.name
        return any(candidate.target == self._target.name for candidate in job.candidates)

    def _explain(self, job: Job, reason: str) -> None:
        if job.choices:
            candidates.explain_wait(self._context, job, self._target.name, reason)
        else:
            transitions.explain_wait(self._context, job, reason)

    def _is_due(self, job: Job) -> bool:
        """Whether a waiting job may be submitted to this target now, if there is a slot and its source is there."""
        request = self._context.record.request_of(job)
        if job.ready_at is None or request.stop or not self._ownership.may_submit(request):
            return False
        if job.spec.allocation and not allocations.place_for(self._context.record.request_of(job), job):
            return False
        name, now = self._target.name, self._context.clock()
        if job.choices and not overflow.may_queue_on(job, name, now, self._is_usable):
            return False
        not_before = job.choices[name].not_before if job.choices else job.not_before
        # The upper bound is for a clock that steps back.
        return not 0 < not_before - now <= LONGEST_DEFERRAL_SECONDS

    def _is_usable(self, name: str) -> bool:
        return name in self._context.targets and self._context.targets[name].is_usable

    def _obstacle(self, slots: int) -> str | None:
        target = self._target
        if slots <= 0:
            return f"All {target.config.max_jobs} slots of {target.name} are taken (max_jobs)"
        return self._outage()

    def _outage(self) -> str | None:
        target = self._target
        return target.outage.error and f"{target.name} does not answer: {target.outage.error}"

    def _repository(self, job: Job) -> str:
        return self._context.record.request_of(job).origin.repository.name

    async def _submit(self, jobs: list[Job]) -> None:
        """Store an attempt for each job, then submit them in one call, then store the answers."""
        context = self._context
        begun = []
        for job in jobs:
            on_target = (self._serials or {}).get(job.id, 0)
            job.submits = max(job.submits, on_target - 1)
            attempt = transitions.begin_attempt(context, job, self._target.name)
            if job.submits > on_target:  # otherwise the target has this attempt, and `find` adopts it
                begun.append((job, attempt))
        await context.record.commit()
        prepared = await asyncio.to_thread(lambda: [self._prepare(job, attempt) for job, attempt in begun])
        launches, avoided = [], bad_nodes.avoided_on(context, self._target.name)
        for (job, attempt), launch in zip(begun, prepared, strict=True):
            if isinstance(launch, Launch) and not (job.stop or attempt.withdrawn):
                await context.maskers.include(job, launch)
                avoid = bad_nodes.to_avoid(context.record.request_of(job), job, attempt.target, avoided)
                launches.append((job, replace(launch, avoid=avoid)))
            else:
                await self._take(
                    job, attempt, Deferred("Cancelled") if isinstance(launch, Launch) else launch
                )
        await context.record.commit()
        answers = await self._answers(launches) if launches else {}
        if len(answers) >= BATCH_SIZE and all(isinstance(each, Deferred) for each in answers.values()):
            self._submit_after = loop_time() + self._target.config.poll_seconds
        for job, attempt in begun:
            if answer := answers.get(attempt.mark):
                await self._take(job, attempt, answer)
        await context.record.commit()

    def _prepare(self, job: Job, attempt: Attempt) -> Launch | Refused | Deferred:
        context, spec = self._context, job.spec
        try:
            secrets = job_secrets(context.config, context.record.request_of(job), job, attempt.target)
        except InputError as error:
            return Refused(str(error))
        origin = context.record.request_of(job).origin
        cache = cache_name(self._target.name, origin)
        if not CacheUses(context.config.state_dir).note(cache, origin, context.clock()):
            return Deferred("Its cache is being cleared")
        source = context.spool.source_path(job.request_id, spec.checkout) if spec.checkout else None
        return Launch(
            job.request_id,
            spec,
            attempt.mark,
            source,
            secrets.values,
            secrets.logins,
            within=attempt.within,
            cache=cache,
            attribution=context.record.request_of(job).origin.attribution(),
            downloads=[context.spool.handover_path(giver) for giver in self._sources.givers(job)],
        )

    async def _answers(self, launches: Sequence[tuple[Job, Launch]]) -> Mapping[str, Answer]:
        """Submit the launches.

        A target catches each launch's own bugs, so a call that still meets one fails all its jobs.
        """
        backend = self._target.backend
        try:
            return await backend.submit([launch for _, launch in launches])
        except (UnavailableError, OSError):
            raise
        except Exception as error:
            log.exception("loop.failed", loop=f"submit:{self._target.name}")
            outcome = Outcome(conclusion="failure", cause="job", reason=describe_bug(error))
            for job, _ in launches:
                transitions.stop_job(
                    self._context, job, outcome
                )  # some may be queued, so they are looked for
            return {}

    async def _find(self, unsettled: list[tuple[Job, Handle]]) -> None:
        await self._context.record.commit()
        await self._finds.ask(unsettled)
        self._looked_for = {handle.mark for _, handle in unsettled}
        self._find_after = loop_time() + min(self._target.config.poll_seconds, 5)

    async def _settle(self, handles: Sequence[Handle]) -> Mapping[str, Answer | Failed]:
        """Ask the target about unanswered submits.

        A chosen candidate is known to be there, and needs only its go-ahead.
        """
        backend = self._target.backend
        chosen = [handle for handle in handles if handle.attempt.native_id]
        unknown = [handle for handle in handles if not handle.attempt.native_id]
        answers: dict[str, Answer | Failed] = {**await backend.go_ahead(chosen)} if chosen else {}
        return answers | {**await backend.find(unknown)} if unknown else answers

    async def _take_found(self, found: Sequence[tuple[Job, Handle, Answer]]) -> None:
        for job, handle, answer in found:
            await self._take(job, handle.attempt, answer)

    def _give_up(self, job: Job, handle: Handle, reason: str) -> None:
        reason = f"What became of its submit could not be learned: {reason}"
        if handle.is_candidate:
            candidates.lose(self._context, job, handle.attempt, reason)
        else:
            transitions.lose_attempt(self._context, job, reason)

    async def _take(self, job: Job, attempt: Attempt, answer: Answer) -> None:
        """Move the job on by the target's answer to its submit."""
        context = self._context
        if not isinstance(answer, Accepted):
            answer = replace(answer, reason=(await context.maskers.of(job)).mask_text(answer.reason))
        pause = min(self._target.config.poll_seconds * (job.submits - 1) / 2 + 0.5, LONGEST_DEFERRAL_SECONDS)
        if overflow.is_candidate(job, attempt):
            candidates.take_answer(context, job, attempt, answer, pause)
        elif isinstance(answer, Accepted):
            transitions.accept_attempt(context, job, answer)
        elif isinstance(answer, Deferred):
            transitions.defer_attempt(context, job, answer.reason, pause)
        elif isinstance(answer, Untraceable):
            transitions.lose_attempt(context, job, answer.reason)
        else:
            transitions.refuse_attempt(context, job, answer.reason)
