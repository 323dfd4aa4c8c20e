"""Hands one target its jobs, each exactly once.

An attempt is stored before it is submitted. One that stays `submitting`, after a crash or an answer
that never came, is looked for under its mark, and is submitted again only on proof that it never ran.
The go-ahead for a job with a list of targets is settled in the same way.
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace

from runferry.daemon.attempts.recovery import Recovery
from runferry.daemon.attempts.slots import BATCH_SIZE, Slots
from runferry.daemon.attempts.staging import Sources
from runferry.daemon.core import transitions
from runferry.daemon.core.calls import Calls
from runferry.daemon.core.context import DaemonContext, TargetState, handle_of
from runferry.daemon.core.loops import repeat, scan_spacing
from runferry.daemon.core.transitions import Answer
from runferry.daemon.reuse.inputs import confirm_launch
from runferry.daemon.verdict import bad_nodes
from runferry.errors import InputError, UnavailableError, describe_error
from runferry.event_loop import loop_time
from runferry.model.data.outcome import Outcome
from runferry.model.data.state import Attempt, Job
from runferry.model.rules import progress
from runferry.model.rules.caches import cache_name
from runferry.model.rules.slots import deferral_seconds
from runferry.store.cache_uses import CacheUses
from runferry.targets.interface import Accepted, Deferred, Failed, Handle, Launch, Refused
from runferry.trust.secrets import job_secrets


class Submitter:
    """The loop that submits the jobs which get one target's free slots."""

    def __init__(
        self,
        context: DaemonContext,
        target: TargetState,
        tasks: asyncio.TaskGroup,
        slots: Slots,
        sources: Sources,
        recovery: Recovery,
    ) -> None:
        self._context = context
        self._target = target
        self._sources = sources
        self._recovery = recovery
        self._slots = slots
        self._wake = context.record.wake_on_change()
        self._finds = Calls(context, target, tasks, "find", self._settle, self._take_found, self._give_up)
        self._looked_for: set[str] = set()  # the marks of the last `find`
        self._find_after = 0.0  # event loop time
        self._submit_after = 0.0

    async def run(self) -> None:
        target = self._target
        await repeat(self._context, f"submit:{target.name}", self._run_once, self._wake, target.outage)

    async def _run_once(self) -> float | None:
        """Do the first thing that is due: settle unanswered submits, learn what the target has from before,
        or submit a batch.
        """
        name = self._target.name
        mine = [job for job in self._context.record.jobs() if job.target == name or name in job.choices]
        await self._slots.end_hopeless(mine)
        self._recovery.take_up(mine)
        submitting = self._context.attempts_on(self._target, "submitting")
        unsettled = [(job, handle_of(job, attempt)) for job, attempt in submitting]
        chosen = self._slots.choose(mine)
        if self._target.leased:
            is_new = any(handle.mark not in self._looked_for for _, handle in unsettled)
            if unsettled and (is_new or loop_time() >= self._find_after):
                await self._find(unsettled)
                return 0
            if not self._target.is_surveyed:
                await self._recovery.survey(self._target)
                return 0
            if chosen and loop_time() >= self._submit_after:
                await self._submit(chosen)
                return 0
        await asyncio.sleep(scan_spacing(len(mine)))
        is_idle = self._target.is_surveyed and not unsettled and all(job.phase != "waiting" for job in mine)
        return None if is_idle else 1

    async def _submit(self, jobs: list[Job]) -> None:
        """Store an attempt for each job, then submit them in one call, then store the answers."""
        context = self._context
        begun = [(job, transitions.begin_attempt(context, job, self._target.name)) for job in jobs]
        await context.record.commit()
        prepared = await asyncio.to_thread(lambda: [self._prepare(job, attempt) for job, attempt in begun])
        launches, avoided = [], bad_nodes.avoided_on(context, self._target.name)
        for (job, attempt), launch in zip(begun, prepared, strict=True):
            if isinstance(launch, Launch) and not progress.is_stopping(job, attempt):
                await context.maskers.include(job, launch)
                confirm_launch(context, job, launch, attempt.target)
                avoid = bad_nodes.to_avoid(context.record.request_of(job), job, attempt.target, avoided)
                launches.append((job, replace(launch, avoid=avoid)))
            else:
                refusal = Deferred("Cancelled") if isinstance(launch, Launch) else launch
                await self._take(job, attempt, refusal)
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
        request = context.record.request_of(job)
        try:
            secrets = job_secrets(context.config, request, job, attempt.target)
        except InputError as error:
            return Refused(str(error))
        cache = cache_name(self._target.name, request.origin)
        if not CacheUses(context.config.state_dir).note(cache, request.origin, context.clock()):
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
            may_be_reused=bool(job.pass_key),
            has_known_tags=bool(job.image_ids),
            attribution=request.origin.attribution(),
            downloads=[context.spool.handover_path(giver) for giver in self._sources.givers(job)],
        )

    async def _answers(self, launches: Sequence[tuple[Job, Launch]]) -> Mapping[str, Answer]:
        """Submit the launches.

        A target catches each launch's own bugs, so a call that still meets one fails all its jobs.
        """
        try:
            return await self._target.backend.submit([launch for _, launch in launches])
        except (UnavailableError, OSError):
            raise
        except Exception as error:
            reason = describe_error(error, f"submit:{self._target.name}")
            outcome = Outcome(conclusion="failure", cause="job", reason=reason)
            for job, _ in launches:  # some may be queued, so they are looked for and cancelled
                transitions.stop_job(self._context, job, outcome)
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
        chosen = [handle for handle in handles if handle.attempt.native_id and not handle.is_candidate]
        unknown = [handle for handle in handles if not handle.attempt.native_id or handle.is_candidate]
        answers: dict[str, Answer | Failed] = {**await backend.go_ahead(chosen)} if chosen else {}
        return answers | {**await backend.find(unknown)} if unknown else answers

    async def _take_found(self, found: Sequence[tuple[Job, Handle, Answer]]) -> None:
        for job, handle, answer in found:
            await self._take(job, handle.attempt, answer)

    def _give_up(self, job: Job, handle: Handle, reason: str) -> None:
        reason = f"What became of its submit could not be learned: {reason}"
        transitions.lose_attempt(self._context, job, handle.attempt, reason)

    async def _take(self, job: Job, attempt: Attempt, answer: Answer) -> None:
        if not isinstance(answer, Accepted):
            answer = replace(answer, reason=(await self._context.maskers.of(job)).mask_text(answer.reason))
        pause = deferral_seconds(job, self._target.config.poll_seconds)
        transitions.take_answer(self._context, job, attempt, answer, pause)
