"""Keeps a second daemon out of the state folder, also where locks hold only on one host. All of it blocks.

The file `lock` is locked, and names the process that has the folder. Since another host may not see that lock,
a daemon also waits until the health report of any other host has stopped changing.
"""

import fcntl
import os
import socket
import stat
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

from runferry.errors import InputError, RunferryError
from runferry.store.control import HEARTBEAT_SECONDS, Control

SILENCE_SECONDS = 4 * HEARTBEAT_SECONDS  # after which a daemon on another host is taken to be gone
LOOK_SECONDS = 1.0


class InUseError(RunferryError):
    """Another process has the lock. The message names it."""


class StateLock:
    """The state folder, held by this process until `close`."""

    def __init__(self, state_dir: Path) -> None:
        """Raises InUseError. This takes SILENCE_SECONDS if a daemon on another host has just died."""
        self._path = state_dir / "lock"
        self._text = f"process {os.getpid()} on {socket.gethostname()}\n"
        with ExitStack() as on_error:
            self._file = on_error.enter_context(lock_file(self._path))
            make_private(state_dir)
            _require_silence(state_dir)
            self._file.truncate(0)
            print(self._text, end="", file=self._file, flush=True)
            on_error.pop_all()

    def close(self) -> None:
        self._file.close()

    def successor(self) -> str | None:
        """The process that took the folder while this one was stopped or cut off, if any."""
        try:
            text = self._path.read_text()
        except FileNotFoundError:  # the folder was deleted, which the record reports
            return None
        return text.strip() if text and text != self._text else None


def make_private(folder: Path) -> None:
    """Create the folder, or take other users' access to it away. Raises InputError if it is not this user's alone."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        facts = folder.stat()
        if facts.st_uid != os.geteuid() or facts.st_mode & stat.S_ISVTX:
            raise InputError(
                f"{folder} is shared, or another user's. Choose a new folder, which will be private"
            )
        if facts.st_mode & 0o077:
            folder.chmod(0o700)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}") from None


def lock_file(path: Path) -> TextIO:
    """Create the folder, and keep the file locked until it is closed."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = path.open("a+")
    except OSError as error:
        raise InputError(f"state_dir: cannot use {path.parent}: {error.strerror}") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        with file:
            file.seek(0)
            raise InUseError(f"Another daemon is using {path.parent}: {file.read().strip()}") from None
    except OSError as error:
        file.close()
        raise InputError(
            f"state_dir: the file system of {path.parent} has no file locks ({error.strerror}). "
            "Choose another folder, or have it mounted with them, as by Lustre's option `flock`"
        ) from None
    return file


def _require_silence(state_dir: Path) -> None:
    """Raise InUseError if another host's daemon still updates its report.

    Changes count, since clocks need not agree.
    """
    control = Control(state_dir)
    other = control.running_daemon()
    if other is None or other.host == socket.gethostname():
        return
    deadline = time.monotonic() + SILENCE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(LOOK_SECONDS)
        latest = control.read_health() or other
        if latest.stopped:
            return
        if latest.written_at != other.written_at:
            raise InUseError(
                f"Another daemon is using {state_dir}: process {latest.pid} on {latest.host}. Locks on this file "
                "system hold only on one host, as with NFS's `local_lock` or Lustre's `localflock`"
            )
