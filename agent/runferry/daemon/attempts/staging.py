"""Gets each request's source to its targets in the background, and clears it away when the request has ended.

The download starts at admission, so that no job waits for GitHub later. A job is submitted once its source
is on its target, so a large one delays only the jobs that need it. The artifacts that a job downloads
from other jobs go the same way, once it is ready to start, unless its target has kept them. The daemon's own
copy of those is fetched here, after the verdict of the job that made them.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from runferry.backoff import Backoff, retry
from runferry.daemon.core.context import DaemonContext, handle_of
from runferry.daemon.core.loops import repeat
from runferry.daemon.verdict.findings import with_artifacts
from runferry.errors import InputError, UnavailableError, describe_error
from runferry.event_loop import KeyedTasks
from runferry.model.data.plan import Checkout
from runferry.model.data.state import Job, Request
from runferry.model.rules import passes
from runferry.model.rules.needs import by_key
from runferry.targets.interface import SourceCheckout, Target

AT_ONCE = 8  # downloads
MAX_TRANSFERS_PER_REPOSITORY = 3  # to each place, so that a huge source holds up no other
TRIES_WHEN_REJECTED = 5
TRIM_TRIES = 5  # then the files are left to the sweep

Work = Callable[[], Awaitable[object]]
Stage = Callable[[Target], Awaitable[None]]


@dataclass
class Transfer:
    """The progress of one archive to the daemon's disk, or from there to a target."""

    is_done: bool = False
    problem: str = ""  # why its last try failed
    given_up: bool = False


class Sources:
    """The loop that starts transfers. Nothing of it is stored: after a restart, each finds its work done."""

    def __init__(self, context: DaemonContext, tasks: asyncio.TaskGroup) -> None:
        self._context = context
        self._group = tasks
        self._tasks = KeyedTasks[tuple[str, Path, str | None]](tasks)
        self._copies = KeyedTasks[str](tasks)
        self._changes = context.record.follow()
        # By request, then by archive and target. A download has no target.
        self._transfers: defaultdict[str, dict[tuple[Path, str | None], Transfer]] = defaultdict(dict)
        self._groups: dict[str, dict[str, list[Job]]] = {}  # by request that downloads: its jobs by key
        self._trimmed: set[str] = set()
        self._downloads = asyncio.Semaphore(AT_ONCE)
        self._slots: defaultdict[tuple[int, str | None], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(MAX_TRANSFERS_PER_REPOSITORY)
        )
        self._trimming = {name: asyncio.Semaphore(2) for name in context.targets}

    def pending(self, job: Job, target: str) -> Transfer | None:
        """The transfer that the job is waiting for, or None if the target has all that it needs."""
        spool, checkout = self._context.spool, job.spec.checkout
        archives = [spool.source_path(job.request_id, checkout)] if checkout else []
        archives += (spool.handover_path(giver) for giver in self.givers(job) if target != _kept_on(giver))
        transfers = self._transfers.get(job.request_id, {})
        parts = (transfers.get((each, place)) or Transfer() for place in (None, target) for each in archives)
        return next((part for part in parts if not part.is_done), None)

    def givers(self, job: Job) -> list[Job]:
        """The jobs whose artifacts it downloads, in the order in which they are unpacked."""
        if job.spec.download and job.request_id not in self._groups:
            self._groups[job.request_id] = by_key(self._context.record.request_of(job).jobs)
        givers = []
        for key in job.spec.download:
            group = self._groups[job.request_id][key]
            givers += [each for each in group if not each.spec.left_out] or group  # or the download fails
        return givers

    async def run(self) -> None:
        await repeat(self._context, "sources", self._run_once, self._changes.wake)

    async def _run_once(self) -> None:
        self._trimmed.intersection_update(self._context.record.requests)
        for request in self._changes.take_requests():
            for job in (job for job in request.jobs if job.findings.is_copy_due and job.phase == "done"):
                self._copies.start(job.id, partial(self._copy_artifacts, job))
            if request.outcome is None:
                self._start_transfers(request)
            elif request.id not in self._trimmed:
                self._trimmed.add(request.id)
                self._group.create_task(self._clear_away(request))

    def _start_transfers(self, request: Request) -> None:
        spool = self._context.spool
        waiting = [job for job in request.jobs if job.phase == "waiting" and not request.stop]
        for checkout, targets in {(job.spec.checkout, job.spec.targets): None for job in waiting}:
            if checkout:
                archive = spool.source_path(request.id, checkout)
                download = partial(self._download, request, checkout, archive)
                stage = partial(_stage_source, request, download)
                self._deliver(request, archive, targets, "the source", download, stage)
        ready = (job for job in waiting if job.ready_at is not None)
        for job in {(job.spec.download, job.spec.targets): job for job in ready}.values():
            for giver in (each for each in self.givers(job) if not each.findings.is_copy_due):
                targets = tuple(name for name in job.spec.targets if name != _kept_on(giver))
                archive, what = spool.handover_path(giver), f"the artifacts of {giver.spec.name}"
                confirm, stage = partial(_confirm, giver, archive), partial(_stage, request, archive)
                self._deliver(request, archive, targets, what, confirm, stage)

    def _deliver(
        self, request: Request, archive: Path, targets: Sequence[str], what: str, fetch: Work, stage: Stage
    ) -> None:
        """Start the transfer that is due: getting the archive to the daemon's disk, or from there to the targets."""
        if self._start(request, archive, None, f"fetch {what}", fetch).is_done:
            for target in (name for name in targets if name in self._context.targets):
                copy = partial(stage, self._context.targets[target].backend)
                self._start(request, archive, target, f"copy {what} to {target}", copy)

    def _start(self, request: Request, archive: Path, target: str | None, doing: str, work: Work) -> Transfer:
        transfer = self._transfers[request.id].setdefault((archive, target), Transfer())
        if not (transfer.is_done or transfer.given_up):
            carry_out = partial(self._carry_out, request, target, doing, work, transfer)
            self._tasks.start((request.id, archive, target), carry_out)
        return transfer

    async def _carry_out(
        self, request: Request, target: str | None, doing: str, work: Work, transfer: Transfer
    ) -> None:
        record, request_log = self._context.record, self._context.log(request)

        def note(error: Exception, backoff: Backoff) -> None:
            transfer.problem = f"Cannot {doing}: {error}"
            if backoff.failures + backoff.limits == 1:
                request_log.warning("source.delayed", error=transfer.problem)
            record.changed(request)

        slots = self._slots[request.origin.repository.id, target]
        try:
            await retry(work, note, Backoff(max_rejections=TRIES_WHEN_REJECTED), slots=slots)
            transfer.is_done = True
        except Exception as error:  # one request's source must not end the daemon
            transfer.problem = f"Cannot {doing}: {describe_error(error, 'source', request_log)}"
            transfer.given_up = True
        record.changed(request)

    async def _download(self, request: Request, checkout: Checkout, archive: Path) -> SourceCheckout:
        context = self._context
        policy = context.config.policy(request.origin)
        submodules = policy.submodules if policy else ()
        async with self._downloads:
            return await context.source_fetcher.fetch(request.origin, checkout, submodules, archive)

    async def _copy_artifacts(self, job: Job) -> None:
        context = self._context
        try:
            copy = partial(with_artifacts, context, job, handle_of(job))
            job.findings = await retry(copy, errors=UnavailableError)  # the copy stops raising that in time
        except Exception as error:
            if job.request_id not in context.record.requests:  # it was given up, and has closed
                return
            reason = describe_error(error, "collect", context.log(job))
            problem = (await context.maskers.of(job)).mask_text(
                f"Its artifacts could not be fetched: {reason}"
            )
            notes = (*job.findings.notes, problem)
            update = {"is_copy_due": False, "handover_problem": problem, "notes": notes}
            job.findings = job.findings.model_copy(update=update)
        context.record.changed(job)

    async def _clear_away(self, request: Request) -> None:
        self._transfers.pop(request.id, {})
        self._groups.pop(request.id, None)
        await self._tasks.stop(lambda key: key[0] == request.id)
        specs = (job.spec for job in request.jobs)
        unpackers = (spec for spec in specs if spec.checkout or spec.download or spec.gives_workspace)
        used = {name for spec in unpackers for name in spec.targets} & self._context.targets.keys()
        await asyncio.gather(*(self._trim(request, target) for target in sorted(used)))

    async def _trim(self, request: Request, target: str) -> None:
        context = self._context
        passed = [
            handle_of(job)
            for job in (request.jobs if context.trims_workspaces else ())
            if job.target == target and job.attempts and job.outcome and job.outcome.conclusion == "success"
            if not passes.needs_whole_workspace(request, job)
        ]

        async def trim() -> None:
            await context.record.commit()  # so that no job needs the source again after a crash
            await context.targets[target].backend.trim(request.id, passed)

        try:
            await retry(trim, backoff=Backoff(max_failures=TRIM_TRIES), slots=self._trimming[target])
        except Exception as error:
            context.log(request).warning("trim.abandoned", target=target, error=describe_error(error, "trim"))


def _kept_on(giver: Job) -> str | None:
    """What a reused pass kept was for the jobs of its own request."""
    return None if giver.reused_from else giver.findings.kept_on


async def _stage_source(
    request: Request, download: Callable[[], Awaitable[SourceCheckout]], target: Target
) -> None:
    """The download finds its work done, unless an earlier try found the checkout damaged."""
    await target.stage_source(request.id, await download())


async def _stage(request: Request, archive: Path, target: Target) -> None:
    await target.stage(request.id, archive)


async def _confirm(giver: Job, archive: Path) -> None:
    """Raises InputError unless the archive holds all of this job's artifacts."""
    if problem := giver.findings.handover_problem:
        raise InputError(problem)
    if not await asyncio.to_thread(archive.exists):
        has_run = giver.attempts or giver.reused_from
        raise InputError("the daemon no longer has them" if has_run else "that job did not run")
