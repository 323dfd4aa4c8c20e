"""The files that the daemon keeps for a request: each job's masked log, collected files, the source.

Everything here blocks, so callers use a thread.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from runferry.model.data.plan import Checkout
from runferry.model.data.state import Job, LogState

ENDING_BYTES = 256 * 1024  # of a log that is cut
BEGINNING_BYTES = 64 * 1024  # of a log, kept even when the disk is nearly full
CHUNK_BYTES = 1 << 20
MAX_NAMED_STREAMS = 128
HOLE = "the daemon's disk lost a part of the log, as in a power cut"


@dataclass(frozen=True)
class RawTail:
    """The last lines of a log, as they are stored."""

    first_line: int  # counted from 0
    data: bytes


def add_lines(state: LogState, stream: str, data: bytes) -> bytes:
    """What to append for one stream's output: named lines that never run into another stream's."""
    if not data:
        return b""
    if stream and stream not in state.streams and len(state.streams) < MAX_NAMED_STREAMS:
        state.streams = [*state.streams, stream]
    prefix = f"[{stream}] ".encode() if stream else b""
    start = b"" if state.unfinished == stream else prefix if state.unfinished is None else b"\n" + prefix
    state.unfinished = None if data.endswith(b"\n") else stream
    return start + data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:] if prefix else start + data


class Spool:
    """The folder `requests` in the state folder. A log past its cap, or on a full disk, keeps only its ends."""

    def __init__(self, state_dir: Path, max_log_bytes: int, min_free_bytes: int = 0) -> None:
        self._state_dir = state_dir
        self._min_free_bytes = min_free_bytes
        self.root = state_dir / "requests"
        self._max_log_bytes = max_log_bytes

    def request_folder(self, request_id: str) -> Path:
        return self.root / request_id

    def job_folder(self, job: Job) -> Path:
        return self.request_folder(job.request_id) / "jobs" / job.id

    def log_path(self, job: Job) -> Path:
        """Only the first `job.log.size` bytes count. There is no file until the job has written something."""
        return self.job_folder(job) / "log.txt"

    def source_path(self, request_id: str, checkout: Checkout) -> Path:
        name = "source" + "-submodules" * checkout.submodules + "-lfs" * checkout.lfs
        name += f"-depth{checkout.fetch_depth}" * (checkout.fetch_depth != 1)
        return self.request_folder(request_id) / f"{name}.tar.gz"

    def handover_path(self, job: Job) -> Path:
        """The job's artifacts as a .tar.gz with one top folder, for the jobs that download them."""
        return self.job_folder(job) / "handover.tar.gz"

    def remove_sources(self, request_id: str) -> None:
        for path in self.request_folder(request_id).glob("source*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def append(self, job: Job, state: LogState, data: bytes) -> None:
        """Write at the end that `state` names, and move it. Once the log is cut, only its ending is kept."""
        room, limit = (0, state.cut) if state.dropped else self._room(state, len(data))
        kept, past = data[:room], data[room:]
        if kept:
            self._write(job, state, kept)
        if past:
            earlier = self._ending(job) if state.dropped else b""
            with _open_to_write(self._ending_path(job)) as file:
                file.write((earlier + past)[-ENDING_BYTES:])
                file.truncate()
            state.dropped, state.cut = state.dropped + len(past), limit
        state.lines += data.count(b"\n")

    def skip(self, state: LogState, size: int) -> None:
        """Count bytes that the target passed over, since the log was already cut."""
        state.dropped += size

    def shortfall(self) -> int:
        """How many more bytes must be free for logs to be kept whole. Logs stop well before admission does."""
        reserve = self._min_free_bytes + self._min_free_bytes // 4
        return reserve - shutil.disk_usage(self._state_dir).free

    def _room(self, state: LogState, wanted: int) -> tuple[int, str]:
        """How many more bytes this log may take, and the limit that says so."""
        room = max(0, self._max_log_bytes - state.size)
        if state.size + wanted > BEGINNING_BYTES and self.shortfall() + wanted > 0:
            room = min(room, max(0, BEGINNING_BYTES - state.size))
            return room, "the daemon's disk is nearly full (min_free_mb)"
        return room, f"a stored log is capped at {self._max_log_bytes >> 20} MiB"

    def seal(self, job: Job, state: LogState) -> None:
        """The attempt has ended: put the ending of a cut log in its place, and make the file durable."""
        if state.dropped:
            ending = self._ending(job)
            if (left_out := state.dropped - len(ending)) > 0:
                ending = f"\n[runferry] {left_out:,} bytes left out: {state.cut}\n".encode() + ending
            else:
                state.cut = None
            self._write(job, state, ending)
            state.dropped = 0
        if state.size:
            self._write(job, state, b"")
            with _open_to_write(self.log_path(job)) as file:
                file.truncate(state.size)
                os.fsync(file.fileno())

    def tail(self, job: Job, max_bytes: int) -> RawTail:
        """The last lines. The first is whole unless it is the only one."""
        state = job.log
        try:
            if state.dropped:
                data, whole = self._ending(job)[-max_bytes:], False
            else:
                with self.log_path(job).open("rb") as file:
                    file.seek(max(0, state.size - max_bytes))
                    data, whole = file.read(min(state.size, max_bytes)), state.size <= max_bytes
        except FileNotFoundError:
            return RawTail(state.lines, b"")
        if not whole and b"\n" in data[:-1]:
            data = data.partition(b"\n")[2]
        return RawTail(state.lines - data.count(b"\n"), data)

    def read_from(self, job: Job, offset: int) -> Iterator[bytes]:
        """All that is kept of the log after an offset, in chunks."""
        state = job.log
        with suppress(FileNotFoundError), self.log_path(job).open("rb") as file:
            file.seek(offset)
            while chunk := file.read(max(0, min(CHUNK_BYTES, state.size - file.tell()))):
                yield chunk
        if state.dropped:
            yield self._ending(job)

    def _write(self, job: Job, state: LogState, data: bytes) -> None:
        with _open_to_write(self.log_path(job)) as file:
            if (lost := state.size - file.seek(0, os.SEEK_END)) > 0:
                # A running job's log is not synced, so a power cut can take its end. Blanks keep the offsets true.
                file.writelines(b" " * min(CHUNK_BYTES, lost - at) for at in range(0, lost, CHUNK_BYTES))
                notice = f"\n[runferry] {lost:,} bytes are missing here: {HOLE}\n".encode()
                data, state.cut, state.lines = notice + data, state.cut or HOLE, state.lines + 2
            file.seek(state.size)
            file.write(data)
        state.size += len(data)

    def _ending(self, job: Job) -> bytes:
        path = self._ending_path(job)
        return path.read_bytes() if path.exists() else b""

    def _ending_path(self, job: Job) -> Path:
        return self.job_folder(job) / "log.ending"


def is_request_folder(path: Path) -> bool:
    """Whether the daemon made this folder. `state_dir` may be a home or a checkout with a `requests` of its own."""
    if path.is_symlink() or not path.is_dir():
        return False
    return all(each.name == "jobs" or each.name.startswith("source") for each in path.iterdir())


def _open_to_write(path: Path) -> BinaryIO:
    """Keeps what is there. Someone who was short of disk may have removed the file, or its folder."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb")
