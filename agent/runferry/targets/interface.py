"""What the daemon needs from a place that runs jobs.

Calls are plural, so that cost does not grow with the number of jobs, but each attempt has its own result.
One that is slow, huge or broken gets `Failed`, and never delays or damages the others. A call raises
`UnavailableError` only if the target as a whole does not answer. An attempt that is left out of a result
is unknown, and will be asked about again. Different methods may be running at the same time.

A target keeps nothing that matters in memory: what it must remember goes into an attempt's `memo`,
which the daemon stores.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from pydantic import JsonValue

from runferry.errors import UnavailableError
from runferry.model.common.base import Clock
from runferry.model.common.globs import Globs
from runferry.model.data.children import Child, ScriptEnd
from runferry.model.data.outcome import Outcome
from runferry.model.data.plan import JobSpec
from runferry.model.data.source_paths import SourcePaths
from runferry.model.data.state import Attempt, Within
from runferry.model.data.step_files import StepFiles
from runferry.targets.caches import CacheFolder

Memo = dict[str, JsonValue]

LOG_END_BYTES = 256 * 1024
LOG_PASS_SECONDS = 0.5  # between calls of `read_logs`
MANY_JOBS = 200  # on one target. Past this, those calls come less often: GitHub takes only 20 tails a second
GO_AHEAD_SECONDS = 100  # how long an attempt holds its nodes while it waits for the go-ahead


class Masking(Protocol):
    """Hides a request's secrets. `held` carries the start of a secret from one read of a stream to the next."""

    def feed(self, data: bytes, held: tuple[int, int] | None) -> tuple[bytes, tuple[int, int] | None]: ...

    def flush(self, held: tuple[int, int] | None) -> bytes: ...

    def mask_text(self, text: str) -> str: ...


async def _no_masking(mark: str) -> Masking:
    raise UnavailableError("only the daemon knows a job's secrets")


@dataclass(frozen=True)
class Site:
    """What a target is told of the daemon that opens it."""

    name: str
    instance: str
    state_dir: Path
    clock: Clock
    wake: Callable[[], None]  # asks for an `observe` now
    masking: Callable[[str], Awaitable[Masking]] = _no_masking  # by mark, for what a target must store itself
    max_store_bytes: int = field(default=4 << 30, kw_only=True)  # for all git stores on the target
    min_free_bytes: int = 0  # what a target that stores things in `state_dir` must leave free


class SourceCheckout(Protocol):
    """A request's checkout on the daemon's disk, which makes what a target needs of it."""

    @property
    def paths(self) -> SourcePaths: ...

    @property
    def key(self) -> str:
        """The same for all checkouts that are alike and may share a store."""

    @property
    def store(self) -> str:
        """The name of the git store for its repository, level of trust and kind of checkout."""

    @property
    def git_folders(self) -> Mapping[str, Path]:
        """By the path of each of its repositories: "." and each submodule's."""

    async def make_delta(self, had: Sequence[str], folder: Path) -> None:
        """Fill the folder for a store that has these commits and tags: with thin packs, and metadata.tar.gz."""

    async def make_archives(self) -> None:
        """Make the archives of `paths`, unless they are there."""


@dataclass(frozen=True)
class Login:
    """A login at an image registry."""

    registry: str
    username: str
    password: str = field(repr=False)


@dataclass(frozen=True)
class Handle:
    """One attempt, as the record has it. Targets only read it."""

    request_id: str
    spec: JobSpec
    attempt: Attempt
    stopping: bool = False  # the daemon has asked to cancel it
    only_log_end: bool = False  # the daemon keeps no more of its log than the last LOG_END_BYTES
    is_candidate: bool = False  # it must not get the go-ahead yet; see `Target.go_ahead`
    had_ended: bool = False  # when the call was made: the attempt may get its outcome during the call

    @property
    def mark(self) -> str:
        return self.attempt.mark

    @property
    def as_accepted(self) -> "Accepted":
        return Accepted(self.attempt.native_id or "", self.attempt.location, self.attempt.memo)


@dataclass(frozen=True)
class Launch:
    """Everything that a target needs to submit one attempt."""

    request_id: str
    spec: JobSpec
    mark: str
    source: Path | None = None  # `paths.archive` of the source that `stage_source` was given
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    logins: Sequence[Login] = ()
    avoid: Sequence[Sequence[str]] = ()  # sets of nodes: the first that leaves it somewhere to run counts
    attribution: Mapping[str, str] = field(default_factory=dict, kw_only=True)  # see `Origin.attribution`
    within: Within | None = None  # for a step, which ends when and as that allocation does
    cache: str = "TARGET.REPOSITORY.SCOPE"  # from `cache_name`; the default is for previews
    downloads: Sequence[Path] = ()  # .tar.gz files with one top folder, unpacked in order over the source
    may_be_reused: bool = False  # a later request may take its pass
    has_known_tags: bool = False  # that pass would stand for the images that its tags name now

    @property
    def shared_owner(self) -> str:
        """The id of the request whose RUNFERRY_SHARED the job gets."""
        return self.spec.shared_from or self.request_id


@dataclass(frozen=True)
class Accepted:
    """The scheduler has the attempt, under this id."""

    native_id: str
    location: str = ""
    memo: Memo = field(default_factory=dict)
    has_go_ahead: bool = False  # `find` says so of a candidate, since a restored record may not know


@dataclass(frozen=True)
class Refused:
    """Nothing was queued, and trying again would not help."""

    reason: str


@dataclass(frozen=True)
class Deferred:
    """Nothing was queued and nothing will be. Submit again later, under a new mark."""

    reason: str


TOO_LATE = Deferred("It had given its nodes back before the go-ahead reached it")


@dataclass(frozen=True)
class Untraceable:
    """A healthy scheduler does not know it, but it may have run. The job is lost, and is not resubmitted."""

    reason: str


@dataclass(frozen=True)
class Failed:
    """The call did not work for this attempt alone. The daemon asks again after a pause that grows."""

    reason: str


@dataclass(frozen=True)
class Observation:
    """What the scheduler says of one attempt at one moment."""

    phase: Literal["queued", "running", "ended"]  # ended: nothing of it runs any more
    state: str | None = None  # the scheduler's own word
    waiting_for: str = ""
    started_at: float | None = None
    ended_at: float | None = None
    outcome: Outcome | None = None  # set when ended; before that, it asks the daemon to cancel with it
    memo: Memo | None = None  # None: unchanged
    nodes: Sequence[str] = ()  # when ended: the names of those that it ran on
    unhealthy: Mapping[str, str] = field(default_factory=dict)  # when ended: node -> why its check failed
    preempted_at: float | None = None  # when the grace time of a preemption began, if the scheduler says
    children: Sequence[Child] = ()  # the jobs that it has submitted
    script_end: ScriptEnd | None = None  # set once its own commands have ended, if it has children


@dataclass(frozen=True)
class LogPiece:
    """Whole lines (ending in LF or CR), unless a line is longer than one read, or the attempt is quiet or has ended."""

    stream: str  # the daemon puts "[stream] " before each line; "" is the job's own output
    data: bytes
    skipped: int = 0  # bytes passed over just before it, for `only_log_end`. It then starts a line


@dataclass(frozen=True)
class LogRead:
    """What one read of an attempt's logs found."""

    pieces: Sequence[LogPiece]
    cursor: Memo  # stored with the pieces as `attempt.log_cursor`; reading resumes there, after a restart too
    more: bool = False  # call again: more is waiting, or, for an ended attempt, may still arrive
    notes: Sequence[str] = ()  # what is not followed, and why. Each is given once, and goes into the log


@dataclass(frozen=True)
class Traces:
    """What an ended attempt has used and left on its target, beside its logs and files."""

    image_id: str | None = None  # the digest of its `image`, if it learned that
    used_shared: bool = False  # RUNFERRY_SHARED was not empty when it ended
    workspace: str | None = None  # its folder, as `JobSpec.workspace_at` of a job that continues there
    why_no_workspace: str | None = None


@dataclass(frozen=True)
class FileFacts:
    """What a job that downloads a file must know of it, beside its content."""

    mode: int = 0o644
    is_masked: bool = False  # the target had to store it, and found a secret in its name or content


PLAIN_FILE = FileFacts()

FileSink = Callable[[str, AsyncIterator[bytes], FileFacts], Awaitable[None]]
"""Takes one file: its path relative to the workspace, its content, and its facts."""


LINK_OUT = "it is a link out of the workspace"  # as an omission's `why`


@dataclass(frozen=True)
class Omission:
    """What `collect` did not hand over."""

    why: str
    path: str | None = None  # None: files whose names are unknown, such as all of one node's

    def is_wanted_by(self, globs: Globs) -> bool:
        """Whether it is a gap among the files that the globs name. A virtualenv's links are none, for example."""
        return self.path is None or globs.asks_for(self.path)


@dataclass(frozen=True)
class WorkspaceLink:
    """A link that a job made, and the place in its workspace that it leads to in the end."""

    path: str
    real: str  # "." for the workspace itself


@dataclass(frozen=True)
class Leftover:
    """Something on the cluster that carries this instance's mark."""

    kind: Literal["job", "workspace"]  # job: it may hold resources. workspace: only files
    name: str  # unique on the target, and readable
    mark: str | None = None  # the attempt that it belongs to
    request_id: str | None = None  # for what a request's jobs share


@dataclass(frozen=True)
class Diagnosis:
    """One finding of `doctor`, with the fix if something is wrong."""

    subject: str
    status: Literal["ok", "warning", "failure"]
    detail: str
    fix: str = ""


class LeaseHeldError(Exception):
    """Another daemon holds this target. The message names it."""


class Target(Protocol):
    """A place that runs jobs, such as a Slurm cluster or a Kubernetes namespace."""

    async def serve(self) -> None:
        """Own connections and watches until cancelled, then close them. It runs beside all other calls."""

    async def hold_lease(self, holder: str, seconds: float) -> None:
        """Take or renew the instance's lease, unless another holder's is still current.

        `seconds=0` gives it up. Raises LeaseHeldError.
        """

    async def stage(self, request_id: str, archive: Path) -> None:
        """Put a file where the request's attempts can unpack it, unless it is there already.

        This may take long, and must hold up no other call. The file stays on the daemon's disk until the
        request has ended. Raises InputError if trying again would not help.
        """

    async def stage_source(self, request_id: str, source: SourceCheckout) -> None:
        """Like `stage`, for a checkout."""

    async def submit(self, launches: Sequence[Launch]) -> Mapping[str, Accepted | Refused | Deferred]:
        """Start attempts; results are by mark. One that is left out may have been queued: see `find`."""

    async def find(
        self, handles: Sequence[Handle]
    ) -> Mapping[str, Accepted | Refused | Deferred | Untraceable | Failed]:
        """Settle submits whose result was never stored. Deferred needs proof that the job never ran nor will."""

    async def go_ahead(self, handles: Sequence[Handle]) -> Mapping[str, Accepted | Deferred | Failed]:
        """Let attempts run their commands. Repeated until it has an answer.

        An attempt of a job with `other_targets` waits for this once it has its nodes, and `observe` then calls
        it running. After GO_AHEAD_SECONDS it ends. Deferred needs proof that it ran nothing, and never will.
        """

    async def observe(self, handles: Sequence[Handle]) -> Mapping[str, Observation | Failed]:
        """Ask the scheduler about all live attempts: every `poll_seconds`, and after `Site.wake`."""

    async def read_logs(self, handles: Sequence[Handle]) -> Mapping[str, LogRead | Failed]:
        """Return what follows each cursor, a few MiB in all at most.

        Called about once a second with all live attempts, queued ones too, so it must not load the
        scheduler. It is the place to notice that a job has started or ended, and to call `Site.wake`.
        An attempt with an `outcome` has ended: it is always in the result, and is read until `more` is false.
        """

    async def cancel(self, handles: Sequence[Handle]) -> Mapping[str, Failed]:
        """Ask the scheduler to end attempts. Repeated until `observe` says that they have ended."""

    async def collect(
        self, handle: Handle, globs: Sequence[str], sink: FileSink
    ) -> Sequence[Omission | WorkspaceLink]:
        """Feed the regular files that an ended attempt wrote and the globs match to the sink.

        Links out of the workspace, FIFOs and devices are left out, and returned. The sink may raise to stop.
        Other links are followed, and also returned if the job `gives_artifacts`.
        Raises InputError if the globs lead to more files than can be listed.
        """

    async def keep_artifacts(self, handle: Handle, archive: Path) -> Mapping[str, int]:
        """Pack an ended attempt's artifacts on the target, as if `stage` had been given that archive of them.

        Returns the files' sizes, or nothing if they cannot all be handed over in this way.
        """

    async def read_step_files(self, handle: Handle) -> StepFiles:
        """What an ended attempt wrote to $GITHUB_OUTPUT and $GITHUB_STEP_SUMMARY, masked.

        Every verdict waits for this, so it should need no remote call for an attempt that wrote neither.
        """

    async def read_traces(self, handle: Handle) -> Traces:
        """For an ended attempt on which later jobs may rest. It should need no remote call."""

    async def is_workspace_whole(self, mark: str) -> bool:
        """Whether all that this attempt left in its folder is still there. It was launched with `may_be_reused`."""

    async def identify_image(self, image: str, logins: Sequence[Login] | None) -> str | None:
        """A text that changes whenever this name comes to stand for another image, or None if there is none.

        For a tag it is the digest that a job would report. Without `logins`, no registry may be asked.
        """

    async def release(self, handles: Sequence[Handle]) -> Mapping[str, Failed]:
        """Remove what ended attempts still hold, secrets above all. Workspaces stay for the sweep."""

    async def trim(self, request_id: str, passed: Sequence[Handle]) -> None:
        """The request has ended: remove what `stage` stored, and the passed attempts' unchanged checkouts.

        What the jobs wrote stays for the sweep. This may take long, and must hold up no other call.
        """

    async def find_shared(self, request_id: str) -> bool | None:
        """Whether the request's RUNFERRY_SHARED is still there. None if this target's jobs get no such folder."""

    def open_caches(self) -> AbstractAsyncContextManager[CacheFolder | None]:
        """For housekeeping, whose calls may take long and must hold up no other. None if it keeps no caches."""

    async def count_nodes(self) -> int:
        """How many nodes the target is known to have. 0 if it does not choose nodes."""

    async def unknown_nodes(self, names: Sequence[str]) -> Sequence[str]:
        """For `avoid`: those that the cluster does not have. Raises UnavailableError if it cannot tell."""

    async def leftovers(self) -> Sequence[Leftover]:
        """Everything that carries this instance's mark, live or not."""

    async def remove(self, leftovers: Sequence[Leftover]) -> Mapping[str, Failed]:
        """Failures are by the leftover's name."""

    async def run_as_job_user(self, script: str) -> str:
        """Run bash text on the SSH host, and return its output. Only a target with `ssh` is asked."""

    async def diagnose(self) -> Sequence[Diagnosis]:
        """For `doctor`: test each thing that this target needs, and give the fix for each failure."""
