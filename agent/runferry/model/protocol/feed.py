"""The objects in storage through which a client finds a request's complete logs and artifacts.

The reply holds a link to the index. Reading it costs GitHub nothing. docs/results.md describes the layout.
"""

from runferry.model.common.base import Value

VERSION = 1
HEARTBEAT_SECONDS = 15  # until the index is complete, the daemon writes it at least this often


class Block(Value):
    """Bytes `start` to `end` of a log. The object begins at `start`, and may since have grown past `end`."""

    start: int
    end: int
    url: str


class FeedJob(Value):
    """What storage has of one job."""

    blocks: tuple[Block, ...] = ()  # in order, without gaps
    artifacts: str | None = None  # a link to its `ArtifactListing`
    complete: bool = False  # the job has ended, and all that it left is in storage

    @property
    def size(self) -> int:
        return self.blocks[-1].end if self.blocks else 0


class Index(Value):
    """A request's `index.json`, which links to everything else."""

    version: int = VERSION
    written_at: float
    jobs: dict[str, FeedJob] = {}  # by slug; a job that has nothing yet is left out
    complete: bool = False


class Artifact(Value):
    """One artifact of a job, with a link to it."""

    path: str
    size: int
    url: str


class ArtifactListing(Value):
    """A job's `artifacts.json`."""

    files: tuple[Artifact, ...] = ()
