"""The empty files with which a job says that it started and ended. One listing reads them all, by name."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from runferry.targets.hosts.interface import Entry

_MARKER = re.compile(r"(started|exited|stopped)\.(\d+)\.(\d+)(?:\.(\d+)\.(\d+))?", re.ASCII)
_FAULT = re.compile(r"fault\.(\d+)\.(\d+)\.(\w+)", re.ASCII)


class End(NamedTuple):
    """What a job said as it ended."""

    code: int
    stopped: bool  # it was told to end, so its code says nothing of its work
    log_size: int
    at: int


@dataclass
class Part:
    """The latest run of a job, or of one task of an array."""

    run: int
    started_at: int | None = None
    end: End | None = None


@dataclass
class Markers:
    """All that one attempt has said of its starts and ends."""

    parts: dict[int, Part] = field(default_factory=dict)  # by array index; 0 for a plain job
    wrote_step_files: bool = False  # a part that ended found something in $GITHUB_OUTPUT or the summary
    used_shared: bool = False  # or in RUNFERRY_SHARED
    image_ids: set[str] = field(default_factory=set)  # the digests that its parts learned
    faults: dict[tuple[int, int], str] = field(default_factory=dict)  # what cut it short, by part and run
    is_timed: bool = False  # a step that keeps its own time limit, and leaves the fault "timeout" there

    @property
    def started_at(self) -> int | None:
        return min((part.started_at for part in self.parts.values() if part.started_at), default=None)

    @property
    def ends(self) -> list[End]:
        return [part.end for part in self.parts.values() if part.end]

    @property
    def all_ended(self) -> bool:
        return bool(self.parts) and len(self.ends) == len(self.parts)

    @property
    def fault(self) -> str | None:
        """Of any part's latest run."""
        latest = ((index, part.run) for index, part in self.parts.items())
        return next((self.faults[run] for run in latest if run in self.faults), None)

    @property
    def run(self) -> int:
        return max((part.run for part in self.parts.values()), default=0)


def read_markers(entries: Iterable[Entry]) -> Markers:
    """From a listing of an attempt's out/ folder."""
    markers = Markers()
    for entry in entries:
        name = entry.path.rpartition("/")[2]
        markers.wrote_step_files |= name == "wrote"
        markers.used_shared |= name == "shared"
        if re.fullmatch(r"image\.[0-9a-f]{64}", name):
            markers.image_ids.add(name.replace("image.", "sha256:"))
        markers.is_timed |= name == "timed"
        if fault := _FAULT.fullmatch(name):
            markers.faults[int(fault[1]), int(fault[2])] = fault[3]
        match = _MARKER.fullmatch(name)
        if not match:
            continue
        index, run = int(match[2]), int(match[3])
        part = markers.parts.get(index)
        if part is None or run > part.run:
            part = markers.parts[index] = Part(run)
        if run < part.run:
            continue
        if match[4] is None:
            part.started_at = entry.modified
        else:
            part.end = End(int(match[4]), match[1] == "stopped", int(match[5]), entry.modified)
    return markers
