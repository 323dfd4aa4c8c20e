"""The daemon as a process: signals, reloads, standing by, and the loops that only `serve` runs."""

import asyncio
import ctypes
import gc
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path

import structlog

from runferry.daemon.app import open_context, run_daemon
from runferry.daemon.cleanup import state_folder
from runferry.daemon.core.context import DaemonContext
from runferry.daemon.core.loops import repeat
from runferry.daemon.intake import orders
from runferry.daemon.process import systemd
from runferry.daemon.process.reload import Reloads, check_change, read_config
from runferry.daemon.process.status_report import HealthReporter
from runferry.errors import DiskError, RunferryError
from runferry.event_loop import end_tasks, in_background
from runferry.model.config.sections import Config
from runferry.store.control import HEARTBEAT_SECONDS, VERSION, Control, Health
from runferry.store.lock import LOOK_SECONDS, InUseError, StateLock, lock_file
from runferry.trust.exposure import SAFE_LAYOUTS, own_user

log = structlog.get_logger()

STOP_SECONDS = 4
THREADS = 24  # so that a few slow files cannot keep the others waiting
CONTROL_SECONDS = 1
GC_THRESHOLD = 5000  # at 700, what each pass over all jobs holds for a moment brings on full collections
SWITCH_SECONDS = 0.0005  # after each system call the loop waits this long for every thread that computes

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it


async def serve(config_file: Path, standby: bool = False) -> None:
    """Run until SIGTERM or SIGINT. Jobs keep running."""
    gc.collect()
    gc.freeze()  # a full collection stalls the loop, and need not visit what was imported
    gc.set_threshold(GC_THRESHOLD)
    sys.setswitchinterval(SWITCH_SECONDS)
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(THREADS))
    service = Service(config_file)
    running = asyncio.create_task(service.run(standby))
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, _stop, running)
    loop.add_signal_handler(signal.SIGHUP, service.reloads.asked.set)
    await asyncio.wait([running])
    if not running.cancelled():
        running.result()


def _stop(running: asyncio.Task[None]) -> None:
    if running.cancelling():
        return
    systemd.notify("STOPPING=1")
    log.info("daemon.stopping")
    running.cancel()
    deadline = threading.Timer(STOP_SECONDS, os._exit, [0])  # the record is safe at any moment
    deadline.daemon = True
    deadline.start()


class Service:
    """Runs the daemon with one config after another.

    A reload restarts the loops within the process, which disturbs no job. The lock and the leases are kept
    meanwhile, since a second daemon may be trying for them every few seconds.
    """

    def __init__(self, config_file: Path) -> None:
        self.reloads = Reloads(config_file)
        self._config_file = config_file
        self._started_at = time.time()
        self._proven: Config | None = None  # the last config with which the daemon became ready
        self._ready = asyncio.Event()
        self._lock: StateLock | None = None
        self._predecessor: str | None = None
        self._open_requests: set[str] = set()  # when memory was last looked after

    async def run(self, standby: bool) -> None:
        config = await asyncio.to_thread(read_config, self._config_file)
        with ExitStack() as locks:
            if not standby:
                self._lock = await asyncio.to_thread(StateLock, config.state_dir)
            elif taken := await stand_by(config.state_dir, locks):
                self._lock, self._predecessor = taken
                config = await asyncio.to_thread(read_config, self._config_file)  # weeks may have passed
            else:
                return
            locks.callback(self._lock.close)
            while True:
                try:
                    config = await self._run_with(config)
                except RunferryError as error:
                    if self._proven is None or self._proven is config:
                        raise
                    self.reloads.reject(error)
                    config = self._proven

    async def _run_with(self, config: Config) -> Config:
        """Run the loops with this config until a reload is accepted, and return the new config."""
        self._ready.clear()
        async with AsyncExitStack() as stack:
            context = await stack.enter_async_context(open_context(config, lock=self._lock))
            context.config_file = self._config_file
            context.status.predecessor = self._predecessor
            context.status.reloading = self._proven is not None
            if config.monitoring:
                from runferry.daemon.process.metrics import serving

                await stack.enter_async_context(serving(context, config.monitoring))
            control = Control(config.state_dir)
            reporter = HealthReporter(context, control, self._started_at)
            reloading = asyncio.create_task(self._next_config(context))
            working = asyncio.create_task(self._work(context, control, reporter))
            try:
                await asyncio.wait([reloading, working], return_when=asyncio.FIRST_COMPLETED)
            finally:
                await end_tasks(reloading, working)
                if reloading.cancelled() and not context.record.taken_over.is_set():
                    with suppress(OSError):
                        await reporter.report_stop()
            if not working.cancelled():
                working.result()  # it ends only with an error
            return reloading.result()

    async def _work(self, context: DaemonContext, control: Control, reporter: HealthReporter) -> None:
        async def attend() -> float:
            with suppress(DiskError):  # the order stays, and the report says why
                await context.record.commit()
            if context.record.taken_over.is_set():
                return CONTROL_SECONDS
            given = await asyncio.to_thread(control.orders)
            with suppress(DiskError):
                await orders.obey(context, control, given)
            answered = await self.reloads.attend(context.status, control, given)
            await reporter.report()
            if answered:
                await asyncio.to_thread(control.take_back, *answered)
            before, self._open_requests = self._open_requests, set(context.record.requests)
            await release_memory(before, self._open_requests)
            return CONTROL_SECONDS

        await state_folder.watch_disk(context)
        with suppress(OSError):
            await attend()  # before any loop starts, so that a drain or cancel holds from the first moment
        chores = [
            repeat(context, "control", attend),
            state_folder.run(context),
            systemd.feed_watchdog(context.status),
        ]
        tasks = [asyncio.create_task(chore) for chore in chores]
        try:
            await run_daemon(context, lambda: self._announce(context))
        finally:
            await end_tasks(*tasks)

    def _announce(self, context: DaemonContext) -> None:
        config = context.config
        if self._proven is not config:  # otherwise it is back at its old config, after a reload has failed
            if self._proven is None:
                log.info(
                    "daemon.started", version=VERSION, instance=config.instance, queue=config.github.queue,
                    targets=list(config.targets), requests=len(context.record.requests),
                )  # fmt: skip
            else:
                log.info("config.reloaded", targets=list(config.targets), repositories=list(config.repos))
            targets = context.targets.values()
            if exposing := [each.name for each in targets if each.access and each.access.reaches_daemon]:
                log.warning("keys.exposed", targets=exposing, user=own_user(), fix=SAFE_LAYOUTS)
            self.reloads.accept(config)
        self._proven, context.status.reloading = config, False
        self._ready.set()
        systemd.notify("READY=1")

    async def _next_config(self, context: DaemonContext) -> Config:
        await self._ready.wait()
        while True:
            await self.reloads.asked.wait()
            self.reloads.begin()
            systemd.notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
            try:
                config = await asyncio.to_thread(read_config, self._config_file)
                check_change(context, config)
                context.status.reloading = True
                return config
            except Exception as error:  # whatever is wrong with the new one, the old one works
                self.reloads.reject(error)
                systemd.notify("READY=1")


async def stand_by(state_dir: Path, locks: ExitStack) -> tuple[StateLock, str | None] | None:
    """Wait until the daemon that has the state folder is gone, on this host or on another.

    Returns the folder's lock, and the holder of the leases that came free with it.
    None says that this host has a standby already, so that cron may start one every minute.
    """
    try:
        locks.enter_context(await asyncio.to_thread(lock_file, state_dir / f"standby-{socket.gethostname()}"))
    except InUseError:
        return None
    async with in_background(_report_standby(state_dir)):
        return await _take_over(state_dir)


async def _report_standby(state_dir: Path) -> None:
    """Keep the report by which `status` knows of this standby."""
    health = Health.of_this_process(time.time())

    async def write(stopped: bool) -> None:
        report = health.model_copy(update={"written_at": time.time(), "stopped": stopped})
        with suppress(OSError):
            await asyncio.to_thread(Control(state_dir, health.host).write_health, report)

    try:
        while True:
            await write(stopped=False)
            await asyncio.sleep(HEARTBEAT_SECONDS)
    finally:
        await write(stopped=True)


async def _take_over(state_dir: Path) -> tuple[StateLock, str | None]:
    has_waited = False
    while True:
        try:
            lock = await asyncio.to_thread(StateLock, state_dir)
        except InUseError as error:
            if not has_waited:
                log.info("daemon.standing_by", reason=str(error))
            has_waited = True
            await asyncio.sleep(LOOK_SECONDS)
        else:
            # Only a daemon that was seen in this very folder is known to be gone. A copy of a folder proves nothing.
            health = await asyncio.to_thread(Control(state_dir).read_health) if has_waited else None
            is_remote = health and health.host != socket.gethostname()
            return lock, health.lease_holder if health and is_remote else None


async def release_memory(open_before: Set[str], open_now: Set[str]) -> None:
    """If a request has ended, give its memory back. glibc would keep it, and a login node is shared."""
    if open_before <= open_now:
        return
    if not open_now:
        gc.collect()  # closed connections refer to themselves. This stalls the loop, so no job may be open
    if _malloc_trim:
        await asyncio.to_thread(_malloc_trim, 0)
