"""Carries out what the operator's `cancel`, `drain` and `avoid` left in the state folder."""

import asyncio

import structlog

from runferry.daemon.core.context import Parts, TargetState
from runferry.daemon.core.transitions import stop_job, stop_request
from runferry.daemon.followup import cancel_steps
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


async def obey(parts: Parts, control: Control, orders: set[str]) -> None:
    is_any_drained = any(order.startswith(DRAIN_TARGET) for order in orders)
    reasons = await asyncio.to_thread(control.drained_targets) if is_any_drained else {}
    before = _drains(parts)
    _drain(parts, DRAIN in orders)
    for target in parts.targets.values():
        _drain_target(target, reasons.get(target.name))
    if _drains(parts) - before:
        await parts.record.commit()  # so that `drain --wait` counts what began a moment ago
    if given := {order for order in orders if order.startswith((CANCEL, NODE))}:
        _cancel(parts, given)
        for order in filter(None, map(NodeOrder.from_name, given)):
            bad_nodes.obey(parts, order)
        await parts.record.commit()  # before an order goes, so that a crash cannot lose it
        await asyncio.to_thread(control.take_back, *given)


def drained_until(parts: Parts) -> float:
    """The last moment at which the whole daemon was draining, or 0."""
    stored = parts.record.get_value(DRAINED_UNTIL)
    return parts.clock() if stored == DRAIN else stored or 0


def _drains(parts: Parts) -> set[str]:
    return {drain_order(name) for name, each in parts.targets.items() if each.drained} | parts.holds.keys()


def _drain(parts: Parts, wanted: bool) -> None:
    if wanted and DRAIN not in parts.holds:
        parts.holds[DRAIN] = DRAINING
        log.info("drain.started")
    elif not wanted and DRAIN in parts.holds:
        del parts.holds[DRAIN]
        log.info("drain.ended")
    if wanted != (parts.record.get_value(DRAINED_UNTIL) == DRAIN):
        parts.record.set_value(DRAINED_UNTIL, DRAIN if wanted else parts.clock())


def _drain_target(target: TargetState, reason: str | None) -> None:
    if reason is None:
        if target.drained:
            log.info("target.resumed", target=target.name)
        target.drained = None
        return
    if not target.drained:
        log.info("target.drained", target=target.name, reason=reason)
    target.drained = f"The operator has drained {target.name}" + (f": {reason}" if reason else "")


def _cancel(parts: Parts, orders: set[str]) -> None:
    for request in parts.record.requests.values():
        if cancel_order("request", request.id) in orders:
            stop_request(parts, request, CANCELLED)
            cancel_steps(parts, request, CANCELLED)
        for job in request.jobs:
            if cancel_order("job", job.id) in orders:
                stop_job(parts, job, Outcome(conclusion="cancelled", reason=CANCELLED))
