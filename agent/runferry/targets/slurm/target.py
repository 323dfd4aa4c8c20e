"""A Slurm cluster as a target.

A job is known by its name, which is its attempt's mark. It runs at most once because its script must
claim the attempt's folder first, and a submit is given up only after that claim has been revoked.
"""

import asyncio
import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from runferry.errors import UnavailableError
from runferry.model.config import SlurmConfig
from runferry.targets.hosts import open_host
from runferry.targets.interface import (
    Accepted,
    Deferred,
    Diagnosis,
    Failed,
    Handle,
    Launch,
    Leftover,
    Memo,
    Observation,
    Refused,
    Site,
    Untraceable,
)
from runferry.targets.slurm.allocation import array_size, components_of
from runferry.targets.slurm.commands import TIMED_OUT, Commands, Reply
from runferry.targets.slurm.demand import demand_of
from runferry.targets.slurm.diagnose import diagnose
from runferry.targets.slurm.observer import Observer
from runferry.targets.slurm.options import cluster_in
from runferry.targets.slurm.output import Row, read_job_id
from runferry.targets.slurm.script import Batch, make_batch
from runferry.targets.slurm.verdict import live_rows
from runferry.targets.workspace.layout import REVOKED
from runferry.targets.workspace.target import WorkspaceTarget, build_each

Answer = Accepted | Refused | Deferred

TWO_LANES_FROM = 8  # one half is staged while the other waits for the controller
CLAIM_TRUST_SECONDS = 24 * 3600  # after that a site may have purged the folder, and the claim with it

_LATER = re.compile(
    r"Submit\w*Limit|MaxSubmit|temporarily|Unable to contact|connect failure|inactive or drain|standby mode"
    r"|munge|authentication|I/O error",
    re.IGNORECASE,
)
_MAYBE_QUEUED = re.compile(
    r"timed out|Zero Bytes|Connection reset|Communication \w+ failure|Unexpected m|Insane", re.IGNORECASE
)


class SlurmTarget(WorkspaceTarget):
    def __init__(self, config: SlurmConfig, site: Site) -> None:
        super().__init__(open_host(config), config.workspace, site)
        self._config = config
        self._commands = Commands(self.folder.host, cluster_in(config.defaults))
        self._observer = Observer(self._commands, self.folder, site.clock)

    async def submit(self, launches: Sequence[Launch]) -> Mapping[str, Answer]:
        batches, refused = build_each(launches, partial(make_batch, self._config, self.layout))
        answers: dict[str, Answer] = {**refused}
        lanes = [batches[0::2], batches[1::2]] if len(batches) >= TWO_LANES_FROM else [batches]
        results = await asyncio.gather(
            *(self._submit(lane) for lane in lanes if lane), return_exceptions=True
        )
        for result in results:
            if isinstance(result, BaseException):
                raise result
            answers |= result
        return answers

    async def _submit(self, batches: Sequence[Batch]) -> dict[str, Answer]:
        launches = [batch.bundle.launch for batch in batches]
        try:
            await self.folder.stage([batch.bundle for batch in batches], self.site.clock())
        except UnavailableError as error:
            return {launch.mark: Deferred(str(error)) for launch in launches}
        replies = await self._commands.sbatch(batches)
        answers: dict[str, Answer] = {}
        failed: dict[str, Answer] = {
            x.mark: Deferred("Slurm is slow to answer") for x in launches[len(replies) :]
        }
        for launch, reply in zip(launches, replies, strict=False):
            if reply.code == 0 and (job_id := read_job_id(reply.text)):
                answers[launch.mark] = self._accepted(launch, job_id)
            elif failure := _failure(reply):
                failed[launch.mark] = failure
        if failed:  # whatever sbatch said, only a revoked claim proves that the job will not run
            claims = await self.folder.claims(failed, revoke=failed)
            await self.folder.forget_secrets(mark for mark in failed if claims.get(mark) == REVOKED)
            answers |= {mark: answer for mark, answer in failed.items() if claims.get(mark) == REVOKED}
        return answers

    def _accepted(self, job: Launch | Handle, job_id: str) -> Accepted:
        components = components_of(self._config.defaults, job.spec)
        tasks = array_size(components[0], job.spec.where)
        memo: Memo = {
            "parts": tasks or len(components),
            "array": bool(tasks),
            "minutes": demand_of(job.spec, components).minutes,
        }
        return Accepted(job_id, self.layout.attempt(job.mark), memo)

    async def find(self, handles: Sequence[Handle]) -> Mapping[str, Accepted | Deferred | Untraceable]:
        listed = {row.mark: row.job for row in (await self._commands.squeue()).rows}
        marks = [handle.mark for handle in handles]
        claims = await self.folder.claims(marks, revoke=[mark for mark in marks if mark not in listed])
        found: dict[str, Accepted | Deferred | Untraceable] = {}
        for handle in handles:
            claim = claims.get(handle.mark) or listed.get(handle.mark)
            if claim and claim.isdigit():
                found[handle.mark] = self._accepted(handle, claim)
            elif claim and self.site.clock() - handle.attempt.submitted_at > CLAIM_TRUST_SECONDS:
                found[handle.mark] = Untraceable("It was submitted long ago, and no trace of it is left")
            elif claim == REVOKED:
                found[handle.mark] = Deferred("The submit did not reach Slurm")
        await self.folder.forget_secrets(mark for mark, claim in claims.items() if claim == REVOKED)
        return found

    async def observe(self, handles: Sequence[Handle]) -> Mapping[str, Observation]:
        return await self._observer.observe(handles) if handles else {}

    async def cancel(self, handles: Sequence[Handle]) -> Mapping[str, Failed]:
        await self._cancel({handle.mark for handle in handles})
        return {}

    async def _cancel(self, marks: Collection[str]) -> None:
        """The ids come from the queue as it is now. `scancel --name` would load the queue once for each job."""
        rows = await self._live_rows() if marks else []
        ids = {row.job for row in rows if row.mark in marks}
        if ids:
            await self._commands.scancel(sorted(ids))
        if any(row.mark in marks and row.state == "PENDING" for row in rows):
            self.site.wake()  # a job that never started leaves no marker

    async def _live_rows(self) -> list[Row]:
        rows = live_rows((await self._commands.squeue()).rows)
        return [row for row in rows if row.mark.startswith(self.layout.mark_prefix)]

    async def leftovers(self) -> Sequence[Leftover]:
        jobs = {Leftover("job", f"Slurm job {row.job}", row.mark): None for row in await self._live_rows()}
        return [*jobs, *await self.folder.leftovers()]

    async def remove(self, leftovers: Sequence[Leftover]) -> Mapping[str, Failed]:
        marks = {leftover.mark for leftover in leftovers if leftover.kind == "job" and leftover.mark}
        await self._cancel(marks)
        await self.folder.forget_secrets(marks)
        await self.folder.remove(leftovers)
        return {}

    async def diagnose(self) -> Sequence[Diagnosis]:
        return await diagnose(self._config, self._commands, self.folder)


def _failure(reply: Reply) -> Refused | Deferred | None:
    """None where the job may be in the queue, for `find` to adopt."""
    lines = [re.sub(r"^sbatch: (error: )?", "", line).strip() for line in reply.text.splitlines()]
    message = "; ".join(dict.fromkeys(filter(None, lines)))[-1000:]
    if _LATER.search(message):
        return Deferred(f"Slurm does not take the job for now: {message}")
    was_killed = reply.code == TIMED_OUT or 128 < reply.code < 255
    if reply.code == 0 or was_killed or _MAYBE_QUEUED.search(message):
        return None
    return Refused(f"sbatch refused the job: {message or f'exit code {reply.code}'}")
