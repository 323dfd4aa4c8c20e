"""Calls a target about many attempts at once, without letting one attempt's failure delay the others.

Attempts whose last call went well share one call, which the loop waits for. An attempt whose call failed
waits out a back-off of its own, and is then asked about in a background task, where it may hang without
harm.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import structlog

from runferry.backoff import Backoff
from runferry.daemon.core.context import DaemonContext, TargetState
from runferry.daemon.core.loops import Pass, repeat, report_failure, report_success
from runferry.errors import UnavailableError, describe_error
from runferry.event_loop import loop_time, paced
from runferry.model.data.state import Job
from runferry.targets.interface import Failed, Handle

T = TypeVar("T")

Asked = tuple[Job, Handle]


@dataclass
class Calls(Generic[T]):
    """One loop's use of one method of a target. The method must be safe to call twice."""

    context: DaemonContext
    target: TargetState
    tasks: asyncio.TaskGroup
    name: str  # of the loop, for the log
    call: Callable[[Sequence[Handle]], Awaitable[Mapping[str, T | Failed]]]
    take: Callable[[Sequence[tuple[Job, Handle, T]]], Awaitable[None]]  # stores the results
    give_up: Callable[[Job, Handle, str], None] | None = None  # is told why, after `patience_seconds`
    patience_seconds: float = 1800
    _failing: dict[str, Backoff] = field(default_factory=dict)  # by mark
    _retrying: asyncio.Task[None] | None = None

    @property
    def _loop(self) -> str:
        return f"{self.name}:{self.target.name}"

    async def repeat(self, run_once: Pass, wake: asyncio.Event, spacing: float = 0) -> None:
        """Run the loop that makes these calls."""
        await repeat(self.context, self._loop, run_once, wake, self.target.outage, spacing)

    async def ask(self, attempts: Sequence[Asked]) -> None:
        """Pass every attempt that still needs the call, since the back-offs of all others are dropped."""
        failing = [each for each in attempts if each[1].mark in self._failing]
        self._failing = {handle.mark: self._failing[handle.mark] for _, handle in failing}
        healthy = [each for each in attempts if each[1].mark not in self._failing]
        due = [each for each in failing if self._failing[each[1].mark].is_due]
        if due and (self._retrying is None or self._retrying.done()):
            self._retrying = self.tasks.create_task(self._retry(due))
        if healthy:
            await self._ask(healthy)

    def soonest(self, seconds: float | None) -> float | None:
        """When the loop should run next: after `seconds`, or sooner if a back-off ends."""
        if not self._failing:
            return seconds
        retry = max(0.5, min(backoff.not_before for backoff in self._failing.values()) - loop_time())
        return retry if seconds is None else min(seconds, retry)

    async def _retry(self, attempts: Sequence[Asked]) -> None:
        try:
            await self._ask(attempts)
        except Exception as error:  # no fault of these attempts, so the loop's next pass meets it too
            report_failure(self.context, self._loop, error, self.target.outage)
            await asyncio.sleep(self.target.config.poll_seconds)
        else:
            report_success(self.context, self._loop, self.target.outage)

    async def _ask(self, attempts: Sequence[Asked]) -> None:
        answers = await self._answers(attempts)
        results: list[tuple[Job, Handle, T]] = []
        async for job, handle in paced(attempts):
            if handle.attempt.stage == "released":  # its job was abandoned during the call
                continue
            answer = answers.get(handle.mark)
            if isinstance(answer, Failed):
                await self._note_failure(job, handle, answer.reason)
            elif answer is not None:
                results.append((job, handle, answer))
        await self.take(results)
        if self._failing:  # only now, or the next pass would ask again while these results are being stored
            for _, handle in attempts:
                if not isinstance(answers.get(handle.mark), Failed):
                    self._failing.pop(handle.mark, None)
        await self.context.record.commit()

    async def _answers(self, attempts: Sequence[Asked]) -> Mapping[str, T | Failed]:
        """A call that meets a bug is repeated in halves, until the attempt that causes it is alone."""
        try:
            return await self.call([handle for _, handle in attempts])
        except (UnavailableError, OSError):
            raise
        except Exception as error:
            if len(attempts) > 1:
                half = len(attempts) // 2
                return {**await self._answers(attempts[:half]), **await self._answers(attempts[half:])}
            [(job, handle)] = attempts
            # The traceback is logged only the first time.
            log = structlog.ReturnLogger() if handle.mark in self._failing else self.context.log(job)
            return {handle.mark: Failed(describe_error(error, self._loop, log))}

    async def _note_failure(self, job: Job, handle: Handle, reason: str) -> None:
        context = self.context
        if job.request_id not in context.record.requests:
            return
        reason = (await context.maskers.of(job)).mask_text(reason)
        backoff = self._failing.setdefault(handle.mark, Backoff())
        backoff.failed()
        if backoff.failures == 1:
            context.log(job).warning("job.delayed", call=self.name, reason=reason)
            context.record.changed(job, f"Trying again ({self.name}): {reason}")
        if self.give_up and backoff.failing_seconds >= self.patience_seconds:
            self.give_up(job, handle, reason)


def confirming(
    call: Callable[[Sequence[Handle]], Awaitable[Mapping[str, Failed]]],
) -> Callable[[Sequence[Handle]], Awaitable[Mapping[str, bool | Failed]]]:
    """For a method that returns only its failures: give True for every other attempt."""

    async def confirmed(handles: Sequence[Handle]) -> Mapping[str, bool | Failed]:
        failures = await call(handles)
        return {handle.mark: failures.get(handle.mark, True) for handle in handles}

    return confirmed
