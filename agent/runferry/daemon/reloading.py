"""Decides whether a running daemon can take a new config."""

from pathlib import Path

from runferry.daemon.parts import Parts
from runferry.errors import InputError
from runferry.github.auth import load_app_key
from runferry.model.config import Config, TargetConfig
from runferry.model.config_file import load_config
from runferry.model.sealing import PrivateKey

_WHEREABOUTS = {"kind", "workspace", "namespace", "context"}


def read_config(path: Path) -> Config:
    """With its keys tried, so that a wrong path shows now and not at the first request. Blocks."""
    config = load_config(path)
    load_app_key(config.github.private_key_file)
    for file in config.sealing_key_files:
        PrivateKey.load(file)
    return config


def check_change(parts: Parts, new: Config) -> None:
    """Raises InputError for a change that would lose sight of something."""
    old = parts.config
    if new.state_dir != old.state_dir:
        raise InputError(
            "state_dir cannot change in a reload. Stop the daemon, move the folder, and start it"
        )
    if new.instance != old.instance:
        raise InputError("app_id and queue name the daemon's jobs, so they need a drain and a restart")
    if parts.record.outage.error:
        raise InputError(f"The latest changes are not stored yet. {parts.record.outage.error}")
    busy = {
        name
        for job in parts.record.jobs()
        if job.phase != "done" or job.candidates or not all(attempt.released for attempt in job.attempts)
        for name in job.spec.targets
    }
    for name in sorted(busy & old.targets.keys()):
        if name not in new.targets or _whereabouts(new.targets[name]) != _whereabouts(old.targets[name]):
            raise InputError(
                f"The target {name} has live jobs, so it cannot be removed or moved. Drain first"
            )


def _whereabouts(target: TargetConfig) -> dict[str, object]:
    return target.model_dump(include=_WHEREABOUTS)
