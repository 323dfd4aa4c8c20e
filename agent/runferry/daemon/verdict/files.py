"""Copies an attempt's files from its target, or from S3, into the state folder: masked, and within caps.

Artifacts that other jobs `download` are then packed into the archive that those unpack over their checkouts.
"""

import asyncio
import math
import mmap
import os
import re
import shutil
import tarfile
from collections.abc import AsyncIterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from runferry.daemon.core.context import TargetState
from runferry.errors import InputError, UnavailableError
from runferry.model.common.files import is_plain
from runferry.model.common.globs import S3, Globs, fixed_start, in_buckets, in_workspace
from runferry.model.common.wording import escaped
from runferry.model.config.sections import Config
from runferry.model.data.plan import JobSpec
from runferry.store.storage import Storage, Stored, bucket_config, open_storage
from runferry.targets.handover import FileMasking, plan_handover
from runferry.targets.interface import LINK_OUT, PLAIN_FILE, FileFacts, Handle, Omission, WorkspaceLink
from runferry.trust.masking import Masker

MAX_FILES = 20_000  # these two hold for each of a job's `tests`, `metrics`, `artifacts` and `publish`
MAX_BYTES = 50 << 30
ALWAYS_BYTES = 1 << 20  # are collected even under `min_free_mb`, so that verdicts go on
MAX_NAME_BYTES = 800  # a key in S3 holds 1,024
SMALL_FILE_BYTES = 100_000  # past this, a file takes turns with other large ones
FIRST_ANSWER_SECONDS = 30  # of a bucket, for which the verdict waits
# A wheel is none of these, since it is made to work at any path.
_COMPRESSED_FOLDER = re.compile(r"\.(tar\.\w+|t(gz|bz2?|xz|zst)|zip|7z)$")


class _FullError(Exception):
    """A cap was hit."""


@dataclass
class FetchResult:
    """The files that were fetched into one folder, and why others were not."""

    folder: Path
    sizes: dict[str, int] = field(default_factory=dict)
    modes: dict[str, int] = field(default_factory=dict)
    masked: set[str] = field(default_factory=set)  # files whose name or content held a secret
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # why a file that the globs name is not here
    has_link_out: bool = False  # one of those files is a link out of the workspace
    unnamed: set[str] = field(default_factory=set)  # files that came only because their folder was named
    links: list[WorkspaceLink] = field(default_factory=list)

    @property
    def paths(self) -> dict[str, Path]:
        return {name: self.folder / name for name in self.sizes}


class Fetcher:
    """Fetches one list of globs into one folder. If `patient`, it raises when S3 does not answer, to be run again."""

    def __init__(
        self, config: Config, target: TargetState, handle: Handle, masker: Masker, folder: Path, patient: bool
    ) -> None:
        self._config, self._target = config, target
        self._handle = handle
        self._masker = masker
        self._patient = patient
        self._result = FetchResult(folder)
        self._bytes = 0
        self._fetched: set[str] = set()  # two addresses may name one object

    async def fetch(self, globs: Sequence[str]) -> FetchResult:
        result = self._result
        addresses = list(in_buckets(globs))
        await asyncio.to_thread(shutil.rmtree, result.folder, ignore_errors=True)
        try:
            if local := in_workspace(globs):
                await self._from_target(local)
            for address, wanted in addresses:
                await self._from_s3(address, wanted, whole_keys=len(addresses) > 1)
        except (_FullError, InputError) as error:
            result.gaps.append(str(error))
        return result

    async def _from_target(self, globs: Sequence[str]) -> None:
        result, wanted = self._result, Globs(globs)
        for each in await self._target.backend.collect(self._handle, globs, self._take):
            if isinstance(each, WorkspaceLink):
                result.links.append(each)
            elif each.is_wanted_by(wanted):
                result.gaps.append(_in_words(each))
                result.has_link_out |= each.why == LINK_OUT
            else:
                result.notes.append(_in_words(each))

    async def _from_s3(self, address: str, wanted: Globs, whole_keys: bool) -> None:
        bucket, _, glob = address.removeprefix(S3).partition("/")
        try:
            async with open_storage(bucket_config(bucket, self._config.storage)) as storage:
                await self._from_bucket(storage, glob, wanted, whole_keys)
        except UnavailableError as error:
            if self._patient:
                raise
            self._result.gaps.append(f"{address} cannot be read: {error}")

    async def _from_bucket(self, storage: Storage, glob: str, wanted: Globs, whole_keys: bool) -> None:
        literal = fixed_start(glob)
        stale = 0
        since = math.floor(self._handle.attempt.submitted_at)  # S3 keeps whole seconds
        async for stored in _promptly(storage.list(literal)):
            if stored.key.endswith("/") or not wanted.matches(stored.key):
                continue
            if stored.modified_at < since:
                stale += 1
                continue
            in_folder = literal == glob != stored.key
            base = f"{glob.rstrip('/')}/" if in_folder else literal[: literal.rfind("/") + 1]
            name = stored.key if whole_keys else stored.key.removeprefix(base)
            if storage.address(stored.key) in self._fetched:
                continue
            self._fetched.add(storage.address(stored.key))
            if in_folder:
                self._result.unnamed.add(name)
            await self._take(name, storage.read(stored.key))
        if stale:
            self._result.notes.append(
                f"Passed over {stale:,} under {glob} that were there before this attempt"
            )

    async def _take(
        self, raw_name: str, content: AsyncIterator[bytes], facts: FileFacts = PLAIN_FILE
    ) -> None:
        result, name = self._result, self._masker.mask_text(raw_name)
        if len(result.sizes) >= MAX_FILES:
            raise _FullError(f"Only the first {MAX_FILES:,} files were collected, which is the limit")
        try:
            if not is_plain(name) or len(name.encode()) > MAX_NAME_BYTES:
                raise OSError(0, "its name leads out of its folder, or is too long")
            result.sizes[name], is_intact = await self._write(result.folder / name, content)
            result.modes[name] = facts.mode
            if facts.is_masked or name != raw_name or not is_intact:
                result.masked.add(name)
        except OSError as error:
            if isinstance(error, ConnectionError | TimeoutError):
                raise
            result.gaps.append(_in_words(Omission(str(error.strerror), name)))
            async for _ in content:  # a target may send all files down one stream
                pass

    async def _write(self, path: Path, content: AsyncIterator[bytes]) -> tuple[int, bool]:
        """The size, and whether masking left the content as it was."""
        file = await asyncio.to_thread(_create, path)
        slots = self._target.transfer_slots[self._result.folder.name]
        masking = FileMasking(self._masker)
        try:
            with file:
                while True:
                    async with slots if file.tell() >= SMALL_FILE_BYTES else nullcontext():
                        if (chunk := await anext(content, None)) is None:
                            break
                        await asyncio.to_thread(self._append, file, chunk, masking)
                file.write(masking.flush())
                return file.tell(), masking.is_intact
        except BaseException:
            with suppress(OSError):
                await asyncio.to_thread(path.unlink)
            raise

    def _append(self, file: BinaryIO, chunk: bytes, masking: FileMasking) -> None:
        self._bytes += len(chunk)
        if self._bytes > MAX_BYTES:
            raise _FullError(f"Collecting stopped at {MAX_BYTES >> 30} GiB, which is the limit")
        free = shutil.disk_usage(self._result.folder).free - len(chunk)
        if free < self._config.housekeeping.min_free_mb << 20 and self._bytes > ALWAYS_BYTES:
            raise _FullError("Collecting stopped: the daemon's disk is nearly full")
        file.write(masking.feed(chunk))


async def _promptly(listing: AsyncIterator[Stored]) -> AsyncIterator[Stored]:
    try:
        async with asyncio.timeout(FIRST_ANSWER_SECONDS):
            first = await anext(listing, None)
    except TimeoutError:
        raise UnavailableError(f"no answer within {FIRST_ANSWER_SECONDS} s") from None
    if first:
        yield first
        async for stored in listing:
            yield stored


def _in_words(omission: Omission) -> str:
    return f"{escaped(omission.path)} was passed over: {omission.why}" if omission.path else omission.why


def _create(path: Path) -> BinaryIO:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path.open("xb")


def pack_artifacts(result: FetchResult, spec: JobSpec, archive: Path, min_free_bytes: int) -> str | None:
    """Write the archive, or return why the artifacts cannot be handed over whole. Blocks."""
    archive.unlink(missing_ok=True)
    if result.gaps:
        advice = ". To use a virtualenv or the like in a later job, give that job `workspace`, not `download`"
        return result.gaps[0] + (advice if result.has_link_out else "")
    if result.masked:
        return f"{escaped(min(result.masked))} holds a secret, and masking would corrupt it"
    if not result.sizes:
        return f"no artifact matches {', '.join(spec.artifacts)}"
    if shutil.disk_usage(result.folder).free - sum(result.sizes.values()) < min_free_bytes:
        return "the daemon's disk is nearly full"
    plan = plan_handover(spec, result.sizes, result.links)
    with archive.open("wb") as file:
        with tarfile.open(fileobj=file, mode="w:gz", compresslevel=1, format=tarfile.GNU_FORMAT) as tar:
            for folder in plan.folders:
                tar.addfile(_entry(folder, 0o755, kind=tarfile.DIRTYPE))
            for name in plan.files:
                with (result.folder / name).open("rb") as content:
                    tar.addfile(_entry(f"{plan.top}/{name}", result.modes[name], result.sizes[name]), content)
            for name, target in plan.links.items():
                link = _entry(f"{plan.top}/{name}", 0o777, kind=tarfile.SYMTYPE)
                link.linkname = target
                tar.addfile(link)
        file.flush()
        os.fsync(file.fileno())  # the job's verdict, which is stored next, promises this file
    return None


def names_a_workspace(result: FetchResult, instance: str) -> bool:
    """Whether a file may hold the path of a job's folder, which has the attempt's mark in it. Blocks."""
    if any(_COMPRESSED_FOLDER.search(name) for name in result.sizes):
        return True
    for path in (path for name, path in result.paths.items() if result.sizes[name]):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if content.find(f"/rf-{instance}-".encode()) >= 0:
                return True
    return False


def _entry(path: str, mode: int, size: int = 0, kind: bytes = tarfile.REGTYPE) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(path)
    entry.mode, entry.size, entry.type = mode & 0o777, size, kind
    return entry
