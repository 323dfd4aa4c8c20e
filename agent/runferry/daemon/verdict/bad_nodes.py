"""Keeps each target's `NodeHistory` in the record, from failed attempts and the operator's orders."""

from collections.abc import Iterable

import structlog

from runferry.daemon.core.context import DaemonContext
from runferry.errors import UnavailableError
from runferry.model.data.outcome import Outcome
from runferry.model.data.state import Job, Request
from runferry.model.rules import allocations
from runferry.model.rules.bad_nodes import Avoided, NodeHistory, history_key, nodes_to_avoid
from runferry.store.control import NodeOrder
from runferry.store.record import Record

log = structlog.get_logger()


def history_of(record: Record, target: str) -> NodeHistory:
    return NodeHistory.model_validate(record.get_value(history_key(target)) or {})


def avoided_on(context: DaemonContext, target: str) -> dict[str, Avoided]:
    return history_of(context.record, target).avoided_at(context.clock())


def to_avoid(request: Request, job: Job, target: str, avoided: Iterable[str]) -> list[tuple[str, ...]]:
    if job.spec.is_allocation:  # each time that it is requested, it is a new job
        earlier = (each for job in allocations.requested(request, job.spec.key) for each in job.attempts)
        failed = [each for each in earlier if each.unhealthy or (each.outcome and each.outcome.cause)]
        return nodes_to_avoid(avoided, failed)
    if job.spec.allocation:  # a step can use only its allocation's nodes, which were chosen with that list
        avoided = ()
    return nodes_to_avoid(avoided, [attempt for attempt in job.attempts if attempt.target == target])


async def avoid_unhealthy(context: DaemonContext, job: Job) -> None:
    """Keep all jobs off the nodes that failed the latest attempt's health check. It is safe to do twice."""
    attempt, target = job.attempts[-1], context.targets[job.target]
    if not attempt.unhealthy or job.stop == allocations.GIVEN_BACK:  # its steps have reported those nodes
        return
    for allocation in context.record.request_of(job).allocations:
        if attempt.within and allocation.attempts and allocation.attempts[-1].mark == attempt.within.mark:
            allocation.attempts[-1].unhealthy |= attempt.unhealthy
            context.record.changed(allocation)
    try:
        node_count = await target.backend.count_nodes()
    except UnavailableError:
        node_count = 1  # the job's retry does not wait for this
    history, now = history_of(context.record, target.name), context.clock()
    for node, evidence in attempt.unhealthy.items():
        avoided = Avoided(evidence=evidence, since=now, until=now + target.config.avoid_minutes * 60)
        is_avoided = history.avoid_if_room(node, avoided, node_count)
        context.log(job).warning("node.unhealthy", node=node, evidence=evidence, avoided=is_avoided)
    _store(context.record, target.name, history)


def count_failure(context: DaemonContext, job: Job, outcome: Outcome) -> None:
    """Call it with no await before the job's next phase, so that a crash cannot count the attempt twice."""
    attempt = job.attempts[-1]
    if outcome.conclusion in ("failure", "timed_out") and (nodes := attempt.unhealthy or attempt.nodes):
        history = history_of(context.record, job.target)
        history.add_failure(nodes, context.clock())
        _store(context.record, job.target, history)


def obey(context: DaemonContext, order: NodeOrder) -> None:
    history = history_of(context.record, order.target)
    if order.verb == "avoid":
        history.avoided[order.node] = Avoided(evidence="Named by the operator", since=context.clock())
        log.info("node.avoided", target=order.target, node=order.node)
    else:
        history.avoided.pop(order.node, None)
        history.failures = [(at, node) for at, node in history.failures if node != order.node]
        log.info("node.cleared", target=order.target, node=order.node)
    _store(context.record, order.target, history)


def _store(record: Record, target: str, history: NodeHistory) -> None:
    record.set_value(history_key(target), history.model_dump(mode="json"))
