"""Tags the image that a request tested."""

from runferry.errors import InputError
from runferry.followup.conditions import order_of
from runferry.followup.context import Context, Ending
from runferry.followup.pinning import image_in, jobs_given, promotion_targets
from runferry.model.data.state import Request, Step
from runferry.registry.client import open_registry
from runferry.registry.reference import Reference
from runferry.results.wording import standing


async def promote(context: Context, request: Request, step: Step) -> Ending:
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
            if str(target) not in step.memo and await _claim(context, request, target):
                await registry.copy(image, target)
                step.memo[str(target)] = "tagged"
                context.record.save(request)
    tagged = ", ".join(target.version for target in targets if str(target) in step.memo)
    left = ", ".join(target.version for target in targets if str(target) not in step.memo)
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
