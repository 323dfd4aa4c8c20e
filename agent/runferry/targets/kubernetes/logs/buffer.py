"""An attempt's log between the streams, which must never stall, and the daemon, which reads once a second."""

import asyncio
import os
import secrets
import tempfile
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from nacl.secret import SecretBox
from pydantic import AliasChoices, Field

from runferry.model.base import Value
from runferry.targets.interface import LogPiece, LogRead, Memo

IN_MEMORY_BYTES = 256 * 1024
FILE_BYTES = 64 << 20
MOST_FILES = 16
MOST_ENTRIES = 200_000
OVERFLOW = b"[runferry] Lines are missing here: they came faster than they could be stored.\n"

Position = tuple[str, int]


class Cursor(Value):
    """How much of an attempt's log the daemon has stored."""

    streams: dict[str, Position] = Field({})  # for a new daemon: how far each container's log is stored
    # For this daemon: which buffer, and how many of its entries. Earlier releases stored `backlog`.
    buffer: str = Field("", validation_alias=AliasChoices("buffer", "backlog"))
    entries: int = 0


@dataclass(frozen=True, slots=True)
class _Entry:
    """One stretch of a container's log, and where in the buffer's files it lies."""

    key: str
    stream: str
    position: Position
    after_gap: bool
    file: IO[bytes] | None = None
    offset: int = 0
    size: int = 0


class LogBuffer:
    """Unread log text, encrypted in temporary files.

    Entries stay until a cursor shows that the daemon has stored them, so a read can be repeated.
    """

    def __init__(self, folder: Path) -> None:
        self._id = secrets.token_hex(4)
        self._folder = folder
        self._box = SecretBox(secrets.token_bytes(SecretBox.KEY_SIZE))  # the lines are not masked yet
        self._files: deque[IO[bytes]] = deque()  # nameless, so a crash leaves none
        self._entries: deque[_Entry] = deque()
        self._stored = 0
        self._overflowed: dict[str, _Entry] = {}
        self._lock = asyncio.Lock()

    def close(self) -> None:
        while self._files:
            self._files.pop().close()

    async def add(self, key: str, stream: str, data: bytes, position: Position) -> None:
        async with self._lock:
            place = await asyncio.to_thread(self._write, data)
            if place:
                after_gap = self._overflowed.pop(key, None) is not None
                self._entries.append(_Entry(key, stream, position, after_gap, *place))
            else:
                self._overflowed[key] = _Entry(key, stream, position, after_gap=True)

    async def read(self, memo: Memo, most_bytes: int) -> LogRead:
        cursor = Cursor.model_validate(memo)
        async with self._lock:
            self._drop_stored(cursor)
            chosen: list[_Entry] = []
            for entry in self._entries:
                if most_bytes <= 0:
                    break
                chosen.append(entry)
                most_bytes -= entry.size
            if not chosen:
                return LogRead((), memo, more=bool(self._entries))
            pieces = await asyncio.to_thread(lambda: [_piece_of(entry, self._box) for entry in chosen])
            streams = cursor.streams | {entry.key: entry.position for entry in chosen}
            after = Cursor(streams=streams, buffer=self._id, entries=self._stored + len(chosen))
            more = len(chosen) < len(self._entries) or bool(self._overflowed)
            return LogRead(pieces, after.model_dump(mode="json"), more)

    def _drop_stored(self, cursor: Cursor) -> None:
        while cursor.buffer == self._id and self._stored < cursor.entries:
            self._entries.popleft()
            self._stored += 1
        oldest = next((entry.file for entry in self._entries if entry.file), None)
        while self._files and self._files[0] is not oldest:
            self._files.popleft().close()
        if not self._entries:
            self._entries.extend(self._overflowed.values())
            self._overflowed.clear()

    def _write(self, data: bytes) -> tuple[IO[bytes], int, int] | None:
        """None where the buffer or the disk is full."""
        needs_file = not self._files or self._files[-1].seek(0, os.SEEK_END) >= FILE_BYTES
        if len(self._entries) >= MOST_ENTRIES or (needs_file and len(self._files) >= MOST_FILES):
            return None
        try:
            if needs_file:
                self._files.append(tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES, dir=str(self._folder)))  # noqa: SIM115
            file = self._files[-1]
            offset = file.tell()
            size = file.write(self._box.encrypt(data))
            file.flush()
        except OSError:
            return None
        return file, offset, size


def _piece_of(entry: _Entry, box: SecretBox) -> LogPiece:
    data = b""
    if entry.file:
        entry.file.seek(entry.offset)
        data = box.decrypt(entry.file.read(entry.size))
    return LogPiece(entry.stream, (OVERFLOW if entry.after_gap else b"") + data)
