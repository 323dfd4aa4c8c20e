"""Follows the logs of all attempts in one pass: one listing, then a read of each file that grew."""

import asyncio
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, cast

from runferry.errors import UnavailableError
from runferry.event_loop import loop_time
from runferry.model.common.globs import Globs
from runferry.model.common.wording import escaped
from runferry.model.data.plan import JobSpec
from runferry.targets.hosts.interface import Entry, Root, Span, Unreadable
from runferry.targets.interface import (
    LOG_END_BYTES,
    LOG_PASS_SECONDS,
    MANY_JOBS,
    Failed,
    Handle,
    LogPiece,
    LogRead,
    Memo,
    Site,
)
from runferry.targets.workspace.files import DELETED, is_own, roots_of, stamps_root
from runferry.targets.workspace.folder import Folder, output_root
from runferry.targets.workspace.layout import LAST_ENDED, MAIN_LOG, work_folder
from runferry.targets.workspace.listing import Listing
from runferry.targets.workspace.markers import Markers, read_markers

PASS_BYTES = 8 << 20
READ_BYTES = 4 << 20
LINE_BYTES = 64 << 10  # a longer line comes in parts
PASS_FILES = 100  # beyond it, the files that waited longest go first
FILES_CHARGED = 10  # the most that one attempt takes of those, however many it has
MAX_STREAMS = 1024  # of one attempt's `logs`
GLOB_PAUSE_FACTOR = 10
MAX_GLOB_PAUSE_SECONDS = 30
WAKE_SECONDS = 10  # how long a marker hurries the scheduler's query
LATE_MARKER_SECONDS = 65  # NFS may hide a new file for a minute
SETTLE_SECONDS = 2  # for a job that was killed, and so says nothing of its log's length
QUIET_SECONDS = 5  # then an unfinished line is handed on, since it may name the test that hangs

_LINE_END = re.compile(rb"\r?\n|\r")
_NOTED = "noted"  # the cursor's key for the notes that were given. Every other key has a slash
_CROWDED = "The job put too many files beside its log, so some of its output may be missing"


class Source(NamedTuple):
    """A log file, and how much of it has been handed on."""

    key: str
    stream: str
    entry: Entry
    offset: int
    is_mid_line: bool  # the offset lies in a line whose start was skipped


@dataclass
class Watch:
    """What is known of one attempt's files. It saves work between passes, and losing it loses nothing."""

    spec: JobSpec
    globs: Globs
    listing: list[Entry] = field(default_factory=list)  # of out/
    followed: list[Entry] = field(default_factory=list)  # the files that the job wrote and its globs match
    stamps: set[int] = field(default_factory=set)  # see `stamps_root`
    stamped: set[str] = field(default_factory=set)  # the work folders that existed when those were read
    markers: Markers = field(default_factory=Markers)
    notes: dict[str, str] = field(default_factory=dict)  # by subject
    changed_at: float = 0  # of the listing
    marked_at: float = 0
    read_at: float = 0
    ended_at: float | None = None
    said_end_at: float | None = None  # when its mark was first seen in LAST_ENDED
    idle_at: Memo | None = None  # a cursor after which this listing has nothing to give
    has_unfinished_line: bool = False  # which was read, and waits for its end or for QUIET_SECONDS
    is_deleted: bool = False
    # These three are in the event loop's time.
    final_from: float = 0  # a listing that began later shows the attempt as it ended
    globs_listed_at: float = 0
    globs_due_at: float = 0

    def note(self, subject: str, text: str) -> None:
        if subject not in self.notes:
            self.notes[subject], self.idle_at = text, None


class LogFollower:
    """Reads what is new in attempts' own logs, and in the files that their `logs` globs match."""

    def __init__(self, folder: Folder, site: Site) -> None:
        self._folder = folder
        self._site = site
        self._watches: dict[str, Watch] = {}
        self._has_many = asyncio.Event()

    def forget(self, marks: Iterable[str]) -> None:
        for mark in marks:
            self._watches.pop(mark, None)

    def final_markers(self, mark: str) -> Markers | None:
        """What an ended attempt has said, if a pass has seen it end."""
        watch = self._watches.get(mark)
        return watch.markers if watch and watch.ended_at is not None else None

    async def watch_for_ends(self) -> None:
        """Notice ends between passes, which lie seconds apart when there are many jobs. Never returns.

        Each job writes its mark to one common file as it ends. That is only a hint to ask the scheduler,
        so a mark that is overwritten or missing costs no more than the wait for the next pass.
        """
        while await self._has_many.wait():
            await asyncio.sleep(LOG_PASS_SECONDS)
            with suppress(UnavailableError):  # the next pass meets the same outage, and reports it
                watch, now = self._watches.get(await self._last_ended()), self._site.clock()
                if watch and watch.ended_at is None:
                    watch.said_end_at = watch.said_end_at or now
                    if now - watch.said_end_at <= WAKE_SECONDS:
                        self._site.wake()
            if len(self._watches) <= MANY_JOBS:
                self._has_many.clear()

    async def _last_ended(self) -> str:
        root = (await self._folder.attempts()).rpartition("/")[0]
        [content] = await self._folder.host.read([Span(f"{root}/{LAST_ENDED}", 0, 100)])
        return content.decode(errors="replace").strip() if isinstance(content, bytes) else ""

    async def read(self, handles: Sequence[Handle]) -> Mapping[str, LogRead | Failed]:
        watches = {handle.mark: self._watch(handle) for handle in handles}
        if len(watches) > MANY_JOBS:
            self._has_many.set()
        # An ended attempt is always in the result, also while it waits for its listing or its turn.
        reads: dict[str, LogRead | Failed] = {
            h.mark: LogRead([], h.attempt.log_cursor, more=True) for h in handles if h.attempt.outcome
        }
        listings = await self._folder.lister.list_each({mark: [output_root(mark)] for mark in watches})
        now, listed = self._site.clock(), []
        for handle in handles:
            listing, watch = listings.get(handle.mark), watches[handle.mark]
            if isinstance(listing, Failed):
                reads[handle.mark] = listing
            elif listing and listing.began_at >= watch.final_from:
                await self._take_listing(handle.mark, watch, listing, now)
                listed.append(handle)
        if any(_is_ahead(handle, watches[handle.mark], now) for handle in listed):
            self._site.wake()
        await self._list_globs({h.mark: watches[h.mark] for h in listed if h.spec.logs}, now)

        due = [handle for handle in listed if _is_due(handle, watches[handle.mark], now)]
        due.sort(key=lambda handle: (handle.attempt.outcome is None, watches[handle.mark].read_at))
        batch = _fill_pass(due, watches)
        base = await self._folder.attempts() if batch else ""
        spans = [span._replace(path=f"{base}/{span.path}") for _, parts in batch for _, span in parts]
        contents = iter(await self._folder.host.read(spans) if spans else ())
        for handle, parts in batch:
            watch = watches[handle.mark]
            read = _advance(handle, watch, [(source, span, next(contents)) for source, span in parts], now)
            if isinstance(read, Failed) or read.pieces or read.notes or read.more or handle.attempt.outcome:
                reads[handle.mark] = read
        return reads

    def _watch(self, handle: Handle) -> Watch:
        watch = self._watches.get(handle.mark) or Watch(handle.spec, Globs(handle.spec.logs))
        self._watches[handle.mark] = watch
        if handle.attempt.outcome and watch.ended_at is None:
            watch.ended_at, watch.final_from, watch.globs_due_at = self._site.clock(), loop_time(), 0
        return watch

    async def _take_listing(self, mark: str, watch: Watch, listing: Listing, now: float) -> None:
        if listing.entries != watch.listing:
            watch.listing, watch.idle_at, watch.changed_at = listing.entries, None, now
            if (markers := read_markers(listing.entries)) != watch.markers:
                watch.markers, watch.marked_at = markers, now
        if listing.is_cut:
            watch.note("crowded", _CROWDED)
        if listing.is_missing and not watch.is_deleted:
            folder = (await self._folder.lister.list_each({mark: [Root(mark, 0)]})).get(mark)
            if isinstance(folder, Listing) and folder.is_missing:
                watch.is_deleted = True
                watch.note("deleted", f"{DELETED}: {self._folder.layout.attempt(mark)}")

    async def _list_globs(self, watches: Mapping[str, Watch], now: float) -> None:
        """A glob may take in a large tree, so a slow listing is followed by a long pause."""
        lister = self._folder.lister
        wanted = {
            mark: [
                root
                for run in range(1 if watch.spec.continues else watch.markers.run + 1)
                for root in roots_of(watch.globs, watch.spec.workspace_at or f"{mark}/{work_folder(run)}")
            ]
            for mark, watch in watches.items()
            if loop_time() >= watch.globs_due_at
        }
        listings = await lister.list_each(wanted)
        # The stamps are read after the files, since a work folder appears only when its stamp is there.
        folders = {mark: _work_folders(each) for mark, each in listings.items() if isinstance(each, Listing)}
        unstamped = [mark for mark in folders if not folders[mark] <= watches[mark].stamped]
        stamps = await lister.list_each({mark: [stamps_root(mark)] for mark in unstamped})
        for mark, listing in listings.items():
            watch = watches[mark]
            if isinstance(found := stamps.get(mark), Listing):
                watch.stamps = {entry.modified_ns for entry in found.entries}
                watch.stamped = folders[mark] if watch.stamps or not watch.spec.continues else set()
            if isinstance(failure := found or listing, Failed):
                watch.note("unlisted", f"The files of `logs` cannot be followed for now. {failure.reason}")
                watch.globs_listed_at = loop_time()
            elif isinstance(listing, Listing) and folders[mark] <= watch.stamped:
                await _take_matches(watch, listing, now)


def _work_folders(listing: Listing) -> set[str]:
    return {entry.path.split("/", 2)[1] for entry in listing.entries}


async def _take_matches(watch: Watch, listing: Listing, now: float) -> None:
    is_long = len(listing.entries) > MAX_STREAMS
    matches = await asyncio.to_thread(_matches, watch, listing) if is_long else _matches(watch, listing)
    if listing.is_cut or len(matches) > MAX_STREAMS:
        watch.note("many", f"`logs` leads to too many files. At most {MAX_STREAMS:,} of them are followed.")
    if (followed := matches[:MAX_STREAMS]) != watch.followed:
        watch.followed, watch.idle_at, watch.changed_at = followed, None, now
    watch.globs_listed_at = listing.began_at
    if listing.began_at >= watch.final_from:
        watch.globs_due_at = loop_time() + min(listing.seconds * GLOB_PAUSE_FACTOR, MAX_GLOB_PAUSE_SECONDS)


def _matches(watch: Watch, listing: Listing) -> list[Entry]:
    """One more than can be followed, at most. A file that is being followed keeps its place."""
    known = {entry.path for entry in watch.followed}
    written = {e for e in listing.entries if e.kind == "file" and is_own(e, watch.stamps, watch.spec, True)}
    ordered = sorted(written, key=lambda entry: (entry.path not in known, entry.path))
    matching = (entry for entry in ordered if watch.globs.matches(_split(entry)[1]))
    return list(islice(matching, MAX_STREAMS + 1))


def _split(entry: Entry) -> tuple[str, str]:
    """The attempt's folder that it lies in, and its path there."""
    folder, _, name = entry.path.partition("/")[2].partition("/")
    return folder, name


def _is_ahead(handle: Handle, watch: Watch, now: float) -> bool:
    """Whether the job has said something that the scheduler has not yet been heard to say."""
    attempt = handle.attempt
    if attempt.outcome or not watch.markers.parts or now - watch.marked_at > WAKE_SECONDS:
        return False
    return attempt.started_at is None or attempt.requeued_at is not None or watch.markers.all_ended


def _is_due(handle: Handle, watch: Watch, now: float) -> bool:
    has_news = handle.attempt.outcome is not None or watch.idle_at != handle.attempt.log_cursor
    return has_news or (watch.has_unfinished_line and _is_quiet(handle, watch, now))


def _is_quiet(handle: Handle, watch: Watch, now: float) -> bool:
    """Never where tests are read from a log of several streams, in which one could split another's line."""
    spec = handle.spec
    if spec.tests and spec.tests.log and (spec.logs or len(_sources(handle, watch)) > 1):
        return False
    return now - watch.changed_at >= QUIET_SECONDS


def _sources(handle: Handle, watch: Watch) -> list[Source]:
    own = [entry for entry in watch.listing if entry.kind == "file" and entry.path.endswith(".log")]
    sources = []
    for entry in sorted(own + watch.followed):
        folder, name = _split(entry)
        stream = escaped(name)
        if folder == "out":
            stream = "" if name == MAIN_LOG else name.removesuffix(".log").replace("-", " ")
        key = escaped(f"{folder}/{name}")
        offset, inode, *is_mid_line = cast(list[int], handle.attempt.log_cursor.get(key, [0, 0]))
        if offset <= entry.size and (folder == "out" or inode == entry.inode):
            sources.append(Source(key, stream, entry, offset, any(is_mid_line)))
        else:  # it was replaced or emptied
            sources.append(Source(key, stream, entry, 0, is_mid_line=False))
    return sorted(sources, key=lambda source: source.entry.size - source.offset)  # a flood goes last


def _fill_pass(
    due: Sequence[Handle], watches: Mapping[str, Watch]
) -> list[tuple[Handle, list[tuple[Source, Span]]]]:
    """Share out one pass's bytes and files. A span of no length is a file that must wait for the next pass."""
    batch = []
    room, files = PASS_BYTES, PASS_FILES
    for handle in due:
        if files <= 0:
            break
        parts = []
        has_ended = handle.attempt.outcome is not None
        room = max(room, LINE_BYTES)  # another job's flood never keeps this one's few lines waiting
        for source in _sources(handle, watches[handle.mark]):
            start = source.offset
            if handle.only_log_end:
                start = max(start, source.entry.size - LOG_END_BYTES)
            waiting = source.entry.size - start
            if not waiting and not has_ended:
                continue
            # At the end a file is opened anew and read past its listed size, which NFS may have cached.
            wanted = waiting + LINE_BYTES if has_ended else waiting
            length = min(wanted, READ_BYTES, max(room, LINE_BYTES)) if room > 0 else 0
            inode = None if has_ended else source.entry.inode
            parts.append((source, Span(source.entry.path, start, length, inode)))
            room -= min(length, waiting)
        files -= min(len(parts), FILES_CHARGED)
        batch.append((handle, parts))
    return batch


def _advance(
    handle: Handle, watch: Watch, parts: Sequence[tuple[Source, Span, bytes | Unreadable | None]], now: float
) -> LogRead | Failed:
    """Turn what was read of one attempt's files into pieces, and move its cursor past them."""
    has_ended = handle.attempt.outcome is not None
    may_grow = has_ended and _may_grow(handle, watch, now)
    cursor, pieces, more = dict(handle.attempt.log_cursor), [], False
    is_quiet, watch.has_unfinished_line = _is_quiet(handle, watch, now), False
    for source, span, data in parts:
        if isinstance(data, Unreadable):
            return Failed(data.reason)
        if data is None:
            continue
        is_cut = len(data) == span.length and (has_ended or span.offset + len(data) < source.entry.size)
        more |= is_cut
        start, is_mid_line = span.offset, source.is_mid_line or span.offset > source.offset
        if is_mid_line:
            line_end = _LINE_END.search(data)
            dropped = line_end.end() if line_end else len(data)
            start, data, is_mid_line = start + dropped, data[dropped:], not line_end
        if is_cut or may_grow or not has_ended:
            whole = _whole_lines(data)
            # The masker holds back the start of a secret, but finds one that colour splits only in a whole line.
            unfinished = data[len(whole) :].partition(b"\x1b")[0]
            data = whole + unfinished if is_quiet and not is_cut else whole
            watch.has_unfinished_line |= bool(unfinished) and not is_quiet
        if data or start > source.offset:
            pieces.append(LogPiece(source.stream, data, skipped=start - source.offset))
            cursor[source.key] = [start + len(data), source.entry.inode, *([1] if is_mid_line else [])]
    noted = cast(list[str], cursor.get(_NOTED, []))
    notes = {subject: text for subject, text in watch.notes.items() if subject not in noted}
    if notes:
        cursor[_NOTED] = [*noted, *notes]
    watch.read_at = now
    watch.idle_at = None if more else cursor
    return LogRead(pieces, cursor, more or may_grow, list(notes.values()))


def _whole_lines(data: bytes) -> bytes:
    end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
    return data if not end and len(data) >= LINE_BYTES else data[:end]


def _may_grow(handle: Handle, watch: Watch, now: float) -> bool:
    """Whether the shared file system may still be hiding some of an ended attempt's log."""
    attempt, markers = handle.attempt, watch.markers
    waited = now - (now if watch.ended_at is None else watch.ended_at)
    if watch.is_deleted or not attempt.outcome:
        return False
    if handle.spec.logs and watch.globs_listed_at < watch.final_from:
        return True
    if markers.all_ended:
        own = (f"{handle.mark}/out/{MAIN_LOG}", f"{handle.mark}/out/task-")
        listed = sum(entry.size for entry in watch.listing if entry.path.startswith(own))
        return listed < sum(end.log_size for end in markers.ends) and waited < LATE_MARKER_SECONDS
    conclusion, code = attempt.outcome.conclusion, attempt.outcome.exitcode
    has_exited = conclusion == "success" or (conclusion, attempt.outcome.cause) == ("failure", "job")
    if has_exited and code is not None and code < 128:
        return waited < LATE_MARKER_SECONDS  # it was not killed, so it left a marker
    if conclusion == "failure" and attempt.ended_at:
        # It may have died long before the poll that told of it. A cancel's time is only that of the signal.
        waited = max(waited, now - max(attempt.ended_at + 1, watch.changed_at))  # schedulers round down
    return attempt.started_at is not None and waited < SETTLE_SECONDS
