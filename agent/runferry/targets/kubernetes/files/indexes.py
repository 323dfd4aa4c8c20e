"""Gives git's index files the time of a checkout, for a pod that has no git to do that."""

import hashlib
import io
import struct
import tarfile
from pathlib import Path

# Version 2 of git's index: a header, the entries, any extensions, and a checksum of it all.
_HEADER_BYTES, _CHECKSUM_BYTES = 12, 20
_MTIME_OFFSET, _NAME_OFFSET = 8, 62  # in an entry, which NULs pad to a multiple of 8 bytes


def dated_indexes(archive: Path, seconds: int) -> bytes:
    """The archive of index files again, in which every file has this time. Blocks."""
    output = io.BytesIO()
    with tarfile.open(archive) as old, tarfile.open(fileobj=output, mode="w:gz", compresslevel=1) as new:
        for member in old:
            if file := old.extractfile(member):
                new.addfile(member, io.BytesIO(_dated(file.read(), seconds)))
    return output.getvalue()


def _dated(index: bytes, seconds: int) -> bytes:
    data, start = bytearray(index[:-_CHECKSUM_BYTES]), _HEADER_BYTES
    for _ in range(int.from_bytes(data[8:_HEADER_BYTES])):
        struct.pack_into(">II", data, start + _MTIME_OFFSET, seconds, 0)
        start += (data.index(0, start + _NAME_OFFSET) - start + 8) // 8 * 8
    return bytes(data) + hashlib.sha1(data, usedforsecurity=False).digest()
