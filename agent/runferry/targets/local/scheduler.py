"""Local jobs, each under a supervisor of its own. All that is known of them is in their folders."""

import asyncio
import fcntl
import json
import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from shlex import join, quote
from typing import NamedTuple, TypeVar

from runferry.errors import InputError, UnavailableError, describe_error
from runferry.model.data.plan import DEFAULT_TIMEOUT_MINUTES, JobSpec
from runferry.targets.batch.commands import Commands, SubmitReply
from runferry.targets.batch.endings import by_supervisor, process_gone
from runferry.targets.batch.scheduler import Listed, Scheduler
from runferry.targets.batch.scripts import BatchSubmission
from runferry.targets.hosts.hangs import Probe
from runferry.targets.hosts.interface import Unreadable
from runferry.targets.hosts.local import LocalHost
from runferry.targets.interface import Deferred, Failed, Handle, Launch, Observation
from runferry.targets.launching import HINT
from runferry.targets.shell import Piece, Values
from runferry.targets.slurm.sbatch.components import components_of, minutes_in, whole
from runferry.targets.watchdog import files as watchdog
from runferry.targets.workspace.folder import Folder
from runferry.targets.workspace.layout import MAIN_LOG, Layout

MAX_TASKS = 256

T = TypeVar("T")


class JobSize(NamedTuple):
    """How many nodes a local job pretends to have, its tasks on each, and its time limit."""

    nodes: int
    tasks_per_node: int
    minutes: float


def size_of(spec: JobSpec) -> JobSize:
    """Read the size from the job's keys and, as on Slurm, from its script's #SBATCH lines."""
    options, *others = components_of({}, spec)
    if others or "array" in options:
        raise InputError(f"{spec.where}: an array or a heterogeneous job needs a Slurm target")
    nodes = whole(options.get("nodes")) or 1
    tasks = whole(options.get("ntasks-per-node")) or math.ceil((whole(options.get("ntasks")) or 1) / nodes)
    if nodes * tasks > MAX_TASKS:
        raise InputError(f"{spec.where}: a local target starts at most {MAX_TASKS} tasks for one job")
    minutes = spec.timeout_minutes or minutes_in(str(options["time"])) or DEFAULT_TIMEOUT_MINUTES
    return JobSize(nodes, tasks, minutes)


def make_submission(layout: Layout, launch: Launch) -> BatchSubmission:
    (nodes, tasks, minutes), folder = size_of(launch.spec), layout.attempt(launch.mark)
    values: Values = {
        "nodes": nodes,
        "tasks": tasks,
        "start_program": [*_program("tasks"), f"--nodes={nodes}", f"--ntasks-per-node={tasks}"],
        "starts_own_tasks": bool(launch.spec.script) or launch.spec.launches_once,
        "launches_once": launch.spec.launches_once,
        "launch_hint": HINT,
        **watchdog.limit(minutes),
    }
    supervisor = join([*_program("supervisor"), folder, str(minutes * 60)])
    log, claim = quote(f"{folder}/out/{MAIN_LOG}"), quote(f"{folder}/claim")
    command = f"{supervisor} </dev/null >>{log} 2>&1 && readlink {claim}"
    return BatchSubmission(launch, command, [Piece(["local/job.sh"], values)])


def _program(name: str) -> list[str]:
    """One of this package's programs, which import nothing of runferry so that they start quickly."""
    return [sys.executable, "-I", "-S", str(Path(__file__).with_name(f"{name}.py"))]


class LocalScheduler(Scheduler):
    """Starts each job at once, as a process of this host."""

    name = "local scheduler"

    def __init__(self, folder: Folder) -> None:
        self.commands = Commands(folder.host)
        self._layout = folder.layout
        self._attempts = Path(folder.layout.attempt(""))
        self._host = LocalHost()

    async def prepare(self, launch: Launch) -> BatchSubmission:
        return make_submission(self._layout, launch)

    def read_reply(self, reply: SubmitReply) -> str | Deferred:
        return reply.text.strip() if reply.code == 0 else Deferred("Its process did not start")

    async def list_jobs(self) -> Sequence[Listed]:
        try:
            marks = await asyncio.to_thread(lambda: [folder.name for folder in self._attempts.glob("*")])
        except OSError as error:
            raise UnavailableError(f"Could not read {self._attempts}: {error}") from error
        jobs = await self._in_folders(marks, _listed, "read the job's folder")
        # One that fails has no claim yet, or its job has damaged the folder.
        return [job for job in jobs.values() if isinstance(job, Listed)]

    async def observe(self, handles: Sequence[Handle]) -> Mapping[str, Observation | Failed]:
        by_mark = {handle.mark: handle for handle in handles}
        return await self._in_folders(
            by_mark, lambda folder: _read_folder(folder, by_mark[folder.name]), "read the job's folder"
        )

    async def cancel(self, marks: Collection[str]) -> Mapping[str, Failed]:
        """Remove each job's file `wanted`, which its supervisor watches. That works on a full disk too."""
        results = await self._in_folders(
            marks, lambda folder: (folder / "wanted").unlink(missing_ok=True), "tell the job to stop"
        )
        return {mark: failed for mark, failed in results.items() if failed}

    async def _in_folders(
        self, marks: Collection[str], work: Callable[[Path], T], doing: str
    ) -> dict[str, T | Failed]:
        """Do blocking work in each attempt's folder. One that fails or hangs holds up no other."""

        def guarded(folder: Path) -> T | Failed:
            try:
                return work(folder)
            except OSError as error:
                return Failed(f"Could not {doing}: {error}")
            except Exception as error:
                return Failed(describe_error(error, f"local:{folder.name}"))

        results = await self._host.map_files(guarded, [self._attempts / mark for mark in marks], _probe)
        return {
            mark: Failed(result.reason) if isinstance(result, Unreadable) else result
            for mark, result in zip(marks, results, strict=True)
        }


def _probe(folder: Path) -> Probe:
    return Probe(str(folder), join(["head", "-c1", f"{folder}/alive", f"{folder}/ended"]))


def _listed(folder: Path) -> Listed | None:
    return Listed(str((folder / "claim").readlink()), folder.name) if _is_alive(folder) else None


def _is_alive(folder: Path) -> bool:
    try:
        with (folder / "alive").open() as alive:
            fcntl.flock(alive, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _read_folder(folder: Path, handle: Handle) -> Observation:
    if _is_alive(folder):
        started_at = handle.attempt.started_at or (folder / "claim").lstat().st_mtime
        return Observation("running", "RUNNING", started_at=started_at)
    try:
        end = json.loads((folder / "ended").read_text())
    except (FileNotFoundError, ValueError):
        return process_gone()
    return by_supervisor(end, size_of(handle.spec).minutes)
