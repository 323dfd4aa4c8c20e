"""Settles which requests have the required check's name, and makes it green only if all of those passed.

Where several workflows or run files hold one name, each waits for the others in a followup. So the name is right
whichever check GitHub heeds. The rules are in model/rules/superseding.py.
"""

from collections.abc import Iterable, Sequence
from functools import partial

from runferry.followup.conditions import due_followups
from runferry.followup.context import Context, Ending
from runferry.model.data.state import Followup, Request
from runferry.model.rules.superseding import MERGE_EVENTS, holders_of_name, new_labels, place_of, workflow_of
from runferry.store import queries
from runferry.store.record import Record

SHARED_NAME = "shared-name"
ADVICE = "Give one of them another `name` or name-suffix"


async def find_namesakes(record: Record, request: Request) -> list[Request]:
    """The requests with the same check name on the same commit: all open ones, and the closed ones that matter."""
    stored = await record.query(partial(queries.namesakes, request, MERGE_EVENTS))
    open_ones = (each for each in record.requests.values() if place_of(each) == place_of(request))
    return list({each.id: each for each in (*stored, *open_ones)}.values())


def settle_name(record: Record, namesakes: Sequence[Request]) -> None:
    """Call it when a request has been admitted, with that one among them."""
    for request, label, reason in list(new_labels(namesakes)):
        request.name_label = label
        request.notes.append(reason)
        record.changed(request)
    holders = holders_of_name(namesakes)
    for request in holders:
        if len(holders) > 1 and not request.outcome:
            others = _described(each for each in holders if each is not request)
            request.followups[SHARED_NAME] = Followup(summary=f"{others} has this check's name too. {ADVICE}")
            record.changed(request)


async def await_other_holders(context: Context, request: Request, followup: Followup) -> Ending:
    await context.until(partial(_has_own_result, request))
    followup.memo["passed"] = _has_passed(request)  # for the others, since a failure here changes its outcome
    context.record.changed(request)
    while followup.memo["passed"]:
        holders = holders_of_name(await find_namesakes(context.record, request))
        others = [each for each in holders if each is not request]
        if request.name_label or not others:
            return Ending("skipped", "It shares its name no more")
        if failed := [each for each in others if _has_own_result(each) and not _has_passed(each)]:
            return Ending(
                "failed", f"{_described(failed)} has this check's name too, and did not pass. {ADVICE}"
            )
        running = [each for each in others if not _has_own_result(each)]
        if not running:
            return Ending("done", f"{_described(others)} has this check's name too, and passed. {ADVICE}")
        await context.until(partial(_has_news, request, running))
    return Ending("skipped", followup.summary)


def _has_news(request: Request, running: Iterable[Request]) -> bool:
    return bool(request.name_label) or any(each.name_label or _has_own_result(each) for each in running)


def _has_own_result(request: Request) -> bool:
    """Whether it has an outcome that only the other holders can still change. A failed `publish` could."""
    if request.closed_at is not None:
        return True
    publish = request.followups.get("publish")
    is_publishing = "publish" in due_followups(request) or (publish and publish.status == "pending")
    return request.outcome is not None and not is_publishing


def _has_passed(request: Request) -> bool:
    shared = request.followups.get(SHARED_NAME)
    is_green = request.outcome is not None and request.outcome.conclusion == "success"
    return is_green or bool(shared and shared.memo.get("passed"))


def _described(requests: Iterable[Request]) -> str:
    return " and ".join(f"{each.intent.submission.file} in {workflow_of(each)}" for each in requests)
