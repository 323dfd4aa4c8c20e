"""`workspace`: a job that continues in another's folder, and the refusal of jobs that could not share one."""

import graphlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from runferry.errors import InputError
from runferry.model.common.globs import Globs, Parts, fixed_start, in_workspace, may_overlap
from runferry.model.common.wording import Problems, quoted
from runferry.model.data.plan import JobSpec

MAX_COMPARISONS = 1_000_000  # of two globs, in one folder


def join_workspaces(jobs: Sequence[JobSpec]) -> list[JobSpec]:
    """Give each job that continues another that job's targets. Raises InputError."""
    if not any(job.continues for job in jobs):
        return list(jobs)
    joined, problems = {job.name: job for job in jobs}, Problems()
    first: dict[str, str] = {}  # by name, the job whose folder it is in
    for job in in_order(jobs):
        first[job.name] = first[job.continues] if job.continues else job.name
        if job.continues and not job.left_out:
            giver = joined[job.continues] = joined[job.continues].model_copy(update={"gives_workspace": True})
            with problems:
                joined[job.name] = _beside(job, giver)
    problems.raise_any()
    folders: defaultdict[str, list[JobSpec]] = defaultdict(list)
    for job in jobs:
        folders[first[job.name]] += [] if job.left_out else [job]
    upstream = upstream_names(jobs)
    for sharing in folders.values():
        with problems:
            _refuse_common_files(sharing, upstream)
        for job in sharing:
            if any(_may_run_together(job, other, upstream) for other in sharing):
                joined[job.name] = joined[job.name].model_copy(update={"shares_folder": True})
    problems.raise_any()
    return list(joined.values())


def in_order(jobs: Sequence[JobSpec]) -> list[JobSpec]:
    """Every job after those that it needs."""
    keys = graphlib.TopologicalSorter({job.key: job.needs for job in jobs}).static_order()
    places = {key: place for place, key in enumerate(keys)}
    return sorted(jobs, key=lambda job: places[job.key])


def upstream_names(jobs: Sequence[JobSpec]) -> dict[str, frozenset[str]]:
    """By name, all the jobs that each one waits for."""
    upstream: dict[str, frozenset[str]] = {}
    with_group: defaultdict[str, set[str]] = defaultdict(set)  # by key: its jobs, and all upstream of them
    by_place: dict[tuple[str, str | None], frozenset[str]] = {}
    for job in in_order(jobs):
        if (place := (job.key, job.continues)) not in by_place:
            continued = upstream[job.continues] | {job.continues} if job.continues else frozenset()
            by_place[place] = continued.union(*(with_group[key] for key in job.needs if key != job.workspace))
            with_group[job.key] |= by_place[place]
        upstream[job.name] = by_place[place]
        with_group[job.key].add(job.name)
    return upstream


def _beside(job: JobSpec, giver: JobSpec) -> JobSpec:
    about = f"{job.where}: the job {quoted(job.key)} continues in the workspace of {quoted(giver.key)}"
    if giver.manifest:
        raise InputError(f"{about}, but a manifest has none.")
    if (
        giver.targets
        and giver.targets != job.targets
        and (job.targets or (job.allocation and giver.other_targets))
    ):
        raise InputError(f"{about}, so it must run where that does, on {' or '.join(giver.targets)}.")
    targets = {"target": giver.target, "other_targets": giver.other_targets} if giver.targets else {}
    return job.model_copy(update={**targets, "checkout": None})


def _refuse_common_files(jobs: Sequence[JobSpec], upstream: dict[str, frozenset[str]]) -> None:
    """A file counts as a job's own if it was written while the job ran, which cannot tell two such jobs apart."""
    for count, (one, pattern, other, others) in enumerate(_candidates(jobs)):
        if count == MAX_COMPARISONS:
            raise InputError(
                f"{one.where}: the jobs that share its workspace have too many globs to compare."
            )
        if _may_run_together(one, other, upstream) and may_overlap(pattern, others):
            globs = " and ".join(dict.fromkeys(quoted("/".join(each)) for each in (pattern, others)))
            raise InputError(
                f"{other.where}: the jobs {quoted(one.name)} and {quoted(other.name)} may run in one workspace at "
                f"the same time, and both could take a file under {globs}. Give each its own reports, metrics "
                "and artifacts, as in report-${{ matrix.shard }}.xml."
            )


def _may_run_together(one: JobSpec, other: JobSpec, upstream: dict[str, frozenset[str]]) -> bool:
    takes_turns = (one.lock and one.lock == other.lock) or (one.key == other.key and one.max_parallel == 1)
    is_ordered = one is other or one.name in upstream[other.name] or other.name in upstream[one.name]
    return not (takes_turns or is_ordered)


def _logs_with_tests(job: JobSpec) -> Sequence[str]:
    return job.logs if job.tests and job.tests.log else ()


def _candidates(jobs: Sequence[JobSpec]) -> Iterator[tuple[JobSpec, Parts, JobSpec, Parts]]:
    """The pairs of patterns that begin alike, each with its job."""
    named = [
        (fixed_start("/".join(pattern)).rstrip("/"), job, pattern)
        for job in (jobs if len(jobs) > 2 else ())
        for pattern in Globs(in_workspace((*job.evidence, *job.artifacts, *_logs_with_tests(job)))).patterns
    ]
    named.sort(key=lambda each: each[0])
    for index, (start, one, pattern) in enumerate(named):
        for other_start, other, others in islice(named, index + 1, None):
            if not other_start.startswith(start):
                break
            yield one, pattern, other, others
