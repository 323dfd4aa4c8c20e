"""The half of a target that only concerns files, which is the same under every batch scheduler."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from shlex import quote

from runferry.errors import UnavailableError
from runferry.model.data.step_files import StepFiles, parse_step_files
from runferry.targets.caches import QUICK_SECONDS, CacheFolder
from runferry.targets.hosts.interface import Host
from runferry.targets.interface import Failed, FileSink, Handle, LogRead, Omission, Site
from runferry.targets.workspace.files import collect, read_step_files
from runferry.targets.workspace.folder import Folder
from runferry.targets.workspace.layout import Layout
from runferry.targets.workspace.lease import hold_lease
from runferry.targets.workspace.logs import LogFollower


class WorkspaceTarget:
    """Serves the lease, sources, logs and files from a workspace on a host."""

    def __init__(self, host: Host, workspace: str, site: Site) -> None:
        self.site = site
        self.layout = Layout(workspace, site.instance)
        self.folder = Folder(host, self.layout)
        self._logs = LogFollower(self.folder, site)

    async def serve(self) -> None:
        try:
            await self._logs.watch_for_ends()
        finally:
            await self.folder.close()

    async def hold_lease(self, holder: str, seconds: float) -> None:
        await hold_lease(self.folder, holder, seconds)

    async def stage(self, request_id: str, archive: Path) -> None:
        await self.folder.upload(request_id, archive)

    async def trim(self, request_id: str, passed: Sequence[Handle]) -> None:
        if failed := await self.folder.trim(request_id, [handle.mark for handle in passed]):
            raise UnavailableError(
                "; ".join(f"{name}: {each.reason}" for name, each in failed.items())[:1000]
            )

    async def find_shared(self, request_id: str) -> bool | None:
        result = await self.folder.host.run(f"[ ! -d {quote(self.layout.shared(request_id))} ] || echo found")
        return "found" in result.checked(f"look into {self.layout.root}")

    def open_caches(self) -> AbstractAsyncContextManager[CacheFolder]:
        async def shell(script: str, seconds: float) -> str:
            host = self.folder.host if seconds <= QUICK_SECONDS else self.folder.host.bulk
            return (await host.run(script, seconds)).checked(f"use {self.layout.caches}")

        return nullcontext(CacheFolder(self.layout.caches, shell))

    async def read_logs(self, handles: Sequence[Handle]) -> Mapping[str, LogRead | Failed]:
        return await self._logs.read(handles)

    async def collect(self, handle: Handle, globs: Sequence[str], sink: FileSink) -> Sequence[Omission]:
        return await collect(self.folder, handle, globs, sink)

    async def read_step_files(self, handle: Handle) -> StepFiles:
        markers = self._logs.final_markers(handle.mark)
        if markers and markers.all_ended and not markers.wrote_step_files:
            return StepFiles()
        output, summary = await read_step_files(self.folder, handle)
        if not (output or summary):
            return StepFiles()
        masking = await self.site.masking(handle.mark)
        return await asyncio.to_thread(parse_step_files, output, summary, masking.mask_text)

    async def release(self, handles: Sequence[Handle]) -> Mapping[str, Failed]:
        marks = {handle.mark for handle in handles}
        await self.forget(marks)
        return await self.folder.forget_secrets(marks)

    async def forget(self, marks: Collection[str]) -> None:
        """Drop what is kept in memory about attempts that will not be asked about again."""
        self._logs.forget(marks)
        await self.folder.lister.forget(marks)
