"""Keeps a second daemon of the same App and queue off a target, where each would sweep the other's jobs.

Without its lease a target gets no submit and no sweep, which is an outage of that target alone. Only a daemon
that finds every target taken when it starts is surely a second one, and it ends.

No lease is taken on a target whose jobs can reach the daemon's keys, unless the operator has agreed to that.
"""

import asyncio
import math
import socket
from contextlib import suppress
from functools import partial

from runferry.backoff import Backoff, retry
from runferry.daemon.core.context import DaemonContext, TargetState
from runferry.daemon.core.loops import report_failure, report_success
from runferry.errors import InputError, RunferryError, UnavailableError
from runferry.event_loop import loop_time
from runferry.model.config.sections import Config
from runferry.targets.interface import LeaseHeldError
from runferry.trust.exposure import probe_access, require_consent

LEASE_SECONDS = 180
RENEW_SECONDS = 60
FIRST_ANSWER_SECONDS = 10  # the start waits for the leases, so that a second daemon takes no request
GIVE_UP_SECONDS = 1.5  # a stop waits no longer for a target; the lease then runs out by itself


class Leases:
    """Takes and renews the lease of every target."""

    def __init__(self, context: DaemonContext) -> None:
        self._context = context
        self._tried = {name: asyncio.Event() for name in context.targets}
        has_live_jobs = any(each.is_on_cluster for job in context.record.jobs() for each in job.all_attempts)
        self._is_first_daemon = context.status.reloading or has_live_jobs  # as far as is known yet
        self._has_started = False

    async def start(self, tasks: asyncio.TaskGroup) -> None:
        """Returns once each target has answered or had its time. Raises RunferryError if the daemon must end."""
        for target in self._context.targets.values():
            tasks.create_task(self._keep(target))
        with suppress(TimeoutError):
            async with asyncio.timeout(FIRST_ANSWER_SECONDS):
                for tried in self._tried.values():
                    await tried.wait()
        self._has_started = True
        for target in self._context.targets.values():
            if target.access:
                require_consent(self._context.config, target.name, target.access)
        self._end_if_second()

    async def _keep(self, target: TargetState) -> None:
        while True:
            await retry(partial(self._take, target), partial(self._note_failure, target), errors=Exception)
            await asyncio.sleep(RENEW_SECONDS)

    async def _take(self, target: TargetState) -> None:
        context = self._context
        if not target.leased:
            target.access = await probe_access(
                context.config, context.config_file, target.name, target.backend
            )
            require_consent(context.config, target.name, target.access)
        asked_at = loop_time()
        if context.status.predecessor and not target.leased:
            with suppress(LeaseHeldError):  # then the lease is no longer the predecessor's
                await target.backend.hold_lease(context.status.predecessor, 0)
        await target.backend.hold_lease(holder(context.config), LEASE_SECONDS)
        target.leased_until, target.other_holder = asked_at + LEASE_SECONDS, None
        self._is_first_daemon = True
        report_success(context, f"lease:{target.name}", target.outage)
        self._tried[target.name].set()

    def _note_failure(self, target: TargetState, error: Exception, _: Backoff) -> None:
        name = f"lease:{target.name}"
        if isinstance(error, LeaseHeldError):
            target.leased_until, target.other_holder = -math.inf, str(error)
            target.outage.failed(_held(target), name)
        elif isinstance(error, InputError):  # an outage that has begun already would not log it
            report_failure(self._context, name, UnavailableError(str(error)))
            target.outage.failed(error, name)
        else:
            report_failure(self._context, name, error, target.outage)
            target.outage.failed(error, name)  # also for a bug
        self._tried[target.name].set()
        if self._has_started:
            self._end_if_second()

    def _end_if_second(self) -> None:
        for target in self._context.targets.values():
            if target.other_holder and not self._is_first_daemon:
                raise RunferryError(_held(target))


def _held(target: TargetState) -> str:
    return f"Another daemon of this App and queue holds {target.name}: {target.other_holder}"


async def give_up(context: DaemonContext, target: TargetState) -> None:
    with suppress(UnavailableError, OSError, LeaseHeldError):
        async with asyncio.timeout(GIVE_UP_SECONDS):
            if target.leased and not context.status.reloading:
                await target.backend.hold_lease(holder(context.config), 0)


def holder(config: Config) -> str:
    """The daemon's name in a lease, which is the same after a restart. The state folder's lock keeps it unique."""
    return f"{socket.gethostname()}:{config.state_dir}"
