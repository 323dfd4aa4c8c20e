"""An outage is two log lines, one when it starts and one when it ends, however many calls fail meanwhile."""

import structlog

from runferry.model.common.base import Clock

log = structlog.get_logger()


class Outage:
    """Tracks one service. It is down while any of its users' last calls failed."""

    def __init__(self, service: str, clock: Clock, **fields: str) -> None:
        self.service, self.name = service, " ".join(fields.values())
        self._fields = {"service": service, **fields}
        self._clock = clock
        self._errors: dict[str, str] = {}
        self.since: float | None = None

    @property
    def error(self) -> str | None:
        return next(iter(self._errors.values()), None)

    def failed(self, error: object, user: str = "") -> None:
        self._errors[user] = str(error)
        if self.since is None:
            self.since = self._clock()
            log.warning("outage.started", error=str(error), **self._fields)

    def worked(self, user: str = "") -> None:
        self._errors.pop(user, None)
        if self.since is not None and not self._errors:
            log.info("outage.ended", seconds=round(self._clock() - self.since), **self._fields)
            self.since = None
