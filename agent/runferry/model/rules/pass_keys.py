"""What "the same job" means: a pass counts only for a job whose **inputs** are those of the one that passed.

Each input is a digest, under the words by which a check names it. Every field of a job counts unless it is listed
here, since a part too many costs a run, and a part too few gives a false green.
"""

import hashlib
import json
import posixpath
from collections.abc import Mapping

from runferry.model.data.late_values import filled, mentioned
from runferry.model.data.state import Job, Request
from runferry.model.rules.needs import Needs, place_of
from runferry.model.runfile.keys.environment import request_environment

Inputs = dict[str, str]

FILES = "a file"
NOT_COMPARED = {
    "id",  # it differs in every request
    "where",
    "reuse",  # it says what to compare
    "shared_from",  # see model/rules/passes.py
    "restores",  # likewise
    "restores_after",
}
RUN_ATTEMPT = "GITHUB_RUN_ATTEMPT"  # no re-run could take a pass if this counted


def definition(request: Request, job: Job, needs: Needs) -> Inputs:
    """The expanded job, with names in place of ids, and without the variables that describe the workflow run."""
    of_run = request_environment({}, request.origin.context())
    env = {name: value for name, value in job.spec.env.items() if of_run.get(name) != value}
    with_ids = (job, *(needs.groups[key][0] for key in job.spec.needs))
    names = {each.id: f"\0{each.spec.name}\0" for each in with_ids}
    spec = job.spec.model_copy(update={"env": env, "awaited": dict(enumerate(job.spec.awaited.values()))})
    fields = filled(spec, names).model_dump(exclude=NOT_COMPARED, exclude_defaults=True, warnings=False)
    fields["needs"] = [each.spec.name for each in needs.direct(job)]
    words = {"env": "a var or `env`", "body": "what it runs"}
    return {words.get(name, f"`{name.replace('_', '-')}`"): digest(value) for name, value in fields.items()}


def variables(request: Request, job: Job, named_in_files: Mapping[str, str]) -> Inputs:
    """Every job has the variables that describe the workflow run, so one counts only where it is named."""
    values = {f"GITHUB_{name.upper()}": value for name, value in request.origin.context().items()}
    places = {**named_in_files, **dict.fromkeys(mentioned(job.spec, values), "its definition")}
    counted = sorted(places.keys() & values.keys() - {RUN_ATTEMPT})
    return {f"{name} (named in {places[name]})": digest(values[name]) for name in counted}


def give_keys(needs: Needs) -> None:
    """A pass is stored under a digest of the job's inputs and of those of everything upstream."""
    of_upstream: dict[object, str] = {}
    for job in needs.in_order:
        if place_of(job) not in of_upstream:
            of_upstream[place_of(job)] = digest([each.pass_key for each in needs.direct(job)])
        job.pass_key = digest([job.inputs, of_upstream[place_of(job)]])


def name_key(request: Request, job: Job) -> str:
    """The latest pass is stored under this too, so that a job that differs from it can say how."""
    origin, file = request.origin, posixpath.normpath(request.intent.submission.file)
    return digest([origin.repository.id, origin.trust_scope, file, job.spec.name])


def first_difference(now: Inputs, then: Inputs) -> str | None:
    return next((name for name in now | then if now.get(name) != then.get(name)), None)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
