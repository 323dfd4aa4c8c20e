"""Wires the daemon together. The clock, GitHub, storage and the targets can be handed in."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from functools import partial

from runferry.daemon import followup
from runferry.daemon.attempts import cancel, observe
from runferry.daemon.attempts.logs import LogReader
from runferry.daemon.attempts.recovery import Recovery
from runferry.daemon.attempts.slots import Slots
from runferry.daemon.attempts.staging import Sources
from runferry.daemon.attempts.submit import Submitter
from runferry.daemon.cleanup import sweep
from runferry.daemon.cleanup.caches import CacheKeeper
from runferry.daemon.coordination import leases
from runferry.daemon.coordination.ownership import Ownership
from runferry.daemon.core.context import DaemonContext, Status, TargetState
from runferry.daemon.core.loops import repeat
from runferry.daemon.core.maskers import Maskers
from runferry.daemon.intake.admission import Admitter
from runferry.daemon.intake.cancel_watch import Watcher
from runferry.daemon.intake.orders import drained_until
from runferry.daemon.intake.polling import Intake
from runferry.daemon.report.statuses import Closer
from runferry.daemon.report.writer import CheckWriter
from runferry.daemon.scheduling import dispatch, outputs
from runferry.daemon.upload.loop import keep_uploading
from runferry.errors import RunferryError, UnavailableError
from runferry.followup.promotion import pin_images
from runferry.github.api import Api, derive_key, load_app_key
from runferry.github.source.fetcher import SourceFetcher
from runferry.github.transport import Transport, open_transport
from runferry.model.common.base import Clock
from runferry.model.config.sections import Config, TargetConfig
from runferry.outage import Outage
from runferry.store import database
from runferry.store.lock import StateLock
from runferry.store.record import Record
from runferry.store.spool import Spool
from runferry.store.storage import Storage, open_storage
from runferry.targets.interface import Site, Target
from runferry.targets.kinds import kind_of
from runferry.trust.admission import Admission

OpenTarget = Callable[[TargetConfig, Site], Target]


def open_configured_target(config: TargetConfig, site: Site) -> Target:
    return kind_of(config).open_target(config, site)


@asynccontextmanager
async def open_context(
    config: Config,
    *,
    clock: Clock = time.time,
    transport: Transport | None = None,
    storage: Storage | None = None,
    open_target: OpenTarget = open_configured_target,
    lock: StateLock | None = None,
    open_source_fetcher: Callable[[Config, Api], SourceFetcher] = SourceFetcher,
) -> AsyncIterator[DaemonContext]:
    """Locks the state folder, unless the caller has, and loads the record. Contacts nothing."""
    async with AsyncExitStack() as stack:
        key = await asyncio.to_thread(load_app_key, config.github.private_key_file)
        if lock is None:
            lock = stack.enter_context(closing(await asyncio.to_thread(StateLock, config.state_dir)))
        record = await asyncio.to_thread(
            lambda: Record(database.connect(config.state_dir), clock, lock.successor)
        )
        stack.callback(record.disconnect)
        transport = transport or await stack.enter_async_context(open_transport(config.github.ca_file))
        if config.storage and not storage:
            storage = await stack.enter_async_context(open_storage(config.storage))

        maskers = Maskers(config, record, derive_key(key))
        targets, min_free = {}, config.housekeeping.min_free_mb << 20
        for name, section in config.targets.items():
            poll_now = asyncio.Event()
            site = Site(
                name,
                config.instance,
                config.state_dir,
                clock,
                poll_now.set,
                maskers.of_mark,
                min_free,
                max_store_bytes=config.housekeeping.max_mirror_mb << 20,
            )
            outage = Outage("target", clock, target=name)
            targets[name] = TargetState(name, section, open_target(section, site), outage, poll_now)
        spool = Spool(config.state_dir, config.housekeeping.max_log_mb << 20, min_free)
        api = Api(config.github, key, transport, clock)
        fetcher = open_source_fetcher(config, api)
        yield DaemonContext(
            config, clock, record, spool, api, targets, storage, maskers, Status(clock), fetcher
        )


async def run_daemon(
    context: DaemonContext, on_ready: Callable[[], None] = lambda: None, admission: Admission | None = None
) -> None:
    """Run until cancelled, which leaves jobs running. Raises RunferryError if another daemon holds a target."""
    try:
        async with asyncio.TaskGroup() as connections:
            for target in context.targets.values():
                connect = repeat(context, f"connect:{target.name}", target.backend.serve, endless=True)
                connections.create_task(connect)
            try:
                await _run_loops(context, on_ready, admission)
            finally:
                with suppress(UnavailableError):
                    await context.record.commit()
                await asyncio.gather(
                    *(leases.give_up(context, target) for target in context.targets.values())
                )
    except* RunferryError as errors:
        first: BaseException = errors
    while isinstance(first, BaseExceptionGroup):
        first = first.exceptions[0]
    raise first from None  # inside `except*`, Python before 3.11.4 would wrap it in a group again


async def _run_loops(
    context: DaemonContext, on_ready: Callable[[], None], admission: Admission | None
) -> None:
    """Start the loops. Each reads the record, does one thing and writes it back, and none waits for another.

    A loop that is handed another one tells it of work, or asks what it knows from memory.

    GitHub ─▶ intake ─▶ dispatch ─▶ submit ─▶ observe ─▶ logs ─▶ dispatch ─▶ writer ─▶ closer ─▶ GitHub
                 └────▶ sources ──────┘         watcher ─▶ cancel      └────▶ followup, upload
    """
    async with asyncio.TaskGroup() as tasks:
        await leases.Leases(context).start(tasks)
        sources, watcher = Sources(context, tasks), Watcher(context)
        ownership = Ownership(context, tasks)
        recovery = Recovery(context, ownership)
        writer = CheckWriter(context, ownership)
        pin = partial(pin_images, context.config, context.clock)
        admission = admission or Admission(
            context.config, context.api, context.clock, pin, partial(drained_until, context)
        )
        loops = [
            # Polls each repository's queue, and admits or refuses what it finds.
            Intake(context, tasks, Admitter(context, admission), watcher).run(),
            # Makes sure that no other daemon, and no later state of this one, has a request already.
            ownership.run(),
            # Downloads each request's source, copies it to the targets, and clears it away at the end.
            sources.run(),
            # Lets a job go when its needs are met, requests allocations, and gives the request its verdict.
            dispatch.run(context),
            # Puts the outputs of its needs into a job, and has the policy judge it again.
            outputs.run(context),
            # Notices that a request was withdrawn, or that its CI job or pull request has ended.
            watcher.run(),
            # Writes checks until GitHub shows what the record says.
            writer.run(),
            # Posts deployment statuses, and closes requests that need nothing more.
            Closer(context, ownership, writer).run(),
            # Copies logs and artifacts to storage.
            keep_uploading(context),
            # Publishes, promotes, keeps the failure issue and bisects, after the verdict.
            followup.run(context),
        ]
        for target in context.targets.values():
            slots = Slots(context, target, sources, ownership, recovery)
            loops += [
                # Shares out the target's free slots, and submits each job exactly once.
                Submitter(context, target, tasks, slots, sources, recovery).run(),
                # Asks the scheduler about all live attempts in one query.
                observe.run(context, target, tasks, recovery),
                # Spools their output, and gives each ended attempt a retry or a verdict.
                LogReader(context, target, tasks).run(),
                # Cancels jobs until the scheduler confirms it.
                cancel.run_cancels(context, target, tasks),
                # Removes the secrets and objects that ended attempts still hold.
                cancel.run_releases(context, target, tasks),
                # Removes orphans and expired workspaces.
                sweep.run(context, target),
                # Removes caches that are unused or too large.
                CacheKeeper(context, target).run(),
            ]
        for loop in loops:
            tasks.create_task(loop)
        on_ready()
        await context.record.taken_over.wait()
        raise RunferryError(f"Another daemon has taken over {context.config.state_dir}, so this one ends")
