"""Decides whether a running daemon can take a new config, and tells the operator's commands what came of it."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path

import structlog

from runferry.daemon.core.context import DaemonContext, Status
from runferry.errors import InputError
from runferry.github.api import load_app_key
from runferry.model.config.load import load_config
from runferry.model.config.sections import Config, TargetConfig
from runferry.model.protocol.sealing import PrivateKey
from runferry.store.control import RELOAD, ConfigInUse, Control, RejectedReload
from runferry.trust.exposure import configured_access, require_consent

log = structlog.get_logger()

_ADDRESS_KEYS = {"kind", "workspace", "namespace", "context"}


class Reloads:
    """The reloads that SIGHUP or `runferry reload` asked for, and the result of the last.

    A command's order is removed once the health report holds the result of a reload that began after it.
    """

    def __init__(self, config_file: Path) -> None:
        self.asked = asyncio.Event()
        self._config_file = config_file
        self._rejected: RejectedReload | None = None
        self._unstored: Config | None = None
        self._seen: set[str] = set()
        self._begun: set[str] = set()
        self._answered: set[str] = set()

    def begin(self) -> None:
        self.asked.clear()
        self._begun = set(self._seen)

    def accept(self, config: Config) -> None:
        self._rejected, self._unstored, self._answered = None, config, self._begun

    def reject(self, error: Exception) -> None:
        log.error("config.rejected", error=str(error))
        self._rejected, self._answered = RejectedReload(at=time.time(), error=str(error)[:2000]), self._begun

    async def attend(self, status: Status, control: Control, orders: set[str]) -> set[str]:
        """Take up new orders. Return those to remove after the next health report."""
        if config := self._unstored:
            self._unstored = None
            with suppress(OSError):  # On a full disk, commands make do with an older copy.
                file = await asyncio.to_thread(self._config_file.resolve)
                await asyncio.to_thread(control.write_config, ConfigInUse(file=file, config=config))
        reloads = {order for order in orders if order.startswith(RELOAD)}
        if reloads - self._seen:
            self.asked.set()
        self._seen = reloads
        status.rejected_reload = self._rejected
        return self._answered & reloads


def read_config(path: Path) -> Config:
    """Load the config and its keys, so that a wrong path shows now and not at the first request. Blocks."""
    config = load_config(path)
    for name, section in config.targets.items():
        require_consent(config, name, configured_access(section))
    load_app_key(config.github.private_key_file)
    for file in config.sealing_key_files:
        PrivateKey.load(file)
    return config


def check_change(context: DaemonContext, new: Config) -> None:
    """Raise InputError if the new config would cut the daemon off from its record or from a live job."""
    old = context.config
    if new.state_dir != old.state_dir:
        raise InputError(
            "state_dir cannot change in a reload. Stop the daemon, move the folder, and start it"
        )
    if new.instance != old.instance:
        raise InputError("app_id and queue name the daemon's jobs, so they need a drain and a restart")
    if context.record.outage.error:
        raise InputError(f"The latest changes are not stored yet. {context.record.outage.error}")
    busy = {
        name
        for job in context.record.jobs()
        if job.phase != "done" or job.unreleased_attempts
        for name in job.spec.targets
    }
    for name in sorted(busy & old.targets.keys()):
        if name not in new.targets or _address(new.targets[name]) != _address(old.targets[name]):
            raise InputError(
                f"The target {name} has live jobs, so it cannot be removed or moved. Drain first"
            )


def _address(target: TargetConfig) -> dict[str, object]:
    return target.model_dump(include=_ADDRESS_KEYS)
