"""The jobs that a job submits itself, which are its **children**."""

from runferry.model.common.base import Value
from runferry.model.data.outcome import Outcome


class Child(Value):
    """A scheduler's job, or one task of an array, that an attempt or one of its children has submitted."""

    id: str
    name: str = ""
    state: str  # the scheduler's own word
    is_batch: bool = True  # False for the job of an srun or salloc, which waits for it
    nodes: int = 0
    gpus: int = 0
    submitted_at: float = 0
    started_at: float | None = None
    ended_at: float | None = None
    outcome: Outcome | None = None  # set when it has ended; before that, if it can never start

    @property
    def has_passed(self) -> bool:
        return self.outcome is not None and self.outcome.conclusion == "success"

    def run_seconds(self, now: float, since: float = 0) -> float:
        return max(0, (self.ended_at or now) - max(self.started_at, since)) if self.started_at else 0


class ScriptEnd(Value):
    """The end of an attempt's own commands, which is kept while its children go on."""

    at: float
    outcome: Outcome  # the script's own, until a child, a cancel or the time limit takes its success away
    nodes: tuple[str, ...] = ()
