"""Carries jobs that passed over into a re-run, while that is being admitted.

The re-run is stored with its carried jobs already done, so a crash leaves all of this or none of it. Whatever
cannot be confirmed in time makes a job run again, and the request's notes say why.
"""

import asyncio
import os
import shutil
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from runferry.backoff import Backoff
from runferry.daemon.parts import Parts
from runferry.daemon.transitions import finish_job
from runferry.daemon.upload.shelf import artifacts_folder
from runferry.errors import InputError, UnavailableError
from runferry.model import carrying
from runferry.model.config import Config
from runferry.model.fingerprint import fingerprints
from runferry.model.images import registry_of
from runferry.model.state import Job, Pass, Request
from runferry.nightly.reference import Reference
from runferry.nightly.registry import open_registry
from runferry.results.wording import plural
from runferry.store import queries

T = TypeVar("T")

ANSWER_SECONDS = 15  # for registries, for storage and for targets; the client is waiting to be accepted
LISTINGS_AT_ONCE = 8


@dataclass
class Offer:
    """A job of the new request, and the pass that it may take."""

    job: Job
    passed: Job
    source: Pass


async def prepare(parts: Parts, request: Request) -> list[Offer]:
    """Give the jobs their fingerprints and, in a re-run, their passes. Returns those to finish at admission."""
    wanted = request.intent.settings.rerun == "failed"
    if wanted:
        found = await asyncio.to_thread(fingerprints, request, await _image_digests(parts.config, request))
        for job in request.jobs:
            job.fingerprint = found[job.id]
    earlier = await _earlier_attempt(parts, request)
    if earlier is None:
        return []
    if wanted:
        return await Carrier(parts, request, earlier).carry()
    if count := await asyncio.to_thread(
        _could_be_carried, request, earlier, carrying.passes_for_rerun(earlier)
    ):
        request.notes.append(
            f"{plural(count, 'job')} passed in attempt {earlier.origin.run_attempt} and ran again. "
            "With `rerun: failed` in the run file, a re-run skips jobs that passed."
        )
    return []


def finish(parts: Parts, carried: list[Offer]) -> None:
    """End the carried jobs of a request that has just been added to the record."""
    for offer in carried:
        source = offer.source
        parts.log(offer.job).info("job.carried", reused_from=source.request_id)
        reason = f"Carried over from attempt {source.run_attempt} (request {source.request_id})"
        assert offer.passed.outcome
        finish_job(parts, offer.job, offer.passed.outcome.model_copy(update={"reason": reason}))


async def _earlier_attempt(parts: Parts, request: Request) -> Request | None:
    """Only the latest counts: an older pass may rest on files that a later attempt has overwritten."""
    if (request.origin.run_attempt or 1) == 1:
        return None
    found = await parts.record.query(partial(queries.earlier_attempts_request, request))
    return await parts.record.find(found) if found else None


def _could_be_carried(request: Request, earlier: Request, passes: list[Job]) -> int:
    before, now = fingerprints(earlier, {}), fingerprints(request, {})
    passed = {before[job.id] for job in passes}
    return len(carrying.carriable(request.jobs, {id_ for id_, each in now.items() if each in passed}))


class Carrier:
    """Narrows the passes of an earlier request down to those whose files are all still there."""

    def __init__(self, parts: Parts, request: Request, earlier: Request) -> None:
        self._parts = parts
        self._request = request
        self._earlier = earlier
        self._offers: dict[str, Offer] = {}  # by the new job's id
        self._dropped: defaultdict[str, list[str]] = defaultdict(list)  # why -> the jobs' names

    async def carry(self) -> list[Offer]:
        request, earlier = self._request, self._earlier
        self._match()
        await self._check_storage(await asyncio.to_thread(self._link_files))
        shared_owners = await self._check_shared()
        chosen = {job.id for job in carrying.carriable(request.jobs, self._offers)}
        self._drop("a job upstream runs again", lambda offer: offer.job.id not in chosen)
        await asyncio.to_thread(self._unlink_dropped)

        for offer in self._offers.values():
            carrying.take_pass(offer.job, offer.passed, offer.source)
        if self._offers:
            request.inherits_from = [*earlier.inherits_from, earlier.id]
            used = {offer.passed.target for offer in self._offers.values()}
            owners = {target: owner for target, owner in shared_owners.items() if target in used}
            await asyncio.to_thread(carrying.inherit, request, owners)
        for why, names in self._dropped.items():
            jobs = ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
            request.notes.append(
                f"Not carried over from attempt {earlier.origin.run_attempt}, since {why}: {jobs}"
            )
        return list(self._offers.values())

    def _match(self) -> None:
        passes = {job.spec.name: job for job in carrying.passes_for_rerun(self._earlier)}
        for job in self._request.jobs:
            if passed := passes.get(job.spec.name):
                self._offers[job.id] = Offer(job, passed, carrying.pass_of(self._earlier, passed))
        if self._earlier.intent.settings.rerun == "failed":  # otherwise its jobs never had fingerprints
            self._drop(
                "an image's registry did not answer",
                lambda offer: not (offer.job.fingerprint and offer.passed.fingerprint),
            )
        self._drop(
            "the commit, a var, a sent file, an image or the policy has changed",
            lambda offer: not offer.job.fingerprint or offer.job.fingerprint != offer.passed.fingerprint,
        )

    def _drop(self, why: str, applies: Callable[[Offer], bool]) -> None:
        for offer in [offer for offer in self._offers.values() if applies(offer)]:
            del self._offers[offer.job.id]
            self._dropped[why].append(offer.job.spec.name)

    def _link_files(self) -> list[Offer]:
        """Give each job the files of its pass. Returns those whose artifacts have already left for storage."""
        spool = self._parts.spool
        # An admission that a crash cut short may have left links, through which a job would overwrite a log.
        with suppress(FileNotFoundError):
            shutil.rmtree(spool.request_folder(self._request.id))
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
        spool, passed = self._parts.spool, offer.passed
        folder = spool.job_folder(passed)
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
            if job.id not in self._offers:
                with suppress(FileNotFoundError):
                    shutil.rmtree(self._parts.spool.job_folder(job))

    async def _check_storage(self, offers: list[Offer]) -> None:
        storage, turns = self._parts.storage, asyncio.Semaphore(LISTINGS_AT_ONCE)
        missing = {offer.job.id for offer in offers}

        async def look(offer: Offer) -> None:
            assert storage
            folder = artifacts_folder(self._earlier, offer.passed)
            async with turns:
                stored = {each.key.removeprefix(folder) async for each in storage.list(folder)}
            if stored.issuperset(offer.passed.findings.artifacts):
                offer.source = offer.source.model_copy(update={"artifacts_folder": folder})
                missing.remove(offer.job.id)

        if storage:
            await asyncio.gather(*(_answer(partial(look, offer), None) for offer in offers))
        self._drop("the artifacts were not found in storage", lambda offer: offer.job.id in missing)

    async def _check_shared(self) -> dict[str, str]:
        """By target, the request whose RUNFERRY_SHARED is there to inherit."""
        parts, closed_at = self._parts, self._earlier.closed_at
        passes = [offer.passed for offer in self._offers.values()]
        owners = {job.target: job.spec.shared_from or job.request_id for job in passes}

        async def look(name: str) -> bool | None:
            return await _answer(partial(parts.targets[name].backend.find_shared, owners[name]), False)

        found = dict(zip(owners, await asyncio.gather(*map(look, owners)), strict=True))
        # Once its time is over, the sweep may be removing the folder at this very moment.
        kept_seconds = parts.config.housekeeping.workspace_hours * 3600
        is_kept = closed_at is None or parts.clock() < closed_at + kept_seconds
        lost = {
            name for name, is_there in found.items() if is_there is not None and not (is_there and is_kept)
        }
        self._drop("RUNFERRY_SHARED has expired or was not found", lambda offer: offer.passed.target in lost)
        return {name: owner for name, owner in owners.items() if found[name] and name not in lost}


async def _image_digests(config: Config, request: Request) -> Mapping[str, str | None]:
    """As `fingerprints` takes them. The daemon asks only the registries that the operator has named."""
    images = {image for job in request.jobs for image in job.demand.images}
    digests: dict[str, str | None] = {
        image: None for image in images if registry_of(image) in config.registries
    }

    async def resolve_all(host: str) -> None:
        async with open_registry(config, host) as registry:
            for image in [each for each in digests if registry_of(each) == host and digests[each] is None]:
                resolved = None
                with suppress(InputError):  # the operator's login may not read what the job's own login can
                    resolved = await registry.resolve(Reference.parse(image))
                digests[image] = resolved.version if resolved else "unknown"

    hosts = {registry_of(image) for image in digests}
    await asyncio.gather(*(_answer(partial(resolve_all, host), None) for host in hosts))
    return digests


async def _answer(call: Callable[[], Awaitable[T]], otherwise: T) -> T:
    """The call's result, tried again while there is time."""
    backoff = Backoff()
    with suppress(TimeoutError, InputError):
        async with asyncio.timeout(ANSWER_SECONDS):
            while True:
                with suppress(UnavailableError):
                    return await call()
                await backoff.wait()
    return otherwise


def _link_or_copy(source: str, destination: str) -> None:
    """A link needs no room and outlives the original, but not every file system has links."""
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)
