"""What goes into the archive that hands a job's artifacts to the jobs which `download` them."""

import posixpath
import zlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from runferry.model.common.globs import Globs
from runferry.model.data.plan import JobSpec
from runferry.targets.interface import Masking, WorkspaceLink


@dataclass(frozen=True)
class Handover:
    """The entries of the archive. Names are relative to `top`."""

    top: str  # the archive's one top folder, and below it the folder of a matrix's job
    files: Sequence[str]
    links: dict[str, str]  # where each leads, relative to its own folder

    @property
    def folders(self) -> list[str]:
        """With an entry of its own, a folder replaces a link in the checkout, which tar would else follow."""
        parents = {posixpath.dirname(f"{self.top}/{name}") for name in (*self.files, *self.links)}
        return sorted({way for parent in parents for way in ways_to(parent)[1:]})


def plan_handover(spec: JobSpec, files: Collection[str], links: Iterable[WorkspaceLink]) -> Handover:
    """A link stays a link, unless it leads to files that would not come along. Those then take its place."""
    reals, globs = {link.path: link.real for link in links}, Globs(spec.artifacts)
    behind = [(way, name) for name in files for way in ways_to(name) if way in reals]
    kept = {way for way in reals if globs.matches(way)} | {way for way, _ in behind}
    kept -= {
        way for way, name in behind if posixpath.normpath(reals[way] + name.removeprefix(way)) not in files
    }
    return Handover(
        f"artifacts/{spec.slug}" if spec.matrix else "artifacts",
        [name for name in files if kept.isdisjoint(ways_to(name))],
        {
            way: posixpath.relpath(f"/{reals[way]}", posixpath.dirname(f"/{way}"))
            for way in sorted(kept)
            if kept.isdisjoint(ways_to(way)[:-1])
        },
    )


def ways_to(path: str) -> list[str]:
    """The path and all that lead to it, beginning with the empty one."""
    parts = path.split("/")
    return ["/".join(parts[:length]) for length in range(len(parts) + 1)]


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
