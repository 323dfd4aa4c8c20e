"""How the operator's commands and the daemon talk: through files in a private folder of the state folder.

That needs no port, works over NFS, and keeps an order until a stopped daemon starts. An order is a
file's name and the health report is rewritten in place, so both still work on a full disk. All of it blocks.
"""

import os
import socket
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import quote, unquote

from pydantic import ValidationError

from runferry.model.common.base import Value
from runferry.model.common.files import replacing
from runferry.model.config.sections import Config

VERSION = version("runferry")  # read at the start, since an upgrade changes it under a running daemon
HEARTBEAT_SECONDS = 10
SILENT_SECONDS = 120  # NFS may show another host's write a minute late
HEALTH_BYTES = 32 * 1024
REASON_CHARACTERS = 200
DRAIN = "drain"
STANDBY = "standby-"  # then a host's name
NODE = "node,"  # then the parts of a NodeOrder
DRAIN_TARGET, CANCEL, RELOAD = "drain-target-", "cancel-", "reload-"  # how the other orders' names start

Subject = Literal["request", "job"]


class NodeOrder(NamedTuple):
    """An order to avoid a node, or to clear it."""

    verb: str  # avoid or clear
    target: str
    node: str

    @property
    def name(self) -> str:
        return NODE + ",".join(quote(part, safe="") for part in self)

    @classmethod
    def from_name(cls, name: str) -> "NodeOrder | None":
        parts = name.removeprefix(NODE).split(",")
        return cls(*map(unquote, parts)) if name.startswith(NODE) and len(parts) == len(cls._fields) else None


class Trouble(Value):
    """One service that is failing, and since when."""

    service: str  # github, installations, queue, record, storage or target
    name: str = ""  # of the target or repository
    since: float
    error: str


class QuotaLeft(Value):
    """What one installation has left of one of GitHub's hourly quotas."""

    installation: int
    resource: str
    limit: int
    remaining: int
    resets_at: float


class RejectedReload(Value):
    """The last reload failed, so the daemon runs with an older config than the file holds."""

    at: float
    error: str


class ConfigInUse(Value):
    """The config that the daemon last took, for commands that find an error in the file."""

    file: Path
    config: Config


class Health(Value):
    """The daemon's health report, which holds what the record does not."""

    host: str
    pid: int
    version: str
    started_at: float
    lease_holder: str = ""
    written_at: float = 0
    stopped: bool = False
    holds: dict[str, str] = {}
    outages: tuple[Trouble, ...] = ()
    budgets: tuple[QuotaLeft, ...] = ()
    missing_repositories: tuple[str, ...] = ()
    stuck_loops: tuple[str, ...] = ()
    drained_targets: tuple[str, ...] = ()
    rejected_reload: RejectedReload | None = None

    @classmethod
    def of_this_process(cls, started_at: float, lease_holder: str = "") -> "Health":
        host, pid = socket.gethostname(), os.getpid()
        return cls(host=host, pid=pid, version=VERSION, started_at=started_at, lease_holder=lease_holder)

    def state(self, now: float) -> Literal["running", "stopped", "silent"]:
        if self.stopped or (self.host == socket.gethostname() and not Path(f"/proc/{self.pid}").exists()):
            return "stopped"
        return "running" if now - self.written_at < SILENT_SECONDS else "silent"


class Control:
    """The folder `control`: the operator's orders, and the daemon's health report and config."""

    def __init__(self, state_dir: Path, standby_on: str = "") -> None:
        """With `standby_on`, the health report is that of the standby on this host."""
        self._folder = state_dir / "control"
        self._health = self._folder / (f"{STANDBY}{standby_on}.json" if standby_on else "health.json")
        self._config = self._folder / "config.json"

    def create(self) -> None:
        self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)

    def orders(self) -> set[str]:
        """The names of the waiting orders. The folder holds other files too."""
        names = (path.name for path in self._folder.glob("*"))
        return {
            name for name in names if name == DRAIN or name.startswith((DRAIN_TARGET, CANCEL, NODE, RELOAD))
        }

    def drained_targets(self) -> dict[str, str]:
        """The operator's reason for each, which may be empty."""
        reasons = {}
        for path in self._folder.glob(f"{DRAIN_TARGET}*"):
            with suppress(FileNotFoundError):  # it was lifted just now
                reasons[path.name.removeprefix(DRAIN_TARGET)] = path.read_text("utf-8", errors="replace")
        return reasons

    def give(self, order: str, reason: str = "") -> None:
        self.create()
        (self._folder / order).touch(0o600)
        if reason:
            (self._folder / order).write_text(reason, "utf-8")

    def take_back(self, *orders: str) -> None:
        for order in orders:
            (self._folder / order).unlink(missing_ok=True)

    def write_health(self, health: Health) -> None:
        self.create()
        with os.fdopen(os.open(self._health, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(health.model_dump_json().encode().ljust(HEALTH_BYTES))
            file.truncate()

    def read_health(self) -> Health | None:
        """None if no daemon has run yet."""
        for _ in range(5):
            try:
                return Health.model_validate_json(self._health.read_bytes())
            except FileNotFoundError:
                break
            except ValidationError:  # it is being rewritten
                time.sleep(0.02)
        return None

    def write_config(self, in_use: ConfigInUse) -> None:
        self.create()
        with replacing(self._config) as draft:
            draft.write_text(in_use.model_dump_json(exclude_unset=True), "utf-8")

    def read_config(self) -> ConfigInUse | None:
        """None if no daemon has stored one that this user and version can read."""
        try:
            return ConfigInUse.model_validate_json(self._config.read_bytes())
        except (OSError, ValidationError):
            return None

    def running_daemon(self) -> Health | None:
        health = self.read_health()
        return health if health and health.state(time.time()) == "running" else None

    def standbys(self) -> list[Health]:
        hosts = sorted(path.stem.removeprefix(STANDBY) for path in self._folder.glob(f"{STANDBY}*.json"))
        reports = filter(None, (Control(self._folder.parent, host).running_daemon() for host in hosts))
        daemon = self.read_health()  # a standby's last heartbeat may land after it has taken over
        return [each for each in reports if not daemon or (each.host, each.pid) != (daemon.host, daemon.pid)]


def cancel_order(subject: Subject, row_id: str) -> str:
    return f"{CANCEL}{subject}-{row_id}"


def drain_order(target: str) -> str:
    return f"{DRAIN_TARGET}{target}"
