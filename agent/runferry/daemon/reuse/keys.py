"""`reuse`: gives jobs the keys under which their passes are stored, and says which requests may take one.

daemon/reuse/passes.py takes the passes.
"""

from collections.abc import Mapping
from functools import cache

from runferry.daemon.core.context import DaemonContext
from runferry.followup.conditions import why_unmet
from runferry.model.common.globs import NOT
from runferry.model.common.wording import quoted
from runferry.model.data.state import Job, Request
from runferry.model.data.tree import Tree
from runferry.model.rules import progress
from runferry.model.rules.fingerprint import by_key, digest, images_of, pinned_digest, reuse_keys
from runferry.trust.refusal import Refusal


def give_keys(request: Request, tree: Tree, digests: Mapping[str, str | None]) -> None:
    """Blocks. Raises Refusal for a glob that matches nothing, which would let a pass outlive every change."""
    covering = cache(tree.covering)
    for job in request.jobs:
        paths = job.spec.reuse.paths if job.spec.reuse and tree.is_deep else ()
        for globs in [*((glob,) for glob in paths if not glob.startswith(NOT)), paths] if paths else ():
            if not covering(globs):
                problem = f"{quoted(', '.join(globs))} in 'reuse: paths' matches no file of the commit"
                raise Refusal(f"{job.spec.where}: {problem}.", request.origin, request.intent.submission.file)
    keys = reuse_keys(request, digests, cache(lambda globs: digest(covering(globs))))
    for job in request.jobs:
        job.reuse_key = keys[job.id] if job.spec.reuse else None
    _note_tags(request, digests)


def _note_tags(request: Request, digests: Mapping[str, str | None]) -> None:
    """Store with each job the digests that the keys assume for its tags, to be confirmed when it has run."""
    wanted: set[str] = set()  # the keys of jobs that are upstream of a reuse key
    for key, group in reversed(by_key(request.jobs).items()):
        for job in group:
            if job.reuse_key or key in wanted:
                wanted.update(job.spec.needs)
                tags = (image for image in images_of(job) if not pinned_digest(image))
                job.tag_digests = {image: digests[image] or "" for image in tags}


def take_keys_away(context: DaemonContext, request: Request, job: Job) -> None:
    """From a job that may have run another image than the keys say, and from all that is downstream of it."""
    job.reuse_key, keys = None, {job.spec.key}
    for key, group in by_key(request.jobs).items():
        if keys.intersection(group[0].spec.needs):
            keys.add(key)
            for each in filter(lambda each: each.reuse_key, group):
                each.reuse_key = None
                context.record.save(each)


def why_never(request: Request, earlier_attempt: Request | None) -> str | None:
    """Why all of the request's jobs must run. Their results still count for other requests."""
    settings = request.intent.settings
    if request.origin.event == "schedule":
        return "the run is scheduled"
    if settings.promote and not why_unmet(settings.promote.when, request.origin, settings):
        return "the request promotes an image"
    if earlier_attempt and progress.has_succeeded(earlier_attempt):
        return "this is a re-run of a success"
    return None
