"""A batch scheduler and its workspace, as a target.

An attempt runs at most once because its script must claim the attempt's folder first, and a submit is
given up only after that claim has been revoked.
"""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from shlex import join, quote

from runferry.errors import UnavailableError, describe_error
from runferry.event_loop import paced
from runferry.model.config.sections import BatchConfig, LocalConfig
from runferry.model.data.step_files import StepFiles, parse_step_files
from runferry.targets.batch.children import script_seen
from runferry.targets.batch.containers import identify_image
from runferry.targets.batch.endings import failures, judge_fault, judge_forgotten, may_name_fault
from runferry.targets.batch.scheduler import Forgotten, Scheduler
from runferry.targets.batch.scripts import make_bundle, with_cache_path
from runferry.targets.batch.steps import Seen, Steps
from runferry.targets.caches import QUICK_SECONDS, CacheFolder
from runferry.targets.health_check import blame_nodes, read_report
from runferry.targets.hosts.interface import HostError, HostKeyError, Span
from runferry.targets.hosts.local import LocalHost
from runferry.targets.interactive import Terminal, WaitingShell, as_lines
from runferry.targets.interface import (
    TOO_LATE,
    Accepted,
    Deferred,
    Diagnosis,
    Failed,
    FileSink,
    Handle,
    Launch,
    Leftover,
    Login,
    LogRead,
    Observation,
    Omission,
    Refused,
    Site,
    SourceCheckout,
    Traces,
    Untraceable,
    WorkspaceLink,
)
from runferry.targets.workspace.files import collect, keep_artifacts, read_step_files, workspace_of
from runferry.targets.workspace.folder import Folder
from runferry.targets.workspace.layout import REVOKED, Bundle
from runferry.targets.workspace.logs import LogFollower
from runferry.targets.workspace.markers import Markers
from runferry.targets.workspace.sources import SourceStores

Answer = Accepted | Refused | Deferred
FindAnswer = Accepted | Deferred | Untraceable | Failed

TWO_LANES_FROM = 8  # one half is staged while the other waits for the scheduler
CLAIM_TRUST_SECONDS = 24 * 3600  # after that a site may have purged the folder, and the claim with it


class BatchTarget:
    """Asks the scheduler about jobs, and serves all that concerns files from the workspace."""

    def __init__(
        self, config: BatchConfig | LocalConfig, site: Site, folder: Folder, scheduler: Scheduler
    ) -> None:
        self.site = site
        self.folder = folder
        self.layout = folder.layout
        self.scheduler = scheduler
        self._config = config
        self._logs = LogFollower(folder, site)
        self._stores = SourceStores(folder, site.max_store_bytes)

    async def serve(self) -> None:
        try:
            await self._logs.watch_for_ends()
        finally:
            await self.folder.close()

    async def hold_lease(self, holder: str, seconds: float) -> None:
        await self.folder.hold_lease(holder, seconds)

    async def run_as_job_user(self, script: str) -> str:
        return (await self.folder.host.run(script)).checked("learn what jobs can reach")

    async def stage(self, request_id: str, archive: Path) -> None:
        await self.folder.upload(request_id, archive)

    async def stage_source(self, request_id: str, source: SourceCheckout) -> None:
        await self._stores.stage(request_id, source)

    async def submit(self, launches: Sequence[Launch]) -> Mapping[str, Answer]:
        answers: dict[str, Answer] = {}
        ready, commands = [], {}
        async for launch in paced(launches):
            try:
                submission = await self.scheduler.prepare(with_cache_path(self.layout, launch))
                ready.append(make_bundle(self._config, self.layout, submission))
                commands[launch.mark] = submission.command
            except UnavailableError as error:
                answers[launch.mark] = Deferred(str(error))
            except Exception as error:  # a secret or a login that cannot be used is seen only now
                answers[launch.mark] = Refused(describe_error(error, f"submit:{launch.mark}"))
        lanes = [ready[0::2], ready[1::2]] if len(ready) >= TWO_LANES_FROM else [ready]
        submits = (self._submit(lane, commands, answers) for lane in lanes if lane)
        for raised in await asyncio.gather(*submits, return_exceptions=True):
            # The answers that are known are kept. `find` settles the rest, and meets the outage itself.
            if raised and not (answers and isinstance(raised, UnavailableError)):
                raise raised
        return answers

    async def _submit(
        self, bundles: Sequence[Bundle], commands: Mapping[str, str], answers: dict[str, Answer]
    ) -> None:
        unstaged = await self._write_scripts(bundles)
        answers |= unstaged
        staged = [each.launch for each in bundles if each.launch.mark not in unstaged]
        if not staged:
            return
        replies = await self.scheduler.commands.submit([commands[each.mark] for each in staged])
        slow = Deferred(f"{self.scheduler.name} is slow to answer")
        failed: dict[str, Answer] = {each.mark: slow for each in staged[len(replies) :]}
        for launch, reply in zip(staged, replies, strict=False):
            try:
                answer = self.scheduler.read_reply(reply)
                if isinstance(answer, str):
                    answers[launch.mark] = self._accepted(launch, answer)
                elif answer:
                    failed[launch.mark] = answer
            except Exception as error:  # the job may be queued, so it is left for `find`
                describe_error(error, f"submit:{launch.mark}")
        if failed:  # whatever the command said, only a revoked claim proves that the job will not run
            claims = await self.folder.claims(failed, revoke=failed)
            revoked = {mark: answer for mark, answer in failed.items() if claims.get(mark) == REVOKED}
            await self.folder.forget_secrets(revoked)
            answers |= revoked

    async def _write_scripts(self, bundles: Sequence[Bundle]) -> dict[str, Deferred]:
        """Return those that could not be written. All go in one call, and one by one only if that fails."""
        try:
            await self.folder.write_jobs(bundles)
        except UnavailableError as error:
            if len(bundles) == 1 or not await self._is_workspace_usable():
                return {each.launch.mark: Deferred(str(error)) for each in bundles}
            singly = [await self._write_scripts([each]) for each in bundles]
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
        for mark, handle in zip(marks, handles, strict=True):
            try:
                found[mark] = self._by_claim(handle, claims.get(mark) or listed.get(mark))
            except Exception as error:  # the target's settings may have changed since the submit
                found[mark] = Failed(describe_error(error, f"find:{mark}"))
        candidates = [each.mark for each in handles if each.is_candidate]
        for mark, link in (await self.folder.read_each("read_go_ahead", candidates)).items():
            if isinstance(answer := found[mark], Accepted):
                found[mark] = (
                    link if isinstance(link, Failed) else replace(answer, has_go_ahead=link.strip() == "go")
                )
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
        return await self.scheduler.count_nodes()

    async def unknown_nodes(self, names: Sequence[str]) -> Sequence[str]:
        return sorted({*names} - await self.scheduler.list_nodes())

    async def observe(self, handles: Sequence[Handle]) -> Seen:
        """A failure is the cluster's if the attempt left a report of an unhealthy node."""
        on_record = {handle.mark: script for handle in handles if (script := script_seen(handle))}
        steps = Steps(self.folder, [h for h in handles if h.mark not in on_record])
        seen = await steps.observe(self._ask_scheduler) | on_record
        if scripts := [(h, each) for h in handles if isinstance(each := seen.get(h.mark), Observation)]:
            seen |= await self.scheduler.with_children(scripts)
        failed = {
            mark: each
            for mark, each in failures(seen).items()
            if each.outcome and each.outcome.cause == "job"
        }
        checked = [h.mark for h in handles if h.mark in failed and self._is_checked(h)]
        for mark, report in (await self.folder.read_each("read_health_reports", checked)).items():
            ended = failed[mark]
            seen[mark] = (
                report if isinstance(report, Failed) else blame_nodes(ended, read_report(report, ended.nodes))
            )
        return seen

    def _is_checked(self, handle: Handle) -> bool:
        return bool(self._config.health_check) and not self.scheduler.starts_in_image(handle.spec)

    async def _ask_scheduler(self, handles: Sequence[Handle]) -> Seen:
        said = await self.scheduler.observe(handles) if handles else {}
        seen = {mark: each for mark, each in said.items() if not isinstance(each, Forgotten)}
        unclear = [
            h for h in handles if isinstance(each := said.get(h.mark), Forgotten) or may_name_fault(each)
        ]
        markers, now = await self.folder.markers([handle.mark for handle in unclear]), self.site.clock()
        for handle in unclear:
            each, left = said[handle.mark], markers[handle.mark]
            if isinstance(left, Failed):
                seen[handle.mark] = left
            elif isinstance(each, Forgotten):
                seen[handle.mark] = judge_forgotten(self.scheduler.name, handle, each, left, now)
            elif isinstance(each, Observation):
                seen[handle.mark] = judge_fault(handle, each, left, now)
        return seen

    async def cancel(self, handles: Sequence[Handle]) -> Mapping[str, Failed]:
        steps = Steps(self.folder, handles)
        failed = await self.scheduler.cancel({handle.mark for handle in steps.others}) if steps.others else {}
        waiting = [h for h in steps.others if not h.attempt.started_at or h.attempt.requeued_at]
        if any(handle.mark not in failed for handle in waiting):
            self.site.wake()  # a job that is not running leaves no marker when it ends
        return {**failed, **await steps.cancel()}

    async def read_logs(self, handles: Sequence[Handle]) -> Mapping[str, LogRead | Failed]:
        return await self._logs.read(handles)

    async def open_shell(self, handle: Handle, shell: WaitingShell, terminal: Terminal) -> None:
        words = [*self.scheduler.on_node(shell.job_id, shell.node), *shell.command("relay", terminal)]
        result = await self.scheduler.commands.stream(join(words), as_lines(terminal.events), terminal.show)
        result.checked(f"stay connected to {shell.node}")

    async def collect(
        self, handle: Handle, globs: Sequence[str], sink: FileSink
    ) -> Sequence[Omission | WorkspaceLink]:
        workspace = workspace_of(handle, await self._final_markers(handle))
        return await collect(self.folder, handle, workspace, globs, sink)

    async def keep_artifacts(self, handle: Handle, archive: Path) -> Mapping[str, int]:
        workspace = workspace_of(handle, await self._final_markers(handle))
        return await keep_artifacts(self.folder, handle, workspace, archive)

    async def _final_markers(self, handle: Handle) -> Markers:
        """The last read of the logs has them already, unless a part of the attempt left no word of its end."""
        markers = self._logs.final_markers(handle.mark)
        return markers if markers and markers.all_ended else await self.folder.markers_of(handle.mark)

    async def read_step_files(self, handle: Handle) -> StepFiles:
        markers = await self._final_markers(handle)
        if markers.all_ended and not (markers.wrote_step_files or handle.attempt.children):
            return StepFiles()
        output, summary = await read_step_files(self.folder, handle, markers)
        if not (output or summary):
            return StepFiles()
        masking = await self.site.masking(handle.mark)
        return await asyncio.to_thread(parse_step_files, output, summary, masking.mask_text)

    async def read_traces(self, handle: Handle) -> Traces:
        markers = await self._final_markers(handle)
        # An array's tasks may have got different images.
        image_id = min(markers.image_ids) if len(markers.image_ids) == 1 else None
        used_shared = markers.used_shared or not markers.all_ended or bool(handle.attempt.children)
        return Traces(image_id, used_shared, workspace_of(handle, markers))

    async def is_workspace_whole(self, mark: str) -> bool:
        return await self.folder.is_whole(mark)

    async def identify_image(self, image: str, logins: Sequence[Login] | None) -> str | None:
        return await identify_image(self.folder.host, self._config, image, logins)

    async def release(self, handles: Sequence[Handle]) -> Mapping[str, Failed]:
        marks = {handle.mark for handle in handles}
        await self._forget(marks)
        return await self.folder.forget_secrets(marks)

    async def _forget(self, marks: Collection[str]) -> None:
        """Drop what is kept in memory about attempts that will not be asked about again."""
        self._logs.forget(marks)
        await self.folder.lister.forget(marks)

    async def trim(self, request_id: str, passed: Sequence[Handle]) -> None:
        if failed := await self.folder.trim(request_id, [handle.mark for handle in passed]):
            reasons = "; ".join(f"{name}: {each.reason}" for name, each in failed.items())
            raise UnavailableError(reasons[:1000])

    async def find_shared(self, request_id: str) -> bool | None:
        result = await self.folder.host.run(f"[ ! -d {quote(self.layout.shared(request_id))} ] || echo found")
        return "found" in result.checked(f"look into {self.layout.root}")

    def open_caches(self) -> AbstractAsyncContextManager[CacheFolder]:
        async def shell(script: str, seconds: float) -> str:
            host = self.folder.host if seconds <= QUICK_SECONDS else self.folder.host.bulk
            return (await host.run(script, seconds)).checked(f"use {self.layout.caches}")

        return nullcontext(CacheFolder(self.layout.caches, shell))

    async def leftovers(self) -> Sequence[Leftover]:
        """A job from another workspace is left out. The lease does not cover it, so it may be a second daemon's."""
        listed, folders = await self.scheduler.list_jobs(), await self.folder.leftovers()
        marks = {each.mark for each in folders}
        jobs = {
            Leftover("job", f"{self.scheduler.name} job {job.job_id or job.mark}", job.mark): None
            for job in listed
            if job.is_live and job.mark.startswith(self.layout.mark_prefix)
            if job.root in (None, self.layout.root) or job.mark in marks
        }
        return [*jobs, *folders]

    async def remove(self, leftovers: Sequence[Leftover]) -> Mapping[str, Failed]:
        jobs = {each.name: each.mark for each in leftovers if each.kind == "job" and each.mark}
        failed = await self.scheduler.cancel(set(jobs.values())) if jobs else {}
        await self.folder.forget_secrets(jobs.values())
        await self._forget({each.mark for each in leftovers if each.mark})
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
