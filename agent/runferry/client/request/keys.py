"""Keeps a request's reply key in a private file, so that a later `wait` can open the link into storage."""

import time
from contextlib import suppress
from pathlib import Path

from runferry.client.caller import Environment
from runferry.errors import InputError
from runferry.model.protocol.sealing import PrivateKey

KEPT_SECONDS = 30 * 86400


def cache_folder(env: Environment) -> Path:
    return Path(env.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "runferry"


def key_folder(env: Environment) -> Path:
    """Where reply keys are kept. On a runner that is its temporary folder, which is emptied after each job."""
    temporary = env.get("RUNNER_TEMP")
    return Path(temporary, "runferry-keys") if temporary else cache_folder(env) / "keys"


def save_key(folder: Path, request: str, key: PrivateKey) -> None:
    with suppress(OSError):  # `wait` works without it
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        key.save(folder / f"{request}.key")
        for path in folder.glob("*.key"):
            if path.stat().st_mtime < time.time() - KEPT_SECONDS:
                path.unlink()


def load_key(folder: Path, request: str) -> PrivateKey | None:
    try:
        return PrivateKey.load(folder / f"{request}.key")
    except InputError:
        return None
