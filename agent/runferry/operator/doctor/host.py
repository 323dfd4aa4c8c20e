"""What can be wrong on the daemon's own host: keys, file modes, the state folder and the unit."""

import os
import shutil
import socket
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from shlex import join

from runferry.errors import InputError
from runferry.model.config.sections import Config
from runferry.model.protocol.sealing import PrivateKey
from runferry.operator import places
from runferry.operator.setup import keep_alive
from runferry.results.wording import duration
from runferry.store.control import Control
from runferry.store.lock import InUseError, lock_file
from runferry.targets.interface import Diagnosis
from runferry.trust.exposure import own_user, private_files

LINGERING = Path("/var/lib/systemd/linger")  # logind keeps a file here for each such user
SYSTEMD = Path("/run/systemd/system")  # exists only where systemd is running


def diagnose(config: Config, config_file: Path) -> Iterator[Diagnosis]:
    yield _coverage(config, config_file)
    yield from _keys(config)
    yield from _modes(config, config_file)
    yield _state_folder(config)
    yield from _locks(config.state_dir)
    script = config_file.absolute().with_name(keep_alive.SCRIPT)
    yield from [_keep_alive(script)] if os.access(script, os.F_OK) else _unit()
    yield from _daemon(config.state_dir)


def _daemon(state_dir: Path) -> Iterator[Diagnosis]:
    """Says nothing before the daemon's first start. One that was stopped on purpose is only a warning."""
    control, now = Control(state_dir), time.time()
    if not os.access(state_dir / "control", os.R_OK) or not (health := control.read_health()):
        return
    if health.state(now) != "running":
        detail = (
            f"It is not running, and was last seen on {health.host} {duration(now - health.written_at)} ago"
        )
        fix = "Read the end of its log, and start it again."
        yield Diagnosis("daemon", "warning" if health.stopped else "failure", detail, fix)
    elif problem := places.other_version(state_dir):
        yield Diagnosis("daemon", "warning", problem, "With the user unit: systemctl --user restart runferry")
    else:
        standbys = "".join(f", with a standby on {each.host}" for each in control.standbys())
        yield Diagnosis("daemon", "ok", f"It runs on {health.host}{standbys}")


def _coverage(config: Config, config_file: Path) -> Diagnosis:
    if config.repos and config.targets:
        return Diagnosis("config", "ok", f"{config_file} is valid")
    fix = 'Add a [targets.NAME] section, and a [repos."OWNER/NAME"] that lists it.'
    return Diagnosis("config", "failure", "Nothing can run without a repository and a target", fix)


def _keys(config: Config) -> Iterator[Diagnosis]:
    for path in config.sealing_key_files:
        try:
            yield Diagnosis("sealing key", "ok", f"Its public key is {PrivateKey.load(path).public}")
        except InputError as error:
            yield Diagnosis(
                "sealing key", "failure", str(error), "Restore it, or let `runferry init` make one."
            )
    tried_elsewhere = {config.github.private_key_file, *config.sealing_key_files}
    for path in private_files(config):
        if path not in tried_elsewhere and not os.access(path, os.R_OK):
            fix = f"Put the file there, owned by {own_user()}, or correct its path in the config."
            yield Diagnosis("key files", "failure", f"{path} cannot be read", fix)


def _modes(config: Config, config_file: Path) -> Iterator[Diagnosis]:
    credentials = os.environ.get("CREDENTIALS_DIRECTORY")  # systemd guards these, with modes of its own
    private = [path for path in private_files(config) if str(path.parent) != credentials]
    readable = [str(path) for path in (*private, config.state_dir) if _mode(path) & 0o077]
    if readable:
        detail = f"Other users have access to {', '.join(readable)}"
        yield Diagnosis("file modes", "failure", detail, join(["chmod", "go=", *readable]))
    if writable := _mode(config_file) & 0o022:
        detail = f"Other users can change {config_file}, and with it who may run what"
        yield Diagnosis("file modes", "failure", detail, join(["chmod", "go-w", str(config_file)]))
    if not readable and not writable:
        yield Diagnosis("file modes", "ok", "Keys and state are private")


def _mode(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode) if os.access(path, os.F_OK) else 0


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))


def _state_folder(config: Config) -> Diagnosis:
    folder, least = config.state_dir, config.housekeeping.min_free_mb
    nearest = _nearest_existing(folder)
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
            probe.write(b"probe")
            os.fsync(probe.fileno())
    except OSError as error:
        fix = f"Set `state_dir` to a folder that {own_user()} can write, within its quota."
        return Diagnosis("state folder", "failure", f"Cannot write in {nearest}: {error.strerror}", fix)
    free = shutil.disk_usage(nearest).free >> 20
    if free < least:
        detail = f"{folder} has {free:,} MB free, and nothing is admitted below {least:,} MB"
        return Diagnosis("state folder", "failure", detail, "Make room, or lower `max_spool_mb`.")
    return Diagnosis("state folder", "ok", f"{folder} has {free:,} MB free")


def _locks(state_dir: Path) -> Iterator[Diagnosis]:
    """That locks hold only on one host shows where this one can take the lock of another's running daemon."""
    daemon = Control(state_dir).running_daemon() if os.access(state_dir, os.W_OK) else None
    is_remote = daemon and daemon.host != socket.gethostname()
    nearest = _nearest_existing(state_dir)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        return
    probe = state_dir / "lock" if is_remote else nearest / f".runferry-probe-{os.getpid()}"
    try:
        lock_file(probe).close()
    except InUseError:
        return
    except InputError as error:
        detail, _, fix = str(error).partition(". ")
        yield Diagnosis("locks", "failure", detail, fix)
    else:
        if daemon and is_remote:
            detail = (
                f"The daemon's lock on {daemon.host} does not hold on this host, or that daemon has just died"
            )
            fix = "Daemons then go by each other's reports. Mount it without `local_lock` or `localflock` if you can."
            yield Diagnosis("locks", "warning", detail, fix)
    finally:
        if not is_remote:
            probe.unlink(missing_ok=True)


def _keep_alive(script: Path) -> Diagnosis:
    if keeper := keep_alive.scheduled_by(script):
        return Diagnosis("keep-alive", "ok", f"Your {keeper.program} restarts the daemon")
    if keep_alive.is_disabled(script):
        detail = "Slurm has disabled the scrontab entry, as it does when `scancel` ends the daemon's job"
        return Diagnosis("keep-alive", "failure", detail, "Run `runferry init --keep-alive scrontab` again.")
    detail = f"Neither this host's crontab nor your scrontab runs {script}"
    return Diagnosis("keep-alive", "warning", detail, "Run `runferry init --keep-alive cron`, or `scrontab`.")


def _unit() -> Iterator[Diagnosis]:
    if not SYSTEMD.exists():
        yield Diagnosis("unit", "ok", "This host does not run systemd. See `runferry init --keep-alive`")
    elif os.access(places.user_units() / places.UNIT, os.F_OK):
        yield _lingering(own_user())
    elif (places.SYSTEM_UNITS / places.UNIT).exists():
        yield Diagnosis("unit", "ok", "The system unit is installed")
    else:
        detail = "None is installed, so nothing restarts the daemon"
        yield Diagnosis("unit", "warning", detail, "`runferry init` installs one, and keeps your config.")


def _lingering(user: str) -> Diagnosis:
    if (LINGERING / user).exists():
        return Diagnosis("lingering", "ok", f"The user unit runs while {user} is logged out")
    fix = (
        f"loginctl enable-linger {user}  (an admin may have to run it), or `runferry init --keep-alive cron`"
    )
    return Diagnosis("lingering", "failure", "It is off, so the daemon stops when you log out", fix)
