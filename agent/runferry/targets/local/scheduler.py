"""Local jobs, each under a supervisor of its own. All that is known of them is in their folders."""

import asyncio
import contextlib
import fcntl
import json
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from pathlib import Path

from runferry.errors import UnavailableError
from runferry.model.config.sections import LocalConfig
from runferry.model.data.outcome import Outcome
from runferry.targets.batch.commands import Commands, SubmitReply
from runferry.targets.batch.endings import exit_reason, limit_reason
from runferry.targets.batch.faults import report_bug
from runferry.targets.batch.scheduler import BatchSubmission, Listed
from runferry.targets.interface import Deferred, Diagnosis, Failed, Handle, Launch, Memo, Observation
from runferry.targets.local.script import make_submission, size_of
from runferry.targets.workspace.folder import Folder


class LocalScheduler:
    """Starts each job at once, as a process of this host."""

    name = "local scheduler"

    def __init__(self, config: LocalConfig, folder: Folder) -> None:
        self.commands = Commands(folder.host)
        self._config = config
        self._layout = folder.layout
        self._attempts = Path(folder.layout.attempt(""))

    async def prepare(self, launch: Launch) -> BatchSubmission:
        return make_submission(self._config, self._layout, launch)

    def read_reply(self, reply: SubmitReply) -> str | Deferred:
        return reply.text.strip() if reply.code == 0 else Deferred("Its process did not start")

    def memo(self, job: Launch | Handle) -> Memo:
        return {}

    async def list_jobs(self) -> Sequence[Listed]:
        try:
            return await asyncio.to_thread(self._list_jobs)
        except OSError as error:
            raise UnavailableError(f"Could not read {self._attempts}: {error}") from error

    def _list_jobs(self) -> list[Listed]:
        jobs = []
        for folder in self._attempts.glob("*"):
            with contextlib.suppress(OSError):  # it has no claim yet, or its job has damaged the folder
                if _is_alive(folder):
                    jobs.append(Listed(str((folder / "claim").readlink()), folder.name))
        return jobs

    async def observe(self, handles: Sequence[Handle]) -> Mapping[str, Observation | Failed]:
        return await asyncio.to_thread(lambda: {handle.mark: self._observe(handle) for handle in handles})

    def _observe(self, handle: Handle) -> Observation | Failed:
        try:
            return _read_folder(self._attempts / handle.mark, handle)
        except OSError as error:
            return Failed(f"Could not read the job's folder: {error}")
        except Exception as error:
            return Failed(report_bug("observe", handle.mark, error))

    async def cancel(self, marks: Collection[str]) -> Mapping[str, Failed]:
        return await asyncio.to_thread(self._cancel, marks)

    def _cancel(self, marks: Collection[str]) -> dict[str, Failed]:
        """Remove each job's file `wanted`, which its supervisor watches. That works on a full disk too."""
        failed = {}
        for mark in marks:
            try:
                (self._attempts / mark / "wanted").unlink(missing_ok=True)
            except OSError as error:
                failed[mark] = Failed(f"Could not tell the job to stop: {error}")
        return failed

    async def diagnose(self, has_workspace: bool) -> AsyncIterator[Diagnosis]:
        """A local target needs nothing but its workspace."""
        return
        yield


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
        reason = "Its process is gone and left no result: it was killed, or the host restarted"
        return Observation("ended", outcome=Outcome(conclusion="failure", cause="lost", reason=reason))
    outcome = _outcome(end["code"], end["stopped_by"], size_of(handle.spec).minutes)
    return Observation(
        "ended", outcome.state, started_at=end["started_at"], ended_at=end["ended_at"], outcome=outcome
    )


def _outcome(code: int, stopped_by: str | None, minutes: float) -> Outcome:
    """In Slurm's words, so that what reads a job's state need not know where it ran."""
    if stopped_by == "timeout":
        reason = limit_reason(minutes)
        return Outcome(conclusion="timed_out", cause="job", reason=reason, state="TIMEOUT", exitcode=code)
    if stopped_by:
        return Outcome(conclusion="cancelled", reason="Cancelled", state="CANCELLED", exitcode=code)
    if code:
        reason = exit_reason(code)
        return Outcome(conclusion="failure", cause="job", reason=reason, state="FAILED", exitcode=code)
    return Outcome(conclusion="success", state="COMPLETED", exitcode=0)
