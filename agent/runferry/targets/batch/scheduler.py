"""What the batch layer needs from a scheduler: its options, its commands, its states and its diagnosis.

The layer does the rest: it stages attempts, runs each at most once, adds containers and health checks, follows
logs and collects files. A method raises `UnavailableError` if the scheduler does not answer. Any method may be
called while it is still running for other attempts.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runferry.errors import UnavailableError
from runferry.model.data.plan import JobSpec
from runferry.targets.batch.commands import Commands, SubmitReply
from runferry.targets.batch.scripts import BatchSubmission
from runferry.targets.interface import Deferred, Diagnosis, Failed, Handle, Launch, Memo, Observation, Refused


class Listed(NamedTuple):
    """A job that the scheduler has in its queue."""

    job_id: str
    mark: str  # usually the job's name
    is_live: bool = True
    root: str | None = None  # the `Layout.root` that it was submitted from, if the scheduler says


@dataclass(frozen=True)
class Forgotten:
    """The scheduler answers, but has no result for the attempt. The layer goes by the job's own markers."""

    history_seconds: float | None = None  # how long its history may lag behind; None if it keeps none


class Scheduler(ABC):
    """One batch system, such as Slurm."""

    name: str  # for messages
    commands: Commands  # the shell in which the layer runs each `BatchSubmission.command`

    @abstractmethod
    async def prepare(self, launch: Launch) -> BatchSubmission:
        """Raise InputError if the job cannot run here."""

    @abstractmethod
    def read_reply(self, reply: SubmitReply) -> str | Refused | Deferred | None:
        """The job's id, from what a submission's command printed. None if it may or may not be queued."""

    @abstractmethod
    async def list_jobs(self) -> Sequence[Listed]:
        """All of this user's jobs, in one query."""

    @abstractmethod
    async def observe(self, handles: Sequence[Handle]) -> Mapping[str, Observation | Forgotten | Failed]:
        """By mark. An id may have been given to another job since, so compare the mark as well."""

    @abstractmethod
    async def cancel(self, marks: Collection[str]) -> Mapping[str, Failed]:
        """Ask for the end of these attempts. One that has ended, or is unknown, is no failure."""

    async def with_children(
        self, scripts: Sequence[tuple[Handle, Observation]]
    ) -> Mapping[str, Observation | Failed]:
        """Follows each `observe`, for a scheduler that knows the jobs which its jobs submit. See children.py."""
        return {}

    def memo(self, job: Launch | Handle) -> Memo:
        """What to remember of an accepted job. It comes back in each handle."""
        return {}

    def on_node(self, job_id: str, node: str) -> list[str]:
        """For `try --shell`: the words that run a command on a node of a running job, with nothing buffered."""
        return []

    def starts_in_image(self, spec: JobSpec) -> bool:
        """The same as `BatchSubmission.is_in_image` for this job."""
        return False

    async def count_nodes(self) -> int:
        """0 if it does not choose nodes."""
        return 0

    async def list_nodes(self) -> set[str]:
        raise UnavailableError("The scheduler does not list its nodes")

    async def diagnose(self, has_workspace: bool) -> AsyncIterator[Diagnosis]:
        """For `doctor`, after the layer has tested the host and the workspace."""
        return
        yield
