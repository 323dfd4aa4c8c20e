"""What every loop is handed: the record, the outside world, and what the daemon knows of its own health."""

import asyncio
import math
import socket
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import structlog

from runferry.daemon.core.maskers import Maskers
from runferry.event_loop import SharedLock, loop_time
from runferry.github.api import Api
from runferry.github.source.fetcher import SourceFetcher
from runferry.model.common.base import Clock
from runferry.model.config.sections import Config, TargetConfig
from runferry.model.data.state import Attempt, AttemptStage, Job, Request
from runferry.model.protocol.texts import DaemonName
from runferry.model.rules.progress import is_stopping
from runferry.outage import Outage
from runferry.store.control import RejectedReload
from runferry.store.record import Record
from runferry.store.spool import Spool
from runferry.store.storage import Storage
from runferry.targets.interface import Handle, Target
from runferry.trust.exposure import JobAccess, why_closed_to_untrusted

TRANSFERS_AT_ONCE = 4
STUCK_SECONDS = 1800  # longer than any call's own timeout


@dataclass
class TargetState:
    """A configured target, with its health and the events that wake its loops."""

    name: str
    config: TargetConfig
    backend: Target
    outage: Outage
    poll_now: asyncio.Event
    read_logs_now: asyncio.Event = field(default_factory=asyncio.Event)
    leased_until: float = -math.inf  # event loop time
    is_surveyed: bool = True  # False after a start, until the attempts that it has are in the record
    access: JobAccess | None = None  # None until it is probed, which comes before the lease
    other_holder: str | None = None  # set while another daemon seems to hold the lease
    drained: str | None = None  # why the operator lets no job be submitted, in the words that checks show
    # Large files are read a chunk at a time in these slots. Test reports and artifacts each have their own.
    transfer_slots: defaultdict[str, asyncio.Semaphore] = field(
        default_factory=lambda: defaultdict(lambda: asyncio.Semaphore(TRANSFERS_AT_ONCE))
    )
    _poll_timer: asyncio.TimerHandle | None = None

    @property
    def leased(self) -> bool:
        return loop_time() < self.leased_until

    @property
    def is_usable(self) -> bool:
        """Whether a job that has other targets should wait for this one."""
        return self.leased and not self.outage.error and not self.drained

    def poll_soon(self) -> None:
        """Poll once submits have paused for a second, so that a burst of them costs one query."""
        if self._poll_timer:
            self._poll_timer.cancel()
        self._poll_timer = asyncio.get_running_loop().call_later(1, self.poll_now.set)


@dataclass
class Status:
    """What only the running daemon knows of itself. The watchdog, `status` and the metrics read it."""

    clock: Clock
    reloading: bool = False  # the next config's loops take over the leases
    predecessor: str | None = None  # the lease holder that this daemon, as a standby, took over from
    busy_since: dict[str, float] = field(default_factory=dict)  # loop -> event loop time of its pass's start
    loop_errors: dict[str, str] = field(default_factory=dict)  # what each failing loop last logged
    outages: dict[tuple[str, str], Outage] = field(default_factory=dict)  # those that loops keep
    missing: set[str] = field(default_factory=set)  # listed repositories that the App is not installed on
    other_daemons: dict[str, DaemonName] = field(default_factory=dict)  # by repository
    refused: int = 0
    rejected_reload: RejectedReload | None = None
    finished: Counter[tuple[str, str, str]] = field(default_factory=Counter)  # by target, conclusion, cause

    @property
    def stuck_loops(self) -> list[str]:
        return [name for name, since in self.busy_since.items() if loop_time() - since > STUCK_SECONDS]

    def outage(self, service: str, **fields: str) -> Outage:
        outage = Outage(service, self.clock, **fields)
        return self.outages.setdefault((service, outage.name), outage)


@dataclass
class DaemonContext:
    """Everything that the loops share. It is built from one config, so a reload makes a new one."""

    config: Config
    clock: Clock
    record: Record
    spool: Spool
    api: Api
    targets: dict[str, TargetState]
    storage: Storage | None
    maskers: Maskers
    status: Status
    source_fetcher: SourceFetcher
    admission_blockers: dict[str, str] = field(default_factory=dict)  # each one's reason, by its source
    trims_workspaces: bool = True  # `try --keep` leaves even the checkouts of jobs that passed
    config_file: Path | None = None
    # Admission shares this while it takes the files of finished requests. Expiry has it alone to remove any.
    finished_files: SharedLock = field(default_factory=SharedLock)

    @cached_property
    def name(self) -> DaemonName:
        return DaemonName.make(self.record.created_at, socket.gethostname(), self.config.state_dir)

    def attempts_on(self, target: TargetState, *stages: AttemptStage) -> Iterator[tuple[Job, Attempt]]:
        """The target's attempts in these stages, each with its job. The caller may await between two."""
        for job in list(self.record.jobs()):
            for attempt in job.all_attempts:
                if attempt.stage in stages and attempt.target == target.name and attempt.role != "found":
                    yield job, attempt

    def why_closed_to_untrusted(self, target: str) -> str | None:
        """Why no untrusted request may use the target, by what the probes have shown."""
        probed = {name: each.access for name, each in self.targets.items() if each.access}
        reason = why_closed_to_untrusted(self.config, target, probed)
        return reason and f"trusted: {reason}"

    def log(self, row: Request | Job) -> Any:
        """A logger whose lines name the request and repository, and for a job its target and scheduler id."""
        request_id = row.request_id if isinstance(row, Job) else row.id
        request = self.record.requests.get(request_id) if isinstance(row, Job) else row  # it may have closed
        repository = request.origin.repository.name if request else None
        fields: dict[str, object] = {"request": request_id, "repository": repository}
        if isinstance(row, Job):
            native_id = row.attempts[-1].native_id if row.attempts else None
            fields |= {"job": row.id, "target": row.target, "native_id": native_id}
            if row.spec.is_allocation:
                fields["allocation"] = row.spec.key
        return structlog.get_logger().bind(**fields)


def handle_of(job: Job, attempt: Attempt | None = None) -> Handle:
    """A handle for a call to a target: of this attempt, or else of the job's latest."""
    attempt = attempt or job.attempts[-1]
    return Handle(
        job.request_id,
        job.spec,
        attempt,
        stopping=is_stopping(job, attempt),
        only_log_end=job.log.dropped > 0,
        is_candidate=attempt.role != "chosen",
        had_ended=attempt.outcome is not None,
    )
