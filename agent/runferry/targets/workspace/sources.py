"""Brings sources into a workspace. Where the host has git, only what its store lacks is sent."""

import asyncio
import os
import re
import tempfile
from pathlib import Path, PurePosixPath
from uuid import uuid4
from weakref import WeakValueDictionary

import structlog

from runferry.targets.interface import SourceCheckout
from runferry.targets.shell import Values, with_values
from runferry.targets.workspace.folder import Folder

log = structlog.get_logger()

CHECKOUT_SECONDS = 1800
MAX_PACKS = 50  # each new commit adds one to a store
SPARE_BYTES = 64 << 20  # a store may have twice the size of its latest checkout's packs, and this much
_GIT_SETTINGS = ("-c", "core.packedGitWindowSize=16m", "-c", "core.packedGitLimit=48m")  # bound its memory


class SourceStores:
    """The git stores in one instance's folder. Each serves one request at a time."""

    def __init__(self, folder: Folder, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by store

    async def stage(self, request_id: str, source: SourceCheckout) -> None:
        """A store that fails is emptied, and filled anew. If that fails too, or without git, archives are sent."""
        layout = self._folder.layout
        destination = layout.archive(request_id, source.paths.archive)
        values: Values = {
            "destination": destination,
            "incoming": (incoming := f"{destination}.{uuid4().hex[:8]}"),
            "store": layout.store(source.store),
            "key": source.key,
            "tops": [str(PurePosixPath("source", path)) for path in source.git_folders],
            "settings": _GIT_SETTINGS,
            "most_packs": MAX_PACKS,
            "spare_kb": SPARE_BYTES >> 10,
            "most_kb": self._max_bytes >> 10,
        }
        script = with_values("workspace/sources.sh", **values)
        async with self._locks.setdefault(source.store, asyncio.Lock()):
            failures = 0
            while "staged" not in (said := (await self._folder.write(f"{script}ask_store")).split()):
                if "git" not in said or failures == 2:
                    await source.make_archives()
                    archives = {"0.tar": source.paths.archive, "1.tar": source.paths.files}
                    await self._send(archives, incoming)
                    await self._folder.write(f"{script}publish")
                    return
                with tempfile.TemporaryDirectory(".delta", "source", source.paths.archive.parent) as name:
                    await source.make_delta(
                        [word for word in said if re.fullmatch("[0-9a-f]{40}", word)], Path(name)
                    )
                    names = await asyncio.to_thread(os.listdir, name)
                    await self._send({each: Path(name, each) for each in names}, incoming)
                if not (problem := await self._check_out(script)):
                    return
                log.warning("store.removed", store=source.store, reason=problem)
                failures += 1

    async def _send(self, files: dict[str, Path], incoming: str) -> None:
        """The source that an earlier release made has only its first archive."""
        present = await asyncio.to_thread(lambda: [name for name in files if files[name].exists()])
        puts = (self._folder.put(files[name], f"{incoming}/{name}") for name in present)
        for error in filter(None, await asyncio.gather(*puts, return_exceptions=True)):
            raise error

    async def _check_out(self, script: str) -> str | None:
        """Returns what went wrong with the store, if anything did."""
        result = await self._folder.host.bulk.run(
            f"{self._folder.enter}{script}check_out_from_store", CHECKOUT_SECONDS
        )
        if error := self._folder.full_error(result):
            raise error
        return result.complaint if result.code else None
