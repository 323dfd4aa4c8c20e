"""Where the operator's files usually are, and who may use them."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from runferry.errors import InputError
from runferry.model.common.files import read_text
from runferry.model.config.load import MAX_BYTES, load_config
from runferry.model.config.sections import Config
from runferry.results.tail import printable
from runferry.store.control import VERSION, Control

SYSTEM_CONFIG = Path("/etc/runferry/config.toml")
SYSTEM_STATE = Path("/var/lib/runferry")
SYSTEM_UNITS = Path("/etc/systemd/system")
UNIT = "runferry.service"
_STATE_DIR = re.compile(r"""^\s*state.?dir\W*?=\s*["']?([^"'\n#]*[^"'\s#])""", re.MULTILINE | re.IGNORECASE)


def user_config() -> Path:
    return _xdg("XDG_CONFIG_HOME", ".config") / "runferry/config.toml"


def user_state() -> Path:
    return _xdg("XDG_STATE_HOME", ".local/state") / "runferry"


def user_units() -> Path:
    return _xdg("XDG_CONFIG_HOME", ".config") / "systemd/user"


def _xdg(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default)


def find_config(given: Path | None) -> Path:
    if given:
        return given
    if os.access(user_config(), os.F_OK):
        return user_config()
    if SYSTEM_CONFIG.parent.exists():  # if it is another user's, reading it says so
        return SYSTEM_CONFIG
    raise InputError(
        f"There is no config at {user_config()} or {SYSTEM_CONFIG}. "
        "Write one with `runferry init`, or name one with --config."
    )


def load_own_config(given: Path | None) -> Config:
    config = load_config(find_config(given))
    check_owner(config.state_dir)
    _warn_of_other_version(config.state_dir)
    return config


def load_config_in_use(given: Path | None, warn: bool = True) -> Config:
    """For commands that only talk to the daemon. While the file has an error, they use the daemon's copy of it."""
    file = find_config(given)
    try:
        config = load_config(file)
    except InputError as error:
        copies = (Control(folder).read_config() for folder in _likely_state_dirs(file))
        in_use = next((each for each in copies if each and each.file == file.resolve()), None)
        if in_use is None:
            raise
        if warn:
            print(
                printable(f"runferry: {error} Using the config that the daemon last took."), file=sys.stderr
            )
        config = in_use.config
    check_owner(config.state_dir)
    if warn:
        _warn_of_other_version(config.state_dir)
    return config


def other_version(state_dir: Path) -> str | None:
    """What to tell the operator, if the daemon is of another version than this command."""
    daemon = Control(state_dir).running_daemon() if os.access(state_dir, os.R_OK) else None
    if daemon and daemon.version != VERSION:
        return (
            f"The daemon on {daemon.host} is runferry {daemon.version}, and this command is {VERSION}. "
            "Restart the daemon to finish an upgrade, which leaves its jobs running."
        )
    return None


def _warn_of_other_version(state_dir: Path) -> None:
    if warning := other_version(state_dir):
        print(printable(f"runferry: {warning}"), file=sys.stderr)


def _likely_state_dirs(config_file: Path) -> Iterator[Path]:
    """What a config that may not even be TOML names as its state folder, and then the usual ones."""
    with suppress(InputError, RuntimeError):
        for text in _STATE_DIR.findall(read_text(config_file, str(config_file), MAX_BYTES).replace("\0", "")):
            yield config_file.parent / Path(text).expanduser()
    yield from (user_state(), SYSTEM_STATE)


def check_owner(state_dir: Path) -> None:
    """Refuse any user but the state folder's owner. That includes root, whose files there would lock the daemon out."""
    try:
        if state_dir.is_file():
            raise InputError(f"state_dir: {state_dir} is a file, not a folder.")
        if state_dir.exists() and state_dir.stat().st_uid != os.geteuid():
            raise InputError(
                f"{state_dir} belongs to another user. "
                f"Run this as the daemon's: sudo -u {_owner(state_dir)} runferry ..."
            )
    except OSError as error:
        raise InputError(
            f"Cannot use {state_dir}: {error.strerror}. Run this as the daemon's user."
        ) from None


def _owner(path: Path) -> str:
    try:
        return path.owner()
    except KeyError:
        return f"'#{path.stat().st_uid}'"
