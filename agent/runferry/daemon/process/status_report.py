"""Keeps the report that `status` reads: outages, holds and budgets, which the record lacks."""

import asyncio
import math

from runferry.daemon.coordination import leases
from runferry.daemon.core.context import DaemonContext
from runferry.event_loop import loop_time
from runferry.store.control import HEARTBEAT_SECONDS, Control, Health, QuotaLeft, Trouble


def troubles(context: DaemonContext) -> tuple[Trouble, ...]:
    targets = (target.outage for target in context.targets.values())
    services = (context.api.outage, context.api.issuer_outage, context.record.outage)
    return tuple(
        Trouble(service=each.service, name=each.name, since=each.since, error=(each.error or "")[:1000])
        for each in (*services, *targets, *context.status.outages.values())
        if each.since is not None
    )


def quotas_left(context: DaemonContext) -> tuple[QuotaLeft, ...]:
    return tuple(
        QuotaLeft(
            installation=installation,
            resource=resource,
            limit=quota.limit,
            remaining=quota.remaining if quota.reset > context.clock() else quota.limit,
            resets_at=quota.reset,
        )
        for installation, budget in context.api.budgets.items()
        for resource, quota in budget.quotas.items()
    )


class HealthReporter:
    """Writes the health report into the state folder."""

    def __init__(self, context: DaemonContext, control: Control, started_at: float) -> None:
        self._context = context
        self._control = control
        self._health = Health.of_this_process(started_at, leases.holder(context.config))
        self._news: dict[str, object] = {}
        self._due = -math.inf  # event loop time

    async def report(self) -> None:
        """Write the report if it has news, or a heartbeat is due. Quotas change all the time, so they are no news."""
        context, now = self._context, loop_time()
        news: dict[str, object] = {
            "holds": dict(context.admission_blockers),
            "outages": troubles(context),
            "missing_repositories": tuple(sorted(context.status.missing)),
            "stuck_loops": tuple(context.status.stuck_loops),
            "drained_targets": tuple(name for name, target in context.targets.items() if target.drained),
            "rejected_reload": context.status.rejected_reload,
        }
        has_first_budget = not self._health.budgets and quotas_left(context)
        if news != self._news or now >= self._due or has_first_budget:
            await self._write(news | {"budgets": quotas_left(context)})
            self._news, self._due = news, now + HEARTBEAT_SECONDS

    async def report_stop(self) -> None:
        await self._write({"stopped": True})

    async def _write(self, changes: dict[str, object]) -> None:
        self._health = self._health.model_copy(update=changes | {"written_at": self._context.clock()})
        await asyncio.to_thread(self._control.write_health, self._health)
