"""Which cache a job gets, and how its path reaches `${{ job.cache }}`.

A plan holds a placeholder for the path, and the target that runs the job puts in its own. So a job with a list of
targets has one definition, and its pass does not depend on where a cache lies.
"""

import hashlib
from collections.abc import Iterable

from runferry.model.data.late_values import filled, mentioned
from runferry.model.data.origin import DEFAULT_BRANCH_SCOPE, TRUSTED_SCOPE, Origin
from runferry.model.data.plan import CACHE_PLACEHOLDER, JobSpec
from runferry.model.data.state import Request

CACHE_VARIABLE = "RUNFERRY_CACHE"
NAME_PATTERN = r"[\w.-]+\.\d+\.[a-z0-9-]+"


def cache_name(target: str, origin: Origin) -> str:
    """TARGET.REPOSITORY_ID.SCOPE. It has the id, since a repository's name can pass to another repository."""
    kind, _, rest = origin.cache_scope.partition(":")
    if kind == "ref":  # a ref may be long, and may hold any character
        rest = hashlib.sha256(rest.encode()).hexdigest()[:32]
    return f"{target}.{origin.repository.id}.{kind}" + (f"-{rest}" if rest else "")


def target_of(name: str) -> str:
    return name.rsplit(".", 2)[0]


def is_trusted(name: str) -> bool:
    return name.rpartition(".")[2] in (TRUSTED_SCOPE, DEFAULT_BRANCH_SCOPE)


def caches_in_use(requests: Iterable[Request]) -> set[str]:
    """The caches of all jobs that a target has, or may have."""
    used = set()
    for request in requests:
        targets = {attempt.target for job in request.jobs for attempt in job.unreleased_attempts}
        used |= {cache_name(target, request.origin) for target in targets}
    return used


def asks_for_cache(spec: JobSpec) -> bool:
    """Whether its definition names the cache. A program that it calls may still read the variable."""
    return bool(mentioned(spec, (CACHE_PLACEHOLDER, CACHE_VARIABLE)))


def with_cache_at(spec: JobSpec, path: str) -> JobSpec:
    return filled(spec, {CACHE_PLACEHOLDER: path})
