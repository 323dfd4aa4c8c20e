"""When one request takes the place of another."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from runferry.model.data.origin import MANUAL
from runferry.model.data.state import Request


def superseded(arrived: Request, others: Iterable[Request]) -> Iterator[tuple[Request, str]]:
    """The requests to cancel, with the reason. `arrived` is among them if a newer one of its group overtook it."""
    for other in others:
        if not other.intent.deployment or other.origin.repository.id != arrived.origin.repository.id:
            continue
        if _is_another_attempt(arrived, other):  # an earlier one, or `arrived` would have been refused
            yield other, f"Attempt {arrived.origin.run_attempt} of its workflow run took its place"
        elif (group := _group(arrived)) and group == _group(other):
            older, newer = sorted((arrived, other), key=_deployment_id)
            yield older, f"The newer request {newer.id} of its concurrency group took its place"


def must_wait_for_older_check(request: Request, in_order: Iterable[Request]) -> bool:
    """Whether an older request has yet to create a check of the same name. GitHub heeds the one created last."""
    earlier = takewhile(lambda other: other is not request, in_order)
    unwritten = (other for other in earlier if other.intent.deployment and other.check.id is None)
    return _place(request) in map(_place, unwritten)


def _place(request: Request) -> tuple[int, str, str]:
    return request.origin.repository.id, request.origin.head_sha, request.intent.check_name


def _is_another_attempt(one: Request, other: Request) -> bool:
    same_run = one.origin.event != MANUAL and one.origin.run_id == other.origin.run_id
    return same_run and one.intent.check_name == other.intent.check_name


def _group(request: Request) -> tuple[str | None, str] | None:
    """The request's concurrency group, ignoring case as Actions does.

    An untrusted request's is within its own scope.
    """
    origin, group = request.origin, request.intent.settings.concurrency
    return (None if origin.trusted else origin.trust_scope, group.lower()) if group else None


def _deployment_id(request: Request) -> int:
    return request.intent.deployment.id if request.intent.deployment else 0
