"""Reads parts of files over SFTP. A file that is being followed stays open, so a read is one round trip."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress

import asyncssh

from runferry.targets.hosts.interface import Span, Unreadable

OPEN_FILES = 400  # sftp-server may commonly hold 1,024
PARALLEL_READS = 128  # more than one pass over the logs reads, since each group takes five round trips

# OpenSSH answers "bad message" for a path that is too long.
_ABSENT = (asyncssh.SFTPNoSuchFile, asyncssh.SFTPPermissionDenied, asyncssh.SFTPBadMessage)


class Sftp:
    """An SFTP channel, and the files that are kept open on it."""

    def __init__(self, client: asyncssh.SFTPClient) -> None:
        self.client = client
        self._kept: dict[str, tuple[int, asyncssh.SFTPClientFile]] = {}  # least recently used first

    async def read(self, spans: Sequence[Span]) -> list[bytes | Unreadable | None]:
        contents: list[bytes | Unreadable | None] = []
        for start in range(0, len(spans), PARALLEL_READS):
            contents += await asyncio.gather(*map(self._read, spans[start : start + PARALLEL_READS]))
        return contents

    async def _read(self, span: Span) -> bytes | Unreadable | None:
        if not span.length:
            return b""
        file = None
        try:
            file = await self._open(span)
            if file is None:
                return None
            data: bytes = await file.read(span.length, span.offset)
        except (asyncssh.SFTPConnectionLost, asyncssh.SFTPNoConnection):
            raise
        except asyncssh.SFTPError as error:  # any other concerns this file alone, such as a stale NFS handle
            if file:
                await _close(file)
            if isinstance(error, _ABSENT) or span.inode is not None:  # the latter will be read again
                return None
            return Unreadable(f"Could not read {span.path}: {error}")
        if span.inode is None or span.path in self._kept:
            await _close(file)
        else:
            self._kept[span.path] = (span.inode, file)
        if len(self._kept) > OPEN_FILES:
            await _close(self._kept.pop(next(iter(self._kept)))[1])
        return data

    async def _open(self, span: Span) -> asyncssh.SFTPClientFile | None:
        if kept := self._kept.pop(span.path, None):
            inode, file = kept
            if inode == span.inode:
                return file
            await _close(file)
        path = os.fsencode(span.path)
        real, status = await asyncio.gather(self.client.realpath(path), self.client.lstat(path))
        if real != path or status.type != asyncssh.FILEXFER_TYPE_REGULAR:
            return None
        return await self.client.open(path, "rb")


async def _close(file: asyncssh.SFTPClientFile) -> None:
    with suppress(asyncssh.SFTPError):  # it was only read, so nothing is lost
        await file.close()
