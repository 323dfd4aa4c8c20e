"""Carries out what the operator's `cancel`, `drain` and `avoid` left in the state folder."""

import asyncio

import structlog

from runferry.daemon.core.context import DaemonContext, TargetState
from runferry.daemon.core.transitions import stop_job, stop_request
from runferry.daemon.followup import cancel_followups
from runferry.daemon.verdict import bad_nodes
from runferry.model.data.outcome import Outcome
from runferry.store.control import (
    CANCEL,
    DRAIN,
    DRAIN_TARGET,
    NODE,
    Control,
    NodeOrder,
    cancel_order,
    drain_order,
)

log = structlog.get_logger()

CANCELLED = "Cancelled by the operator"
DRAINING = "The operator is draining the daemon"
DRAINED_UNTIL = "drained-until"  # in the record: when the last drain ended, or DRAIN while one lasts


async def obey(context: DaemonContext, control: Control, orders: set[str]) -> None:
    is_any_drained = any(order.startswith(DRAIN_TARGET) for order in orders)
    reasons = await asyncio.to_thread(control.drained_targets) if is_any_drained else {}
    before = _drains(context)
    _drain(context, DRAIN in orders)
    for target in context.targets.values():
        _drain_target(target, reasons.get(target.name))
    if _drains(context) - before:
        await context.record.commit()  # so that `drain --wait` counts what began a moment ago
    if given := {order for order in orders if order.startswith((CANCEL, NODE))}:
        _cancel(context, given)
        for order in filter(None, map(NodeOrder.from_name, given)):
            bad_nodes.obey(context, order)
        await context.record.commit()  # before an order goes, so that a crash cannot lose it
        await asyncio.to_thread(control.take_back, *given)


def drained_until(context: DaemonContext) -> float:
    """The last moment at which the whole daemon was draining, or 0."""
    stored = context.record.get_value(DRAINED_UNTIL)
    return context.clock() if stored == DRAIN else stored or 0


def _drains(context: DaemonContext) -> set[str]:
    targets = {drain_order(name) for name, each in context.targets.items() if each.drained}
    return targets | context.admission_blockers.keys()


def _drain(context: DaemonContext, wanted: bool) -> None:
    if wanted and DRAIN not in context.admission_blockers:
        context.admission_blockers[DRAIN] = DRAINING
        log.info("drain.started")
    elif not wanted and DRAIN in context.admission_blockers:
        del context.admission_blockers[DRAIN]
        log.info("drain.ended")
    if wanted != (context.record.get_value(DRAINED_UNTIL) == DRAIN):
        context.record.set_value(DRAINED_UNTIL, DRAIN if wanted else context.clock())


def _drain_target(target: TargetState, reason: str | None) -> None:
    if reason is None:
        if target.drained:
            log.info("target.resumed", target=target.name)
        target.drained = None
        return
    if not target.drained:
        log.info("target.drained", target=target.name, reason=reason)
    target.drained = f"The operator has drained {target.name}" + (f": {reason}" if reason else "")


def _cancel(context: DaemonContext, orders: set[str]) -> None:
    for request in context.record.requests.values():
        if cancel_order("request", request.id) in orders:
            stop_request(context, request, CANCELLED)
            cancel_followups(context.record, request, CANCELLED)
        for job in request.jobs:
            if cancel_order("job", job.id) in orders:
                stop_job(context, job, Outcome(conclusion="cancelled", reason=CANCELLED))
