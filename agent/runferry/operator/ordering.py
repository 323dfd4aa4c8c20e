"""Leaves an order for the daemon, and waits until it shows."""

import time
from collections.abc import Callable
from pathlib import Path
from uuid import uuid4

from runferry.errors import InputError, RunferryError, UnavailableError
from runferry.operator.places import other_version
from runferry.store.control import RELOAD, SILENT_SECONDS, Control

POLL_SECONDS = 0.25
TAKEN_SECONDS = 15


def give(control: Control, order: str, reason: str = "") -> None:
    try:
        control.give(order, reason)
    except OSError as error:
        raise RunferryError(f"Cannot leave the order in the state folder: {error}") from None


def wait_for(control: Control, condition: Callable[[], object], seconds: float = TAKEN_SECONDS) -> bool:
    """False if the time ran out, or the daemon is not running."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline or not control.running_daemon():
            return False
        time.sleep(POLL_SECONDS)
    return True


def wait_until_taken(control: Control, is_taken: Callable[[], object]) -> None:
    """For an order that lasts. A stopped daemon is no error, since it reads the order when it starts."""
    if wait_for(control, is_taken):
        return
    if control.running_daemon():
        raise UnavailableError("The order is stored, but the daemon has not taken it. See: runferry status")
    print("The daemon is not running. This holds from its next start.")


def require_same_version(state_dir: Path) -> None:
    """Another version may not know the order to reload, or the keys of this version's config."""
    if problem := other_version(state_dir):
        raise UnavailableError(problem)


def reload_daemon(state_dir: Path) -> None:
    """Raises InputError if the daemon rejects its config, and UnavailableError if it gives no answer."""
    control, order = Control(state_dir), f"{RELOAD}{uuid4().hex}"
    if not control.running_daemon():
        raise UnavailableError("The daemon is not running. It reads the config when it starts.")
    require_same_version(state_dir)
    give(control, order)
    try:
        is_answered = wait_for(control, lambda: order not in control.orders(), SILENT_SECONDS)
    finally:
        control.take_back(order)
    health = control.running_daemon()
    if not (is_answered and health):
        raise UnavailableError("The daemon did not answer. See: runferry status")
    if health.rejected_reload:
        raise InputError(
            f"The daemon rejected the config, and keeps the old one: {health.rejected_reload.error}"
        )
