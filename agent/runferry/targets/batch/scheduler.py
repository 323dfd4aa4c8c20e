"""What the batch layer needs from a scheduler: its options, its commands, its states and its diagnosis.

The layer does the rest: it stages attempts, runs each at most once, follows logs and collects files.
A method raises `UnavailableError` if the scheduler does not answer. Any method may be called while it is
still running for other attempts.
"""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from runferry.targets.batch.commands import Commands, SubmitReply
from runferry.targets.interface import Deferred, Diagnosis, Failed, Handle, Launch, Memo, Observation, Refused
from runferry.targets.workspace.layout import Layout
from runferry.targets.workspace.script import Bundle


@dataclass(frozen=True)
class BatchSubmission:
    """One attempt's scripts, and the command that queues them once they are in the workspace."""

    bundle: Bundle
    command: str  # shell text, with no secret in it

    @property
    def mark(self) -> str:
        return self.bundle.launch.mark

    def preview(self, layout: Layout) -> str:
        return f"{self.command}\n\n{self.bundle.preview(layout)}"


class Listed(NamedTuple):
    """A job that the scheduler has in its queue."""

    job_id: str
    mark: str  # usually the job's name
    is_live: bool = True


@dataclass(frozen=True)
class Forgotten:
    """The scheduler answers, but has no result for the attempt. The layer goes by the job's own markers."""

    history_seconds: float | None = None  # how long its history may lag behind; None if it keeps none


class Scheduler(Protocol):
    """One batch system, such as Slurm."""

    name: str  # for messages

    @property
    def commands(self) -> Commands:
        """The shell in which the layer runs each `BatchSubmission.command`."""

    async def prepare(self, launch: Launch) -> BatchSubmission:
        """Raise InputError if the job cannot run here."""

    def read_reply(self, reply: SubmitReply) -> str | Refused | Deferred | None:
        """The job's id, from what a submission's command printed. None if it may or may not be queued."""

    def memo(self, job: Launch | Handle) -> Memo:
        """What to remember of an accepted job. It comes back in each handle."""

    async def list_jobs(self) -> Sequence[Listed]:
        """All of this user's jobs, in one query."""

    async def observe(self, handles: Sequence[Handle]) -> Mapping[str, Observation | Forgotten | Failed]:
        """By mark. An id may have been given to another job since, so compare the mark as well."""

    async def cancel(self, marks: Collection[str]) -> Mapping[str, Failed]:
        """Ask for the end of these attempts. One that has ended, or is unknown, is no failure."""

    def diagnose(self, has_workspace: bool) -> AsyncIterator[Diagnosis]:
        """For `doctor`, after the layer has tested the host and the workspace."""
