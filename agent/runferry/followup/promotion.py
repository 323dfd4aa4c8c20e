"""Pins the image that a request tests, so that a tag that moves meanwhile changes nothing, and then promotes it."""

import re
from fnmatch import fnmatchcase

from runferry.errors import InputError, UnavailableError
from runferry.followup.conditions import fill_date, order_of, why_unmet
from runferry.followup.context import Context, Ending
from runferry.model.common.base import Clock
from runferry.model.common.images import Reference, registry_of
from runferry.model.config.sections import Config
from runferry.model.data.origin import Origin
from runferry.model.data.plan import Bisect, Promote, Settings
from runferry.model.data.state import Followup, Job, Request
from runferry.model.data.submission import LAST_TRY_SECONDS, Submission
from runferry.registry.client import open_registry
from runferry.results.wording import standing


async def pin_images(
    config: Config, clock: Clock, submission: Submission, settings: Settings, origin: Origin
) -> dict[str, str]:
    """The vars that `promote` and `bisect` name, as `repository@digest`. InputError is a refusal.

    A followup that its `when` rules out asks for no grant, so the same run file can try any image.
    """
    pinned = {}
    followups: list[Promote | Bisect | None] = [settings.promote, settings.bisect]
    for followup in filter(None, followups):
        is_due = why_unmet(followup.when, origin, settings) is None
        if not is_due and registry_of(settings.vars[followup.image]) not in config.registries:
            continue
        image = image_in(settings, followup.image)
        if is_due and isinstance(followup, Promote):
            promotion_targets(config, followup, image, origin, clock())
        if followup.image not in pinned:
            pinned[followup.image] = await _resolve(config, image, submission.accept_by - clock())
    return pinned


async def _resolve(config: Config, image: Reference, seconds_left: float) -> str:
    try:
        async with open_registry(config, image.host) as registry:
            resolved = await registry.resolve(image)
    except UnavailableError as error:
        if seconds_left > LAST_TRY_SECONDS:
            raise
        raise InputError(f"{image} could not be resolved to a digest. {error}") from None
    if resolved is None:
        raise InputError(f"The registry has no image {image}")
    return str(resolved)


def image_in(settings: Settings, var: str) -> Reference:
    try:
        return Reference.parse(settings.vars[var])
    except InputError as error:
        raise InputError(f"{var}: {error}") from None


def jobs_given(request: Request, image: Reference) -> list[Job]:
    """The jobs that run this image. If none names it, those without an image count, since a script may start it."""
    has_path = re.compile(rf"{re.escape(image.path)}(?![\w/-])").search  # acme/jax-lint is another image
    named = [(job, name) for job in request.jobs for name in job.demand.images if has_path(name)]
    if named:
        return [job for job, name in named if image.version in name]
    # The job that would have run the image may be left out, and then no other job's pass speaks for it.
    left_out = [job for job in request.jobs if job.spec.left_out and (job.spec.image or job.spec.manifest)]
    return left_out or [job for job in request.jobs if not job.demand.images]


def promotion_targets(
    config: Config, promote: Promote, image: Reference, origin: Origin, when: float
) -> list[Reference]:
    """The names that the image would get. Raises InputError unless the operator has granted them."""
    target = image.beside(promote.repository)
    policy = config.policy(origin)
    granted = policy.promote if policy else ()
    # The source too: the operator's login could otherwise copy someone's private image into the open.
    for repository in (target.repository, image.repository):
        if not any(fnmatchcase(repository, pattern) for pattern in granted):
            raise InputError(f"promote: {repository} is not granted to {origin.repository.name}")
    return [target.at(fill_date(tag, when, config.time_zone)) for tag in promote.tags]


async def promote(context: Context, request: Request, followup: Followup) -> Ending:
    settings, config = request.intent.settings, context.config
    assert settings.promote
    image = image_in(settings, settings.promote.image)
    testers = jobs_given(request, image)
    if not testers:
        raise InputError(f"No job runs the image in {settings.promote.image}, so it was not tested")
    if not any(standing(job) == "success" for job in testers):
        return Ending("skipped", "No job that runs the image has passed")
    targets = promotion_targets(config, settings.promote, image, request.origin, request.intent.admitted_at)
    async with context.locks[targets[0].repository], open_registry(config, image.host) as registry:
        for target in targets:
            if str(target) not in followup.memo and await _claim(context, request, target):
                await registry.copy(image, target)
                followup.memo[str(target)] = "tagged"
                context.record.save(request)
    tagged = ", ".join(target.version for target in targets if str(target) in followup.memo)
    left = ", ".join(target.version for target in targets if str(target) not in followup.memo)
    if not tagged:
        return Ending("skipped", f"A newer run has set {left}")
    summary = f"Tagged {image.version[:19]} as {tagged} in {targets[0].repository}"
    return Ending("done", f"{summary}; a newer run has set {left}" if left else summary)


async def _claim(context: Context, request: Request, target: Reference) -> bool:
    """Reserve the tag, unless a newer run has.

    This is stored before the tag moves, so no crash lets an older run move it back.
    """
    key = f"promote:{target}"
    holder = context.record.get_value(key)
    if holder and tuple(holder) > order_of(request):
        return False
    context.record.set_value(key, list(order_of(request)))
    await context.record.commit()
    return True
