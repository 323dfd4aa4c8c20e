"""Collects the errors in a user's input, so that one run can report them all."""

from types import TracebackType

from runferry.errors import InputError

MAX_PROBLEMS = 30


class FatalInputError(InputError):
    """An error after which it is useless or too costly to read on."""


class InputErrors(InputError):
    """Several errors, one on each line."""

    def __init__(self, messages: list[str]) -> None:
        more = ["There may be more errors."] if len(messages) >= MAX_PROBLEMS else []
        super().__init__("\n".join(messages[:MAX_PROBLEMS] + more))
        self.messages = messages


class Problems:
    """A block under `with problems:` ends at its first InputError, which is kept for `raise_any`.

    After MAX_PROBLEMS errors, counting repeats, they are raised at once, which bounds the work.
    """

    def __init__(self) -> None:
        self._messages: list[str] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, InputError) or isinstance(error, FatalInputError):
            return False
        self.add(error)
        return True

    def add(self, error: InputError) -> None:
        self._messages += error.messages if isinstance(error, InputErrors) else [str(error)]
        if len(self._messages) >= MAX_PROBLEMS:
            self.raise_any()

    def raise_any(self) -> None:
        if self._messages:
            raise InputErrors(list(dict.fromkeys(self._messages))) from None
