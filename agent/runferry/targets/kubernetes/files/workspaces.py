"""The workspace of a job that another continues. Pods share no folder, so it travels as one tar file.

It lies in the state folder, from the end of that job until `trim` or the sweep removes it.
Once its request has ended, daemon/cleanup/state_folder.py may remove it sooner, to make room.
"""

import asyncio
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from runferry.errors import InputError
from runferry.targets.handover import FileMasking
from runferry.targets.interface import Masking, Traces
from runferry.targets.kubernetes.files.fetched import MAX_BYTES, NO_ROOM, Send
from runferry.targets.kubernetes.folders import workspace_folder


class PackedWorkspace:
    """One attempt's folder, beside the one for its fetched files. All methods but `receive` block."""

    def __init__(self, target_folder: Path, mark: str) -> None:
        self._mark = mark
        self.folder = workspace_folder(target_folder, mark)
        self.archive = self.folder / "workspace.tar"

    async def receive(self, masking: Masking, spare_bytes: Callable[[], int], send: Send) -> None:
        """Raises InputError if trying again would not help."""
        partial, check = self.archive.with_suffix(".partial"), FileMasking(masking)

        def append(data: bytes) -> None:
            file.write(check.feed(data))
            if file.tell() > MAX_BYTES:
                raise InputError(f"it has over {MAX_BYTES >> 30} GiB")
            if spare_bytes() < len(data):
                raise InputError(NO_ROOM)

        await asyncio.to_thread(self.remove)  # what an earlier pod left
        await asyncio.to_thread(self.folder.mkdir, parents=True, exist_ok=True)
        file = await asyncio.to_thread(partial.open, "wb")
        try:
            await send(lambda data: asyncio.to_thread(append, data))
            await asyncio.to_thread(file.write, check.flush())
            await asyncio.to_thread(file.close)  # on NFS this waits until the server has it all
            if not check.is_intact:
                raise InputError("a file in it holds a secret, and masking would corrupt it")
            await asyncio.to_thread(partial.replace, self.archive)
        finally:
            with suppress(OSError):  # it is open only after an error, which says more
                await asyncio.to_thread(file.close)
            await asyncio.to_thread(partial.unlink, missing_ok=True)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def note_problem(self, why: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "problem").write_text(why)

    def traces(self) -> Traces:
        if self.archive.exists():
            return Traces(workspace=self._mark)
        problem = self.folder / "problem"
        why = problem.read_text() if problem.exists() else "its pod ended before the folder was fetched"
        return Traces(why_no_workspace=why)
