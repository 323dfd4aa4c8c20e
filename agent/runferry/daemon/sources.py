"""Gets each request's source to its targets in the background, and clears it away when the request has ended.

The download starts at admission, so that no job waits for GitHub later. A job is submitted once its source
is on its target, so a large one delays only the jobs that need it.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from runferry.backoff import Backoff
from runferry.daemon.looping import repeat
from runferry.daemon.parts import Parts, handle_of
from runferry.errors import InputError, UnavailableError
from runferry.event_loop import end_tasks
from runferry.github.errors import RejectedError
from runferry.model.plan import Checkout
from runferry.model.state import Job, Request

AT_ONCE = 8  # downloads
AT_ONCE_A_REPOSITORY = 3  # downloads, and uploads to each target, so that a huge source holds up no other
TRIES_WHEN_REJECTED = 5
TRIM_TRIES = 5  # then the files are left to the sweep


@dataclass
class Transfer:
    """The progress of one archive to the daemon's disk, or from there to a target."""

    task: asyncio.Task[None] | None = None
    is_done: bool = False
    problem: str = ""  # why its last try failed
    given_up: bool = False


class Sources:
    """The loop that starts transfers. Nothing of it is stored: after a restart, each finds its work done."""

    def __init__(self, parts: Parts, tasks: asyncio.TaskGroup) -> None:
        self._parts = parts
        self._tasks = tasks
        self._changes = parts.record.follow()
        # By request, then by archive and target. A download has no target.
        self._transfers: defaultdict[str, dict[tuple[Path, str | None], Transfer]] = defaultdict(dict)
        self._trimmed: set[str] = set()
        self._downloads = asyncio.Semaphore(AT_ONCE)
        self._slots: defaultdict[tuple[int, str | None], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(AT_ONCE_A_REPOSITORY)
        )
        self._trimming = {name: asyncio.Semaphore(2) for name in parts.targets}

    def pending(self, job: Job, target: str) -> Transfer | None:
        """The transfer that the job is waiting for, or None if the target has all that it needs."""
        if job.spec.checkout is None:
            return None
        archive = self._parts.spool.source_path(job.request_id, job.spec.checkout)
        transfers = self._transfers.get(job.request_id, {})
        steps = (transfers.get((archive, place)) or Transfer() for place in (None, target))
        return next((step for step in steps if not step.is_done), None)

    async def run(self) -> None:
        await repeat(self._parts, "sources", self._step, self._changes.wake)

    async def _step(self) -> None:
        self._trimmed.intersection_update(self._parts.record.requests)
        for request in self._changes.take_requests():
            if request.outcome is None:
                self._start_transfers(request)
            elif request.id not in self._trimmed:
                self._trimmed.add(request.id)
                self._tasks.create_task(self._clear_away(request))

    def _start_transfers(self, request: Request) -> None:
        waiting = (job for job in request.jobs if job.phase == "waiting")
        wanted = {(job.spec.checkout, name): None for job in waiting for name in job.spec.targets}
        for checkout, target in wanted:
            if checkout and target in self._parts.targets and not request.stop:
                archive = self._parts.spool.source_path(request.id, checkout)
                download = partial(self._download, request, checkout, archive)
                if self._start(request, archive, None, download).is_done:
                    stage = partial(self._parts.targets[target].backend.stage, request.id, archive)
                    self._start(request, archive, target, stage)

    def _start(
        self, request: Request, archive: Path, target: str | None, work: Callable[[], Awaitable[None]]
    ) -> Transfer:
        transfer = self._transfers[request.id].setdefault((archive, target), Transfer())
        if transfer.task is None:
            transfer.task = self._tasks.create_task(self._keep_trying(request, target, work, transfer))
        return transfer

    async def _keep_trying(
        self, request: Request, target: str | None, work: Callable[[], Awaitable[None]], transfer: Transfer
    ) -> None:
        parts, backoff, rejections = self._parts, Backoff(), 0
        doing = f"copy the source to {target}" if target else "fetch the source"
        while True:
            try:
                async with self._slots[request.origin.repository.id, target]:
                    await work()
                transfer.is_done = True
            except Exception as error:  # one request's source must not end the daemon
                rejections += isinstance(error, RejectedError)
                may_pass = isinstance(error, UnavailableError | OSError) and rejections < TRIES_WHEN_REJECTED
                transfer.problem, transfer.given_up = f"Cannot {doing}: {error}", not may_pass
                if not isinstance(error, InputError | UnavailableError | OSError):
                    parts.log(request).exception("loop.failed", loop="source")
                elif not backoff.failures:
                    parts.log(request).warning("source.delayed", error=transfer.problem)
            if request.id in parts.record.requests:
                parts.record.changed(request)
            if transfer.is_done or transfer.given_up:
                return
            await backoff.wait()

    async def _download(self, request: Request, checkout: Checkout, archive: Path) -> None:
        parts = self._parts
        policy = parts.config.policy(request.origin)
        submodules = policy.submodules if policy else ()
        async with self._downloads:
            note = await parts.source_fetcher.fetch(request.origin, checkout, submodules, archive)
        if note and note not in request.notes:
            request.notes.append(note)

    async def _clear_away(self, request: Request) -> None:
        transfers = self._transfers.pop(request.id, {})
        await end_tasks(*(each.task for each in transfers.values() if each.task))
        used = {name for job in request.jobs if job.spec.checkout for name in job.spec.targets}
        await asyncio.gather(
            *(self._trim(request, target) for target in sorted(used & self._parts.targets.keys()))
        )

    async def _trim(self, request: Request, target: str) -> None:
        parts, backoff = self._parts, Backoff()
        passed = [
            handle_of(job)
            for job in request.jobs
            if job.target == target and job.attempts and job.outcome and job.outcome.conclusion == "success"
        ]
        while True:
            try:
                await parts.record.commit()  # so that no job needs the source again after a crash
                async with self._trimming[target]:
                    return await parts.targets[target].backend.trim(request.id, passed)
            except Exception as error:
                if backoff.failures + 1 == TRIM_TRIES:
                    parts.log(request).warning("trim.abandoned", target=target, error=str(error))
                    return None
            await backoff.wait()
