"""The operator's config.toml, as data. `load.load_config` reads it and makes its paths absolute."""

import hashlib
import re
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from runferry.model.common.base import ConfigSection
from runferry.model.config.policy import Policy, RepoConfig
from runferry.model.data.origin import Origin
from runferry.model.data.plan import JobSpec
from runferry.model.data.submission import QUEUE_PATTERN


class GitHubConfig(ConfigSection):
    """`[github]`: the App, its GitHub and the queue that the daemon serves."""

    app_id: int = Field(gt=0)
    private_key_file: Path
    api_url: str = "https://api.github.com"
    queue: str = Field(default="runferry", pattern=QUEUE_PATTERN)
    ca_file: Path | None = None
    oidc_issuer: str | None = None  # default: follows from api_url


def _ssh_address(text: str) -> str:
    address = urlsplit(f"//{text}")
    if address.netloc != text or not address.hostname or address.password or address.port == 0 or " " in text:
        raise ValueError("write it as [USER@]HOST[:PORT]")
    return text


def _cluster_folder(path: str) -> str:
    """Require an absolute path without the characters that mean something in Slurm's file patterns or in a mount."""
    if not path.startswith("/") or not path.isprintable() or set(path) & set("%\\,:|"):
        raise ValueError("must be an absolute path with none of % \\ , : |")
    return path


class SshConfig(ConfigSection):
    """The keys of a section whose commands and files may be on another host."""

    ssh: Annotated[str, AfterValidator(_ssh_address)] | None = None
    ssh_key_file: Path | None = None
    known_hosts_file: Path | None = None


def _command(line: str) -> str:
    if not line.strip() or line.lstrip().startswith("#") or "\0" in line:
        raise ValueError("each is a shell command, and none is empty or only a comment")
    return line


class TargetSection(ConfigSection):
    """The keys that every kind of target has."""

    max_jobs: int = Field(default=100, gt=0)
    poll_seconds: float = Field(default=10, gt=0)
    registries: tuple[str, ...] = ()  # names under [registries] whose logins its jobs pull with
    health_check: tuple[Annotated[str, AfterValidator(_command)], ...] = ()  # each must exit with 0
    health_check_seconds: int = Field(default=60, gt=0, le=3600)
    avoid_minutes: float = Field(default=60, gt=0, le=525_600)  # for a node that failed the check

    def is_on_login_node(self, spec: JobSpec) -> bool:
        """Whether the job runs here outside the scheduler."""
        return False


def _variable_name(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError("each is the name of an environment variable, without a value")
    return name


class BatchConfig(TargetSection, SshConfig):
    """The keys of every target that is a batch scheduler with a shared file system."""

    workspace: Annotated[str, AfterValidator(_cluster_folder)]
    setup: tuple[str, ...] = ()
    command_env: tuple[Annotated[str, AfterValidator(_variable_name)], ...] = ()  # never for jobs
    max_images_mb: int = Field(default=51200, ge=0)  # of the images that the workspace keeps; 0 keeps none


def _name_prefix(text: str) -> str:
    if not re.fullmatch(r"[\w.:+-]{0,64}", text, re.ASCII):
        raise ValueError("takes up to 64 letters, digits and _ . : + -")
    return text


class SlurmConfig(BatchConfig):
    """`[targets.NAME]` for a Slurm cluster."""

    kind: Literal["slurm"]
    defaults: dict[str, str | int | bool] = {}  # long sbatch options
    container_runtime: Literal["pyxis", "apptainer"] = "pyxis"
    job_name_prefix: Annotated[str, AfterValidator(_name_prefix)] = ""
    max_login_node_jobs: int = Field(default=4, gt=0)

    def is_on_login_node(self, spec: JobSpec) -> bool:
        return spec.login_node


PLAIN_ALLOWANCES = (
    "privileged", "host-network", "host-pid", "host-ipc", "host-port", "node-name", "unconfined", "external-ips",
)  # fmt: skip
NAMED_ALLOWANCES = (
    "host-path", "pvc", "storage-class", "csi", "volume", "secret", "config-map", "service-account", "capability",
    "priority-class", "resource-claim", "service-type", "queue", "label", "annotation",
)  # fmt: skip


def _known_allowance(entry: str) -> str:
    word, _, name = entry.partition(":")
    if entry not in PLAIN_ALLOWANCES and not (word in NAMED_ALLOWANCES and name):
        known = ", ".join([*PLAIN_ALLOWANCES, *(f"{word}:NAME" for word in NAMED_ALLOWANCES)])
        raise ValueError(f"{entry!r} is none of {known}")
    return entry


Allowance = Annotated[str, AfterValidator(_known_allowance)]


class KubernetesConfig(TargetSection):
    """`[targets.NAME]` for one namespace of a Kubernetes cluster."""

    kind: Literal["kubernetes"]
    namespace: str
    kubeconfig: Path | None = None  # None: in-cluster
    context: str | None = None
    queue: str | None = None  # a Kueue LocalQueue
    allow: tuple[Allowance, ...] = ()
    default_image: str | None = None  # for `run` jobs that name none
    helper_image: str | None = None  # carries source and files in and out of `run` jobs; default: the job's
    cache_claim: str | None = None  # a PersistentVolumeClaim that holds the jobs' caches
    gpu_resource: str = "nvidia.com/gpu"
    start_grace_seconds: float = Field(default=300, ge=0)  # for an image, Secret or volume that is not there
    schedule_grace_seconds: float = Field(default=900, ge=0)  # for a pod that fits no node, or no quota
    sidecar_grace_seconds: float = Field(default=300, ge=0)  # for the others, once the main container failed

    @model_validator(mode="after")
    def _has_image_for_health_check(self) -> "KubernetesConfig":
        if self.health_check and not self.helper_image:
            raise ValueError("health_check needs helper_image to run in, since a job chooses its own image")
        return self


class LocalConfig(TargetSection):
    """`[targets.NAME]` for jobs that run as processes on the daemon's host."""

    kind: Literal["local"]
    workspace: str | None = None  # default: in the state folder
    setup: tuple[str, ...] = ()


TargetConfig = Annotated[SlurmConfig | KubernetesConfig | LocalConfig, Field(discriminator="kind")]


class StorageConfig(ConfigSection):
    """`[storage]`: the S3 bucket for complete logs, artifacts and badges."""

    bucket: str
    endpoint_url: str | None = None
    region: str | None = None
    prefix: str = "runferry"
    retention_days: float = Field(default=30, gt=0)


class SecretConfig(ConfigSection):
    """`[secrets.NAME]`: a secret that a repository's policy can grant."""

    file: Path


class RegistryConfig(ConfigSection):
    """The operator's login at the registry whose host name is this section's key."""

    username: str | None = None
    password_file: Path | None = None
    plain_http: bool = False
    ca_file: Path | None = None
    auth_host: str | None = None  # its token service, where that is another host; the login goes there too


class DestinationConfig(SshConfig):
    """`[destinations.NAME]`: a place that `publish` can copy files to."""

    path: str  # a folder, here or on `ssh`; or s3://bucket/prefix
    url: str | None = None  # a template with {folder}


class MonitoringConfig(ConfigSection):
    """`[monitoring]`: where `/metrics` and `/healthz` listen."""

    port: int = Field(ge=0, le=65535)
    host: str = "127.0.0.1"


class HousekeepingConfig(ConfigSection):
    """`[housekeeping]`: how long things are kept, and how much room they may take."""

    record_days: float = Field(default=90, gt=0)
    max_record_mb: int = Field(default=1024, gt=0)  # past it, finished requests go after a day, oldest first
    log_days: float = Field(default=7, gt=0)
    workspace_hours: float = Field(default=24, ge=0)
    cache_days: float = Field(default=14, gt=0)  # since a job last had it
    max_cache_mb: int = Field(default=102400, gt=0)  # of each cache
    orphan_grace_seconds: float = Field(default=300, ge=0)
    max_log_mb: int = Field(default=2048, gt=0)  # of one job
    max_spool_mb: int = Field(default=4096, gt=0)  # of all finished jobs; the oldest go first
    max_mirror_mb: int = Field(default=4096, ge=0)  # of all git mirrors; those used longest ago go first
    min_free_mb: int = Field(default=200, ge=0)


class Config(ConfigSection):
    """The whole config."""

    state_dir: Path
    github: GitHubConfig
    sealing_key_files: tuple[Path, ...] = ()  # the first is current; the others still open secrets
    jobs_share_my_account: bool = False  # allows targets whose jobs can reach the daemon's keys or config
    time_zone: str = "UTC"  # of `${{ date }}`
    repos: dict[str, RepoConfig] = {}
    targets: dict[str, TargetConfig] = {}
    storage: StorageConfig | None = None
    secrets: dict[str, SecretConfig] = {}
    registries: dict[str, RegistryConfig] = {}
    destinations: dict[str, DestinationConfig] = {}
    monitoring: MonitoringConfig | None = None
    housekeeping: HousekeepingConfig = HousekeepingConfig()

    @property
    def instance(self) -> str:
        """Names this daemon on clusters. It survives a lost state folder, since it needs only the config."""
        github = self.github
        return hashlib.sha256(f"{github.app_id} {github.queue.lower()}".encode()).hexdigest()[:8]

    def policy(self, origin: Origin) -> Policy | None:
        """What a request from this origin may do. None if its repository is not listed."""
        section = self.repo_section(origin.repository.name)
        return section and section.policy_for(origin)

    def repo_section(self, repository: str) -> RepoConfig | None:
        """The repository's own section, else its owner's. GitHub's names ignore case."""
        sections = {name.lower(): section for name, section in self.repos.items()}
        name = repository.lower()
        return sections.get(name) or sections.get(name.partition("/")[0] + "/*")
