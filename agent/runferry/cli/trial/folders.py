"""Each trial keeps its state in a locked folder of the user's cache, so that a killed one can be found."""

import asyncio
import fcntl
import math
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from runferry.cli.sandbox_config import STATE, write_private
from runferry.daemon.app import open_context
from runferry.daemon.cleanup.sweep import remove_all
from runferry.daemon.coordination import leases
from runferry.daemon.core.context import DaemonContext, TargetState
from runferry.errors import InputError, RunferryError, UnavailableError
from runferry.event_loop import in_background
from runferry.model.config.sections import Config
from runferry.model.data.state import Job
from runferry.store import rows
from runferry.targets.batch.target import BatchTarget

CONFIG, LOCK, KEEP = "config.json", "lock", "keep"
CLEAR_SECONDS = 60
NEVER_STARTED_SECONDS = 3600  # then a folder that still has no config is removed too

Say = Callable[[str], None]


def trials_in(cache: Path) -> Path:
    """One folder for each host: where hosts share a home folder, they need not share its locks."""
    return cache / "try" / socket.gethostname()


@contextmanager
def new_trial(trials: Path) -> Iterator[Path]:
    try:
        trials.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="", dir=trials))
    except OSError as error:
        raise InputError(f"cannot write to {trials}: {error.strerror}. Set XDG_CACHE_HOME") from None
    with (folder / LOCK).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder


def remember(folder: Path, config: Config, keep: bool) -> None:
    """Store the trial's config before its daemon starts. A folder without one thus has nothing on any target."""
    if keep:
        (folder / KEEP).touch()
    write_private(folder / CONFIG, config.model_dump_json())


async def clear(folder: Path, say: Say) -> int:
    """Remove a trial's jobs, its folder and any workspace that it does not keep. Counts the jobs still there."""
    jobs, keep = 0, (folder / KEEP).exists()
    try:
        if (folder / CONFIG).exists():
            config = Config.model_validate_json((folder / CONFIG).read_bytes())
            async with (
                asyncio.timeout(CLEAR_SECONDS),
                open_context(config.model_copy(update={"storage": None})) as context,
            ):
                requests = await context.record.query(
                    lambda connection: rows.load_requests(connection, "TRUE")
                )
                submitted = [job for request in requests for job in request.jobs if job.submits]
                for name in sorted({name for job in submitted for name in job.spec.targets}):
                    kept = [job for job in submitted if keep and job.attempts and job.target == name]
                    jobs += await _clear_target(context, context.targets[name], kept, say)
    except (RunferryError, OSError, ValueError) as error:
        why = str(error) or "timed out"
        say(
            f"could not remove a trial's jobs and workspaces ({why}). "
            f"Each `runferry try` tries again, until you delete {folder}"
        )
        return 0
    await asyncio.to_thread(_remove_folder, folder, keep)
    return jobs


def _remove_folder(folder: Path, keep: bool) -> None:
    """Remove a trial's folder. With `keep`, the local workspaces in it stay, and no later trial removes them."""
    workspaces = folder / STATE / "workspace"
    if not (keep and workspaces.exists()):
        shutil.rmtree(folder, ignore_errors=True)
        return
    for path in {*folder.iterdir(), *workspaces.parent.iterdir()} - {workspaces, workspaces.parent}:
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()


async def clear_dead_trials(trials: Path, say: Say) -> None:
    for folder in await asyncio.to_thread(lambda: list(trials.iterdir())):
        with suppress(OSError), (folder / LOCK).open("r+") as lock:  # it is alive, or has just gone
            is_old = os.fstat(lock.fileno()).st_mtime < time.time() - NEVER_STARTED_SECONDS
            if is_old or (folder / CONFIG).exists():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if jobs := await clear(folder, say):
                    say(f"cancelled what a killed trial had left running: {jobs} of its jobs")


async def _clear_target(context: DaemonContext, target: TargetState, kept: Sequence[Job], say: Say) -> int:
    """Return how many jobs were still on the target. `kept` are the jobs whose workspaces should stay."""
    backend = target.backend
    async with in_background(backend.serve()):
        jobs = await remove_all(backend, "job")
        if kept and isinstance(backend, BatchTarget):
            await _leave_workspaces(backend, kept, say)
        elif leftovers := await backend.leftovers():
            await backend.remove(leftovers)
        target.leased_until = math.inf  # a killed trial never gave it up
        await leases.give_up(context, target)
        if not isinstance(backend, BatchTarget):
            if kept:
                say(f"nothing is kept on {target.name}, where a workspace ends with its pod. Use `artifacts`")
        elif not kept:
            await backend.folder.remove_root()
    return len({each.mark for each in jobs})


async def _leave_workspaces(backend: BatchTarget, jobs: Sequence[Job], say: Say) -> None:
    """Remove the jobs' secrets from their workspaces, and say where those are."""
    layout = backend.folder.layout
    marks = {attempt.mark for job in jobs for attempt in job.all_attempts}
    for failure in (await backend.folder.forget_secrets(marks)).values():
        raise UnavailableError(failure.reason)
    for job in jobs:
        say(f"{job.spec.name}: its workspace is kept in {layout.attempt(job.attempts[-1].mark)}/work")
    say(f"when you are done with them, delete {layout.root} on {jobs[0].target}")
