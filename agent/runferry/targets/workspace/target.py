"""The half of a target that only concerns files, which is the same for Slurm and for local processes."""

import asyncio
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from shlex import quote
from typing import TypeVar

from runferry.errors import InputError
from runferry.targets.hosts.interface import Host
from runferry.targets.interface import Failed, FileSink, Handle, Launch, LogRead, Omission, Refused, Site
from runferry.targets.workspace.files import collect
from runferry.targets.workspace.folder import Folder
from runferry.targets.workspace.layout import Layout
from runferry.targets.workspace.lease import hold_lease
from runferry.targets.workspace.logs import LogFollower

T = TypeVar("T")


class WorkspaceTarget:
    def __init__(self, host: Host, workspace: str, site: Site) -> None:
        self.site = site
        self.layout = Layout(workspace, site.instance)
        self.folder = Folder(host, self.layout)
        self._logs = LogFollower(self.folder, site)

    async def serve(self) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            await self.folder.host.close()

    async def hold_lease(self, holder: str, seconds: float) -> None:
        await hold_lease(self.folder, holder, seconds)

    async def stage(self, request_id: str, archive: Path) -> None:
        await self.folder.upload(request_id, archive)

    async def trim(self, request_id: str, passed: Sequence[Handle]) -> None:
        """Everything stays for the sweep."""

    async def find_shared(self, request_id: str) -> bool | None:
        result = await self.folder.host.run(f"[ ! -d {quote(self.layout.shared(request_id))} ] || echo found")
        return "found" in result.checked(f"look into {self.layout.root}")

    async def read_logs(self, handles: Sequence[Handle]) -> Mapping[str, LogRead]:
        return await self._logs.read(handles)

    async def collect(self, handle: Handle, globs: Sequence[str], sink: FileSink) -> Sequence[Omission]:
        return await collect(self.folder, handle, globs, sink)

    async def release(self, handles: Sequence[Handle]) -> Mapping[str, Failed]:
        await self.folder.forget_secrets(handle.mark for handle in handles)
        return {}


def build_each(
    launches: Sequence[Launch], build: Callable[[Launch], T]
) -> tuple[list[T], dict[str, Refused]]:
    """A secret or a login that cannot be used is seen only now, and costs only its own job."""
    built, refused = [], {}
    for launch in launches:
        try:
            built.append(build(launch))
        except InputError as error:
            refused[launch.mark] = Refused(str(error))
    return built, refused


def exit_reason(code: int) -> str:
    """A shell gives 128+N for a command that signal N ended."""
    if code - 128 in range(1, 16):
        return f"Exited with code {code}, as after signal {code - 128} ({signal.Signals(code - 128).name})"
    return f"Exited with code {code}"


def limit_reason(minutes: float) -> str:
    return f"Hit its limit of {minutes:g} minute{'' if minutes == 1 else 's'}"
