"""The checks of refused requests, which turn neutral once the same run file has passed on the same commit.

Their names hold "(refused)", so none of them is the check that branch protection requires.
"""

from runferry.daemon.core.context import DaemonContext
from runferry.github import checks
from runferry.github.transport import RejectedError
from runferry.model.data.origin import MANUAL, Origin
from runferry.model.data.state import Request
from runferry.model.rules.progress import has_succeeded
from runferry.store.record import Record

KEY = "refusal-checks"
REMEMBERED = 200


def remember_refusal(record: Record, origin: Origin, file: str | None, deployment: int, check: int) -> None:
    entry = {"place": _place(origin, file), "deployment": deployment, "check": check}
    others = [each for each in record.get_value(KEY) or [] if each != entry]
    record.set_value(KEY, [*others, entry][-REMEMBERED:])


async def clear_refusals(context: DaemonContext, request: Request) -> None:
    """Only a whole request that succeeded clears a refusal, and only one that was posted before it."""
    submission, deployment = request.intent.submission, request.intent.deployment
    if not deployment or submission.only or not has_succeeded(request):
        return
    place = _place(request.origin, submission.file)
    for entry in context.record.get_value(KEY) or []:
        if entry["place"] == place and entry["deployment"] < deployment.id:
            try:
                await checks.make_neutral(context.api, request.origin.repository, entry["check"])
            except RejectedError as error:
                context.log(request).warning("check.rejected", name="(refused)", error=str(error))
            context.record.set_value(KEY, [each for each in context.record.get_value(KEY) if each != entry])


def _place(origin: Origin, file: str | None) -> list[object]:
    """A person's request says nothing about a workflow's, nor the other way round."""
    return [origin.repository.id, origin.head_sha, file, origin.event == MANUAL]
