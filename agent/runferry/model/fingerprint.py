"""What "the same job" means. A pass counts only for a job that has the fingerprint of the one that passed.

Whatever could change a job's result belongs in its fingerprint. A part too many costs a run, and a part too few
gives a false green.
"""

import graphlib
import hashlib
import json
from collections.abc import Mapping, Sequence

from runferry.model.base import Json
from runferry.model.runfile.context import PLACEHOLDERS
from runferry.model.state import Job, Request

# These describe the workflow run, and every job has them. A job that looks one up has it in its definition.
_RUN_VARIABLES = {f"GITHUB_{name.upper()}" for name in PLACEHOLDERS}


def fingerprints(request: Request, digests: Mapping[str, str | None]) -> dict[str, str | None]:
    """By job id, for the jobs as they were planned.

    `digests` is by image, and leaves out those that the daemon has no way to learn. None says that the registry
    did not answer. Jobs with such an image get no fingerprint, and nor does anything downstream of them.
    """
    common = _digest(request_parts(request))
    groups = by_key(request.jobs)
    of_groups: dict[str, str | None] = {}
    found: dict[str, str | None] = {}
    for key, jobs in groups.items():
        upstream = {need: of_groups[need] for need in jobs[0].spec.needs}
        needed = [groups[need][0] for need in upstream]
        for job in jobs:
            images = {image: digests[image] for image in job.demand.images if image in digests}
            is_known = None not in (*images.values(), *upstream.values())
            parts = [common, definition(job, needed), list(images.values()), upstream]
            found[job.id] = _digest(parts) if is_known else None
        of_jobs = [found[job.id] for job in jobs]
        of_groups[key] = _digest(of_jobs) if all(of_jobs) else None
    return found


def request_parts(request: Request) -> Json:
    """The parts that all jobs of a request share."""
    origin, intent = request.origin, request.intent
    return {
        "repository": origin.repository.id,
        "trust scope": origin.trust_scope,
        "commit": origin.sha,
        "vars": intent.settings.vars,
        "files": intent.submission.files,
    }


def definition(job: Job, needed: Sequence[Job]) -> str:
    """The expanded job with its target, as text. Ids differ in every request, so names stand in for them."""
    fields = job.spec.model_dump(mode="json", exclude={"where", "shared_from"})
    fields["env"] = {name: value for name, value in job.spec.env.items() if name not in _RUN_VARIABLES}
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


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
