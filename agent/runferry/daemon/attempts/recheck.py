"""Applies the present policy to jobs that were admitted before the last reload or restart, and still wait."""

import asyncio

from runferry.daemon.core.context import DaemonContext
from runferry.daemon.core.transitions import finish_job
from runferry.errors import InputError, describe_bug
from runferry.model.data.outcome import Outcome
from runferry.model.data.state import Job, Request
from runferry.trust.planning import check_again


class Recheck:
    """The jobs that one target's submit loop has yet to judge by this config. Later jobs were admitted under it."""

    def __init__(self, context: DaemonContext) -> None:
        self._context = context
        self._unjudged = {job.id for job in context.record.jobs() if job.phase != "done"}

    async def end_forbidden(self, jobs: list[Job]) -> None:
        """When this returns, each of these jobs that is waiting is allowed. A retried job waits again."""
        context = self._context
        while due := [job for job in jobs if job.id in self._unjudged and job.phase == "waiting"]:
            pairs = [(context.record.request_of(job), job) for job in due]
            for job, reason in zip(due, await asyncio.to_thread(self._reasons, pairs), strict=True):
                self._unjudged.discard(job.id)
                if reason and job.phase == "waiting":
                    finish_job(context, job, Outcome(conclusion="cancelled", reason=reason))

    def _reasons(self, pairs: list[tuple[Request, Job]]) -> list[str | None]:
        return [self._why_forbidden(request, job) for request, job in pairs]

    def _why_forbidden(self, request: Request, job: Job) -> str | None:
        try:
            check_again(self._context.config, request.origin, job)
        except InputError as error:
            return f"The operator's policy has changed. {error}"
        except Exception as error:  # one odd job must not stop its target's loop
            self._context.log(job).exception("loop.failed", loop=f"submit:{job.target}")
            return describe_bug(error)
        return None
