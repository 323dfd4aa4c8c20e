"""The record's rows: everything the daemon knows of a request and its jobs.

These are stored as JSON, so a new field needs a default, and a changed one a migration.
"""

from typing import Literal

from pydantic import BaseModel, Field, JsonValue

from runferry.model.common.base import Value
from runferry.model.data.children import Child, ScriptEnd
from runferry.model.data.late_values import with_outputs
from runferry.model.data.origin import Origin
from runferry.model.data.outcome import Findings, Outcome
from runferry.model.data.plan import JobSpec, Settings
from runferry.model.data.submission import Submission

Phase = Literal[
    "waiting",  # inside runferry: for its needs, a free slot, the source
    "submitting",  # the intent is stored; the scheduler may or may not have the job
    "queued",
    "running",
    "ending",  # the scheduler is done with it; its log and files are being read
    "done",
]


# Users see the first three as the phase `waiting`.
JobStage = Literal[
    "blocked",  # by its needs, a lock or max-parallel
    "ready",  # for a free slot and the source
    "offered",  # candidates queue for it; see model/rules/overflow.py
    "submitting",
    "queued",
    "running",
    "ending",
    "done",
]

AttemptStage = Literal[
    "submitting",  # the submit, or the go-ahead, has had no answer yet
    "live",  # the scheduler has it, queued or running
    "ending",  # its log and files are being read
    "ended",  # the target has yet to clean up after it
    "released",
]

AttemptRole = Literal[
    "chosen",  # it may run the job's commands. So is every attempt of a job with one target
    "candidate",  # it queues on one of several targets, and runs nothing without a go-ahead
    "withdrawn",  # it will get no go-ahead, and is dropped once it is cancelled and released
    "found",  # a restored record lacked it, and it may have run. It is chosen once its job is ready
]

CheckStage = Literal[
    "absent",
    "creating",  # a create was sent and not answered, so the check is looked for before another is sent
    "open",
    "closed",  # the verdict is on GitHub, or this check was given up
]

RequestStage = Literal[
    "admitted",  # its deployment has no status yet. A request that the daemon made itself stays so
    "accepted",  # its first status is written, but another daemon may have accepted it earlier
    "owned",
    "reported",  # its last status is written
    "given_up",  # it is not this daemon's to run or to write, and `stop` says why
]


class Demand(Value):
    """What a job asks of a cluster, over all its parts. `None` means that it cannot be counted."""

    nodes: int | None = 1
    gpus: int | None = 0
    minutes: float | None = None
    images: tuple[str, ...] = ()
    partitions: tuple[str, ...] = ()
    accounts: tuple[str, ...] = ()
    qos: tuple[str, ...] = ()
    exclusive: bool = False  # it keeps others off its nodes, however few GPUs it names
    uncountable: str = ""  # why a figure is None, naming the option
    notes: tuple[str, ...] = ()  # for the check, such as an overridden namespace


class Within(Value):
    """The attempt of an allocation in which a step runs."""

    mark: str
    native_id: str


class Attempt(BaseModel):
    """One submit of a job to a target."""

    mark: str  # unique to this attempt; how it is recognised on the cluster
    target: str
    stage: AttemptStage = "submitting"
    role: AttemptRole = "chosen"
    submitted_at: float
    within: Within | None = None  # set for a step
    native_id: str | None = None
    state: str | None = None
    location: str = ""  # where its files lie on the cluster
    started_at: float | None = None
    requeued_at: float | None = None  # the scheduler took it back, and it has not started again
    requeued_seconds: float = 0  # of such waits that are over
    ended_at: float | None = None
    outcome: Outcome | None = None  # the target's word, before tests and retries
    nodes: tuple[str, ...] = ()  # where it ran, once it has ended
    unhealthy: dict[str, str] = {}  # those that failed the target's health check, each with the evidence
    children: tuple[Child, ...] = ()
    script_end: ScriptEnd | None = None
    memo: dict[str, JsonValue] = {}  # the target's own notes, handed back to it
    log_cursor: dict[str, JsonValue] = {}  # how far the target's logs are in the spool
    log_start: int = 0  # where in the job's log its output begins

    @property
    def is_on_cluster(self) -> bool:
        """Whether the scheduler has it, or may have it."""
        return self.stage in ("submitting", "live")

    def run_seconds(self, now: float) -> float:
        if self.started_at is None:
            return 0
        return max(0, (self.requeued_at or self.ended_at or now) - self.started_at - self.requeued_seconds)


class Choice(BaseModel):
    """One of the targets of a job that lists several. See model/rules/overflow.py."""

    demand: Demand
    waiting_for: str = ""
    not_before: float = 0
    misses: int = 0  # candidates that ended there without a go-ahead
    refusal: str | None = None  # why the job no longer queues there


class LogState(BaseModel):
    """The durable end of a job's spool. Bytes past `size` were written before a crash and are dropped."""

    size: int = 0
    lines: int = 0
    streams: list[str] = []  # the names that its lines carry, up to a limit
    dropped: int = 0  # bytes since it was cut, of which only the last are kept
    cut: str | None = None  # why a part of it is missing
    unfinished: str | None = None  # the stream whose line has no LF yet
    # The streams whose last bytes match the start of a secret, each with a reference into that secret (see
    # `masking.Held`). They are withheld until more arrive.
    held: dict[str, tuple[int, int]] = {}
    withheld: dict[str, str] = {}  # by stream, encrypted: an unfinished line that may be an `::add-mask::`


class Check(BaseModel):
    """What GitHub has of one check."""

    stage: CheckStage = "absent"
    may_have_duplicate: bool = False  # a create got no answer and was sent again
    id: int | None = None
    node_id: str | None = None
    url: str | None = None
    shown: str = ""  # a digest of what was last written
    annotated: bool = False  # annotations append, so they are sent at most once

    @property
    def closed(self) -> bool:
        return self.stage == "closed"


class Pass(Value):
    """An earlier job's success, which stands in for a run of the same job."""

    request_id: str
    job_id: str  # what `needs.KEY.id` gives the carried job's dependents
    mark: str = ""  # of the attempt that passed
    run_id: int | None = None
    run_attempt: int | None = None
    url: str | None = None  # of the check that shows it
    native_id: str | None = None
    location: str = ""  # where its files lie on the cluster
    run_seconds: float = 0
    artifacts_folder: str | None = None  # in storage; None if the carried job uploads them itself


class Job(BaseModel):
    request_id: str
    spec: JobSpec = Field(exclude=True)  # stored once, beside the row
    target: str = ""  # where its latest attempt is, or its next one will go
    demand: Demand = Demand()
    phase: Phase = "waiting"
    waiting_for: str = ""  # why it is not running yet, in plain words
    ready_at: float | None = None  # its needs were met: the queue timeout counts from here
    stopped_at: float | None = None  # its attempt ended and no retry is due, so it waits in no queue any more
    not_before: float = 0  # after the scheduler said "later"
    submits: int = 0  # deferred ones too, which leave no attempt
    all_attempts: list[Attempt] = []  # of every role, oldest first
    choices: dict[str, Choice] = {}  # by target, in order of preference; empty if it has only one
    stop: Outcome | None = None  # it is being cancelled, and will end with this
    outcome: Outcome | None = None
    ended_at: float | None = None
    needed_outputs: dict[str, str] = {}  # by lookup, the values that have been put into `spec`
    workspace_at: str | None = None  # the same for the folder in which it continues
    reset: tuple[str, str] | None = None  # `restores` and `restores_after`, which are put into `spec`
    awaits_reset: bool = False  # its retry waits for a reset of its folder. See model/rules/resets.py
    gave_up_retry: bool = False  # that reset could not be made, so its last attempt stands
    findings: Findings = Findings()
    log: LogState = Field(default_factory=LogState)
    check: Check = Field(default_factory=Check)
    links: dict[str, str] = {}  # label -> presigned address, where the check may show them openly
    uploaded: bool = False  # its log and artifacts are in storage
    # These three say what its pass stands for, if the request may reuse any. See model/rules/pass_keys.py.
    inputs: dict[str, str] = {}
    pass_key: str = ""
    image_ids: dict[str, str] = {}  # by an image's name, its digest or the like
    why_not_reused: str | None = None  # set if it had an earlier pass, and runs all the same
    reused_from: Pass | None = None  # set if it was carried over, and so has no attempts

    def model_post_init(self, _: object) -> None:
        if self.needed_outputs:  # the stored spec is the one that was planned
            self.spec = with_outputs(self.spec, self.needed_outputs)
        self.target = self.target or self.spec.target or ""
        if self.workspace_at:
            self.continue_in(self.target, self.workspace_at)
        if self.reset:
            self.start_after_reset(*self.reset)

    def start_after_reset(self, kept_mark: str, failed_mark: str) -> None:
        self.reset = kept_mark, failed_mark
        self.spec = self.spec.model_copy(update={"restores": kept_mark, "restores_after": failed_mark})

    def continue_in(self, target: str, workspace_at: str) -> None:
        """Of a list of targets, only the one that has the folder remains."""
        self.demand = self.choices[target].demand if self.choices else self.demand
        self.target, self.choices, self.workspace_at = target, {}, workspace_at
        self.spec = self.spec.model_copy(
            update={"target": target, "other_targets": (), "workspace_at": workspace_at}
        )

    @property
    def id(self) -> str:
        return self.spec.id

    @property
    def images(self) -> list[str]:
        """On any of its targets."""
        demands = (self.demand, *(choice.demand for choice in self.choices.values()))
        return list(dict.fromkeys(image for demand in demands for image in demand.images))

    @property
    def attempts(self) -> list[Attempt]:
        """The attempts that users see, and that count against `retries`."""
        return [each for each in self.all_attempts if each.role == "chosen"]

    @property
    def candidates(self) -> list[Attempt]:
        return [each for each in self.all_attempts if each.role == "candidate"]

    @property
    def found_attempts(self) -> list[Attempt]:
        return [each for each in self.all_attempts if each.role == "found"]

    @property
    def unreleased_attempts(self) -> list[Attempt]:
        return [each for each in self.all_attempts if each.stage != "released"]

    @property
    def stage(self) -> JobStage:
        if self.phase != "waiting":
            return self.phase
        return "blocked" if self.ready_at is None else "offered" if self.candidates else "ready"

    def run_seconds(self, now: float) -> float:
        return sum(attempt.run_seconds(now) for attempt in self.attempts)

    def queued_seconds(self, now: float) -> float:
        if self.ready_at is None:
            return 0
        return max(0, (self.stopped_at or self.ended_at or now) - self.ready_at - self.run_seconds(now))


RERUN = "rerun"  # in a followup's memo: the id of the request that it waits for


class Followup(BaseModel):
    """Something done after the verdict: issue, publish, promote, bisect, badge."""

    status: Literal["pending", "done", "failed", "skipped"] = "pending"
    summary: str = ""  # one line of plain text for the summary check
    url: str | None = None
    memo: dict[str, JsonValue] = {}


class Deployment(Value):
    id: int
    created_at: float


class Intent(Value):
    """The part of a request that is fixed at admission."""

    submission: Submission
    origin: Origin
    settings: Settings
    check_name: str
    deployment: Deployment | None  # None for a request that the daemon made itself, which GitHub does not see
    admitted_at: float


class Request(BaseModel):
    intent: Intent = Field(exclude=True)  # stored once, beside the row
    jobs: list[Job] = Field(default=[], exclude=True)
    allocations: list[Job] = Field(default=[], exclude=True)  # one for each time that one was requested
    stage: RequestStage = "admitted"
    was_restored: bool = False  # GitHub or a target knew more of it than the record did
    stop: str | None = None  # why it is being cancelled
    stopped_at: float | None = None  # when that began, if before its verdict
    outcome: Outcome | None = None
    ended_at: float | None = None
    followups: dict[str, Followup] = {}
    # The earlier requests whose files its jobs use. They are kept as long as its own.
    inherits_from: list[str] = []
    name_label: str = ""  # why its checks may not have their plain names. See model/rules/superseding.py
    tree: str = ""  # a digest of all its files, if its jobs have inputs
    notes: list[str] = []  # for the summary check and the client
    link: str | None = None  # presigned, to the index of its files in storage
    check: Check = Field(default_factory=Check)
    pages: list[Check] = []  # further checks, for a reply too long for one
    given_secrets: str | None = None  # the values that its jobs got, encrypted, so that they stay masked
    closed_at: float | None = None  # nothing is left to do for it

    @property
    def id(self) -> str:
        return self.intent.submission.id

    @property
    def origin(self) -> Origin:
        return self.intent.origin

    @property
    def check_name(self) -> str:
        """The summary check's name. With a label, it is not the one that branch protection requires."""
        return f"{self.intent.check_name} [{self.name_label}]" if self.name_label else self.intent.check_name

    @property
    def jobs_and_allocations(self) -> list[Job]:
        return self.jobs + self.allocations

    @property
    def counted_jobs(self) -> list[Job]:
        """What limits and usage count: each allocation in place of its steps."""
        return [job for job in self.jobs_and_allocations if not job.spec.allocation]
