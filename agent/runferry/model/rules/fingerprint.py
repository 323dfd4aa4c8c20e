"""What "the same job" means. A pass counts only for a job that has the fingerprint of the one that passed.

Whatever could change a job's result belongs in its fingerprint. A part too many costs a run, and a part too few
gives a false green.
"""

import graphlib
import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence

from runferry.model.common.images import is_file
from runferry.model.data.origin import Origin
from runferry.model.data.state import Job, Request
from runferry.model.runfile.keys.environment import request_environment


def fingerprints(request: Request, digests: Mapping[str, str | None]) -> dict[str, str | None]:
    """For re-runs: by job id, for the jobs as they were planned.

    `digests` is by image, and leaves out those that the daemon has no way to learn. None says that the registry
    did not answer. Jobs with such an image get no fingerprint, and nor does anything downstream of them.
    """
    code = digest([request.origin.sha, request.intent.submission.files])
    return _with_upstream(
        request, lambda job: [code, *(digests[image] for image in job.demand.images if image in digests)]
    )


def reuse_keys(
    request: Request, digests: Mapping[str, str | None], code_of: Callable[[tuple[str, ...]], str]
) -> dict[str, str | None]:
    """For `reuse`: fingerprints that hold across commits and run files. Every image needs a digest.

    `code_of` gives a digest of the files that some globs match, or of the whole tree if there are none.
    The sent files that a job uses are part of its definition.
    """

    def inputs(job: Job) -> list[str | None]:
        images = (pinned_digest(image) or digests.get(image) for image in images_of(job))
        return [code_of(job.spec.reuse.paths if job.spec.reuse else ()), *images]

    return _with_upstream(request, inputs)


def images_of(job: Job) -> list[str]:
    """On any of its targets."""
    demands = (job.demand, *(choice.demand for choice in job.choices.values()))
    return list(dict.fromkeys(image for demand in demands for image in demand.images))


def pinned_digest(image: str) -> str | None:
    named = re.search(r"@(sha256:[0-9a-f]{64})$", image)
    return named[1] if named and not is_file(image) else None


def _with_upstream(request: Request, inputs: Callable[[Job], list[str | None]]) -> dict[str, str | None]:
    """A job with an input that is None gets no fingerprint, and nor does anything downstream of it."""
    origin = request.origin
    common = digest([origin.repository.id, origin.trust_scope, request.intent.settings.vars])
    groups = by_key(request.jobs)
    of_groups: dict[str, str | None] = {}
    found: dict[str, str | None] = {}
    for key, jobs in groups.items():
        upstream = {need: of_groups[need] for need in jobs[0].spec.needs}
        needed = [groups[need][0] for need in upstream]
        for job in jobs:
            own = inputs(job)
            is_known = None not in (*own, *upstream.values())
            text = definition(job, needed, origin)
            found[job.id] = digest([common, text, own, upstream]) if is_known else None
        of_jobs = [found[job.id] for job in jobs]
        of_groups[key] = digest(of_jobs) if all(of_jobs) else None
    return found


def definition(job: Job, needed: Sequence[Job], origin: Origin) -> str:
    """The expanded job with its target, as text. Ids differ in every request, so names stand in for them.

    Every job has the variables that describe the workflow run, so one counts only if the job sets it itself.
    A job that looks one up has it in its definition.
    """
    of_run = request_environment({}, origin.context())
    fields = job.spec.model_dump(mode="json", exclude={"where", "shared_from", "reuse"})
    fields["env"] = {name: value for name, value in job.spec.env.items() if of_run.get(name) != value}
    text = json.dumps(fields)
    for each in (job, *needed):
        text = text.replace(each.id, f"\0{each.spec.name}\0")
    return text


def by_key(jobs: Sequence[Job]) -> dict[str, list[Job]]:
    """The jobs of each key, with every key after those that it needs."""
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.spec.key, []).append(job)
    order = graphlib.TopologicalSorter({key: group[0].spec.needs for key, group in groups.items()})
    return {key: groups[key] for key in order.static_order()}


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
