"""Puts the outputs of its needs into a job that looks them up, and has the policy judge the result.

`dispatch` holds such a job back until this is done. The values are stored with the job, so it is done once.
"""

import asyncio
from functools import partial

from runferry.daemon.core.context import DaemonContext
from runferry.daemon.core.loops import for_each_request
from runferry.daemon.core.transitions import finish_job
from runferry.errors import InputError, describe_error
from runferry.model.common.wording import quoted, suggestion
from runferry.model.config.sections import Config
from runferry.model.data.late_values import split_lookup, why_left_out, with_outputs
from runferry.model.data.outcome import Outcome
from runferry.model.data.plan import JobSpec
from runferry.model.data.state import Job, Request
from runferry.model.rules import progress
from runferry.model.rules.needs import Needs
from runferry.model.runfile.keys.environment import env_value
from runferry.model.runfile.syntax.shapes import MAX_LINE, BadValueError
from runferry.model.runfile.syntax.values import IMAGE_NAME
from runferry.trust.planning import check_with_outputs


async def run(context: DaemonContext) -> None:
    """Each request has a task, since judging many manifests takes a while."""
    await for_each_request(context, "outputs", _due, partial(_complete_all, context))


async def _complete_all(context: DaemonContext, request: Request) -> None:
    needs = Needs(request.jobs)
    while jobs := _due(request):
        for job in jobs:
            await _complete(context, request, job, needs)


async def _complete(context: DaemonContext, request: Request, job: Job, needs: Needs) -> None:
    try:
        values, judged = await asyncio.to_thread(_judged, context.config, request, job, needs)
    except Exception as error:  # one odd job must not end the daemon
        reason = describe_error(error, "outputs", context.log(job))
        if job.phase == "waiting":
            finish_job(context, job, Outcome(conclusion="failure", cause="job", reason=reason))
        return
    if job.phase != "waiting":  # it was cancelled meanwhile
        return
    job.needed_outputs, job.spec = values, judged.spec
    job.demand, job.choices = judged.demand, judged.choices
    context.record.changed(job)


def _judged(config: Config, request: Request, job: Job, needs: Needs) -> tuple[dict[str, str], Job]:
    """The values that the job looks up, and the job as the policy allows it with them. Raises InputError."""
    spec = job.spec
    if condition := spec.awaited_if:  # a job that is left out needs none of its other outputs
        values = {condition.name: _output_of(needs, job, condition.name)}
        if why_left_out(spec, values):
            return values, job.model_copy(update={"spec": with_outputs(spec, values)})
    values = {lookup: _output_of(needs, job, lookup) for lookup in spec.awaited.values()}
    spec = with_outputs(spec, values)
    _check_values(spec)
    return values, check_with_outputs(config, request.origin, job, spec)


def _due(request: Request) -> list[Job]:
    """The jobs that wait for nothing but their outputs."""
    if not any(job.spec.awaited and job.phase == "waiting" for job in request.jobs):
        return []
    actions = progress.next_actions(request)
    return [job for job, action in actions if action == progress.Start() and job.spec.awaited]


def _output_of(needs: Needs, job: Job, lookup: str) -> str:
    """Any job of a matrix may write it, but all that do must agree. Raises InputError."""
    key, name = split_lookup(lookup)
    findings = [each.findings for each in needs.under(job, key)]
    values = {each.outputs[name] for each in findings if name in each.outputs}
    if any(name in each.refused_outputs for each in findings):
        raise InputError(f"It needs the output {quoted(name)} of {key}, which was refused: it holds a secret")
    if len(values) > 1:
        raise InputError(
            f"It needs the output {quoted(name)} of {key}, whose jobs wrote {len(values)} different values. "
            "Let each job of a matrix write a name of its own"
        )
    if not values:
        nearest = suggestion(name, {known for each in findings for known in each.outputs})
        raise InputError(f"It needs the output {quoted(name)} of {key}, which is missing.{nearest}")
    return values.pop()


def _check_values(spec: JobSpec) -> None:
    """What the run file's reader could not check while the values were unknown."""
    if spec.image is not None and not IMAGE_NAME.fullmatch(spec.image):
        raise InputError(
            f"With the outputs that it needs, 'image' is {quoted(spec.image)}, which is no image"
        )
    for name, option in spec.slurm.items():
        if isinstance(option, str) and not (
            option.strip() and option.isprintable() and len(option) <= MAX_LINE
        ):
            raise InputError(f"With the outputs that it needs, 'slurm: {name}' is not one line of text")
    for name, value in spec.env.items():
        try:
            env_value(value)
        except BadValueError as problem:
            raise InputError(f"With the outputs that it needs, {name} {problem}") from None
