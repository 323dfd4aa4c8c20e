"""Reads a job's masked log from the spool."""

import time
from collections.abc import Iterator

from runferry.errors import InputError
from runferry.model.data.state import Job
from runferry.operator.reading import Reader, Selection, listing
from runferry.store.spool import Spool

CHUNK_BYTES = 1 << 20
FOLLOW_SECONDS = 0.5


def job_of(found: Selection) -> Job:
    jobs = [found.job] if found.job else found.request.jobs
    if len(jobs) != 1:
        raise InputError(
            f"The {found} has several jobs:{listing([Selection(found.request, job) for job in jobs])}"
        )
    return jobs[0]


def read_log(reader: Reader, spool: Spool, job: Job, follow: bool) -> Iterator[bytes]:
    """Only as far as the record vouches for it: what lies beyond may be written again after a crash."""
    offset = 0
    while True:
        while offset < job.log.size:
            chunk = _read(spool, job, offset)
            offset += len(chunk)
            yield chunk
        if job.phase == "done" or not follow:
            return
        time.sleep(FOLLOW_SECONDS)
        job = reader.refresh(job)


def _read(spool: Spool, job: Job, offset: int) -> bytes:
    try:
        with spool.log_path(job).open("rb") as file:
            file.seek(offset)
            chunk = file.read(min(CHUNK_BYTES, job.log.size - offset))
    except FileNotFoundError:
        raise InputError(f"The log of {job.id} has expired: see log_days and max_spool_mb.") from None
    if not chunk:
        raise InputError(f"{spool.log_path(job)} is shorter than the record says.")
    return chunk
