"""Local jobs, each under a supervisor of its own. All that is known of them is in their folders."""

import asyncio
import contextlib
import fcntl
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from shlex import join, quote

from runferry.errors import UnavailableError
from runferry.model.config import LocalConfig
from runferry.model.outcome import Outcome
from runferry.targets.hosts.local import LocalHost
from runferry.targets.interface import (
    Accepted,
    Deferred,
    Diagnosis,
    Failed,
    Handle,
    Launch,
    Leftover,
    Observation,
    Refused,
    Site,
)
from runferry.targets.local.script import local_bundle, program, shape_of
from runferry.targets.workspace.layout import MAIN_LOG, REVOKED
from runferry.targets.workspace.script import Bundle
from runferry.targets.workspace.target import WorkspaceTarget, build_each, exit_reason, limit_reason


class LocalTarget(WorkspaceTarget):
    def __init__(self, config: LocalConfig, site: Site) -> None:
        workspace = Path(config.workspace or site.state_dir / "workspace" / site.name)
        super().__init__(LocalHost(), str(workspace.expanduser().absolute()), site)
        self._config = config

    async def submit(self, launches: Sequence[Launch]) -> Mapping[str, Accepted | Refused | Deferred]:
        bundles, refused = build_each(launches, partial(local_bundle, self._config, self.layout))
        return {**refused, **(await self._start(bundles) if bundles else {})}

    async def _start(self, bundles: Sequence[Bundle]) -> Mapping[str, Accepted | Deferred]:
        launches = [bundle.launch for bundle in bundles]
        try:
            await self.folder.stage(bundles, self.site.clock())
        except UnavailableError as error:
            return {launch.mark: Deferred(str(error)) for launch in launches}
        await self.folder.host.run("\n".join(map(self._start_command, launches)))
        return await self._settle([launch.mark for launch in launches])

    def _start_command(self, launch: Launch) -> str:
        folder = self.layout.attempt(launch.mark)
        command = join([*program("supervisor"), folder, str(shape_of(launch.spec).minutes * 60)])
        return f"{command} </dev/null >>{quote(f'{folder}/out/{MAIN_LOG}')} 2>&1"

    async def find(self, handles: Sequence[Handle]) -> Mapping[str, Accepted | Deferred]:
        return await self._settle([handle.mark for handle in handles])

    async def _settle(self, marks: Sequence[str]) -> dict[str, Accepted | Deferred]:
        return {
            mark: Deferred("Its process did not start")
            if claim == REVOKED
            else Accepted(claim, self.layout.attempt(mark))
            for mark, claim in (await self.folder.claims(marks, revoke=marks)).items()
        }

    async def observe(self, handles: Sequence[Handle]) -> Mapping[str, Observation]:
        try:
            return await asyncio.to_thread(lambda: {h.mark: _observe(self._path(h.mark), h) for h in handles})
        except OSError as error:
            raise UnavailableError(f"Could not read {self.layout.root}: {error}") from error

    async def cancel(self, handles: Sequence[Handle]) -> Mapping[str, Failed]:
        await asyncio.to_thread(self._cancel, [handle.mark for handle in handles])
        return {}

    def _cancel(self, marks: Iterable[str]) -> None:
        """By removing a file, which works on a full disk too."""
        for mark in marks:
            with contextlib.suppress(FileNotFoundError):
                (self._path(mark) / "wanted").unlink()

    async def leftovers(self) -> Sequence[Leftover]:
        workspaces = await self.folder.leftovers()
        marks = [workspace.mark for workspace in workspaces if workspace.mark]
        live = await asyncio.to_thread(lambda: [mark for mark in marks if _is_alive(self._path(mark))])
        return [*(Leftover("job", f"process {mark}", mark) for mark in live), *workspaces]

    async def remove(self, leftovers: Sequence[Leftover]) -> Mapping[str, Failed]:
        marks = [leftover.mark for leftover in leftovers if leftover.kind == "job" and leftover.mark]
        await asyncio.to_thread(self._cancel, marks)
        await self.folder.forget_secrets(marks)
        await self.folder.remove(leftovers)
        return {}

    async def diagnose(self) -> Sequence[Diagnosis]:
        result = await self.folder.host.run(f"{self.folder.enter}: >probe && rm probe")
        if result.code:
            fix = "Set `workspace` to a folder that this user can write."
            return [Diagnosis("workspace", "failure", result.complaint, fix)]
        return [Diagnosis("workspace", "ok", f"{self.layout.root} can be written")]

    def _path(self, mark: str) -> Path:
        return Path(self.layout.attempt(mark))


def _is_alive(folder: Path) -> bool:
    try:
        with (folder / "alive").open() as alive:
            fcntl.flock(alive, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _observe(folder: Path, handle: Handle) -> Observation:
    if _is_alive(folder):
        started_at = handle.attempt.started_at or (folder / "claim").lstat().st_mtime
        return Observation("running", "RUNNING", started_at=started_at)
    try:
        end = json.loads((folder / "ended").read_text())
    except (FileNotFoundError, ValueError):
        reason = "Its process is gone and left no result: it was killed, or the host restarted"
        return Observation("ended", outcome=Outcome(conclusion="failure", cause="lost", reason=reason))
    outcome = _outcome(end["code"], end["stopped_by"], shape_of(handle.spec).minutes)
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
