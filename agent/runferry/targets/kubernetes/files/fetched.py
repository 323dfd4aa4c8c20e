"""An attempt's folder in the state folder: links to its archives, and each node's files, masked."""

import asyncio
import json
import re
import shutil
import socket
import stat
import tarfile
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from runferry.errors import UnavailableError
from runferry.event_loop import read_chunks
from runferry.model.common.files import replacing
from runferry.model.common.globs import Globs, top_folders
from runferry.model.data.plan import JobSpec
from runferry.model.data.source_paths import SourcePaths
from runferry.model.data.step_files import StepFiles, combine
from runferry.targets.handover import FileMasking, ways_to
from runferry.targets.hosts.streaming import Sink
from runferry.targets.interface import LINK_OUT, FileFacts, FileSink, Masking, Omission, WorkspaceLink
from runferry.targets.kubernetes.rendering.run_job import deciding_globs, kept_globs

MAX_FILES = 50_000  # of one node
MAX_BYTES = 20 << 30
CHUNK_BYTES = 1 << 20
PAST_THE_LIMIT = f"a node's files are past the limit of {MAX_FILES:,} files and {MAX_BYTES >> 30} GiB"
NO_ROOM = "the daemon's disk is nearly full"
_LISTED = re.compile(r"([0-9a-f]{4}) (\d{1,18}) -?\d+ \./(.+)")
_LINK = re.compile(r"^(checkout-)?link \d+ -?\d+ \./(.+?)//(.+)$", re.MULTILINE)

Send = Callable[[Sink], Awaitable[object]]  # sends a tar stream into the function that it gets


@dataclass
class Receipt:
    """What was fetched from one node. It is stored last, so it also shows that the node's archive is whole."""

    pod: str
    files: dict[str, tuple[int, int]] = field(default_factory=dict)  # offset and size in the archive, by path
    modes: dict[str, int] = field(default_factory=dict)  # by path
    masked: list[str] = field(default_factory=list)  # the paths of the files that held a secret
    passed_over: dict[str, str] = field(default_factory=dict)  # why, by path
    whole_roots: list[str] | None = None  # if the pod had too many files to list: the roots that it did list
    links: dict[str, str] = field(default_factory=dict)  # by path, where those lead that the job made


def links_in(listings: Sequence[bytes], only_written: bool = False) -> dict[str, str]:
    """From the output of `list_written`: where the links lead that stay in the workspace."""
    found = (link for listing in listings for link in _LINK.findall(listing.decode(errors="surrogateescape")))
    return {path: real for is_unwritten, path, real in found if not (only_written and is_unwritten)}


def _real_path(path: str, links: dict[str, str]) -> str:
    return next((links[way] + path.removeprefix(way) for way in ways_to(path) if way in links), path)


def choose_files(
    listings: Sequence[bytes], spec: JobSpec, spare_bytes: int
) -> tuple[list[str], dict[str, str]]:
    """From the output of `list_written`: the paths to fetch, reports first, and why others are passed over."""
    wanted, deciding = kept_globs(spec), deciding_globs(spec)
    files, passed_over, links = {}, {}, links_in(listings)
    for listing in listings:
        # The pods of earlier releases list all files, and then those of the checkout after an empty line.
        present, _, source = ("\n" + listing.decode(errors="surrogateescape")).partition("\n\n")
        unwritten = {line[5:] for line in source.split("\n")}
        entries = {match[3]: match for match in map(_LISTED.fullmatch, present.split("\n")) if match}
        for path, entry in entries.items():
            mode = int(entry[1], 16)
            if stat.S_ISLNK(mode) and _real_path(path, links) in links:
                continue  # it lies behind a folder's link, and is listed under its real name too
            if stat.S_ISLNK(mode) and wanted.may_match_under(path):
                passed_over[path] = LINK_OUT
            elif entry[0][5:] in unwritten or not wanted.matches(path):
                continue
            elif stat.S_ISREG(mode):
                files[path] = int(entry[2])
            else:
                passed_over[path] = "it is not a regular file"
    for path in list(filter(deciding.matches, files)):  # no report may count twice
        if (real := _real_path(path, links)) != path and real in files and deciding.matches(real):
            del files[path]
    chosen: list[str] = []
    total = 0
    for path in sorted(files, key=lambda path: (not deciding.matches(path), path)):
        if len(chosen) >= MAX_FILES or total + files[path] > MAX_BYTES:
            passed_over[path] = PAST_THE_LIMIT
        elif 2 * (total + files[path]) > spare_bytes:  # the daemon makes a copy of its own
            passed_over[path] = NO_ROOM
        else:
            chosen.append(path)
            total += files[path]
    return chosen, passed_over


class FetchedFiles:
    """The files fetched from one attempt's pods: an archive and a receipt for each node.

    All methods but `collect` block.
    """

    def __init__(self, folder: Path) -> None:
        self.problems: dict[int, str] = {}
        self._folder = folder

    def link_archives(self, source: Path | None, downloads: Sequence[Path]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        if source:
            (self._folder / "source.tar.gz").symlink_to(source.absolute())
        for number, archive in enumerate(downloads):
            (self._folder / f"download-{number:05}.tar.gz").symlink_to(archive.absolute())

    def archives(self, spec: JobSpec) -> tuple[SourcePaths | None, list[Path]]:
        """The source that each pod checks out, and what it then unpacks. An earlier release's source is among those."""
        downloads = sorted(path for path in self._folder.iterdir() if path.name.startswith("download-"))
        if spec.download and not downloads:
            raise FileNotFoundError("the daemon no longer has the files of its `download`")
        if not spec.checkout:
            return None, downloads
        source = SourcePaths((self._folder / "source.tar.gz").readlink())
        return (source, downloads) if source.files.exists() else (None, [source.archive, *downloads])

    def store_step_files(self, node: int, files: StepFiles) -> None:
        if files == StepFiles():  # an earlier pod of this node may have written some
            (self._folder / f"{node}.steps").unlink(missing_ok=True)
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        with replacing(self._folder / f"{node}.steps") as draft:
            draft.write_text(files.model_dump_json())

    def step_files(self, nodes: int) -> StepFiles:
        paths = (self._folder / f"{node}.steps" for node in range(nodes))
        return combine([StepFiles.model_validate_json(path.read_text()) for path in paths if path.exists()])

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def begin(self, node: int) -> Path:
        """Forget what an earlier pod of this node left, and return where the files go."""
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / f"{node}.json").unlink(missing_ok=True)
        return self._archive(node)

    def finish(self, node: int, receipt: Receipt, masking: Masking) -> None:
        mask = masking.mask_text
        renamed = (name for name in receipt.files if mask(name) != name)
        stored = vars(receipt) | {
            "files": {mask(path): place for path, place in receipt.files.items()},
            "modes": {mask(path): mode for path, mode in receipt.modes.items()},
            "masked": [mask(path) for path in {*receipt.masked, *renamed}],
            "links": {mask(path): mask(real) for path, real in receipt.links.items()},
            "passed_over": {mask(path): why for path, why in receipt.passed_over.items()},
        }
        with replacing(self._folder / f"{node}.json") as draft:
            draft.write_text(json.dumps(stored))

    def has(self, node: int, pod_uid: str) -> bool:
        receipt = self._receipt(node)
        return bool(receipt and receipt.pod == pod_uid)

    def links(self, nodes: int) -> list[WorkspaceLink]:
        receipts = filter(None, map(self._receipt, range(nodes)))
        return [WorkspaceLink(*each) for receipt in receipts for each in receipt.links.items()]

    def missing(self, nodes: int) -> list[str]:
        late = "its pod ended before they were fetched"
        return [
            f"The files of node {node} are missing: {self.problems.get(node, late)}"
            for node in range(nodes)
            if not (self._folder / f"{node}.json").exists()
        ]

    async def collect(self, nodes: int, globs: Sequence[str], sink: FileSink) -> list[Omission]:
        """Nodes share no workspace. A name that an earlier node has too gets the node's number."""
        wanted = Globs(globs)
        omissions = [Omission(why) for why in await asyncio.to_thread(self.missing, nodes)]
        taken: set[str] = set()
        for node in range(nodes):
            receipt = await asyncio.to_thread(self._receipt, node) or Receipt("")
            files, omitted = await asyncio.to_thread(_select, receipt, node, wanted)
            masked = set(receipt.masked)
            omissions += omitted
            for path, (offset, size) in files.items():
                name = _numbered(path, node) if path in taken else path
                taken.add(path)
                facts = FileFacts(receipt.modes.get(path, FileFacts.mode), path in masked)
                await sink(name, read_chunks(self._archive(node), offset, size), facts)
        return list(dict.fromkeys(omissions))

    def _archive(self, node: int) -> Path:
        return self._folder / f"{node}.files"

    def _receipt(self, node: int) -> Receipt | None:
        path = self._folder / f"{node}.json"
        return Receipt(**json.loads(path.read_text())) if path.exists() else None


def _select(receipt: Receipt, node: int, wanted: Globs) -> tuple[dict[str, tuple[int, int]], list[Omission]]:
    reasons = {path: why for path, why in receipt.passed_over.items() if wanted.may_match_under(path)}
    counts = Counter(
        why for path, why in reasons.items() if why in (PAST_THE_LIMIT, NO_ROOM) and wanted.matches(path)
    )
    omissions = [
        Omission(f"{count:,} of node {node}'s files were left out: {why}") for why, count in counts.items()
    ]
    omissions += [
        Omission(why, path) for path, why in reasons.items() if why not in (PAST_THE_LIMIT, NO_ROOM)
    ]
    whole = receipt.whole_roots
    if whole is not None and "." not in whole and not set(top_folders(wanted)) <= set(whole):
        omissions.append(Omission(f"Node {node} has too many files to list, so some were left out"))
    return {path: place for path, place in receipt.files.items() if wanted.matches(path)}, omissions


def _numbered(path: str, node: int) -> str:
    file = PurePosixPath(path)
    return str(file.with_stem(f"{file.stem}.node{node}"))


async def receive(
    path: Path,
    receipt: Receipt,
    masking: Masking,
    spare_bytes: Callable[[], int],
    send: Send,
) -> None:
    """Take in a tar stream: each file's bytes are masked, appended to `path`, and entered in the receipt.

    Nothing is unpacked, so no name in the stream can lead anywhere.
    """

    def store() -> None:
        with (
            theirs,
            theirs.makefile("rb") as stream,
            path.open("wb") as file,
            # xargs may run tar more than once, so one archive can follow another.
            tarfile.open(fileobj=stream, mode="r|", ignore_zeros=True, bufsize=64 << 10) as archive,
        ):
            for member in archive:
                name, first_name = member.name.removeprefix("./"), member.linkname.removeprefix("./")
                receipt.modes[name] = member.mode
                if member.isreg() and (content := archive.extractfile(member)):
                    file_masking = FileMasking(masking)
                    if place := _append(file, content, file_masking, spare_bytes):
                        receipt.files[name] = place
                        receipt.masked += [] if file_masking.is_intact else [name]
                    else:
                        receipt.passed_over[name] = NO_ROOM
                elif member.islnk() and (place := receipt.files.get(first_name)):
                    receipt.files[name] = place  # a second name for the same file
                    receipt.masked += [name] if first_name in receipt.masked else []

    loop = asyncio.get_running_loop()
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    own_thread = ThreadPoolExecutor(1)  # it waits for the network, so it must not take one of the shared few
    storing = loop.run_in_executor(own_thread, store)
    own_thread.shutdown(wait=False)
    try:
        await send(partial(loop.sock_sendall, ours))
    finally:
        ours.close()
        await asyncio.wait([storing])
        if isinstance(error := storing.exception(), OSError):
            raise error  # the cause of whatever `send` met
    if error:
        raise UnavailableError(f"the archive arrived broken: {error}")


def _append(
    file: IO[bytes], content: IO[bytes], masking: FileMasking, spare_bytes: Callable[[], int]
) -> tuple[int, int] | None:
    """The offset and size, or None if the disk would have no room left for the daemon's own copy of the files."""
    start = file.tell()
    while chunk := content.read(CHUNK_BYTES):
        if spare_bytes() < file.tell() + 2 * len(chunk):
            file.truncate(file.seek(start))
            return None
        file.write(masking.feed(chunk))
    file.write(masking.flush())
    return start, file.tell() - start
