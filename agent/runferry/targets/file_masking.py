"""Masks a file as it is copied, and tells whether that changed it."""

import zlib

from runferry.targets.interface import Masking


class FileMasking:
    """One file's way through a masker. A job that downloads the file must not get a changed one."""

    def __init__(self, masking: Masking) -> None:
        self._masking = masking
        self._held: tuple[int, int] | None = None
        self._crc_before = self._crc_after = 0

    @property
    def is_intact(self) -> bool:
        """Known after `flush`."""
        return self._crc_before == self._crc_after

    def feed(self, chunk: bytes) -> bytes:
        self._crc_before = zlib.crc32(chunk, self._crc_before)
        safe, self._held = self._masking.feed(chunk, self._held)
        return self._counted(safe)

    def flush(self) -> bytes:
        return self._counted(self._masking.flush(self._held))

    def _counted(self, safe: bytes) -> bytes:
        self._crc_after = zlib.crc32(safe, self._crc_after)
        return safe
