"""Hands one target its jobs, each exactly once.

An attempt is stored before it is submitted. One that stays `submitting`, after a crash or an answer
that never came, is looked for under its mark, and is submitted again only on proof that it never ran.
"""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Mapping

from runferry.daemon.looping import repeat, scan_spacing
from runferry.daemon.parts import Parts, TargetState, handle_of
from runferry.daemon.sources import Sources
from runferry.daemon.transitions import end_attempt, explain_wait, finish_job
from runferry.errors import InputError, UnavailableError
from runferry.event_loop import loop_time
from runferry.model import progress
from runferry.model.outcome import Outcome
from runferry.model.sharing import share_slots
from runferry.model.state import Attempt, Job
from runferry.targets.interface import Accepted, Deferred, Failed, Launch, Refused, Untraceable, make_mark
from runferry.trust.secrets import job_secrets

BATCH_SIZE = 25
MOST_BATCHES = 40  # each is chosen by a pass over all jobs, so past 1,000 jobs they grow
LONGEST_DEFERRAL_SECONDS = 60

Answer = Accepted | Refused | Deferred | Untraceable | Failed


class Submitter:
    def __init__(self, parts: Parts, target: TargetState, sources: Sources) -> None:
        self._parts = parts
        self._target = target
        self._sources = sources
        self._wake = parts.record.wake_on_change()
        self._find_after = 0.0  # event loop time
        self._submit_after = 0.0
        self._suspects: set[str] = set()  # jobs of a batch that met a bug, which now go one by one
        self._culprits: dict[str, str] = {}  # those that met it alone, and what to tell them

    async def run(self) -> None:
        target = self._target
        await repeat(self._parts, f"submit:{target.name}", self._step, self._wake, target.outage)

    async def _step(self) -> float | None:
        self._sources.forget_ended()
        mine = [job for job in self._parts.record.jobs() if job.target == self._target.name]
        unsettled = [job for job in mine if job.phase == "submitting"]
        chosen = self._choose(mine)
        if self._target.leased:
            now = loop_time()
            if unsettled and now >= self._find_after:
                await self._find(unsettled)
                return 0
            if chosen and now >= self._submit_after:
                await self._submit_or_suspect(chosen)
                return 0
        await asyncio.sleep(scan_spacing(len(mine)))
        return 1 if any(job.phase in ("waiting", "submitting") for job in mine) else None

    def _choose(self, mine: list[Job]) -> list[Job]:
        """The next batch. Every job that is left waiting is told why."""
        parts, limit = self._parts, self._target.config.max_jobs
        ready: defaultdict[str, list[Job]] = defaultdict(list)
        active: Counter[str] = Counter()
        for job in mine:
            if job.phase in progress.ON_CLUSTER:
                active[self._repository(job)] += 1
            elif job.phase == "waiting" and self._is_ready(job):
                ready[self._repository(job)].append(job)
        room = self._room(set(ready))
        slots = max(0, limit - active.total())
        for name, jobs in ready.items():
            jobs.sort(key=lambda job: job.not_before)  # deferred ones last, so that they hold up no other
            if reason := self._obstacle(name, room[name], slots):
                for job in jobs:
                    explain_wait(parts, job, reason)
        return share_slots(ready, active, room, min(slots, max(BATCH_SIZE, len(mine) // MOST_BATCHES)))

    def _is_ready(self, job: Job) -> bool:
        parts, request = self._parts, self._parts.record.request_of(job)
        source = job.spec.checkout and not request.stop and self._sources.get(request, job.spec.checkout)
        if job.ready_at is None or request.stop:
            return False
        if timeout := progress.queue_timeout(job, parts.clock()):
            finish_job(parts, job, timeout)
        elif source and source.given_up:
            finish_job(parts, job, Outcome(conclusion="failure", cause="job", reason=source.problem))
        elif source and not source.path:
            if source.problem:
                explain_wait(parts, job, source.problem)
        else:
            # The upper bound is for a clock that steps back.
            return not 0 < job.not_before - parts.clock() <= LONGEST_DEFERRAL_SECONDS
        return False

    def _room(self, repositories: set[str]) -> dict[str, float]:
        """How many more jobs each repository may have, over all targets."""
        policies = {name: self._parts.config.repo_section(name) for name in repositories}
        room = {name: (policy and policy.max_jobs) or math.inf for name, policy in policies.items()}
        for request in self._parts.record.requests.values():
            name = request.origin.repository.name
            if room.get(name, math.inf) < math.inf:
                room[name] -= sum(job.phase in progress.ON_CLUSTER for job in request.jobs)
        return room

    def _obstacle(self, repository: str, room: float, slots: int) -> str | None:
        target = self._target
        if room <= 0:
            return f"{repository} has as many jobs running as its max_jobs allows"
        if slots <= 0:
            return f"All {target.config.max_jobs} slots of {target.name} are taken (max_jobs)"
        return target.outage.error and f"{target.name} does not answer: {target.outage.error}"

    def _repository(self, job: Job) -> str:
        return self._parts.record.request_of(job).origin.repository.name

    async def _submit_or_suspect(self, jobs: list[Job]) -> None:
        """Without this, one odd job would fail its whole batch again and again."""
        jobs = [job for job in jobs if job.id in self._suspects][:1] or jobs
        self._suspects.discard(jobs[0].id)
        try:
            await self._submit(jobs)
        except (UnavailableError, OSError):
            raise
        except Exception as error:
            if len(jobs) > 1:
                self._suspects.update(job.id for job in jobs)
            else:
                self._culprits[jobs[0].id] = (
                    f"An error in runferry ({type(error).__name__}); see the daemon's log"
                )
            raise

    async def _submit(self, jobs: list[Job]) -> None:
        parts = self._parts
        for job in jobs:
            job.submits += 1
            mark = make_mark(parts.config.instance, job.id, job.submits)
            job.attempts.append(
                Attempt(mark=mark, target=job.target, submitted_at=parts.clock(), log_start=job.log.size)
            )
            job.phase = "submitting"
            parts.record.save(job)
        await parts.record.commit()
        prepared = await asyncio.to_thread(lambda: [self._prepare(job) for job in jobs])
        answers: dict[str, Answer] = {}
        launches = []
        for job, launch in zip(jobs, prepared, strict=True):
            if isinstance(launch, Launch):
                await parts.maskers.include(job, launch)
            if isinstance(launch, Launch) and not job.stop:
                launches.append(launch)
            else:
                answers[job.attempts[-1].mark] = (
                    launch if isinstance(launch, Refused) else Deferred("Cancelled")
                )
        await self._take(jobs, answers)
        answers = dict(await self._target.backend.submit(launches)) if launches else {}
        if (
            answers
            and all(isinstance(answer, Deferred) for answer in answers.values())
            and len(jobs) >= BATCH_SIZE
        ):
            self._submit_after = loop_time() + self._target.config.poll_seconds
        await self._take(jobs, answers)

    def _prepare(self, job: Job) -> Launch | Refused:
        parts, spec = self._parts, job.spec
        try:
            secrets = job_secrets(parts.config, parts.record.request_of(job), job)
        except InputError as error:
            return Refused(str(error))
        source = parts.spool.source_path(job.request_id, spec.checkout) if spec.checkout else None
        return Launch(job.request_id, spec, job.attempts[-1].mark, source, secrets.values, secrets.logins)

    async def _find(self, jobs: list[Job]) -> None:
        await self._parts.record.commit()
        answers = await self._target.backend.find([handle_of(job) for job in jobs])
        if len(answers) < len(jobs):
            self._find_after = loop_time() + min(self._target.config.poll_seconds, 5)
        await self._take(jobs, answers)

    async def _take(self, jobs: list[Job], answers: Mapping[str, Answer]) -> None:
        for job in jobs:
            answer = answers.get(job.attempts[-1].mark) if job.phase == "submitting" else None
            if answer and (bug := self._culprits.pop(job.id, None)) and isinstance(answer, Deferred):
                answer = Refused(bug)
            if isinstance(answer, Accepted):
                self._adopt(job, answer)
            elif isinstance(answer, Deferred):
                self._defer(job, answer.reason)
            elif isinstance(answer, Untraceable):
                end_attempt(
                    self._parts, job, Outcome(conclusion="failure", cause="lost", reason=answer.reason)
                )
            elif isinstance(answer, Refused):
                await self._refuse(job, answer.reason)
        await self._parts.record.commit()

    def _adopt(self, job: Job, accepted: Accepted) -> None:
        attempt = job.attempts[-1]
        attempt.native_id, attempt.location, attempt.memo = (
            accepted.native_id,
            accepted.location,
            accepted.memo,
        )
        job.phase, job.waiting_for = "queued", ""
        self._parts.record.changed(job, f"Submitted to {job.target} as {accepted.native_id}")
        self._parts.log(job).info("job.submitted", attempt=len(job.attempts), mark=attempt.mark)
        self._target.poll_soon()
        self._target.read_logs_now.set()

    def _defer(self, job: Job, reason: str) -> None:
        parts = self._parts
        job.attempts.pop()
        if job.stop:
            finish_job(parts, job, job.stop)
            return
        pause = min(self._target.config.poll_seconds * (job.submits - 1) / 2 + 0.5, LONGEST_DEFERRAL_SECONDS)
        job.phase, job.not_before = "waiting", parts.clock() + pause
        parts.record.changed(job)
        if job.waiting_for != reason:
            parts.log(job).info("job.deferred", reason=reason)
        explain_wait(parts, job, reason)

    async def _refuse(self, job: Job, reason: str) -> None:
        parts = self._parts
        masker = await parts.maskers.of(job)
        job.attempts.pop()
        finish_job(parts, job, Outcome(conclusion="failure", cause="job", reason=masker.mask_text(reason)))
