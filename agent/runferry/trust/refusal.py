"""A request that will not run. GitHub shows only 140 characters of the message, so it opens with the rule."""

from runferry.errors import InputError
from runferry.model.data.origin import Origin


class Refusal(InputError):
    """A refusal with what was known by then. `origin` is set once the request is authenticated."""

    def __init__(
        self, message: str, origin: Origin | None = None, file: str | None = None, leaves_check: bool = True
    ) -> None:
        super().__init__(message)
        self.origin = origin
        self.file = file
        self.leaves_check = leaves_check  # on the origin's commit, if it has an origin


def broken_rule(rule: str, problem: str, allowed: tuple[str, ...] | None = None) -> InputError:
    """`rule` is a key of the repository's policy."""
    listed = "" if allowed is None else f". Allowed: {', '.join(allowed) or 'none'}"
    return InputError(f"{rule}: {problem}{listed}")
