"""Finds out what each job's pass would stand for: at admission, at its launch, and when it has passed.

The inputs go beyond the job's definition, to its files, secrets, target and images. See model/rules/pass_keys.py.
"""

import asyncio
import posixpath
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import TypeVar

from runferry.backoff import retry
from runferry.daemon.core.context import DaemonContext
from runferry.errors import InputError, UnavailableError
from runferry.model.common.globs import NOT
from runferry.model.common.images import Reference, pinned_digest, registry_of
from runferry.model.common.wording import quoted
from runferry.model.data.state import Job, Request
from runferry.model.data.tree import Tree
from runferry.model.rules import pass_keys
from runferry.model.rules.needs import Needs
from runferry.model.rules.pass_keys import FILES, Inputs, digest
from runferry.model.rules.passes import ImageIds
from runferry.registry.client import open_registry
from runferry.targets.interface import Launch, Login
from runferry.trust.policy import Refusal
from runferry.trust.secrets import SecretSource

T = TypeVar("T")

ANSWER_SECONDS = 15  # for GitHub, a registry, storage or a target; the client is waiting to be accepted
WORKFLOWS = ".github/workflows/"

# Every other field of a launch counts, and so does every other key of its target.
LAUNCH_NOT_COMPARED = {
    *("request_id", "mark", "attribution", "avoid", "within"),  # these differ between any two runs
    *("may_be_reused", "has_known_tags"),
    "logins",  # only the runtime sees them, and what it pulls is compared
    "cache",  # it may be emptied at any time, so no verdict can rest on it
    *("spec", "source", "downloads"),  # these count as its definition, its files and the runs upstream
}
TARGET_NOT_COMPARED = {
    *("max_jobs", "poll_seconds", "avoid_minutes", "job_name_prefix", "max_images_mb", "registries"),
    *("ssh_key_file", "known_hosts_file", "health_check", "health_check_seconds"),
    *("start_grace_seconds", "schedule_grace_seconds", "sidecar_grace_seconds"),
}


async def give_inputs(context: DaemonContext, request: Request, needs: Needs) -> None:
    """Raises Refusal for a glob that matches nothing, which would let a pass outlive every change."""
    tree = None
    if any(job.spec.reuse for job in request.jobs):
        tree = await in_time(partial(context.source_fetcher.read_tree, request.origin))
        if tree is None:
            request.notes.append(
                "No pass of another run is reused, since the commit could not be read in time."
            )
    await asyncio.to_thread(_give_inputs, context, request, needs, tree)
    ids = await image_ids(
        context, {(job.target, image): None for job in request.jobs for image in job.images}
    )
    for job in request.jobs:
        job.image_ids = {image: id_ for image in job.images if (id_ := ids.get((job.target, image)))}


def _give_inputs(context: DaemonContext, request: Request, needs: Needs, tree: Tree | None) -> None:
    origin, run_file = request.origin, posixpath.normpath(request.intent.submission.file)
    secrets = SecretSource(context.config, request.intent.submission, origin)

    @cache
    def files(paths: tuple[str, ...]) -> tuple[str, dict[str, str]]:
        """Their digest, and the variables that they name. Without the tree, a pass holds only within the run."""
        if tree is None:
            return digest([origin.sha, origin.run_id or request.id]), {}
        for globs in [*((glob,) for glob in paths if not glob.startswith(NOT)), paths]:
            if globs and not tree.matching(globs):
                raise InputError(
                    f"{quoted(', '.join(globs))} in 'reuse: paths' matches no file of the commit"
                )
        entries = tree.covering(paths)
        # The run file counts through each job's own definition, and GitHub alone reads the workflows.
        read = (
            each.path for each in entries if each.path != run_file and not each.path.startswith(WORKFLOWS)
        )
        return digest(entries), {name: path for path in read for name in tree.variables.get(path, ())}

    for job in request.jobs:
        try:
            content, named = files(job.spec.reuse.paths if job.spec.reuse else ())
            values = secrets.values(job.spec)
        except InputError as error:
            raise Refusal(f"{job.spec.where}: {error}.", origin, request.intent.submission.file) from None
        job.inputs = pass_keys.definition(request, job, needs) | {FILES: content}
        job.inputs["its trust"] = digest([origin.repository.id, origin.trust_scope])
        job.inputs |= pass_keys.variables(request, job, named)
        for target in job.spec.targets if not job.spec.left_out else ():
            launch = Launch(request.id, job.spec, "", secrets=values)
            job.inputs |= _launch_inputs(context, launch, target)
    pass_keys.give_keys(needs)
    request.tree = files(())[0]


def confirm_launch(context: DaemonContext, job: Job, launch: Launch, target: str) -> None:
    """The operator may have changed a secret or the target since admission, and a pass stands for what ran."""
    if job.inputs:
        job.inputs |= _launch_inputs(context, launch, target)
        context.record.save(job)


def _launch_inputs(context: DaemonContext, launch: Launch, target: str) -> Inputs:
    own = {name: value for name, value in vars(launch).items() if name not in LAUNCH_NOT_COMPARED}
    secrets = {
        f"the secret {name}": context.maskers.digest(each) for name, each in own.pop("secrets").items()
    }
    settings = context.config.targets[target].model_dump(mode="json", exclude=TARGET_NOT_COMPARED)
    return secrets | {f"`{name}` on {target}": digest(value) for name, value in (own | settings).items()}


async def confirm_images(context: DaemonContext, job: Job) -> None:
    """Keep the ids of the images that a job has passed with.

    It pulled them when it started, maybe hours after admission. So an id from then holds only if the job
    reports the same, or if the name still stands for it.
    """
    reported = {job.spec.image: job.findings.image_id} if job.spec.image and job.findings.image_id else {}
    unconfirmed = dict(job.image_ids.items() - reported.items())
    now = await image_ids(context, {(job.target, image): None for image in unconfirmed})
    job.image_ids = reported | {
        image: id_ for image, id_ in unconfirmed.items() if now.get((job.target, image)) == id_
    }


async def image_ids(
    context: DaemonContext, wanted: Mapping[tuple[str, str], Sequence[Login] | None]
) -> ImageIds:
    """What images stand for now, by target and name, as far as can be told in time.

    The daemon asks only the operator's registries. A target asks others too, if it is given logins.
    """
    config, digests = context.config, dict[str, str]()
    wanted = {pair: logins for pair, logins in wanted.items() if not pinned_digest(pair[1])}
    tags = {image for _, image in wanted if registry_of(image) in config.registries}

    async def ask_registry(host: str) -> None:
        async with open_registry(config, host) as registry:
            for image in [each for each in tags if registry_of(each) == host and each not in digests]:
                with suppress(InputError):  # the operator's login may not read what the job's own login can
                    if resolved := await registry.resolve(Reference.parse(image)):
                        digests[image] = resolved.version

    async def identify(target: str, image: str) -> str | None:
        backend = context.targets[target].backend
        return digests.get(image) or await in_time(
            partial(backend.identify_image, image, wanted[target, image])
        )

    await asyncio.gather(*(in_time(partial(ask_registry, host)) for host in set(map(registry_of, tags))))
    pairs = [pair for pair in wanted if pair[0] in context.targets]
    found = await asyncio.gather(*(identify(*pair) for pair in pairs))
    return {pair: id_ for pair, id_ in zip(pairs, found, strict=True) if id_}


async def in_time(call: Callable[[], Awaitable[T]]) -> T | None:
    """The call's result, tried again while there is time."""
    with suppress(TimeoutError, InputError, UnavailableError):
        async with asyncio.timeout(ANSWER_SECONDS):
            return await retry(call)
    return None
