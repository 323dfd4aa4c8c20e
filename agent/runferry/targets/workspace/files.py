"""Finds the files that an attempt wrote and globs name, and reads or packs them, without leaving its workspace."""

import asyncio
import io
import posixpath
import tarfile
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from runferry.errors import UnavailableError
from runferry.event_loop import one_chunk
from runferry.model.common.globs import Globs, fixed_parts
from runferry.model.data.plan import JobSpec
from runferry.model.data.step_files import READ_BYTES
from runferry.targets.handover import plan_handover, ways_to
from runferry.targets.hosts.interface import BULK_BYTES, Entry, Host, Root, Span, Unreadable
from runferry.targets.interface import LINK_OUT, FileFacts, FileSink, Handle, Omission, WorkspaceLink
from runferry.targets.shell import with_values
from runferry.targets.workspace import listing
from runferry.targets.workspace.folder import Folder
from runferry.targets.workspace.layout import work_folder
from runferry.targets.workspace.markers import Markers

ANY_DEPTH = 64
CHUNK_BYTES = 8 << 20  # of a tar of many files, or of one larger file
MEMBER_BYTES = 2048  # what a tar needs for a file beside its content and name, at most
TAR_SECONDS = 20
PACK_SECONDS = 1800
BATCH_FILES = 32  # of those that no tar brought. Their starts are read together, to hide the network's delay
SMALL_BYTES = 128 << 10

T = TypeVar("T")

DELETED = "The job's folder on the cluster was deleted before runferry had read it"


def roots_of(globs: Globs, workspace: str) -> list[Root]:
    """`workspace` is like MARK/work."""
    (mark, work), roots = workspace.split("/"), set()
    for parts in globs.patterns:
        fixed = fixed_parts(parts)
        depth = ANY_DEPTH if "**" in parts else len(parts) - len(fixed)
        name = parts[-1] if depth and not set(parts[-1]) & set("[\\") else "*"
        roots.add(Root(mark, depth, name, (work, *fixed)))
    return sorted(roots)


def stamps_root(mark: str) -> Root:
    """The files whose times were given to the attempt's copies of the repository, to the nanosecond.

    A job starts only once the clock has passed that time. So a file that still has it was not written by
    the job, and any other was.
    """
    return Root(f"{mark}/job", 1, "checkout*")


def is_own(entry: Entry, stamps: set[int], spec: JobSpec, is_evidence: bool) -> bool:
    """Whether the job wrote this file. In the folder of another job, that must have been after its own stamp.

    There, `cmake --install` or `cp -p` give a new file an old time. But so does `chmod`, which makes no new report.
    """
    if not spec.continues:
        return entry.modified_ns not in stamps
    written_ns = min(entry.changed_ns, entry.modified_ns) if is_evidence else entry.changed_ns
    return written_ns > max(stamps, default=0)


async def collect(
    folder: Folder, handle: Handle, workspace: str, patterns: Sequence[str], sink: FileSink
) -> list[Omission | WorkspaceLink]:
    search = _Search(folder, handle, workspace, Globs(patterns))
    files = await search.find()
    base = await folder.attempts()
    host = folder.host.bulk if sum(entry.size for entry in files.values()) > BULK_BYTES else folder.host
    for batch in _batches(files):
        for name, content in (await _read_as_tar(host, base, batch)).items():
            await sink(name, one_chunk(content), FileFacts(files.pop(name).mode))
    names = sorted(files)
    for start in range(0, len(names), BATCH_FILES):
        paths = {name: f"{base}/{files[name].path}" for name in names[start : start + BATCH_FILES]}
        heads = await _read(host, [Span(path, 0, SMALL_BYTES) for path in paths.values()])
        for (name, path), head in zip(paths.items(), heads, strict=True):
            if head is None:
                search.passed_over[name] = "it cannot be read"
            else:
                await sink(name, _content(host, path, head), FileFacts(files[name].mode))
    return [*search.omissions, *(search.links if handle.spec.gives_artifacts else ())]


def _batches(files: Mapping[str, Entry]) -> list[dict[str, Entry]]:
    """A tar is held in memory and takes a shell, so each has a bounded size."""
    batches: list[dict[str, Entry]] = []
    room = 0
    for name, entry in sorted(files.items()):
        if (size := _size_in_tar(entry)) <= CHUNK_BYTES:
            if size > room:
                batches.append({})
                room = CHUNK_BYTES
            batches[-1][name] = entry
            room -= size
    return batches


def _size_in_tar(entry: Entry) -> int:
    return entry.size + MEMBER_BYTES + len(entry.path)


async def _read_as_tar(host: Host, base: str, files: Mapping[str, Entry]) -> dict[str, bytes]:
    """The contents of those that are still as they were listed. tar would follow a link that has come since."""
    paths, most_bytes = sorted({entry.path for entry in files.values()}), 2 * CHUNK_BYTES
    script = with_values(
        "workspace/read_files.sh", base=base, paths=paths, seconds=TAR_SECONDS, most_bytes=most_bytes
    )
    data = (await host.run(script)).stdout

    def unpack() -> dict[str, bytes]:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
            starts = {(m.name, m.size, int(m.mtime)): m.offset_data for m in tar if m.isreg()}
        return {
            name: data[start : start + entry.size]
            for name, entry in files.items()
            if (start := starts.get((entry.path, entry.size, entry.modified)))
        }

    return await asyncio.to_thread(unpack) if data.endswith(b"\0ok") else {}


async def keep_artifacts(folder: Folder, handle: Handle, work: str, archive: Path) -> dict[str, int]:
    globs = Globs(handle.spec.artifacts)
    search = _Search(folder, handle, work, globs)
    files = await search.find()
    plan = await asyncio.to_thread(plan_handover, handle.spec, files, search.links)
    is_direct = all(files[name].path == f"{work}/{name}" for name in plan.files)
    if not (plan.files and is_direct) or any(each.is_wanted_by(globs) for each in search.omissions):
        return {}
    # A hard link would show what another job in the folder changes later, and would keep a setuid bit.
    is_shared = handle.spec.gives_workspace or handle.spec.continues
    may_link = not (is_shared or any(entry.mode & 0o7000 for entry in files.values()))
    script = with_values(
        "workspace/handover.sh",
        work=folder.layout.attempt(work),
        archive=folder.layout.archive(handle.request_id, archive),
        top=plan.top, folders=plan.folders, files=plan.files,
        may_link=may_link,
        links=list(plan.links), link_targets=list(plan.links.values()),
    )  # fmt: skip
    result = await folder.host.bulk.run(script, PACK_SECONDS)
    return {} if result.code else {name: entry.size for name, entry in files.items()}


async def read_step_files(folder: Folder, handle: Handle, markers: Markers) -> list[bytes]:
    """The beginnings of $GITHUB_OUTPUT and $GITHUB_STEP_SUMMARY. A job of 0.1.0 has neither."""
    suffix = _last_work_folder(handle, markers).removeprefix(work_folder(0))
    job = f"{await folder.attempts()}/{handle.mark}/job"
    spans = [Span(f"{job}/{name}{suffix}", 0, READ_BYTES) for name in ("output", "summary")]
    return [content or b"" for content in await _read(folder.host, spans)]


def workspace_of(handle: Handle, markers: Markers) -> str:
    return handle.spec.workspace_at or f"{handle.mark}/{_last_work_folder(handle, markers)}"


def _last_work_folder(handle: Handle, markers: Markers) -> str:
    """A requeued `run` job starts in a new folder. A script, or a task of an array, resumes in the one that it had."""
    memo = handle.attempt.memo
    resumes = memo.get("resumes") or memo.get("array")
    return work_folder(0 if resumes else max(markers.run, int(str(memo.get("requeues", 0)))))


class _Search:
    """One search for the files of an attempt's work folder, with what it had to leave out."""

    def __init__(self, folder: Folder, handle: Handle, workspace: str, globs: Globs) -> None:
        self._folder = folder
        self._mark, self._spec, self._evidence = handle.mark, handle.spec, Globs(handle.spec.evidence)
        # A job that downloads libfoo.so.1 also needs the link libfoo.so, but no report may count twice.
        self._only_once = self._evidence if handle.spec.gives_artifacts else globs
        self._roots = roots_of(globs, workspace)
        self._work = workspace
        self._globs = globs
        self.passed_over: dict[str, str] = {}  # why, by name
        self.gaps: set[str] = set()  # why files are missing whose names are unknown
        self.links: list[WorkspaceLink] = []

    @property
    def omissions(self) -> list[Omission]:
        unnamed = [Omission(why) for why in sorted(self.gaps)]
        return unnamed + [Omission(why, name) for name, why in sorted(self.passed_over.items())]

    async def find(self) -> dict[str, Entry]:
        """By the name under which the globs match it. The entry's path is where it really lies."""
        # The stamps come first, since a long listing is cut.
        entries = await self._list([stamps_root(self._mark), *self._roots])
        job = f"{self._mark}/job/"  # its links are listed too, such as job/released
        stamps = {each.modified_ns for each in entries if each.path.startswith(job) and each.kind == "file"}
        named = {
            each.path.removeprefix(f"{self._work}/"): each
            for each in entries
            if not each.path.startswith(job)
        }
        links = await self._links(named)
        self.passed_over |= {way or ".": LINK_OUT for way, real in links.items() if real is None}
        behind = await self._behind(links)
        files = await asyncio.to_thread(self._choose, named, links, behind, stamps)  # there may be 100,000
        if files and not stamps:
            self.gaps.add("The job removed job/checkout, so its files cannot be told from the repository's")
            return {}
        return files

    def _choose(
        self,
        named: dict[str, Entry],
        links: Mapping[str, str | None],
        behind: dict[str, Entry],
        stamps: set[int],
    ) -> dict[str, Entry]:
        matching = {
            name: entry
            for name, entry in named.items()
            if self._globs.matches(name) and links.keys().isdisjoint(ways_to(name))
        }
        taken = set(matching.values())
        matching |= {
            name: entry
            for name, entry in behind.items()
            if self._globs.matches(name) and not (entry in taken and self._only_once.matches(name))
        }
        reals = {
            way: real
            for way, real in links.items()
            if way not in named or is_own(named[way], stamps, self._spec, False)
        }
        files = {}
        for name, entry in matching.items():
            if real := links.get(entry.path.removeprefix(f"{self._work}/")):  # a link behind a folder's link
                reals[name] = real
            elif entry.kind != "file":
                self.passed_over[name] = "it is not a regular file"
            elif not name.isprintable():
                self.passed_over[name] = "its name is not printable text"
            elif is_own(entry, stamps, self._spec, self._evidence.matches(name)):
                files[name] = entry
        self.links = [
            WorkspaceLink(way, posixpath.relpath(real, self._work))
            for way, real in reals.items()
            if way and real
        ]
        return files

    async def _list(self, roots: Sequence[Root]) -> Sequence[Entry]:
        found = await self._folder.lister.list_one(self._mark, roots)
        if found.is_cut:
            self.gaps.add(
                f"The job's globs lead to over {listing.MAX_ENTRIES:,} files; the rest were left out"
            )
        if found.is_missing:
            self.gaps.add(DELETED)
        return found.entries

    async def _links(self, named: Mapping[str, Entry]) -> dict[str, str | None]:
        """Where each path leads that has a link in it: None if out of the workspace."""
        # A listing enters no link, so there is none on the way to what it found. That often spares a round trip.
        reached = {entry.path for entry in named.values() if entry.kind != "link"}
        for parent in {entry.path.rpartition("/")[0] for entry in named.values()}:
            reached.update(ways_to(parent))
        ways = {
            "/".join(root.way[1:])
            for root in self._roots
            if "/".join([root.folder, *root.way]) not in reached
        }
        ways |= {n for n, entry in named.items() if entry.kind == "link" and self._globs.may_match_under(n)}
        base = await self._folder.attempts()
        paths = {way: f"{base}/{self._work}/{way}".rstrip("/") for way in sorted(ways)}
        reals = _all_read(await self._folder.host.resolve(list(paths.values())))
        return {
            way: real.removeprefix(f"{base}/") if f"{real}/".startswith(f"{base}/{self._work}/") else None
            for (way, path), real in zip(paths.items(), reals, strict=True)
            if real != path
        }

    async def _behind(self, links: Mapping[str, str | None]) -> dict[str, Entry]:
        """What lies behind the links that stay inside the workspace, by its name through the link."""
        ways: dict[str, list[str]] = defaultdict(list)
        for way, real in links.items():
            if real:
                ways[real].append(way)
        shapes = {(0, "*")} | {(ANY_DEPTH, root.name) for root in self._roots}
        roots = [
            Root(self._work.partition("/")[0], *shape, tuple(real.split("/")[1:]))
            for real in ways
            for shape in shapes
        ]
        return {
            way + entry.path.removeprefix(real): entry
            for entry in await self._list(roots)
            for real in ways_to(entry.path)
            for way in ways.get(real, ())
        }


async def _read(host: Host, spans: Sequence[Span]) -> list[bytes | None]:
    return _all_read(await host.read(spans))


def _all_read(results: Sequence[T | Unreadable]) -> list[T]:
    read = []
    for result in results:
        if isinstance(result, Unreadable):
            raise UnavailableError(result.reason)
        read.append(result)
    return read


async def _content(host: Host, path: str, head: bytes) -> AsyncIterator[bytes]:
    yield head
    offset, is_whole = len(head), len(head) < SMALL_BYTES
    while not is_whole:
        [data] = await _read(host, [Span(path, offset, CHUNK_BYTES)])
        if data is None:
            raise UnavailableError(f"{path} went away while it was being read")
        yield data
        offset, is_whole = offset + len(data), len(data) < CHUNK_BYTES
