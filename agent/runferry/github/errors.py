"""GitHub's errors, sorted by what the caller should do. Any other UnavailableError means: outcome unknown."""

from runferry.errors import UnavailableError


class RejectedError(UnavailableError):
    """GitHub answered 4xx and did nothing. The same call will probably fail again."""

    kind = "rejection"

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"GitHub answered {status}: {message}")
        self.status = status


class LimitedError(UnavailableError):
    """A rate limit, GitHub's or the budget's. Nothing was done; try again later."""

    kind = "limit"
