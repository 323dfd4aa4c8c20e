"""Which jobs take an earlier job's pass in place of a run, and what they take with it. Pure decisions.

A re-run and `reuse` differ only in where they look for a pass. Both take it only if the job and everything upstream
have the same inputs and images, and if the jobs that handed it something stand on the very runs that did so.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from runferry.model.common.images import pinned_digest
from runferry.model.data.late_values import filled, mentioned, split_lookup
from runferry.model.data.state import Job, Pass, Request
from runferry.model.rules.needs import Needs, place_of
from runferry.model.rules.pass_keys import first_difference
from runferry.model.rules.progress import has_succeeded
from runferry.model.rules.resets import losing_files
from runferry.model.rules.superseding import is_attempt_of_same

ImageIds = Mapping[tuple[str, str], str]  # by target and image, what that name stands for now


@dataclass
class ReusablePass:
    """A job of the new request, and the pass that it may take."""

    job: Job
    passed: Job
    earlier: Request  # the one that `passed` belongs to
    request: Request  # the new one
    is_rerun: bool = False  # `earlier` is the last attempt, and RUNFERRY_SHARED comes with the pass
    is_whole: bool = False  # its workspace is still as it left it; known only where `may_need_workspace`

    @cached_property
    def source(self) -> Pass:
        """Where the job really ran: in the earlier request, unless that took the pass too."""
        if self.passed.reused_from:
            return self.passed.reused_from
        attempt = self.passed.attempts[-1]
        return Pass(
            request_id=self.earlier.id,
            job_id=self.passed.id,
            mark=attempt.mark,
            run_id=self.earlier.origin.run_id,
            run_attempt=self.earlier.origin.run_attempt,
            url=self.passed.check.url or self.earlier.check.url,
            native_id=attempt.native_id,
            location=attempt.location,
            run_seconds=attempt.run_seconds(self.passed.ended_at or 0),
        )

    @property
    def is_of_this_run(self) -> bool:
        """Another request of the workflow run does not count, since several could then share its folders at once."""
        is_same_run = self.source.run_id == self.request.origin.run_id
        return is_same_run and is_attempt_of_same(self.earlier, self.request)

    @property
    def points_into_workspace(self) -> bool:
        """Whether a job that downloads its artifacts would also use the files in its old folder."""
        return self.passed.findings.holds_own_path and self.passed.findings.workspace is not None

    @property
    def may_need_workspace(self) -> bool:
        return self.points_into_workspace or (self.job.spec.gives_workspace and self.is_of_this_run)

    @property
    def reason(self) -> str:
        """For the job's outcome."""
        if self.passed.reused_from and self.passed.outcome:
            return self.passed.outcome.reason
        if self.is_rerun:
            return f"Carried over from attempt {self.source.run_attempt} (request {self.earlier.id})"
        return f"Reused from request {self.earlier.id}, which ran {self.earlier.origin.sha[:7]}"


def can_stand_in(job: Job) -> bool:
    """Whether it has a pass to give. With a file missing for `publish` or `download`, that would fail every time."""
    has_passed = job.outcome is not None and job.outcome.conclusion == "success"
    is_whole = not (job.findings.unpublished or job.findings.handover_problem or job.findings.is_copy_due)
    return has_passed and job.spec.condition == "success" and is_whole


def differences(
    needs: Needs, found: Mapping[str, ReusablePass], image_ids: ImageIds
) -> Iterator[tuple[str, str]]:
    """By job id, the first thing in which a job, or one upstream of it, is not the same as for its pass."""

    def upstream_difference(each: ReusablePass) -> str | None:
        then = {job.spec.name: job for job in each.earlier.jobs}
        for job in needs.upstream(each.job):
            if why := _difference(job, then.get(job.spec.name), image_ids):
                return f"{why} for {job.spec.name} upstream"
        return None

    one_of_each = {(each.earlier.id, place_of(each.job)): each for each in found.values()}
    upstream = {place: upstream_difference(each) for place, each in one_of_each.items()}
    for id_, each in found.items():
        own = _difference(each.job, each.passed, image_ids)
        if why := own or upstream[each.earlier.id, place_of(each.job)]:
            yield id_, why


def _difference(job: Job, then: Job | None, image_ids: ImageIds) -> str | None:
    if then is None or not then.inputs:
        return "no inputs were recorded"
    if name := first_difference(job.inputs, then.inputs):
        return f"{name} has changed"
    for image in (image for image in then.demand.images if not pinned_digest(image)):
        ids = then.image_ids.get(image), image_ids.get((then.target, image))
        if None in ids:
            return f"the digest of {image} is unknown"
        if ids[0] != ids[1]:
            return f"the image {image} has changed"
    return None


def conflicts(needs: Needs, found: Mapping[str, ReusablePass]) -> Iterator[tuple[str, str]]:
    """By job id, why a pass cannot be taken while the jobs without one run.

    A job that loses its pass runs too, which can rule out further passes.
    """
    yield from _needed_by_running_jobs(needs, found)
    sources = {job.id: found[job.id].source if job.id in found else job.reused_from for job in needs.in_order}
    takes = {job.id: _keys_taken_from(job, needs) for job in needs.in_order}

    def other_run(each: ReusablePass) -> str | None:
        then, upstream = {job.spec.name: job for job in each.earlier.jobs}, needs.upstream(each.job)
        keys = takes[each.job.id].union(*(takes[job.id] for job in upstream))
        for job in upstream:
            source, gave = sources[job.id], then[job.spec.name]
            has_given = job.spec.key in keys or gave.findings.used_shared
            if (each.is_rerun or has_given) and not job.spec.left_out:
                if source is None:
                    return f"{job.spec.name} runs again"
                if source.job_id != (gave.reused_from.job_id if gave.reused_from else gave.id):
                    return f"it passed with another run of {job.spec.name}"
        return None

    known: dict[object, str | None] = {}
    for id_, each in found.items():
        alike = (each.earlier.id, place_of(each.job), takes[id_])
        if alike not in known:
            known[alike] = other_run(each)
        if why := known[alike]:
            yield id_, why


def _needed_by_running_jobs(needs: Needs, found: Mapping[str, ReusablePass]) -> Iterator[tuple[str, str]]:
    """Only a re-run inherits folders, since requests with different code would overwrite each other's files."""
    running = [job for job in needs.in_order if not (job.reused_from or job.spec.left_out or job.id in found)]
    for each in (found[job.id] for job in needs.upstream(*running) if job.id in found):
        if each.passed.findings.used_shared and not (each.is_rerun and each.is_of_this_run):
            yield each.job.id, "a job that runs may need what it left in RUNFERRY_SHARED"
    continued = {job.id: found[job.id] for job in map(needs.continued, running) if job and job.id in found}
    for each in continued.values():
        if not each.is_of_this_run:
            yield each.job.id, "a job that continues in its workspace runs"
        elif not each.is_whole:
            yield each.job.id, "its workspace is no longer whole and unchanged"
        elif other := _would_lose_files(each.job, needs, found, running):
            yield each.job.id, f"its workspace cannot be reset without losing the files of {other.spec.name}"


def _would_lose_files(
    carried: Job, needs: Needs, found: Mapping[str, ReusablePass], running: list[Job]
) -> Job | None:
    """Another carried job whose files a running one may need, and which go when the folder is reset to this one's."""
    taken = (found[job.id] for job in needs.upstream(*running) if job.id in found)
    losing = losing_files(needs, carried, running, (each.job for each in taken if each.points_into_workspace))
    return next((job for job in losing if job.reused_from or job.id in found), None)


def _keys_taken_from(job: Job, needs: Needs) -> frozenset[str]:
    """The keys whose files or outputs it gets, and those whose id it looks up, as it may to find their files."""
    spec = job.spec
    keys = {needs.groups[key][0].id: key for key in spec.needs}
    by_id = (keys[id_] for id_ in mentioned(spec, keys))
    by_output = (split_lookup(lookup)[0] for lookup in spec.awaited.values())
    return frozenset({*spec.download, *filter(None, [spec.workspace]), *by_output, *by_id})


def take(found: ReusablePass) -> None:
    """Give a job all that was learnt from the one that passed. It gets no attempt, since it never runs."""
    job, passed = found.job, found.passed
    job.reused_from, job.why_not_reused, job.target = found.source, None, passed.target
    job.findings, job.log = passed.findings, passed.log.model_copy(deep=True)
    job.demand, job.image_ids = passed.demand, passed.image_ids


def inherit(needs: Needs, shared_owners: Mapping[str, str]) -> None:
    """Point the jobs at what reused jobs left: their ids and folders, and these targets' RUNFERRY_SHARED."""
    for job in needs.in_order:
        needed = (needs.groups[key][0] for key in job.spec.needs)
        ids = {each.id: each.reused_from.job_id for each in needed if each.reused_from}
        continued = needs.continued(job)
        restores = continued.reused_from.mark if continued and continued.reused_from else None
        update = {"shared_from": shared_owners.get(job.target), "restores": restores}
        job.spec = filled(job.spec, ids).model_copy(update=update)
        job.demand = filled(job.demand, ids)


def needs_whole_workspace(request: Request, job: Job) -> bool:
    """Whether an ended request's job must keep its checkout: for a re-run, a download, or a look at a failure."""
    has_failed = not has_succeeded(request)
    folder = job.spec.gives_workspace and job.findings.workspace
    users = [each for each in request.jobs if each.findings.workspace == folder] if folder else [job]
    may_be_downloaded = any(
        each.spec.gives_artifacts and each.pass_key and (has_failed or each.spec.reuse) for each in users
    )
    return may_be_downloaded or (job.spec.gives_workspace and has_failed)


def awaited_request(request: Request, open_requests: Mapping[str, Request]) -> Request | None:
    """An earlier attempt that it inherits from, whose jobs may still be writing to RUNFERRY_SHARED or a workspace."""
    earlier = (open_requests[id_] for id_ in request.inherits_from if id_ in open_requests)
    attempts = (each for each in earlier if each.origin.run_id == request.origin.run_id)
    return next((each for each in attempts if each.outcome is None), None)
