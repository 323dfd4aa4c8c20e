"""How the runs of one run file on one branch stand, as of the newest that has ended. Pure."""

from runferry.followup.conditions import Order, day, order_of
from runferry.model.common.base import Value
from runferry.model.data.state import Request


class Streak(Value):
    """A workflow may submit one file under several names. The file fails while any of them does."""

    request: str = ""
    order: Order = (0, 0, 0)
    passed: dict[str, bool] = {}  # by check name, in the newest attempt of a workflow run
    passed_before: dict[str, bool] = {}  # in the one before it
    failures: int = 0  # runs in a row; 0 once it passes
    since: str = ""  # the day of the first of them
    since_url: str | None = None

    def outranks(self, request: Request) -> bool:
        return self.order[:2] > order_of(request)[:2]

    def after(self, request: Request, passed: bool, time_zone: str) -> "Streak":
        """The streak with this request's result. A pass ends it only once the file's other names have passed too."""
        name, order = request.intent.check_name, order_of(request)
        siblings, before = (
            (self.passed, self.passed_before) if order[:2] == self.order[:2] else ({}, self.passed)
        )
        latest = Streak(
            request=request.id, order=order, passed=siblings | {name: passed}, passed_before=before
        )
        if not passed:
            failures = self.failures + all(siblings.values())
            return latest.model_copy(update={"failures": failures, **self._failure(request, time_zone)})
        expected = before if name in before else {}  # names that change from run to run are not waited for
        if all((expected | latest.passed).values()):
            return latest
        return self.model_copy(update=latest.model_dump(exclude_unset=True))

    def _failure(self, request: Request, time_zone: str) -> dict[str, object]:
        return {
            "since": self.since or day(request.intent.admitted_at, time_zone),
            "since_url": self.since_url if self.since else run_url(request),
        }


def run_url(request: Request) -> str | None:
    return request.origin.run_url or request.check.url
