"""A batch scheduler and its workspace, as a target.

An attempt runs at most once because its script must claim the attempt's folder first, and a submit is
given up only after that claim has been revoked.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

from runferry.errors import InputError, UnavailableError
from runferry.event_loop import paced
from runferry.model.data.plan import JobSpec
from runferry.targets.batch.endings import judge_forgotten
from runferry.targets.batch.faults import report_bug
from runferry.targets.batch.scheduler import BatchSubmission, Forgotten, Scheduler
from runferry.targets.health_check import blame_nodes
from runferry.targets.hosts.interface import Host, HostError, HostKeyError, Span
from runferry.targets.hosts.local import LocalHost
from runferry.targets.interface import (
    TOO_LATE,
    Accepted,
    Deferred,
    Diagnosis,
    Failed,
    Handle,
    Launch,
    Leftover,
    Observation,
    Refused,
    Site,
    Untraceable,
)
from runferry.targets.workspace.folder import Folder
from runferry.targets.workspace.health import read_report
from runferry.targets.workspace.layout import REVOKED
from runferry.targets.workspace.script import with_cache_path
from runferry.targets.workspace.target import WorkspaceTarget

Answer = Accepted | Refused | Deferred
FindAnswer = Accepted | Deferred | Untraceable | Failed

TWO_LANES_FROM = 8  # one half is staged while the other waits for the scheduler
CLAIM_TRUST_SECONDS = 24 * 3600  # after that a site may have purged the folder, and the claim with it


class BatchTarget(WorkspaceTarget):
    """Adds the calls that concern the scheduler to those that only concern files."""

    def __init__(
        self,
        host: Host,
        workspace: str,
        site: Site,
        open_scheduler: Callable[[Folder], Scheduler],
        checks_health: Callable[[JobSpec], bool] = lambda spec: False,
    ) -> None:
        super().__init__(host, workspace, site)
        self.scheduler = open_scheduler(self.folder)
        self._checks_health = checks_health  # whether a job's frame has the health check

    async def submit(self, launches: Sequence[Launch]) -> Mapping[str, Answer]:
        answers: dict[str, Answer] = {}
        ready = []
        async for launch in paced(launches):
            try:
                ready.append(await self.scheduler.prepare(with_cache_path(self.layout, launch)))
            except InputError as error:  # a secret or a login that cannot be used is seen only now
                answers[launch.mark] = Refused(str(error))
            except UnavailableError as error:
                answers[launch.mark] = Deferred(str(error))
            except Exception as error:
                answers[launch.mark] = Refused(report_bug("submit", launch.mark, error))
        lanes = [ready[0::2], ready[1::2]] if len(ready) >= TWO_LANES_FROM else [ready]
        submits = (self._submit(lane, answers) for lane in lanes if lane)
        for raised in await asyncio.gather(*submits, return_exceptions=True):
            # The answers that are known are kept. `find` settles the rest, and meets the outage itself.
            if raised and not (answers and isinstance(raised, UnavailableError)):
                raise raised
        return answers

    async def _submit(self, submissions: Sequence[BatchSubmission], answers: dict[str, Answer]) -> None:
        unstaged = await self._write_scripts(submissions)
        answers |= unstaged
        staged = [each for each in submissions if each.mark not in unstaged]
        replies = await self.scheduler.commands.submit([each.command for each in staged]) if staged else []
        slow = Deferred(f"{self.scheduler.name} is slow to answer")
        failed: dict[str, Answer] = {each.mark: slow for each in staged[len(replies) :]}
        for submission, reply in zip(staged, replies, strict=False):
            try:
                answer = self.scheduler.read_reply(reply)
                if isinstance(answer, str):
                    answers[submission.mark] = self._accepted(submission.bundle.launch, answer)
                elif answer:
                    failed[submission.mark] = answer
            except Exception as error:  # the job may be queued, so it is left for `find`
                report_bug("submit", submission.mark, error)
        if failed:  # whatever the command said, only a revoked claim proves that the job will not run
            claims = await self.folder.claims(failed, revoke=failed)
            revoked = {mark: answer for mark, answer in failed.items() if claims.get(mark) == REVOKED}
            await self.folder.forget_secrets(revoked)
            answers |= revoked

    async def _write_scripts(self, submissions: Sequence[BatchSubmission]) -> dict[str, Deferred]:
        """Return those that could not be written. All go in one call, and one by one only if that fails."""
        try:
            await self.folder.write_jobs([each.bundle for each in submissions])
        except UnavailableError as error:
            if len(submissions) == 1 or not await self._is_workspace_usable():
                return {each.mark: Deferred(str(error)) for each in submissions}
            singly = [await self._write_scripts([each]) for each in submissions]
            return {mark: answer for unstaged in singly for mark, answer in unstaged.items()}
        return {}

    async def _is_workspace_usable(self) -> bool:
        try:
            return (await self.folder.diagnose()).status == "ok"
        except UnavailableError:
            return False

    def _accepted(self, job: Launch | Handle, job_id: str) -> Accepted:
        return Accepted(job_id, self.layout.attempt(job.mark), self.scheduler.memo(job))

    async def find(self, handles: Sequence[Handle]) -> Mapping[str, FindAnswer]:
        listed = {job.mark: job.job_id for job in await self.scheduler.list_jobs()}
        marks = [handle.mark for handle in handles]
        claims = await self.folder.claims(marks, revoke=[mark for mark in marks if mark not in listed])
        found: dict[str, FindAnswer] = {}
        for handle in handles:
            try:
                found[handle.mark] = self._by_claim(
                    handle, claims.get(handle.mark) or listed.get(handle.mark)
                )
            except InputError as error:  # the target's settings have changed since the submit
                found[handle.mark] = Failed(str(error))
            except Exception as error:
                found[handle.mark] = Failed(report_bug("find", handle.mark, error))
        await self.folder.forget_secrets(mark for mark, claim in claims.items() if claim == REVOKED)
        return found

    def _by_claim(self, handle: Handle, claim: str | Failed | None) -> FindAnswer:
        if isinstance(claim, Failed):
            return claim
        if not claim:
            return Failed(f"Could not make or read {self.layout.attempt(handle.mark)}/claim")
        if claim != REVOKED:
            return self._accepted(handle, claim)
        if self.site.clock() - handle.attempt.submitted_at > CLAIM_TRUST_SECONDS:
            return Untraceable("It was submitted long ago, and no trace of it is left")
        return Deferred(f"The submit did not reach {self.scheduler.name}")

    async def go_ahead(self, handles: Sequence[Handle]) -> Mapping[str, Accepted | Deferred | Failed]:
        given = await self.folder.give_go_ahead(handle.mark for handle in handles)
        return {
            handle.mark: each if isinstance(each, Failed) else handle.as_accepted if each else TOO_LATE
            for handle in handles
            if (each := given.get(handle.mark)) is not None
        }

    async def count_nodes(self) -> int:
        return 0

    async def observe(self, handles: Sequence[Handle]) -> Mapping[str, Observation | Failed]:
        return await self._with_health_reports(handles, await self._ask_scheduler(handles))

    async def _with_health_reports(
        self, handles: Sequence[Handle], seen: dict[str, Observation | Failed]
    ) -> dict[str, Observation | Failed]:
        """A failure is the cluster's if the attempt left a report of an unhealthy node."""
        failed = {
            handle.mark: each
            for handle in handles
            if isinstance(each := seen.get(handle.mark), Observation)
            and each.phase == "ended"
            and each.outcome
            and each.outcome.cause == "job"
            and self._checks_health(handle.spec)
        }
        try:
            reports = await self.folder.health_reports(failed)
        except UnavailableError as error:
            reports = dict.fromkeys(failed, Failed(str(error)))
        for mark, report in reports.items():
            ended = failed[mark]
            seen[mark] = (
                report if isinstance(report, Failed) else blame_nodes(ended, read_report(report, ended.nodes))
            )
        return seen

    async def _ask_scheduler(self, handles: Sequence[Handle]) -> dict[str, Observation | Failed]:
        said = await self.scheduler.observe(handles) if handles else {}
        seen = {mark: each for mark, each in said.items() if not isinstance(each, Forgotten)}
        forgotten = [(h, each) for h in handles if isinstance(each := said.get(h.mark), Forgotten)]
        try:
            markers = await self.folder.markers([handle.mark for handle, _ in forgotten])
        except UnavailableError as error:
            return seen | {handle.mark: Failed(str(error)) for handle, _ in forgotten}
        name, now = self.scheduler.name, self.site.clock()
        for handle, each in forgotten:
            left = markers[handle.mark]
            seen[handle.mark] = (
                left if isinstance(left, Failed) else judge_forgotten(name, handle, each, left, now)
            )
        return seen

    async def cancel(self, handles: Sequence[Handle]) -> Mapping[str, Failed]:
        failed = await self.scheduler.cancel({handle.mark for handle in handles}) if handles else {}
        waiting = [h for h in handles if not h.attempt.started_at or h.attempt.requeued_at]
        if any(handle.mark not in failed for handle in waiting):
            self.site.wake()  # a job that is not running leaves no marker when it ends
        return failed

    async def leftovers(self) -> Sequence[Leftover]:
        jobs = {
            Leftover("job", f"{self.scheduler.name} job {job.job_id}", job.mark): None
            for job in await self.scheduler.list_jobs()
            if job.is_live and job.mark.startswith(self.layout.mark_prefix)
        }
        return [*jobs, *await self.folder.leftovers()]

    async def remove(self, leftovers: Sequence[Leftover]) -> Mapping[str, Failed]:
        jobs = {each.name: each.mark for each in leftovers if each.kind == "job" and each.mark}
        failed = await self.scheduler.cancel(set(jobs.values())) if jobs else {}
        await self.folder.forget_secrets(jobs.values())
        await self.forget({each.mark for each in leftovers if each.mark})
        uncancelled = {name: failed[mark] for name, mark in jobs.items() if mark in failed}
        return uncancelled | await self.folder.remove(leftovers)

    async def diagnose(self) -> Sequence[Diagnosis]:
        found: list[Diagnosis] = []
        is_remote = not isinstance(self.folder.host, LocalHost)
        try:
            async for diagnosis in self._diagnose_in_order(is_remote):
                found.append(diagnosis)
        except HostError as error:
            subject = "host key" if isinstance(error, HostKeyError) else "SSH"
            found.append(Diagnosis(subject, "failure", error.detail, error.fix))
        except UnavailableError as error:
            fix = "Check that the job user can log in there and run bash."
            found.append(Diagnosis("SSH" if is_remote else "shell", "failure", str(error), fix))
        return found

    async def _diagnose_in_order(self, is_remote: bool) -> AsyncIterator[Diagnosis]:
        if is_remote:
            user = (await self.folder.host.run("id -nu")).checked("run a command").strip()
            await self.folder.host.read([Span("/", 0, 1)])
            yield Diagnosis("host key", "ok", "The server is the known host")
            yield Diagnosis("SSH", "ok", f"Commands and SFTP work, as {user}")
        yield (workspace := await self.folder.diagnose())
        async for diagnosis in self.scheduler.diagnose(workspace.status == "ok"):
            yield diagnosis
