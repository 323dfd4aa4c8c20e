"""What a run file expands to: jobs with every expression looked up, ready for a target."""

from typing import Literal

from pydantic import Field, JsonValue

from runferry.errors import InputError
from runferry.model.common.base import Value
from runferry.model.common.images import DOCKER_HUB, registry_of
from runferry.model.common.wording import quoted

Condition = Literal["success", "failure", "always"]

# What `${{ job.cache }}` is in a plan. It reads as an absolute path, so that it is valid wherever one is.
CACHE_PLACEHOLDER = "/+job.cache+"


class Lookup(Value):
    """An `if` that looks one value up, such as `!vars.FULL`."""

    name: str
    negated: bool = False

    def why_left_out(self, value: str) -> str | None:
        """None if the job runs with this value. Raises ValueError unless it is true or false."""
        word = value.strip().lower()
        if word not in ("true", "false"):
            raise ValueError(f"'if' needs true or false, but {self.name} is {quoted(value)}")
        return f"Left out by 'if', since {self.name} is {word}" if (word == "true") == self.negated else None


class Checkout(Value):
    """What a job gets of its repository, named as in actions/checkout."""

    submodules: bool = False
    lfs: bool = False
    fetch_depth: int = 1  # 0: all history, with branches and tags


class Mount(Value):
    """One entry of a job's `mounts`."""

    source: str
    destination: str
    read_only: bool = False

    @property
    def is_in_workspace(self) -> bool:
        return not self.source.startswith(("/", "pvc:"))

    @property
    def is_in_cache(self) -> bool:
        return f"{self.source}/".startswith(f"{CACHE_PLACEHOLDER}/")


class Credentials(Value):
    """A registry login, with the password given as the name of a secret."""

    username: str
    password_secret: str
    registry: str | None = None  # default: the registry of the job's image

    def registry_for(self, spec: "JobSpec", images: tuple[str, ...]) -> str:
        """The only host that may get the password. `images` are all that the job uses. Raises InputError."""
        if self.registry:
            return self.registry
        hosts = {registry_of(image) for image in ([spec.image] if spec.image else images)}
        if len(hosts) > 1:
            hosts.discard(DOCKER_HUB)  # a public helper image beside the private one
        if len(hosts) != 1:
            raise InputError(
                f"{spec.where}: add `registry` to `credentials`, to say which registry they are for"
            )
        return hosts.pop()


class TextFile(Value):
    """A file that the run file names, as the client read it: no BOM, LF line ends."""

    path: str
    text: str


class TestsSpec(Value):
    """A job's `tests`: where its reports are, and how many there must be."""

    files: tuple[str, ...] = ()  # globs in the workspace, or s3:// prefixes
    log: bool = False  # also read pytest's output in the job's own log
    min_files: int = 1
    min_tests: int = 1


class Gate(Value):
    """One metric of a job, and how much worse than its baseline it may be."""

    tag: str
    baseline_key: str
    better: Literal["higher", "lower"]
    tolerance: float
    relative: bool = True  # `5%` is 0.05, relative; a bare number is absolute
    skip_steps: int = 0
    aggregate: Literal["mean", "median", "last", "min", "max"] = "mean"


class MetricsSpec(Value):
    """A job's `metrics`: its files, the baseline and the gates."""

    files: tuple[str, ...]
    baseline: TextFile
    gates: tuple[Gate, ...]


class Reuse(Value):
    """When an earlier pass of a job stands in for a run of it."""

    paths: tuple[str, ...] = ()  # globs of the files that must be the same; without any, the whole tree
    max_age_hours: float = 24


class Allocation(Value):
    """Nodes that several jobs of a request share. See model/rules/allocations.py."""

    name: str
    nodes: int | None = None
    gpus_per_node: int | None = None
    cpus_per_node: int | None = None
    memory_bytes: int | None = None
    timeout_minutes: float | None = None
    slurm: dict[str, str | bool] = {}
    # By a step's CPUs on a node, how many such steps should run there at once.
    side_by_side: dict[int, int] = {}


class RetryOn(Value):
    """The failures of a job's own that are tried again."""

    exit_codes: tuple[int, ...] = ()
    patterns: tuple[str, ...] = ()  # plain text, anywhere in the attempt's log


class RunBody(Value):
    """The body of a `run` job: shell text."""

    kind: Literal["run"] = "run"
    text: str
    launch: Literal["each", "once"] = "each"  # whether it is started for each task, or one time
    shm_bytes: int | None = None


class ScriptBody(TextFile):
    """The body of a `script` job: an sbatch file."""

    kind: Literal["script"] = "script"
    args: tuple[str, ...] = ()


class ManifestBody(TextFile):
    """The body of a `manifest` job: Kubernetes objects, and the edits to make to them."""

    kind: Literal["manifest"] = "manifest"
    replace: dict[str, str] = {}  # `{file: ...}` is already its text
    set: dict[str, JsonValue] = {}
    main_container: str | None = None
    lookups: dict[str, str] = {}  # for its `${{ }}`: "vars.IMAGE" -> value


class AllocationBody(Value):
    """The body of a shared allocation, which runs nothing of its own and holds nodes for steps."""

    kind: Literal["allocation"] = "allocation"
    side_by_side: dict[int, int] = {}  # see `Allocation`


class JobSpec(Value):
    """One job: what every kind has, and a body that says what it runs. `None` means that a key was left out."""

    # A job that is left out keeps only a manifest, since that may name an image.
    body: RunBody | ScriptBody | ManifestBody | AllocationBody | None = Field(None, discriminator="kind")

    id: str  # `${{ job.id }}`: unique across requests, a DNS label of at most 36 characters
    key: str  # its key under `jobs:`, shared by the jobs of a matrix
    name: str
    slug: str
    where: str  # "ci/nightly.yml:12", for messages
    matrix: dict[str, JsonValue] = {}
    target: str | None = None  # always set once the request is admitted
    other_targets: tuple[str, ...] = ()  # where it may overflow to, in order
    overflow_minutes: float = 2
    login_node: bool = False
    allocation: Allocation | None = None  # it is a step of this; dropped at admission where there are none

    needs: tuple[str, ...] = ()  # keys
    condition: Condition = "success"
    left_out: str | None = None  # why an `if` skips it; it then has nothing to run, and no policy judges it
    awaited: dict[str, str] = {}  # placeholder -> the lookup whose output will replace it; see late_values.py
    awaited_if: Lookup | None = None  # an `if` that looks up an output, which is among those awaited
    download: tuple[str, ...] = ()  # keys
    workspace: str | None = None  # the key of the job in whose folder it continues; it is among `needs`
    continues: str | None = None  # the name of that job, and the only one of that key that it waits for
    workspace_at: str | None = None  # that folder in its target's words, once that job has ended
    gives_workspace: bool = False  # another job continues in its folder
    gives_outputs: bool = False  # another job looks one up
    gives_artifacts: bool = False  # another job downloads them
    lock: str | None = None
    reuse: Reuse | None = None
    continue_on_error: bool = False
    fail_fast: bool = True
    max_parallel: int | None = None
    retries: int = 2
    retry_on: RetryOn | None = None
    timeout_minutes: float | None = None  # a script's own `--time` applies, else DEFAULT_TIMEOUT_MINUTES
    silence_minutes: float | None = None
    queue_timeout_minutes: float = 1440

    image: str | None = None
    credentials: Credentials | None = None
    entrypoint: bool = False  # go through the image's entrypoint
    working_directory: str | None = None
    mounts: tuple[Mount, ...] = ()
    nodes: int | None = None
    gpus_per_node: int | None = None
    tasks_per_node: int | None = None
    cpus_per_node: int | None = None
    memory_bytes: int | None = None
    slurm: dict[str, str | bool] = {}
    kubernetes: dict[str, JsonValue] = {}

    # All that is known at planning: `env`, vars, MATRIX_*, CI, GITHUB_*, RUNFERRY_JOB_ID.
    env: dict[str, str] = {}
    secrets: tuple[str, ...] = ()
    checkout: Checkout | None = Checkout()  # None for `checkout: false`, and for manifests
    shared_from: str | None = None  # in a re-run: the earlier request whose RUNFERRY_SHARED it gets
    # For a re-run or a retry: the mark of the continued job. The folder is first reset to that job's files.
    restores: str | None = None
    # For a retry: the mark of the failed try. It names the reset, so that only one job carries it out.
    restores_after: str | None = None
    shares_folder: bool = False  # another job may work in its folder at the same time

    logs: tuple[str, ...] = ()
    tests: TestsSpec | None = None
    artifacts: tuple[str, ...] = ()
    published: tuple[str, ...] = ()  # `publish.files`, for a target that must keep files before the job ends
    metrics: MetricsSpec | None = None

    @property
    def run(self) -> RunBody | None:
        return self.body if isinstance(self.body, RunBody) else None

    @property
    def script(self) -> ScriptBody | None:
        return self.body if isinstance(self.body, ScriptBody) else None

    @property
    def manifest(self) -> ManifestBody | None:
        return self.body if isinstance(self.body, ManifestBody) else None

    @property
    def is_allocation(self) -> bool:
        return isinstance(self.body, AllocationBody)

    @property
    def launches_once(self) -> bool:
        return isinstance(self.body, RunBody) and self.body.launch == "once"

    @property
    def targets(self) -> tuple[str, ...]:
        return (self.target, *self.other_targets) if self.target else ()

    def on(self, target: str) -> "JobSpec":
        """The job as one of its targets sees it."""
        return self if target == self.target else self.model_copy(update={"target": target})

    @property
    def evidence(self) -> tuple[str, ...]:
        """The globs of the files that have a say in its verdict."""
        return (*(self.tests.files if self.tests else ()), *(self.metrics.files if self.metrics else ()))


DEFAULT_TIMEOUT_MINUTES = 360.0


class When(Value):
    """Limits a followup. Every part that is given must hold."""

    events: tuple[str, ...] = ()
    branches: tuple[str, ...] = ()  # globs
    var: str | None = None  # the name of a var that must be "true"


class Publish(Value):
    """The run file's `publish`: files that are copied to a destination after the verdict."""

    files: tuple[str, ...]
    to: str
    folder: str  # `${{ date }}` is still in it: the daemon's time zone decides
    only_on_success: bool = False  # it stands under `on-success`
    when: When = When()


class Promote(Value):
    """`on-success: promote`: the tags that the tested image gets."""

    image: str  # the name of a var
    tags: tuple[str, ...]  # `${{ date }}` is still in them
    repository: str | None = None  # default: the image's own
    when: When = When()


class FailureIssue(Value):
    """`on-failure: issue`: the issue that stays open while the run fails."""

    title: str
    label: str | None = None
    when: When = When()


class Bisect(Value):
    """`on-failure: bisect`: where to search for the first bad image."""

    image: str  # the name of a var
    good: str
    tags: str  # a glob
    sources: tuple[str, ...] = ()
    max_runs: int = 10
    when: When = When()


class Badge(Value):
    """The run file's `badge`."""

    label: str
    when: When = When()


class Settings(Value):
    """The parts of a run file that concern the whole request."""

    name: str
    vars: dict[str, str] = {}  # defaults and overrides together
    concurrency: str | None = None
    rerun: Literal["all", "failed"] = "all"
    badge: Badge | None = None
    publish: Publish | None = None
    promote: Promote | None = None
    issue: FailureIssue | None = None
    bisect: Bisect | None = None


class Plan(Value):
    """An expanded run file: its settings and all its jobs."""

    settings: Settings
    jobs: tuple[JobSpec, ...]
