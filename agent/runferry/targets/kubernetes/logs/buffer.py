"""An attempt's log between the streams, which must never stall, and the daemon, which reads once a second."""

import asyncio
import dataclasses
import os
import secrets
import tempfile
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

from nacl.secret import SecretBox
from pydantic import Field

from runferry.model.common.base import Value
from runferry.targets.interface import LOG_END_BYTES, LogPiece, LogRead, Memo, Site
from runferry.targets.kubernetes.cluster.context import spare_bytes

MAX_BYTES = 1 << 30
MAX_ENTRIES = 200_000
FILE_BYTES = 64 << 20
OVERFLOW = b"[runferry] Lines are missing here: they came faster than they could be stored.\n"

Position = tuple[str, int]


class LogCursor(Value):
    """How much of an attempt's log the daemon has stored."""

    streams: dict[str, Position] = Field({})  # how far each container's log is stored, for a restart
    read: str = ""  # names the read that returned this cursor


@dataclass(slots=True)
class _Stretch:
    """One stretch of a container's log. Its text is in `data`, or encrypted in `file`."""

    key: str
    stream: str
    position: Position
    size: int
    ends_line: bool
    data: bytes = b""
    file: IO[bytes] | None = None
    offset: int = 0


class LogBuffer:
    """Log text that the daemon has not read: a little in memory, and the rest in nameless files.

    When it is full, the disk is short of room, or only the log's end is wanted, the oldest text is dropped.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        self._box = SecretBox(secrets.token_bytes(SecretBox.KEY_SIZE))  # the lines are not masked yet
        self._files: deque[IO[bytes]] = deque()
        self._entries: deque[_Stretch] = deque()
        self._bytes = 0
        self._only_end = False
        self._skipped: Counter[str] = Counter()  # bytes dropped from each container's log, and not yet told
        self._last_dropped: dict[str, _Stretch] = {}
        self._unconfirmed: LogRead | None = None
        self._lock = asyncio.Lock()

    def close(self) -> None:
        while self._files:
            self._files.pop().close()

    async def add(self, key: str, stream: str, data: bytes, position: Position) -> None:
        entry = _Stretch(key, stream, position, len(data), data.endswith((b"\n", b"\r")), data)
        async with self._lock:
            needs_disk = self._bytes + entry.size > LOG_END_BYTES
            if needs_disk and not self._only_end:
                await asyncio.to_thread(self._move_to_disk, entry)
            self._entries.append(entry)
            self._bytes += entry.size
            self._drop_down_to(LOG_END_BYTES if needs_disk and not entry.file else MAX_BYTES)

    async def read(self, memo: Memo, most_bytes: int, only_end: bool = False) -> LogRead:
        """A read is repeated until its cursor comes back, which shows that the daemon has stored it."""
        async with self._lock:
            self._only_end = only_end
            self._drop_down_to(LOG_END_BYTES if only_end else MAX_BYTES)
            if not self._unconfirmed or self._unconfirmed.cursor == memo:
                self._unconfirmed = await self._take(LogCursor.model_validate(memo), most_bytes)
            more = bool(self._entries or self._last_dropped)
            return dataclasses.replace(self._unconfirmed or LogRead((), memo), more=more)

    async def _take(self, cursor: LogCursor, most_bytes: int) -> LogRead | None:
        chosen: list[_Stretch] = []
        for entry in self._entries:
            if most_bytes <= 0:
                break
            chosen.append(entry)
            most_bytes -= entry.size
        if any(entry.file for entry in chosen):
            await asyncio.to_thread(self._load, chosen)
        for _ in chosen:
            self._pop()
        pieces = [self._piece_of(entry) for entry in chosen]
        if not self._entries:  # tell of the containers that had nothing more to say after their gap
            chosen = [*self._last_dropped.values(), *chosen]
            pieces[:0] = [self._after_gap(entry, b"") for entry in list(self._last_dropped.values())]
        if not chosen:
            return None
        streams = cursor.streams | {entry.key: entry.position for entry in chosen}
        return LogRead(pieces, LogCursor(streams=streams, read=secrets.token_hex(4)).model_dump(mode="json"))

    def _piece_of(self, entry: _Stretch) -> LogPiece:
        dropped, data = self._last_dropped.get(entry.key), entry.data
        if not dropped:
            return LogPiece(entry.stream, data)
        if not dropped.ends_line:  # the rest of a line could start inside a secret, which no mask would find
            data = data.partition(b"\n")[2]
            self._skipped[entry.key] += entry.size - len(data)
            if b"\n" not in entry.data:
                return LogPiece(entry.stream, b"")
        return self._after_gap(entry, data)

    def _after_gap(self, entry: _Stretch, data: bytes) -> LogPiece:
        del self._last_dropped[entry.key]
        skipped = self._skipped.pop(entry.key)
        if self._only_end:
            return LogPiece(entry.stream, data, skipped)
        return LogPiece(entry.stream, OVERFLOW + data)

    def _drop_down_to(self, size: int) -> None:
        while self._entries and (
            self._bytes - self._entries[0].size >= size or len(self._entries) > MAX_ENTRIES
        ):
            entry = self._pop()
            self._skipped[entry.key] += entry.size
            self._last_dropped[entry.key] = dataclasses.replace(entry, data=b"")

    def _pop(self) -> _Stretch:
        entry = self._entries.popleft()
        self._bytes -= entry.size
        while entry.file and self._files and self._files[0] is not entry.file:
            self._files.popleft().close()
        if not self._entries:
            self.close()
        return entry

    def _move_to_disk(self, entry: _Stretch) -> None:
        """The entry stays in memory if the disk has no room for it."""
        with suppress(OSError):
            if spare_bytes(self._site) < entry.size:
                return
            if not self._files or self._files[-1].seek(0, os.SEEK_END) >= FILE_BYTES:
                self._files.append(tempfile.TemporaryFile(buffering=0, dir=self._site.state_dir))  # noqa: SIM115
            file, sealed = self._files[-1], self._box.encrypt(entry.data)
            offset = file.tell()
            if file.write(sealed) == len(sealed):
                entry.data, entry.file, entry.offset = b"", file, offset

    def _load(self, entries: list[_Stretch]) -> None:
        for entry in entries:
            if entry.file:
                size = SecretBox.NONCE_SIZE + SecretBox.MACBYTES + entry.size
                entry.data = self._box.decrypt(os.pread(entry.file.fileno(), size, entry.offset))
