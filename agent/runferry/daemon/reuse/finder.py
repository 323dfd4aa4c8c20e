"""Lets a job skip its run by taking an earlier job's successful result, called a **pass**.

This happens at admission. The request is stored with those jobs already done, so a crash leaves all of this or
none of it. Whatever cannot be confirmed in time makes a job run, and its check says why.
"""

import asyncio
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial

from runferry.daemon.core.context import DaemonContext
from runferry.daemon.core.transitions import finish_job
from runferry.daemon.reuse.inputs import give_inputs, image_ids, in_time
from runferry.daemon.upload.objects import artifacts_folder
from runferry.errors import InputError
from runferry.followup.conditions import why_unmet
from runferry.model.data.state import Job, Request
from runferry.model.rules import passes, progress
from runferry.model.rules.needs import Needs
from runferry.model.rules.pass_keys import name_key
from runferry.model.rules.passes import ReusablePass
from runferry.results.wording import plural
from runferry.store import passes as stored_passes
from runferry.store import queries
from runferry.targets.interface import Login
from runferry.trust.secrets import job_secrets

CALLS_AT_ONCE = 8


def why_never(request: Request, last_attempt: Request | None) -> str | None:
    """Why no job of the request may be reused. Their results still count for other requests."""
    settings = request.intent.settings
    if request.origin.event == "schedule":
        return "the run is scheduled"
    if settings.promote and not why_unmet(settings.promote.when, request.origin, settings):
        return "the request promotes an image"
    if last_attempt and progress.has_succeeded(last_attempt):
        return "this is a re-run of a success"
    return None


class PassFinder:
    """Finds passes for a request's jobs, and narrows them down to those that hold and whose files are all there."""

    def __init__(self, context: DaemonContext, request: Request) -> None:
        self._context = context
        self._request = request
        self._needs = Needs(request.jobs)
        self._found: dict[str, ReusablePass] = {}  # those being looked at, by the new job's id
        self._taken: list[ReusablePass] = []
        self._shared_owners: dict[str, str] = {}  # by target, the request whose RUNFERRY_SHARED is inherited
        self._turns = asyncio.Semaphore(CALLS_AT_ONCE)

    def holding_off_expiry(self) -> AbstractAsyncContextManager[None]:
        """Enter this until the request is in the record, which from then on keeps the files that it took."""
        is_rerun = (self._request.origin.run_attempt or 1) > 1
        may_take = is_rerun or any(job.spec.reuse for job in self._request.jobs)
        return self._context.finished_files.shared() if may_take else nullcontext()

    async def apply_to_request(self) -> None:
        """Give the jobs their inputs and passes. Raises Refusal."""
        request, last = self._request, await self._last_attempt()
        wants_rerun = request.intent.settings.rerun == "failed"
        wants_reuse = any(job.spec.reuse for job in request.jobs)
        if wants_rerun or wants_reuse:
            await give_inputs(self._context, request, self._needs)
            # An admission that a crash cut short may have left links, through which a job would overwrite a log.
            with suppress(FileNotFoundError):
                await asyncio.to_thread(shutil.rmtree, self._context.spool.request_folder(request.id))
        if last and wants_rerun:
            self._find_in_attempt(last)
            await self._check_shared(last)
            await self._take_what_holds()
        if wants_reuse and (why := why_never(request, last)):
            request.notes.append(f"No pass is reused, since {why}.")
        elif wants_reuse:
            await self._take_what_holds(await self._find_stored())
        if self._taken:
            request.given_secrets = last.given_secrets if last else None  # its folders may hold them
            owners = [each.source.request_id for each in self._taken] + [*self._shared_owners.values()]
            request.inherits_from = list(dict.fromkeys([*(each.earlier.id for each in self._taken), *owners]))
            used = {each.passed.target for each in self._taken if each.is_rerun}
            shared = {target: owner for target, owner in self._shared_owners.items() if target in used}
            await asyncio.to_thread(passes.inherit, self._needs, shared)
        self._explain(None if wants_rerun else last)

    def finish_jobs(self) -> None:
        """End the jobs that took a pass, once the request is in the record."""
        for each in self._taken:
            self._context.log(each.job).info("job.carried", reused_from=each.source.request_id)
            assert each.passed.outcome
            outcome = each.passed.outcome.model_copy(update={"reason": each.reason})
            finish_job(self._context, each.job, outcome)

    async def _last_attempt(self) -> Request | None:
        """Only the latest counts: an older pass may rest on files that a later attempt has overwritten."""
        if (self._request.origin.run_attempt or 1) == 1:
            return None
        found = await self._context.record.query(partial(queries.earlier_attempts_request, self._request))
        return await self._context.record.find(found) if found else None

    def _passes_in(self, last: Request) -> list[tuple[Job, Job]]:
        """Each job with its pass in the last attempt. A re-run of a success is meant to run everything."""
        passed = {job.spec.name: job for job in last.jobs if passes.can_stand_in(job)}
        pairs = [(job, passed[job.spec.name]) for job in self._request.jobs if job.spec.name in passed]
        return [] if progress.has_succeeded(last) else pairs

    def _find_in_attempt(self, last: Request) -> None:
        request = self._request
        for job, passed in self._passes_in(last):
            self._found[job.id] = ReusablePass(job, passed, last, request, is_rerun=True)
        has_same_files = last.intent.submission.files == request.intent.submission.files
        if last.origin.sha != request.origin.sha or not has_same_files:
            self._drop("the commit or a sent file has changed", lambda each: True)

    async def _find_stored(self) -> list[str]:
        """A job without a pass under its key gets the latest of its name, only to say what differs. Returns those."""
        record, request, now = self._context.record, self._request, self._context.clock()
        jobs = [job for job in request.jobs if job.spec.reuse and not job.reused_from]
        oldest = {job.pass_key: now - job.spec.reuse.max_age_hours * 3600 for job in jobs if job.spec.reuse}
        names = {job.id: name_key(request, job) for job in jobs}
        stored = await record.query(partial(stored_passes.find, oldest | dict.fromkeys(names.values(), 0)))
        wanted = {
            job.id: place for job in jobs if (place := stored.get(job.pass_key) or stored.get(names[job.id]))
        }
        earlier = {id_: await record.find(id_) for id_ in {request_id for request_id, _ in wanted.values()}}
        passed = {
            (job.request_id, job.id): (job, each) for each in earlier.values() if each for job in each.jobs
        }
        for job in jobs:
            if (pair := passed.get(wanted.get(job.id, ("", "")))) and passes.can_stand_in(pair[0]):
                self._found[job.id] = ReusablePass(job, *pair, request)
        return [job.id for job in jobs if job.pass_key not in stored]

    async def _take_what_holds(self, without_pass: Iterable[str] = ()) -> None:
        differences = passes.differences(self._needs, self._found, await self._image_ids())
        self._drop_each(await asyncio.to_thread(dict, differences))
        self._drop_each(dict.fromkeys(without_pass, "its pass is too old, or the job has failed since"))
        await asyncio.to_thread(self._drop, "the daemon no longer has the log and files", self._cannot_link)
        await self._check_storage()
        await self._look_at_workspaces()
        self._drop_path_holders()
        while conflicts := await asyncio.to_thread(dict, passes.conflicts(self._needs, self._found)):
            self._drop_each(conflicts)
        for each in self._found.values():
            passes.take(each)
        self._taken += self._found.values()
        self._found = {}
        for job in self._request.jobs:
            if job.why_not_reused:
                folder = self._context.spool.job_folder(job)
                await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    def _drop(self, why: str, applies: Callable[[ReusablePass], bool]) -> None:
        self._drop_each({id_: why for id_, each in self._found.items() if applies(each)})

    def _drop_each(self, reasons: dict[str, str]) -> None:
        for id_ in reasons.keys() & self._found.keys():
            each = self._found.pop(id_)
            attempt = each.earlier.origin.run_attempt
            what = f"carried over from attempt {attempt}" if each.is_rerun else "reused"
            each.job.why_not_reused = each.job.why_not_reused or f"Not {what}, since {reasons[id_]}"

    def _explain(self, unused_attempt: Request | None) -> None:
        names = defaultdict(list)
        for job in self._request.jobs:
            if job.why_not_reused:
                names[job.why_not_reused].append(job.spec.name)
        for why, each in names.items():
            more = f" and {len(each) - 3:,} more" if len(each) > 3 else ""
            self._request.notes.append(f"{why}: {', '.join(each[:3])}{more}")
        pairs = self._passes_in(unused_attempt) if unused_attempt else []
        if unused_attempt and (count := sum(not job.reused_from for job, _ in pairs)):
            self._request.notes.append(
                f"{plural(count, 'job')} passed in attempt {unused_attempt.origin.run_attempt} and ran again. "
                "With `rerun: failed` in the run file, a re-run skips jobs that passed."
            )

    async def _image_ids(self) -> passes.ImageIds:
        """What the images of the earlier requests' jobs stand for now."""
        config, request = self._context.config, self._request
        known = {(job.target, image): id_ for job in request.jobs for image, id_ in job.image_ids.items()}
        earlier = {each.earlier.id: each.earlier for each in self._found.values()}
        users = {
            (job.target, image): job
            for each in earlier.values()
            for job in each.jobs
            for image in job.image_ids
        }
        wanted: dict[tuple[str, str], list[Login] | None] = dict.fromkeys(users.keys() - known.keys())
        for pair in wanted if request.origin.trusted else ():  # no stranger makes a login node call out
            with suppress(InputError):
                secrets = await asyncio.to_thread(job_secrets, config, request, users[pair], pair[0])
                wanted[pair] = secrets.logins
        return {**known, **await image_ids(self._context, wanted)}

    def _cannot_link(self, each: ReusablePass) -> bool:
        """Give the job the files of its pass, and return whether that failed."""
        spool, passed = self._context.spool, each.passed
        folder = spool.job_folder(passed)
        if each.job.spec.gives_artifacts and not spool.handover_path(passed).exists():
            return True
        if not folder.exists():  # either the job left nothing, or housekeeping has removed it
            is_expired = not spool.request_folder(passed.request_id).exists()
            return bool(passed.log.size or (passed.spec.published and is_expired))
        try:
            shutil.copytree(folder, spool.job_folder(each.job), copy_function=_link_or_copy)
            return bool(passed.log.size) and spool.log_path(each.job).stat().st_size < passed.log.size
        except OSError:
            return True

    async def _check_storage(self) -> None:
        """Artifacts that have left the daemon's disk stay where the earlier request stored them."""
        spool, storage = self._context.spool, self._context.storage

        async def are_there(each: ReusablePass) -> bool:
            names, local = each.passed.findings.artifacts, spool.job_folder(each.job) / "artifacts"
            if not names or await asyncio.to_thread(all, ((local / name).exists() for name in names)):
                return True
            folder = artifacts_folder(each.earlier, each.passed)
            each.source = each.source.model_copy(update={"artifacts_folder": folder})
            async with self._turns:
                stored = {item.key async for item in storage.list(folder)} if storage else set()
            return all(folder + name in stored for name in names)

        answers = await asyncio.gather(*(in_time(partial(are_there, each)) for each in self._found.values()))
        missing = {id_ for id_, answer in zip(self._found, answers, strict=True) if not answer}
        self._drop_each(dict.fromkeys(missing, "the artifacts were not found in storage"))

    async def _look_at_workspaces(self) -> None:
        async def look(each: ReusablePass) -> None:
            backend = self._context.targets[each.passed.target].backend
            async with self._turns:
                each.is_whole = await backend.is_workspace_whole(each.source.mark)

        wanted = [
            each for each in self._found.values() if each.may_need_workspace and self._is_kept(each.earlier)
        ]
        await asyncio.gather(*(in_time(partial(look, each)) for each in wanted))

    def _drop_path_holders(self) -> None:
        """Whoever downloads such a build runs the scripts and sources of its old folder, and not their own."""
        about, tree = "its artifacts may hold the path of its workspace", self._request.tree
        self._drop(
            f"{about}, which has another commit's files",
            lambda each: each.points_into_workspace and each.earlier.tree != tree,
        )
        self._drop(
            f"{about}, which is no longer whole and unchanged",
            lambda each: each.points_into_workspace and not each.is_whole,
        )

    def _is_kept(self, request: Request) -> bool:
        """Once their time is over, the sweep may be removing a request's folders at this very moment."""
        kept_seconds = self._context.config.housekeeping.workspace_hours * 3600
        return request.closed_at is None or self._context.clock() < request.closed_at + kept_seconds

    async def _check_shared(self, last: Request) -> None:
        context, is_kept = self._context, self._is_kept(last)

        async def look(target: str, owner: str) -> bool:
            is_there = await context.targets[target].backend.find_shared(owner)
            if is_there and is_kept:
                self._shared_owners[target] = owner
            return is_there is None or target in self._shared_owners

        passed = [each.passed for each in self._found.values() if each.passed.target in context.targets]
        owners = {job.target: job.spec.shared_from or job.request_id for job in passed}
        answers = await asyncio.gather(*(in_time(partial(look, *each)) for each in owners.items()))
        usable = {target for target, answer in zip(owners, answers, strict=True) if answer}
        self._drop(
            "RUNFERRY_SHARED has expired or was not found", lambda each: each.passed.target not in usable
        )


def _link_or_copy(source: str, destination: str) -> None:
    """A link needs no room and outlives the original, but not every file system has links."""
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)
