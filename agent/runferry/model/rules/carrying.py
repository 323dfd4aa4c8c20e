"""Which jobs take an earlier job's pass in place of a run, and what they take with it. Pure decisions."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import TypeVar

from runferry.model.common.base import Value
from runferry.model.data.outputs import split_lookup
from runferry.model.data.state import Job, Pass, Request
from runferry.model.rules import progress
from runferry.model.rules.fingerprint import by_key

V = TypeVar("V", bound=Value)


def passes_for_rerun(earlier: Request) -> list[Job]:
    """The jobs whose passes the next attempt may take. A re-run of a success is meant to run everything."""
    return [] if progress.has_succeeded(earlier) else list(filter(can_stand_in, earlier.jobs))


def can_stand_in(job: Job) -> bool:
    """Whether it has a pass to give. With a file missing for `publish` or `download`, that would fail every time."""
    has_passed = job.outcome is not None and job.outcome.conclusion == "success"
    is_whole = not (job.findings.unpublished or job.findings.handover_problem)
    return has_passed and job.spec.condition == "success" and is_whole


def carriable(jobs: Sequence[Job], with_pass: Collection[str]) -> list[Job]:
    """Of the jobs with these ids, those that have nothing upstream that runs again."""
    whole_keys: set[str] = set()
    chosen: list[Job] = []
    for key, group in by_key(jobs).items():
        if whole_keys.issuperset(group[0].spec.needs):
            kept = [job for job in group if job.id in with_pass]
            chosen += kept
            if len(kept) == len(group):
                whole_keys.add(key)
    return chosen


def needed_for_shared(jobs: Sequence[Job], with_pass: Collection[str]) -> set[str]:
    """Of the jobs with these ids, those that may have to fill RUNFERRY_SHARED for a job downstream that runs.

    `reuse` hands no such folder on, since requests with different code would overwrite each other's files in it.
    """
    before_a_run: set[str] = set()  # keys
    before_a_reader: set[str] = set()
    needed: set[str] = set()
    for key, group in reversed(by_key(jobs).items()):
        names_it = any("RUNFERRY_SHARED" in job.spec.model_dump_json() for job in group)
        if key in before_a_reader or (names_it and key in before_a_run):
            needed.update(job.id for job in group if job.id in with_pass)
        spared = (job.reused_from or job.spec.left_out or job.id in with_pass for job in group)
        runs = not all(spared) or any(job.id in needed for job in group)
        if runs or key in before_a_run:
            before_a_run.update(group[0].spec.needs)
        if (runs and names_it) or key in before_a_reader:
            before_a_reader.update(group[0].spec.needs)
    return needed


def with_other_outputs(
    jobs: Sequence[Job], passes: Mapping[str, Job], earlier: Mapping[str, Request]
) -> set[str]:
    """Of the jobs with these passes, by id, those that may now rest on other outputs than the pass did.

    The lookups of all jobs upstream count too: a build that is given another version leaves other files.
    `earlier` has the requests of the passes, by id.
    """
    groups = by_key(jobs)
    lookups: dict[str, set[str]] = {}  # by key
    for key, group in groups.items():
        own = {lookup for job in group for lookup in job.spec.awaited.values()}
        lookups[key] = own.union(*(lookups[need] for need in group[0].spec.needs))

    @cache
    def is_same(lookup: str, request_id: str) -> bool:
        key, name = split_lookup(lookup)
        givers = [passes.get(job.id, job) for job in groups[key] if not job.spec.left_out]
        if not all(job.reused_from or job.outcome for job in givers):  # one has yet to run
            return False
        then = [job for job in earlier[request_id].jobs if job.spec.key == key]
        return _values(givers, name) == _values(then, name)

    return {
        id_
        for id_, passed in passes.items()
        if not all(is_same(lookup, passed.request_id) for lookup in lookups[passed.spec.key])
    }


def _values(jobs: Sequence[Job], output: str) -> set[str]:
    return {job.findings.outputs[output] for job in jobs if output in job.findings.outputs}


def pass_of(request: Request, job: Job) -> Pass:
    """Where the job really ran: in this request, unless it was carried over itself."""
    if job.reused_from:
        return job.reused_from
    attempt = job.attempts[-1]
    return Pass(
        request_id=request.id,
        job_id=job.id,
        run_attempt=request.origin.run_attempt,
        url=job.check.url or request.check.url,
        native_id=attempt.native_id,
        location=attempt.location,
        run_seconds=attempt.run_seconds(job.ended_at or 0),
    )


def take_pass(job: Job, passed: Job, source: Pass) -> None:
    """Give a job all that was learnt from the one that passed. It gets no attempt, since it never runs."""
    job.reused_from, job.target = source, passed.target
    if job.choices:
        job.demand = job.choices[passed.target].demand
    job.findings, job.log = passed.findings, passed.log.model_copy(deep=True)


def inherit(request: Request, shared_owners: Mapping[str, str]) -> None:
    """Point the jobs at what carried jobs left: their ids, and the RUNFERRY_SHARED of each of these targets."""
    groups = by_key(request.jobs)
    for job in request.jobs:
        for needed in (groups[key][0] for key in job.spec.needs):
            if needed.reused_from:
                job.spec = _replaced(job.spec, needed.id, needed.reused_from.job_id)
                job.demand = _replaced(job.demand, needed.id, needed.reused_from.job_id)
        job.spec = job.spec.model_copy(update={"shared_from": shared_owners.get(job.target)})


def _replaced(value: V, old_id: str, new_id: str) -> V:
    """An id ends in a hash of its request's id, so it occurs only where `needs.KEY.id` was looked up."""
    return value.model_validate_json(value.model_dump_json().replace(old_id, new_id))


def awaited_request(request: Request, open_requests: Mapping[str, Request]) -> Request | None:
    """An earlier attempt that it inherits from, whose jobs may still be writing to RUNFERRY_SHARED."""
    earlier = (open_requests[id_] for id_ in request.inherits_from if id_ in open_requests)
    attempts = (each for each in earlier if each.origin.run_id == request.origin.run_id)
    return next((each for each in attempts if each.outcome is None), None)
