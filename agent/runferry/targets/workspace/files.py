"""Finds the files that an attempt wrote and globs name, without leaving its workspace."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TypeVar

from runferry.errors import UnavailableError
from runferry.model.common.globs import Globs, fixed_parts
from runferry.model.data.step_files import READ_BYTES
from runferry.targets.hosts.interface import BULK_BYTES, Entry, Host, Root, Span, Unreadable
from runferry.targets.interface import FileFacts, FileSink, Handle, Omission
from runferry.targets.workspace import listing
from runferry.targets.workspace.folder import Folder
from runferry.targets.workspace.layout import work_folder

ANY_DEPTH = 64
CHUNK_BYTES = 4 << 20
BATCH_FILES = 32  # small files are fetched together, to hide the network's delay
SMALL_BYTES = 128 << 10

T = TypeVar("T")

DELETED = "The job's folder on the cluster was deleted before runferry had read it"


def roots_of(globs: Globs, mark: str, work: str) -> list[Root]:
    roots = set()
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


async def collect(folder: Folder, handle: Handle, patterns: Sequence[str], sink: FileSink) -> list[Omission]:
    search = _Search(folder, handle, await _last_work_folder(folder, handle), Globs(patterns))
    files = await search.find()
    base = await folder.attempts()
    host = folder.host.bulk if sum(entry.size for entry in files.values()) > BULK_BYTES else folder.host
    names = sorted(files)
    for start in range(0, len(names), BATCH_FILES):
        paths = {name: f"{base}/{files[name].path}" for name in names[start : start + BATCH_FILES]}
        heads = await _read(host, [Span(path, 0, SMALL_BYTES) for path in paths.values()])
        for (name, path), head in zip(paths.items(), heads, strict=True):
            if head is None:
                search.passed_over[name] = "it cannot be read"
            else:
                await sink(name, _content(host, path, head), FileFacts(files[name].mode))
    unnamed = [Omission(why) for why in sorted(search.gaps)]
    return unnamed + [Omission(why, name) for name, why in sorted(search.passed_over.items())]


async def read_step_files(folder: Folder, handle: Handle) -> list[bytes]:
    """The beginnings of $GITHUB_OUTPUT and $GITHUB_STEP_SUMMARY. A job of 0.1.0 has neither."""
    suffix = (await _last_work_folder(folder, handle)).removeprefix(work_folder(0))
    job = f"{await folder.attempts()}/{handle.mark}/job"
    spans = [Span(f"{job}/{name}{suffix}", 0, READ_BYTES) for name in ("output", "summary")]
    return [content or b"" for content in await _read(folder.host, spans)]


async def _last_work_folder(folder: Folder, handle: Handle) -> str:
    """A requeued `run` job starts in a new folder. A script, or a task of an array, resumes in the one that it had."""
    memo = handle.attempt.memo
    if memo.get("resumes") or memo.get("array"):
        return work_folder(0)
    markers = await folder.markers_of(handle.mark)
    return work_folder(max(markers.run, int(str(memo.get("requeues", 0)))))


class _Search:
    """One search for the files of an attempt's work folder, with what it had to leave out."""

    def __init__(self, folder: Folder, handle: Handle, work: str, globs: Globs) -> None:
        self._folder = folder
        self._mark = mark = handle.mark
        # A job that downloads libfoo.so.1 also needs the link libfoo.so, but no report may count twice.
        self._only_once = Globs(handle.spec.evidence) if handle.spec.gives_artifacts else globs
        self._roots = roots_of(globs, mark, work)
        self._work = f"{mark}/{work}"
        self._globs = globs
        self.passed_over: dict[str, str] = {}  # why, by name
        self.gaps: set[str] = set()  # why files are missing whose names are unknown

    async def find(self) -> dict[str, Entry]:
        """By the name under which the globs match it. The entry's path is where it really lies."""
        entries = await self._list(self._roots)
        named = {entry.path.removeprefix(f"{self._work}/"): entry for entry in entries}
        links = await self._links(named)
        self.passed_over |= {
            way or ".": "it is a link out of the workspace" for way, real in links.items() if real is None
        }
        behind = await self._behind(links)
        stamps = {entry.modified_ns for entry in await self._list([stamps_root(self._mark)])}
        files = await asyncio.to_thread(self._choose, named, links, behind, stamps)  # there may be 100,000
        if files and not stamps:
            self.gaps.add("The job removed job/checkout, so its files cannot be told from the repository's")
            return {}
        return files

    def _choose(
        self, named: dict[str, Entry], links: Mapping[str, object], behind: dict[str, Entry], stamps: set[int]
    ) -> dict[str, Entry]:
        matching = {
            name: entry
            for name, entry in named.items()
            if self._globs.matches(name) and links.keys().isdisjoint(_ways_to(name))
        }
        taken = set(matching.values())
        matching |= {
            name: entry
            for name, entry in behind.items()
            if self._globs.matches(name) and not (entry in taken and self._only_once.matches(name))
        }
        files = {}
        for name, entry in matching.items():
            if entry.kind != "file":
                self.passed_over[name] = "it is not a regular file"
            elif not name.isprintable():
                self.passed_over[name] = "its name is not printable text"
            elif entry.modified_ns not in stamps:
                files[name] = entry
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
        ways = {"/".join(root.way[1:]) for root in self._roots}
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
        roots = [Root(self._mark, *shape, tuple(real.split("/")[1:])) for real in ways for shape in shapes]
        return {
            way + entry.path.removeprefix(real): entry
            for entry in await self._list(roots)
            for real in _ways_to(entry.path)
            for way in ways.get(real, ())
        }


def _ways_to(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:length]) for length in range(len(parts) + 1)]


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
