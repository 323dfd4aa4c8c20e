"""Finds each node's own error in a log that interleaves ranks, pods or followed files."""

import io
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from runferry.model.data.state import Job
from runferry.results.failure import find_failure
from runferry.store.spool import Spool

SEARCHED_BYTES = 16 * 2**20  # at the log's end
KEPT_LINES = 2000  # of each stream

NodeErrors = dict[str, list[str]]
"""Each error, with the streams that show it."""


def node_errors(spool: Spool, job: Job) -> NodeErrors:
    """Blocks."""
    if len(job.log.streams) < 2 or not job.attempts:
        return {}
    with suppress(FileNotFoundError), spool.log_path(job).open("rb") as log:
        log.seek(max(job.attempts[-1].log_start, job.log.size - SEARCHED_BYTES))
        return errors_by_stream(io.BytesIO(log.read(SEARCHED_BYTES)), job.log.streams)
    return {}


def errors_by_stream(lines: Iterable[bytes], streams: Iterable[str]) -> NodeErrors:
    kept: dict[bytes, deque[bytes]] = {f"[{name}".encode(): deque(maxlen=KEPT_LINES) for name in streams}
    for line in lines:
        start, _, rest = line.partition(b"] ")
        if start in kept:
            kept[start].append(rest)
    errors: NodeErrors = {}
    for start, own in sorted(kept.items()):
        if error := find_failure(io.BytesIO(b"".join(own))).excerpt:
            errors.setdefault(error, []).append(start[1:].decode())
    return errors
