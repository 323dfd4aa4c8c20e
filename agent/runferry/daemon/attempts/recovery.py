"""After a start, learns what the targets have that the record lacks, since the record may be a restored backup.

A mark that the record does not know becomes a **found** attempt. Its job takes that up in place of a new submit,
and so goes through its attempts again, in their order, without running anything. With a list of targets, only
an attempt that got the go-ahead counts, so the targets are asked about every candidate again.
"""

from collections import defaultdict
from collections.abc import Sequence

from runferry.daemon.coordination.ownership import Ownership
from runferry.daemon.core import transitions
from runferry.daemon.core.context import DaemonContext, TargetState
from runferry.event_loop import loop_time
from runferry.model.data.marks import job_id_of, serial_and_place
from runferry.model.data.state import Attempt, Job, Request, Within
from runferry.model.rules import allocations

PATIENCE_SECONDS = 60  # for a target of a list that does not answer, if nothing speaks of a restore


class Recovery:
    """Knows which jobs are from before the start, and which of those may not be started yet."""

    def __init__(self, context: DaemonContext, ownership: Ownership) -> None:
        self._context = context
        self._ownership = ownership
        self._began_at = loop_time()
        self._requests = set(context.record.requests)
        # By job, the last serial that the record accounts for. After a restore, one target's survey may have
        # raised a list's count past a mark on another target, so there every mark is asked about.
        self._submits = {
            job.id: 0 if job.choices and context.record.request_of(job).was_restored else job.submits
            for job in context.record.jobs()
        }
        self._asked: set[str] = set()  # the marks that may have had a go-ahead
        for job in context.record.jobs():
            for name in context.targets.keys() & job.spec.targets if job.phase != "done" else ():
                context.targets[name].is_surveyed = False
            for candidate in job.candidates:
                candidate.stage = "submitting"
            self._asked |= {each.mark for each in job.all_attempts if each.role in ("candidate", "withdrawn")}
            if job.spec.is_allocation and job.phase in ("queued", "running"):
                job.attempts[-1].state = None  # until it is observed again

    def may_start(self, job: Job) -> bool:
        """Whether the job may get a new submit or a go-ahead."""
        if job.request_id not in self._requests:
            return True
        held = allocations.requested_for(self._context.record.request_of(job), job)[-1:]
        is_unobserved = any(each.state is None for allocation in held for each in allocation.attempts)
        return self._has_heard_all(job) and not job.found_attempts and not is_unobserved

    def _has_heard_all(self, job: Job) -> bool:
        targets, request = self._context.targets, self._context.record.request_of(job)
        is_current = self._ownership.may_write(request) and not request.was_restored
        if job.choices and is_current and loop_time() - self._began_at > PATIENCE_SECONDS:
            return True
        is_asking = any(each.stage == "submitting" and each.mark in self._asked for each in job.all_attempts)
        return not is_asking and all(
            targets[name].is_surveyed for name in job.spec.targets if name in targets
        )

    async def survey(self, target: TargetState) -> None:
        """Put the attempts that the target has, and the record lacks, into the record."""
        marks: defaultdict[str, set[str]] = defaultdict(set)  # by job id
        for each in await target.backend.leftovers():
            if each.mark:
                marks[job_id_of(each.mark)].add(each.mark)
        context = self._context
        for request in [each for each in context.record.requests.values() if each.id in self._requests]:
            if not request.outcome:
                self._add_allocations(request, target, marks)
                found = [self._add_found(job, target, marks[job.id]) for job in request.jobs_and_allocations]
                if any(found):
                    transitions.note_restore(context, request, sum(found))
                self._end_superseded_allocations(request, target)
                context.record.changed(request)
        target.is_surveyed = True

    def _add_allocations(self, request: Request, target: TargetState, marks: dict[str, set[str]]) -> None:
        """Request each allocation as often as its steps' marks say that it was. The last may have no step yet."""
        for name, steps in allocations.steps_by_allocation(request).items():
            if steps[0].target == target.name:
                count = max((serial_and_place(mark)[1] for job in steps for mark in marks[job.id]), default=0)
                while marks[allocations.spec_of(steps[0].spec, request.id, count + 1).id]:
                    count += 1
                for _ in range(len(allocations.requested(request, name)), count):
                    transitions.request_allocation(self._context, request, steps[0])

    def _end_superseded_allocations(self, request: Request, target: TargetState) -> None:
        """One that was given back before its submit must not be submitted now."""
        for each in request.allocations:
            is_unused = each.target == target.name and each.phase == "waiting" and not each.found_attempts
            if is_unused and each is not allocations.requested(request, each.spec.key)[-1]:
                transitions.finish_job(self._context, each, allocations.GIVEN_BACK)

    def _add_found(self, job: Job, target: TargetState, marks: set[str]) -> bool:
        if job.phase == "done" or target.name not in job.spec.targets:
            return False
        known, count = {each.mark for each in job.all_attempts}, len(job.all_attempts)
        admitted_at = self._context.record.request_of(job).intent.admitted_at  # the earliest that it can be
        own_place = job.spec.targets.index(target.name) + 1
        for mark in sorted(marks - known):
            serial, place = serial_and_place(mark)
            # Two targets on one cluster list each other's attempts.
            if serial > self._submits.get(job.id, 0) and (not job.choices or place in (0, own_place)):
                attempt = Attempt(mark=mark, target=target.name, submitted_at=admitted_at)
                if job.choices:  # it counts only if its target says that it had the go-ahead
                    attempt.role = "withdrawn"
                    self._asked.add(mark)
                else:
                    attempt.role, attempt.stage = "found", "live"
                job.all_attempts.append(attempt)
                job.submits = max(job.submits, serial)
                self._context.record.changed(job)
        return len(job.all_attempts) > count

    def take_up(self, jobs: Sequence[Job]) -> None:
        """Give each job that is ready the first of its found attempts."""
        for job in jobs:
            if job.request_id in self._requests and job.stage in ("ready", "offered") and job.found_attempts:
                attempt = min(job.found_attempts, key=lambda each: serial_and_place(each.mark))
                if self._has_heard_all(job) and self._find_allocation(job, attempt):
                    transitions.choose_attempt(self._context, job, attempt)

    def _find_allocation(self, job: Job, attempt: Attempt) -> bool:
        """Tell a step's attempt where it ran. Returns False while that is not known."""
        if requested := allocations.requested_for(self._context.record.request_of(job), job):
            allocation = requested[serial_and_place(attempt.mark)[1] - 1]
            if allocation.phase in ("waiting", "submitting"):
                return False
            if not allocation.attempts:  # it never reached the scheduler, so the step ran nothing
                transitions.release_attempt(self._context, job, attempt)
                return False
            held = allocation.attempts[-1]
            attempt.within = Within(mark=held.mark, native_id=held.native_id or "")
        return True
