"""Remembers each job's recent measurements on the default branch, for the trend in its check."""

import posixpath
from collections.abc import Sequence

from runferry.followup.conditions import speaks_for_default_branch
from runferry.model.data.outcome import Measurement
from runferry.model.data.plan import Gate
from runferry.model.data.state import Job, Request
from runferry.model.runfile.naming import with_suffix
from runferry.results.metrics import trend_key
from runferry.store.record import Record

RUNS = 12


def earlier_values(record: Record, request: Request, job: Job) -> dict[str, list[float]]:
    """By `trend_key`, oldest first."""
    earlier: dict[str, list[float]] = {}
    for job_id, values in record.get_value(_key(request, job)) or ():
        if job_id != job.id:  # its files may be read twice
            for key, value in values.items():
                earlier.setdefault(key, []).append(value)
    return earlier


def remember_values(
    record: Record, request: Request, job: Job, gates: Sequence[Gate], measurements: Sequence[Measurement]
) -> None:
    pairs = zip(gates, measurements, strict=False)
    values = {trend_key(gate): each.value for gate, each in pairs if each.value is not None}
    if values and speaks_for_default_branch(request):
        others = [run for run in record.get_value(_key(request, job)) or () if run[0] != job.id]
        record.set_value(_key(request, job), [*others, [job.id, values]][-RUNS:])


def _key(request: Request, job: Job) -> str:
    """Each use of a run file, told apart by its name suffix, has a trend of its own."""
    submission = request.intent.submission
    file = with_suffix(posixpath.normpath(submission.file), submission.name_suffix)
    return f"trend:{request.origin.repository.id}:{file}:{job.spec.slug}"
