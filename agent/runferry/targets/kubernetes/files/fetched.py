"""An attempt's folder in the state folder: a link to its source, and each node's files, masked."""

import asyncio
import json
import re
import shutil
import socket
import stat
import tarfile
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from runferry.errors import UnavailableError
from runferry.event_loop import read_chunks
from runferry.model.globs import Globs
from runferry.model.plan import JobSpec
from runferry.targets.interface import FileSink, Masking, Omission
from runferry.targets.kubernetes.files.pod_exec import ExecFailedError
from runferry.targets.kubernetes.globs import deciding_globs, kept_globs
from runferry.targets.kubernetes.objects import Object

MOST_FILES = 50_000  # of one node
MOST_BYTES = 20 << 30
_PAST_THE_LIMIT = f"a node's files are past the limit of {MOST_FILES:,} files and {MOST_BYTES >> 30} GiB"
_LISTED = re.compile(r"([0-9a-f]{4}) (\d{1,18}) -?\d+ \./(.+)")

CHUNK_BYTES = 1 << 20

Places = dict[str, tuple[int, int]]
"""Each file's offset and size, by its path in the workspace."""


def choose_files(listing: bytes, spec: JobSpec) -> tuple[list[str], dict[str, str]]:
    """From `list_written`: the paths to fetch, and why others are passed over."""
    present, _, source = ("\n" + listing.decode(errors="surrogateescape")).partition("\n\n")
    unwritten = set(source.split("\n"))
    entries = {match[3]: match for match in map(_LISTED.fullmatch, present.split("\n")) if match}
    wanted, deciding = Globs(kept_globs(spec)), Globs(deciding_globs(spec))
    files, passed_over = {}, {}
    for path, entry in entries.items():
        mode = int(entry[1], 16)
        if stat.S_ISLNK(mode) and wanted.may_match_under(path):
            passed_over[path] = "it is a link to a folder, or out of the workspace"
        elif entry[0] in unwritten or not wanted.matches(path):
            continue
        elif stat.S_ISREG(mode):
            files[path] = int(entry[2])
        else:
            passed_over[path] = "it is not a regular file"
    chosen: list[str] = []
    room = MOST_BYTES
    for path in sorted(files, key=lambda path: (not deciding.matches(path), path)):
        if len(chosen) < MOST_FILES and files[path] <= room:
            chosen.append(path)
            room -= files[path]
        elif deciding.matches(path):
            raise ExecFailedError(_PAST_THE_LIMIT)
        else:
            passed_over[path] = _PAST_THE_LIMIT
    return chosen, passed_over


class FetchedFiles:
    """The files fetched from one attempt's pods: an archive and a receipt for each node.

    All methods but `collect` block.
    """

    def __init__(self, folder: Path) -> None:
        self.source = folder / "source.tar.gz"
        self.problems: dict[int, str] = {}
        self._folder = folder

    def link_source(self, source: Path) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self.source.symlink_to(source.absolute())

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def begin(self, node: int) -> Path:
        """Forget what an earlier pod of this node left, and return where the files go."""
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / f"{node}.json").unlink(missing_ok=True)
        return self._archive(node)

    def finish(
        self, node: int, pod_uid: str, files: Places, passed_over: dict[str, str], masking: Masking
    ) -> None:
        """The receipt says that the node's files are whole."""
        receipt = {
            "pod": pod_uid,
            "files": {masking.mask_text(path): place for path, place in files.items()},
            "passed_over": {masking.mask_text(path): why for path, why in passed_over.items()},
        }
        partial = self._folder / f"{node}.partial"
        partial.write_text(json.dumps(receipt))
        partial.replace(self._folder / f"{node}.json")

    def has(self, node: int, pod_uid: str) -> bool:
        return self._receipt(node).get("pod") == pod_uid

    def missing(self, nodes: int) -> list[str]:
        late = "its pod ended before they were fetched"
        return [
            f"The files of node {node} are missing: {self.problems.get(node, late)}"
            for node in range(nodes)
            if not self._receipt(node)
        ]

    async def collect(self, nodes: int, globs: Sequence[str], sink: FileSink) -> list[Omission]:
        """Nodes share no workspace. A name that an earlier node has too gets the node's number."""
        wanted = Globs(globs)
        omissions = [Omission(why) for why in await asyncio.to_thread(self.missing, nodes)]
        taken: set[str] = set()
        for node in range(nodes):
            receipt = await asyncio.to_thread(self._receipt, node)
            reasons = receipt.get("passed_over", {}).items()
            omissions += [Omission(why, path) for path, why in reasons if wanted.may_match_under(path)]
            for path, (offset, size) in receipt.get("files", {}).items():
                if wanted.matches(path):
                    name = _numbered(path, node) if path in taken else path
                    taken.add(path)
                    await sink(name, read_chunks(self._archive(node), offset, size))
        return list(dict.fromkeys(omissions))

    def _archive(self, node: int) -> Path:
        return self._folder / f"{node}.files"

    def _receipt(self, node: int) -> Object:
        path = self._folder / f"{node}.json"
        return json.loads(path.read_text()) if path.exists() else {}


def _numbered(path: str, node: int) -> str:
    file = PurePosixPath(path)
    return str(file.with_stem(f"{file.stem}.node{node}"))


async def receive(
    path: Path, masking: Masking, send: Callable[[Callable[[bytes], Awaitable[None]]], Awaitable[None]]
) -> Places:
    """`send` is given the function that takes the stream."""
    loop = asyncio.get_running_loop()
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    own_thread = ThreadPoolExecutor(1)  # it waits for the network, so it must not take one of the shared few
    storing = loop.run_in_executor(own_thread, _store, theirs, path, masking)
    own_thread.shutdown(wait=False)
    try:
        await send(partial(loop.sock_sendall, ours))
    finally:
        ours.close()
        await asyncio.wait([storing])
        if isinstance(error := storing.exception(), OSError):
            raise error  # the cause of whatever `send` met
    return storing.result()


def _store(source: socket.socket, path: Path, masking: Masking) -> Places:
    places: Places = {}
    with source, source.makefile("rb") as stream, path.open("wb") as file:
        try:
            # xargs may run tar more than once, so one archive can follow another.
            with tarfile.open(fileobj=stream, mode="r|", ignore_zeros=True, bufsize=64 << 10) as archive:
                for member in archive:
                    name = member.name.removeprefix("./")
                    if member.isreg() and (content := archive.extractfile(member)):
                        places[name] = _append(file, content, masking)
                    elif member.islnk() and (place := places.get(member.linkname.removeprefix("./"))):
                        places[name] = place  # a second name for the same file
        except tarfile.TarError as error:
            raise UnavailableError(f"the archive arrived broken: {error}") from None
    return places


def _append(file: IO[bytes], content: IO[bytes], masking: Masking) -> tuple[int, int]:
    start, held = file.tell(), None
    while chunk := content.read(CHUNK_BYTES):
        safe, held = masking.feed(chunk, held)
        file.write(safe)
    file.write(masking.flush(held))
    return start, file.tell() - start
