"""What may go wrong with a request: an error, a lost reply or a delay."""

from collections.abc import Callable
from dataclasses import dataclass

from runferry.sandbox.http.limits import SECONDARY, TRY_AGAIN
from runferry.sandbox.http.wire import ApiError, HttpRequest


@dataclass(frozen=True, slots=True)
class Fault:
    """What goes wrong with one request."""

    status: int | None = None  # answer with this error
    disconnect: bool = False  # or with none at all
    applied: bool = False  # whether the request takes effect first
    delay: float = 0
    retry_after: int | None = None

    def strike(self) -> None:
        if self.disconnect:
            raise ConnectionResetError("The sandbox dropped the connection")
        if self.status in (403, 429):
            headers = {} if self.retry_after is None else {"retry-after": str(self.retry_after)}
            raise ApiError(self.status, f"{SECONDARY}. {TRY_AGAIN}", headers)
        if self.status:
            raise ApiError(self.status, "Server Error" if self.status >= 500 else "Injected fault")


@dataclass
class Faults:
    """Decides which fault a request meets. A test replaces `choose`, or the whole object."""

    choose: Callable[[HttpRequest], Fault | None] = lambda request: None

    def next_for(self, request: HttpRequest) -> Fault | None:
        return self.choose(request)
