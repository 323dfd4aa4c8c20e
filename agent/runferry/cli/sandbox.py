"""`runferry sandbox`: the GitHub stand-in alone, with what `serve` and `submit` need to use it."""

import asyncio
import fcntl
import shlex
import signal
import socket
import time
import zlib
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import tomli_w
import typer

from runferry.cli import sandbox_config
from runferry.cli.options import TargetsConfig
from runferry.cli.sandbox_config import REPOSITORY, make_config, write_private
from runferry.errors import InputError
from runferry.model.config.load import load_config
from runferry.model.config.sections import Config
from runferry.sandbox.core import Sandbox
from runferry.sandbox.folder import add_folder
from runferry.sandbox.options import Options
from runferry.sandbox.server import serve
from runferry.sandbox.workflows import JOB_PERMISSIONS, Job
from runferry.store.lock import make_private

CONFIG, ENVIRONMENT, LOCK = "config.toml", "ci.env", "sandbox.lock"
OWN_FILES = (
    *(CONFIG, ENVIRONMENT, LOCK),
    *(sandbox_config.APP_KEY, sandbox_config.SEALING_KEY, sandbox_config.STATE, sandbox_config.PUBLISHED),
)
HEADER = "# Written by `runferry sandbox`, which replaces this file each time it starts.\n"
PERMISSIONS = JOB_PERMISSIONS | {"actions": "write", "issues": "read", "pull-requests": "read"}


def command(
    folder: Annotated[
        Path, typer.Option("--dir", metavar="DIR", help="Where to write config.toml and ci.env.")
    ],
    config: TargetsConfig = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1; 0 takes a free one.")
    ] = 0,
    latency_ms: Annotated[int, typer.Option(min=0, max=60_000, help="Delay each request by this much.")] = 0,
) -> None:
    """Run a stand-in for GitHub that serves the current folder as sandbox/repo.

    It writes DIR/config.toml for `serve`, then DIR/ci.env for `submit`, and runs until it is interrupted.

    Example: runferry sandbox --dir /tmp/trial
    """
    base = load_config(config, only_targets=True) if config else None
    folder = folder.absolute()
    try:
        _refuse_to_overwrite(folder)
        make_private(folder)
        with (folder / LOCK).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (folder / ENVIRONMENT).unlink(missing_ok=True)
            asyncio.run(_serve(_new_sandbox(folder, latency_ms), folder, base, port))
            (folder / ENVIRONMENT).unlink(missing_ok=True)
    except BlockingIOError:
        raise InputError(f"Another sandbox is running in {folder}") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}") from None
    raise typer.Exit(130)


def _refuse_to_overwrite(folder: Path) -> None:
    config = folder / CONFIG
    if config.exists() and config.read_bytes().startswith(HEADER.encode()):
        return
    for path in (config, folder / ENVIRONMENT):
        if path.exists():
            raise InputError(f"{path} was not written by a sandbox and would be lost. Give another --dir")


def _new_sandbox(folder: Path, latency_ms: int) -> Sandbox:
    sandbox = Sandbox(
        options=Options(latency_seconds=latency_ms / 1000),
        # The same for the same folder, so that its daemon can sweep what an earlier one left.
        app_id=1_000_000_000 + zlib.crc32(bytes(folder / socket.gethostname())) % 1_000_000_000,
        # The daemon's state may outlive a sandbox, so the next one must not give out the same ids.
        first_id=1 + int(time.time() * 100) % 1_000_000_000,
    )
    add_folder(sandbox, REPOSITORY, Path.cwd(), without=[folder / name for name in OWN_FILES])
    return sandbox


async def _serve(sandbox: Sandbox, folder: Path, base: Config | None, port: int) -> None:
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    async with AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(serve(sandbox, port=port))
        except OSError as error:
            raise InputError(f"Cannot listen on port {port}: {error.strerror}") from None
        await asyncio.to_thread(_write_files, sandbox, folder, base)
        print(_instructions(sandbox, folder), flush=True)
        await stopped.wait()


def _write_files(sandbox: Sandbox, folder: Path, base: Config | None) -> None:
    config, public_key = make_config(sandbox, folder, base)
    write_private(
        folder / CONFIG, HEADER + tomli_w.dumps(config.model_dump(mode="json", exclude_defaults=True))
    )
    job = sandbox.start_job(permissions=PERMISSIONS)
    job.run.on_rerun = partial(_write_environment, folder, public_key)
    _write_environment(folder, public_key, job)


def _write_environment(folder: Path, public_key: str, job: Job) -> None:
    env = job.env | {"RUNFERRY_PUBLIC_KEY": public_key}
    write_private(folder / ENVIRONMENT, "".join(f"{name}={value}\n" for name, value in sorted(env.items())))


def _instructions(sandbox: Sandbox, folder: Path) -> str:
    return (
        f"Serving {Path.cwd()} as {REPOSITORY}. Its checks: {sandbox.page_url}\n"
        f"Start a daemon:   runferry serve --config {shlex.quote(str(folder / CONFIG))}\n"
        f"Send a request:   (set -a; . {shlex.quote(str(folder / ENVIRONMENT))}; runferry submit FILE)\n"
        "That is one workflow job, so each request needs a `name` or --name-suffix of its own."
    )
