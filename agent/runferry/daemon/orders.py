"""Carries out what the operator's `cancel` and `drain` left in the state folder."""

import asyncio

import structlog

from runferry.daemon.followup import cancel_steps
from runferry.daemon.parts import Parts
from runferry.daemon.transitions import stop_job, stop_request
from runferry.model.outcome import Outcome
from runferry.store.control import DRAIN, Control, cancel_order

log = structlog.get_logger()

CANCELLED = "Cancelled by the operator"
DRAINING = "The operator is draining the daemon"


async def obey(parts: Parts, control: Control) -> None:
    orders = await asyncio.to_thread(control.orders)
    starts_draining = DRAIN in orders and DRAIN not in parts.holds
    _drain(parts, DRAIN in orders)
    if starts_draining:
        await parts.record.commit()  # so that `drain --wait` counts what was admitted a moment ago
    if cancels := orders - {DRAIN}:
        _cancel(parts, cancels)
        await parts.record.commit()  # before an order goes, so that a crash cannot lose it
        await asyncio.to_thread(control.take_back, *cancels)


def _drain(parts: Parts, wanted: bool) -> None:
    if wanted and DRAIN not in parts.holds:
        parts.holds[DRAIN] = DRAINING
        log.info("drain.started")
    elif not wanted and DRAIN in parts.holds:
        del parts.holds[DRAIN]
        log.info("drain.ended")


def _cancel(parts: Parts, orders: set[str]) -> None:
    for request in parts.record.requests.values():
        if cancel_order("request", request.id) in orders:
            stop_request(parts, request, CANCELLED)
            cancel_steps(parts, request, CANCELLED)
        for job in request.jobs:
            if cancel_order("job", job.id) in orders:
                stop_job(parts, job, Outcome(conclusion="cancelled", reason=CANCELLED))
