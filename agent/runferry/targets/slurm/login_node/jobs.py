"""Starts, watches and ends jobs on the login node. That needs only bash there: see supervisor.sh."""

import json
import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from shlex import join, quote

from runferry.errors import UnavailableError
from runferry.model.common.base import Clock
from runferry.model.config.sections import SlurmConfig
from runferry.model.data.plan import DEFAULT_TIMEOUT_MINUTES, JobSpec
from runferry.targets.batch.endings import by_supervisor, process_gone, seconds_unclear, still_unclear
from runferry.targets.batch.scheduler import Listed
from runferry.targets.batch.scripts import BatchSubmission
from runferry.targets.interface import Failed, Handle, Launch, Observation
from runferry.targets.shell import Piece, with_values
from runferry.targets.slurm.children import follower
from runferry.targets.workspace.folder import Folder
from runferry.targets.workspace.layout import Layout

BEAT_SECONDS = 10
SILENT_MINUTES = 2  # after which a supervisor counts as dead
PATIENCE_SECONDS = 3 * BEAT_SECONDS  # for one that only waited for a file system that hung
KILL_WAIT_SECONDS = 5
CANCEL_SECONDS = 5

STARTED = re.compile(r"^Started on the login node as (\S+)$", re.MULTILINE)


def minutes_of(spec: JobSpec) -> float:
    return spec.timeout_minutes or DEFAULT_TIMEOUT_MINUTES


def make_submission(config: SlurmConfig, layout: Layout, launch: Launch) -> BatchSubmission:
    folder = layout.attempt(launch.mark)
    supervisor = with_values(
        "slurm/login_node/supervisor.sh",
        dir=folder,
        alive=f"{layout.login_node}/{launch.mark}",
        wanted=f"{layout.login_node}/{launch.mark}.wanted",
        is_over_ssh=bool(config.ssh),
        limit_seconds=math.ceil(minutes_of(launch.spec) * 60),
        beat_seconds=BEAT_SECONDS,
        silent_seconds=SILENT_MINUTES * 60,
        kill_wait_seconds=KILL_WAIT_SECONDS,
    )
    own = Piece(["slurm/login_node/job.sh"], files={"supervisor.sh": supervisor})
    command = join(["start_on_login_node", f"{folder}/job/supervisor.sh"])
    return BatchSubmission(launch, command, [own, follower.PIECE])


class LoginNode:
    """One target's jobs on the login node. All that is known of them is in the workspace."""

    def __init__(self, folder: Folder, clock: Clock) -> None:
        self._folder = folder
        self._clock = clock

    async def list_jobs(self) -> list[Listed]:
        """Their ids are left to their claims."""
        folder = quote(self._folder.layout.login_node)
        live = f"! -name '*.wanted' -mmin -{SILENT_MINUTES} -printf '%f\\n'"
        script = f"[ ! -d {folder} ] || find {folder} -ignore_readdir_race -type f {live}"
        marks = (await self._folder.host.run(script)).checked(f"list {folder}").split()
        return [Listed("", mark) for mark in marks]

    async def observe(self, handles: Sequence[Handle]) -> dict[str, Observation | Failed]:
        said = await self._folder.read_each("read_supervisor", [handle.mark for handle in handles])
        return {
            handle.mark: text if isinstance(text := said[handle.mark], Failed) else self._judge(handle, text)
            for handle in handles
        }

    def _judge(self, handle: Handle, text: str) -> Observation:
        if alive := re.fullmatch(r"alive (-?\d+) (\d+)\n", text):
            silent_seconds, started_at = map(int, alive.groups())
            if silent_seconds < SILENT_MINUTES * 60:
                return Observation("running", "RUNNING", started_at=started_at, memo={})
            if seconds_unclear(handle, self._clock()) < PATIENCE_SECONDS:
                return still_unclear(handle, "Its process gives no sign of life", self._clock())
        with suppress(ValueError):
            return by_supervisor(json.loads(text), minutes_of(handle.spec))
        return process_gone()

    async def cancel(self, marks: Collection[str]) -> None:
        """Removing a file works on a full disk too. A failure is passed over, since a cancel is repeated."""
        wanted = [f"{self._folder.layout.login_node}/{mark}.wanted" for mark in marks]
        with suppress(UnavailableError):
            await self._folder.host.run(join(["rm", "-f", *wanted]), CANCEL_SECONDS)
