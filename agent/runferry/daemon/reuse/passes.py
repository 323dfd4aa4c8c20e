"""Lets a job skip its run by taking an earlier job's successful result, called a **pass**.

This happens at admission, in a re-run and for `reuse`. The request is stored with those jobs already done, so a
crash leaves all of this or none of it. Whatever cannot be confirmed in time makes a job run again, and the
request's notes say why.
"""

import asyncio
import os
import shutil
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from runferry.backoff import retry
from runferry.daemon.core.context import DaemonContext
from runferry.daemon.core.transitions import finish_job
from runferry.daemon.reuse import keys
from runferry.daemon.upload.objects import artifacts_folder
from runferry.errors import InputError, UnavailableError
from runferry.github.source.tree import read_tree
from runferry.model.common.images import Reference, registry_of
from runferry.model.config.sections import Config
from runferry.model.data.state import Job, Pass, Request
from runferry.model.rules import carrying
from runferry.model.rules.fingerprint import fingerprints, images_of
from runferry.registry.client import open_registry
from runferry.results.wording import plural
from runferry.store import passes as stored_passes
from runferry.store import queries

T = TypeVar("T")

ANSWER_SECONDS = 15  # for GitHub, a registry, storage or a target; the client is waiting to be accepted
LISTINGS_AT_ONCE = 8
UNREADABLE = "unknown"  # in place of the digest of an image that its registry does not show


@dataclass
class Offer:
    """A job of the new request, and the pass that it may take."""

    job: Job
    passed: Job
    earlier: Request  # the one that `passed` belongs to
    source: Pass
    reason: str  # for the job's outcome


async def prepare(context: DaemonContext, request: Request) -> list[Offer]:
    """Give the jobs their fingerprints and passes. Returns those to finish at admission. Raises Refusal."""
    wants_rerun = request.intent.settings.rerun == "failed"
    wants_reuse = any(job.spec.reuse for job in request.jobs)
    earlier = await _earlier_attempt(context, request)
    carrier = Carrier(context, request)
    if wants_rerun or wants_reuse:
        digests = await _image_digests(
            context.config, {each for job in request.jobs for each in images_of(job)}
        )
        if wants_rerun:
            found = await asyncio.to_thread(fingerprints, request, digests)
            for job in request.jobs:
                job.fingerprint = found[job.id]
        if wants_reuse:
            await _give_reuse_keys(context, request, digests)
        # An admission that a crash cut short may have left links, through which a job would overwrite a log.
        with suppress(FileNotFoundError):
            await asyncio.to_thread(shutil.rmtree, context.spool.request_folder(request.id))
    if earlier and wants_rerun:
        await carrier.take_from_attempt(earlier)
    if wants_reuse and (why := keys.why_never(request, earlier)):
        request.notes.append(f"No pass is reused, since {why}.")
    elif wants_reuse:
        await carrier.take_stored_passes()
    if (
        earlier
        and not wants_rerun
        and (count := await asyncio.to_thread(_could_be_carried, request, earlier))
    ):
        request.notes.append(
            f"{plural(count, 'job')} passed in attempt {earlier.origin.run_attempt} and ran again. "
            "With `rerun: failed` in the run file, a re-run skips jobs that passed."
        )
    return await carrier.settle()


def finish(context: DaemonContext, carried: list[Offer]) -> None:
    """End the carried jobs of a request that has just been added to the record."""
    for offer in carried:
        context.log(offer.job).info("job.carried", reused_from=offer.source.request_id)
        assert offer.passed.outcome
        finish_job(context, offer.job, offer.passed.outcome.model_copy(update={"reason": offer.reason}))


async def confirm_tags(context: DaemonContext, job: Job) -> None:
    """Keep a job's pass from being reused if one of its image tags has moved since admission.

    The reuse key holds the digest at admission, but the job pulled its image when it started, maybe hours later.
    """
    if job.tag_digests and await _image_digests(context.config, job.tag_digests) != job.tag_digests:
        keys.take_keys_away(context, context.record.request_of(job), job)


async def _give_reuse_keys(
    context: DaemonContext, request: Request, digests: Mapping[str, str | None]
) -> None:
    has_paths = any(job.spec.reuse and job.spec.reuse.paths for job in request.jobs)
    tree = await _answer(partial(read_tree, context.api, request.origin, has_paths), None)
    if tree is None:
        request.notes.append("No pass is reused or stored, since GitHub did not list the commit's files.")
        return
    if has_paths and not tree.is_deep:
        request.notes.append("`reuse` compares the whole tree, since it is too large for GitHub to list.")
    known = {image: each for image, each in digests.items() if each != UNREADABLE}
    await asyncio.to_thread(keys.give_keys, request, tree, known)
    if names := [job.spec.name for job in request.jobs if job.spec.reuse and not job.reuse_key]:
        request.notes.append(
            f"Not reused, since the digest of an image there or upstream is unknown: {_some(names)}. "
            "Name the image by digest, or have the operator add its registry."
        )


async def _earlier_attempt(context: DaemonContext, request: Request) -> Request | None:
    """Only the latest counts: an older pass may rest on files that a later attempt has overwritten."""
    if (request.origin.run_attempt or 1) == 1:
        return None
    found = await context.record.query(partial(queries.earlier_attempts_request, request))
    return await context.record.find(found) if found else None


def _could_be_carried(request: Request, earlier: Request) -> int:
    before, now = fingerprints(earlier, {}), fingerprints(request, {})
    passed = {before[job.id] for job in carrying.passes_for_rerun(earlier)}
    same = carrying.carriable(request.jobs, {id_ for id_, each in now.items() if each in passed})
    return sum(not job.reused_from for job in same)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


class Carrier:
    """Finds passes for a request's jobs, and narrows them down to those whose files are all still there."""

    def __init__(self, context: DaemonContext, request: Request) -> None:
        self._context = context
        self._request = request
        self._offers: dict[str, Offer] = {}  # those being looked at, by the new job's id
        self._taken: list[Offer] = []
        self._shared_owners: dict[str, str] = {}
        self._heading = ""  # how a note on a dropped offer begins
        self._dropped: defaultdict[str, list[Job]] = defaultdict(list)  # by the note

    async def take_from_attempt(self, earlier: Request) -> None:
        self._heading = f"Not carried over from attempt {earlier.origin.run_attempt}"
        self._match(earlier)
        await self._check_files()
        owners = await self._check_shared(earlier)
        chosen = {job.id for job in carrying.carriable(self._request.jobs, self._offers)}
        self._drop("a job upstream runs again", lambda offer: offer.job.id not in chosen)
        used = {offer.passed.target for offer in self._offers.values()}
        self._shared_owners = {target: owner for target, owner in owners.items() if target in used}
        if self._offers:
            self._request.inherits_from += earlier.inherits_from
        await self._take()

    async def take_stored_passes(self) -> None:
        self._heading = "Not reused"
        await self._find_stored()
        await self._check_files()
        await asyncio.to_thread(self._drop_until_stable)
        await self._take()

    async def settle(self) -> list[Offer]:
        """Point the request at what it has taken, and say what it has not."""
        request = self._request
        if self._taken:
            owners = [*request.inherits_from, *(offer.earlier.id for offer in self._taken)]
            request.inherits_from = list(dict.fromkeys(owners))
            await asyncio.to_thread(carrying.inherit, request, self._shared_owners)
        for note, jobs in self._dropped.items():
            if names := [job.spec.name for job in jobs if not job.reused_from]:
                request.notes.append(f"{note}: {_some(names)}")
        return self._taken

    def _match(self, earlier: Request) -> None:
        passes = {job.spec.name: job for job in carrying.passes_for_rerun(earlier)}
        for job in self._request.jobs:
            if passed := passes.get(job.spec.name):
                source = carrying.pass_of(earlier, passed)
                reason = f"Carried over from attempt {source.run_attempt} (request {source.request_id})"
                if passed.reused_from and passed.outcome:
                    reason = passed.outcome.reason
                self._offers[job.id] = Offer(job, passed, earlier, source, reason)
        if earlier.intent.settings.rerun == "failed":  # otherwise its jobs never had fingerprints
            self._drop(
                "an image's registry did not answer",
                lambda offer: not (offer.job.fingerprint and offer.passed.fingerprint),
            )
        self._drop(
            "the commit, a var, a sent file, an image or the policy has changed",
            lambda offer: not offer.job.fingerprint or offer.job.fingerprint != offer.passed.fingerprint,
        )

    async def _find_stored(self) -> None:
        record, now = self._context.record, self._context.clock()
        jobs = {job.reuse_key: job for job in self._request.jobs if job.reuse_key and not job.reused_from}
        oldest = {
            key: now - job.spec.reuse.max_age_hours * 3600 for key, job in jobs.items() if job.spec.reuse
        }
        found = await record.query(partial(stored_passes.find, oldest))
        for request_id in sorted({request_id for request_id, _ in found.values()}):
            if (earlier := await record.find(request_id)) is None:
                continue
            for passed in filter(carrying.can_stand_in, earlier.jobs):
                if passed.reuse_key and found.get(passed.reuse_key) == (earlier.id, passed.id):
                    job, source = jobs[passed.reuse_key], carrying.pass_of(earlier, passed)
                    reason = f"Reused from request {earlier.id}, which ran {earlier.origin.sha[:7]}"
                    self._offers[job.id] = Offer(job, passed, earlier, source, reason)

    def _drop_until_stable(self) -> None:
        """A job that runs after all can make others run, both upstream and downstream."""
        while self._drop_needed_for_shared() or self._drop_with_other_outputs():
            pass

    def _drop_needed_for_shared(self) -> bool:
        ids = carrying.needed_for_shared(self._request.jobs, self._offers)
        self._drop("a job that runs may need it to fill RUNFERRY_SHARED", lambda offer: offer.job.id in ids)
        return bool(ids)

    def _drop_with_other_outputs(self) -> bool:
        passes = {id_: offer.passed for id_, offer in self._offers.items()}
        earlier = {offer.earlier.id: offer.earlier for offer in self._offers.values()}
        ids = carrying.with_other_outputs(self._request.jobs, passes, earlier)
        self._drop("an output that it rests on may have changed", lambda offer: offer.job.id in ids)
        return bool(ids)

    def _drop(self, why: str, applies: Callable[[Offer], bool]) -> None:
        for offer in [offer for offer in self._offers.values() if applies(offer)]:
            del self._offers[offer.job.id]
            self._dropped[f"{self._heading}, since {why}"].append(offer.job)

    async def _take(self) -> None:
        for offer in self._offers.values():
            carrying.take_pass(offer.job, offer.passed, offer.source)
        self._taken += self._offers.values()
        self._offers = {}
        await asyncio.to_thread(self._unlink_dropped)

    async def _check_files(self) -> None:
        await self._check_storage(await asyncio.to_thread(self._link_files))

    def _link_files(self) -> list[Offer]:
        """Give each job the files of its pass. Returns those whose artifacts have already left for storage."""
        spool = self._context.spool
        self._drop("the daemon no longer has the log and files", lambda offer: not self._link_job(offer))
        return [
            offer
            for offer in self._offers.values()
            if not all(
                (spool.job_folder(offer.job) / "artifacts" / name).exists()
                for name in offer.passed.findings.artifacts
            )
        ]

    def _link_job(self, offer: Offer) -> bool:
        spool, passed = self._context.spool, offer.passed
        folder = spool.job_folder(passed)
        if offer.job.spec.gives_artifacts and not spool.handover_path(passed).exists():
            return False
        if not folder.exists():  # either the job left nothing, or housekeeping has removed it
            is_expired = not spool.request_folder(passed.request_id).exists()
            return not (passed.log.size or (passed.spec.published and is_expired))
        try:
            shutil.copytree(folder, spool.job_folder(offer.job), copy_function=_link_or_copy)
            return not passed.log.size or spool.log_path(offer.job).stat().st_size >= passed.log.size
        except OSError:
            return False

    def _unlink_dropped(self) -> None:
        for job in self._request.jobs:
            if not job.reused_from:
                with suppress(FileNotFoundError):
                    shutil.rmtree(self._context.spool.job_folder(job))

    async def _check_storage(self, offers: list[Offer]) -> None:
        storage, turns = self._context.storage, asyncio.Semaphore(LISTINGS_AT_ONCE)
        missing = {offer.job.id for offer in offers}

        async def look(offer: Offer) -> None:
            assert storage
            folder = artifacts_folder(offer.earlier, offer.passed)
            async with turns:
                stored = {each.key.removeprefix(folder) async for each in storage.list(folder)}
            if stored.issuperset(offer.passed.findings.artifacts):
                offer.source = offer.source.model_copy(update={"artifacts_folder": folder})
                missing.remove(offer.job.id)

        if storage:
            await asyncio.gather(*(_answer(partial(look, offer), None) for offer in offers))
        self._drop("the artifacts were not found in storage", lambda offer: offer.job.id in missing)

    async def _check_shared(self, earlier: Request) -> dict[str, str]:
        """By target, the request whose RUNFERRY_SHARED is there to inherit."""
        context, closed_at = self._context, earlier.closed_at
        passes = [offer.passed for offer in self._offers.values()]
        owners = {job.target: job.spec.shared_from or job.request_id for job in passes}

        async def look(name: str) -> bool | None:
            return await _answer(partial(context.targets[name].backend.find_shared, owners[name]), False)

        found = dict(zip(owners, await asyncio.gather(*map(look, owners)), strict=True))
        # Once its time is over, the sweep may be removing the folder at this very moment.
        kept_seconds = context.config.housekeeping.workspace_hours * 3600
        is_kept = closed_at is None or context.clock() < closed_at + kept_seconds
        with_folder = [name for name, is_there in found.items() if is_there is not None]
        lost = {name for name in with_folder if not (found[name] and is_kept)}
        self._drop("RUNFERRY_SHARED has expired or was not found", lambda offer: offer.passed.target in lost)
        return {name: owner for name, owner in owners.items() if found[name] and name not in lost}


async def _image_digests(config: Config, images: Collection[str]) -> Mapping[str, str | None]:
    """Each image's digest: None if its registry did not answer, or UNREADABLE if it would not show the image.

    Images of registries that the operator has not named are left out, since the daemon never asks those.
    """
    digests: dict[str, str | None] = {
        image: None for image in images if registry_of(image) in config.registries
    }

    async def resolve_all(host: str) -> None:
        async with open_registry(config, host) as registry:
            for image in [each for each in digests if registry_of(each) == host and digests[each] is None]:
                resolved = None
                with suppress(InputError):  # the operator's login may not read what the job's own login can
                    resolved = await registry.resolve(Reference.parse(image))
                digests[image] = resolved.version if resolved else UNREADABLE

    hosts = {registry_of(image) for image in digests}
    await asyncio.gather(*(_answer(partial(resolve_all, host), None) for host in hosts))
    return digests


async def _answer(call: Callable[[], Awaitable[T]], otherwise: T) -> T:
    """The call's result, tried again while there is time."""
    with suppress(TimeoutError, InputError):
        async with asyncio.timeout(ANSWER_SECONDS):
            return await retry(call, errors=UnavailableError)
    return otherwise


def _link_or_copy(source: str, destination: str) -> None:
    """A link needs no room and outlives the original, but not every file system has links."""
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)
