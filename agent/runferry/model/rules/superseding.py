"""When one request takes the place of another, and which of them the required check stands for.

Of the checks with one name on a commit, branch protection heeds the one created last. On the head of a pull request
that name belongs to the pull request's own runs, and of those to the newest of each workflow. They are its holders.
Any other request gets a label after the name. A commit without such a run keeps the plain name for all.
"""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from runferry.model.config.policy import workflow_file_name
from runferry.model.data.origin import MANUAL
from runferry.model.data.state import Request

MERGE_EVENTS = ("pull_request", "merge_group", "issue_comment")  # the last only with an approval


def superseded(arrived: Request, others: Iterable[Request]) -> Iterator[tuple[Request, str]]:
    """The requests to cancel, with the reason. `arrived` is among them if a newer one of its group overtook it."""
    for other in others:
        if not other.intent.deployment or other.origin.repository.id != arrived.origin.repository.id:
            continue
        if is_attempt_of_same(arrived, other):  # an earlier one, or `arrived` would have been refused
            yield other, f"Attempt {arrived.origin.run_attempt} of its workflow run took its place"
        elif (group := _group(arrived)) and group == _group(other):
            older, newer = sorted((arrived, other), key=_deployment_id)
            yield older, f"The newer request {newer.id} of its concurrency group took its place"


def holders_of_name(namesakes: Iterable[Request]) -> list[Request]:
    """Of the requests with one place, those whose results the name shows: one for each workflow and run file."""
    claims = [each for each in namesakes if _tests_a_merge(each) and not each.name_label]
    claims.sort(key=lambda each: (each.origin.run_id, each.origin.run_attempt))
    newest_run = {workflow_of(each): each.origin.run_id for each in claims}
    current = (each for each in claims if each.origin.run_id == newest_run[workflow_of(each)])
    return list({(workflow_of(each), _run_file(each)): each for each in current}.values())


def new_labels(namesakes: Sequence[Request]) -> Iterator[tuple[Request, str, str]]:
    """The requests that must give up the plain name, each with its label and the reason.

    One that has its verdict keeps the name, since the checks of the holders come after its own.
    """
    holding_runs = {each.origin.run_id for each in holders_of_name(namesakes)}
    for each in namesakes if holding_runs else ():
        if each.outcome or each.name_label or each.origin.run_id in holding_runs:
            continue
        name = each.intent.check_name
        if _tests_a_merge(each):
            yield each, "older run", f"The check '{name}' shows a newer run of this workflow."
        else:
            yield (
                each,
                each.origin.event,
                f"The check '{name}' shows the result of this commit's pull request.",
            )


def must_wait_for_namesake(request: Request, in_order: Iterable[Request]) -> bool:
    """Whether its summary can be written only after another request has created one with the same name.

    Checks are created in the order of admission. A check gives up the name only when another has it, since an
    older green one could show through otherwise.
    """
    if request.check.id is None:
        others: Iterable[Request] = takewhile(lambda other: other is not request, in_order)
    else:
        others = (other for other in in_order if not other.name_label) if request.name_label else ()
    unwritten = (other for other in others if other.intent.deployment and other.check.id is None)
    return place_of(request) in map(place_of, unwritten)


def place_of(request: Request) -> tuple[int, str, str]:
    """Requests with the same place are namesakes."""
    return request.origin.repository.id, request.origin.head_sha, request.intent.check_name


def workflow_of(request: Request) -> str:
    return workflow_file_name(request.origin.workflow_ref)


def is_attempt_of_same(one: Request, other: Request) -> bool:
    """Whether both are the same request of one workflow run, in the same attempt or in different ones."""
    same_run = one.origin.event != MANUAL and one.origin.run_id == other.origin.run_id
    same_file = not _tests_a_merge(one) or _run_file(one) == _run_file(other)
    return same_run and same_file and one.intent.check_name == other.intent.check_name


def _tests_a_merge(request: Request) -> bool:
    origin = request.origin
    is_plain_comment = origin.event == "issue_comment" and not origin.approval
    return origin.event in MERGE_EVENTS and not (is_plain_comment or request.intent.submission.only)


def _run_file(request: Request) -> str:
    """All files outside the checkout count as one, since a temporary file has a new name in each attempt."""
    path = posixpath.normpath(request.intent.submission.file)
    return "" if posixpath.isabs(path) else path


def _group(request: Request) -> tuple[str | None, str] | None:
    """The request's concurrency group, ignoring case as Actions does.

    An untrusted request's is within its own scope.
    """
    origin, group = request.origin, request.intent.settings.concurrency
    return (None if origin.trusted else origin.trust_scope, group.lower()) if group else None


def _deployment_id(request: Request) -> int:
    return request.intent.deployment.id if request.intent.deployment else 0
