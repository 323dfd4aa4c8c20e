"""Wires the daemon together. The clock, GitHub, storage and the targets can be handed in."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

from runferry.daemon import cancel, dispatch, followup, lease, observe, sweep
from runferry.daemon.admit import Admitter
from runferry.daemon.finish import Finisher
from runferry.daemon.intake import Intake
from runferry.daemon.logs import LogReader
from runferry.daemon.looping import repeat
from runferry.daemon.maskers import Maskers
from runferry.daemon.parts import Parts, Status, TargetState
from runferry.daemon.report.closing import Closer
from runferry.daemon.report.writer import CheckWriter
from runferry.daemon.sources import Sources
from runferry.daemon.submit import Submitter
from runferry.daemon.upload.loop import keep_uploading
from runferry.daemon.watch import Watcher
from runferry.errors import RunferryError, UnavailableError
from runferry.github.api import Api
from runferry.github.auth import derive_key, load_app_key
from runferry.github.transport import Transport, open_transport
from runferry.model.base import Clock
from runferry.model.config import Config, TargetConfig
from runferry.nightly.pinning import pin_images
from runferry.outage import Outage
from runferry.store import database
from runferry.store.record import Record
from runferry.store.spool import Spool
from runferry.store.storage import Storage, open_storage
from runferry.targets.interface import Site, Target
from runferry.targets.kinds import kind_of
from runferry.trust.admission import Admission

LEASE_WAIT_SECONDS = 10  # at the start, so that a second daemon takes no request before it ends

OpenTarget = Callable[[TargetConfig, Site], Target]


def open_configured_target(config: TargetConfig, site: Site) -> Target:
    return kind_of(config).open_target(config, site)


@asynccontextmanager
async def open_parts(
    config: Config,
    *,
    clock: Clock = time.time,
    transport: Transport | None = None,
    storage: Storage | None = None,
    open_target: OpenTarget = open_configured_target,
    is_locked: bool = False,
) -> AsyncIterator[Parts]:
    """Locks the state folder, unless the caller has, and loads the record. Contacts nothing."""
    async with AsyncExitStack() as stack:
        key = await asyncio.to_thread(load_app_key, config.github.private_key_file)
        if not is_locked:
            stack.enter_context(await asyncio.to_thread(database.lock_state_dir, config.state_dir))
        record = await asyncio.to_thread(lambda: Record(database.connect(config.state_dir), clock))
        stack.callback(record.disconnect)
        transport = transport or await stack.enter_async_context(open_transport(config.github.ca_file))
        if config.storage and not storage:
            storage = await stack.enter_async_context(open_storage(config.storage))

        maskers = Maskers(config, record, derive_key(key))
        targets = {}
        for name, section in config.targets.items():
            poll_now = asyncio.Event()
            site = Site(name, config.instance, config.state_dir, clock, poll_now.set, maskers.of_mark)
            outage = Outage("target", clock, target=name)
            targets[name] = TargetState(name, section, open_target(section, site), outage, poll_now)
        spool = Spool(config.state_dir, config.housekeeping.max_log_mb << 20)
        api = Api(config.github, key, transport, clock)
        yield Parts(config, clock, record, spool, api, targets, storage, maskers, Status(clock))


async def run_daemon(
    parts: Parts, on_ready: Callable[[], None] = lambda: None, admission: Admission | None = None
) -> None:
    """Run until cancelled, which leaves jobs running. Raises RunferryError if another daemon holds a target."""
    try:
        async with asyncio.TaskGroup() as connections:
            for target in parts.targets.values():
                connections.create_task(_keep_connected(parts, target))
            try:
                await _run_loops(parts, on_ready, admission)
            finally:
                with suppress(UnavailableError):
                    await parts.record.commit()
                await asyncio.gather(*(lease.give_up(parts, target) for target in parts.targets.values()))
    except* RunferryError as errors:
        first: BaseException = errors
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        raise first from None


async def _keep_connected(parts: Parts, target: TargetState) -> None:
    await repeat(parts, f"connect:{target.name}", target.backend.serve, endless=True)


async def _run_loops(parts: Parts, on_ready: Callable[[], None], admission: Admission | None) -> None:
    async with asyncio.TaskGroup() as tasks:
        await _take_leases(parts, tasks)
        sources, watcher, wrote_summary = Sources(parts, tasks), Watcher(parts), asyncio.Event()
        writer = CheckWriter(parts, wrote_summary)
        pin = partial(pin_images, parts.config, parts.clock)
        admission = admission or Admission(parts.config, parts.api, parts.clock, pin)
        loops = [
            Intake(parts, tasks, Admitter(parts, admission), watcher).run(),
            dispatch.run(parts),
            watcher.run(),
            writer.run(),
            Closer(parts, writer, wrote_summary).run(),
            keep_uploading(parts),
            followup.run(parts),
        ]
        for target in parts.targets.values():
            loops += [
                Submitter(parts, target, sources).run(),
                observe.run(parts, target),
                LogReader(parts, target, Finisher(parts, tasks)).run(),
                cancel.run_cancels(parts, target),
                cancel.run_releases(parts, target),
                sweep.run(parts, target),
            ]
        for loop in loops:
            tasks.create_task(loop)
        on_ready()


async def _take_leases(parts: Parts, tasks: asyncio.TaskGroup) -> None:
    tried = {name: asyncio.Event() for name in parts.targets}
    for name, target in parts.targets.items():
        tasks.create_task(lease.run(parts, target, tried[name]))
    with suppress(TimeoutError):
        async with asyncio.timeout(LEASE_WAIT_SECONDS):
            for event in tried.values():
                await event.wait()
