"""Turns a deployment into a request that may run, or refuses it. The only way to a scheduler."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from runferry.errors import InputError
from runferry.github.api import Api, parse_time
from runferry.model.common.base import Clock
from runferry.model.config.sections import Config
from runferry.model.data.origin import MANUAL, Origin, Repository
from runferry.model.data.plan import Settings
from runferry.model.data.state import Deployment, Intent, Request
from runferry.model.data.submission import LONGEST_WAIT_SECONDS, Submission, check_name
from runferry.model.protocol.payload import read_payload
from runferry.model.protocol.sealing import seal
from runferry.trust.approval import UNTESTED, approved_origin, untested_note, with_approved_scripts
from runferry.trust.identity import Authenticator
from runferry.trust.planning import Checked, listed_section, plan_checked
from runferry.trust.policy import Refusal, check_caller
from runferry.trust.secrets import SecretSource, with_contents

CLOCK_SKEW_SECONDS = 60  # between the client's clock and this one

PinImages = Callable[[Submission, Settings, Origin], Awaitable[Mapping[str, str]]]


class Admission:
    """Verifies a deployment's origin, and plans its jobs under the policy for that origin."""

    def __init__(
        self,
        config: Config,
        api: Api,
        clock: Clock,
        pin_images: PinImages | None = None,
        drained_until: Clock = lambda: 0,
    ) -> None:
        self._config = config
        self._api = api
        self._clock = clock
        self._pin_images = pin_images
        self._drained_until = drained_until
        self._authenticator = Authenticator(api, clock)

    async def admit(self, repository: Repository, deployment: dict[str, Any]) -> Request:
        """Raises Refusal; or UnavailableError, after which the same deployment may be offered again."""
        config = self._config
        posted = Deployment(id=deployment["id"], created_at=parse_time(deployment["created_at"]))
        origin, file, leaves_check = None, None, False
        untested: list[str] = []
        try:
            section = listed_section(config, repository.name)
            envelope = await asyncio.to_thread(read_payload, deployment.get("payload"))
            submission, file = self._after_drain(envelope.submission, posted), envelope.submission.file
            self._check_address_and_time(submission, posted)
            identity = await self._authenticator.identify(repository, deployment, envelope, section)
            origin = identity.origin
            submission = await asyncio.to_thread(with_contents, config, submission, repository.name)
            if submission.approval_comment_id is not None:
                seconds_left = submission.accept_by - self._clock()
                origin, base = await approved_origin(
                    self._api, origin, submission.approval_comment_id, seconds_left
                )
            leaves_check = True  # anyone can comment, which must not put a red check on the default branch
            origin = origin.model_copy(update={"trusted": section.policy_for(origin).trusted})
            check_caller(section, origin, identity.trigger)
            if origin.approval:
                submission, untested = await with_approved_scripts(
                    self._api, submission, origin, identity.origin.sha, base
                )
            checked = await self._plan(config, submission, origin)
            await asyncio.to_thread(_check_sealed_parts, config, submission, origin, checked)
        except InputError as error:
            raise Refusal(str(error), origin, file, leaves_check) from error
        intent = Intent(
            submission=submission,
            origin=origin,
            settings=checked.settings,
            check_name=check_name(
                config.github.queue, submission, checked.settings.name, origin.event == MANUAL
            ),
            deployment=posted,
            admitted_at=self._clock(),
        )
        request = Request(intent=intent, jobs=checked.jobs, followups=checked.followups)
        if untested:
            request.name_label, request.notes = UNTESTED, [untested_note(untested, intent.check_name)]
        return request

    def _after_drain(self, submission: Submission, posted: Deployment) -> Submission:
        """A drain does not count towards the accept timeout, so `accept_by` moves on by the time that it took."""
        delay = max(0, self._drained_until() - posted.created_at)
        return submission.model_copy(update={"accept_by": submission.accept_by + delay})

    def _check_address_and_time(self, submission: Submission, posted: Deployment) -> None:
        queue = self._config.github.queue
        if submission.queue.lower() != queue.lower():  # a token for one queue opens no other
            raise InputError(f"queue: the request was made for another queue than {queue}")
        late = self._clock() - min(submission.accept_by, posted.created_at + LONGEST_WAIT_SECONDS)
        if late > CLOCK_SKEW_SECONDS:
            raise InputError(f"accept-by: the daemon saw the request {late:.0f} s too late. Submit it again")

    async def _plan(self, config: Config, submission: Submission, origin: Origin) -> Checked:
        checked = await asyncio.to_thread(plan_checked, config, submission, origin)
        if self._pin_images and (pinned := await self._pin_images(submission, checked.settings, origin)):
            return await asyncio.to_thread(plan_checked, config, submission, origin, pinned, pinned.values())
        return checked


def _check_sealed_parts(config: Config, submission: Submission, origin: Origin, checked: Checked) -> None:
    """A key or secret that will not work should refuse the request now, not fail it hours later."""
    if submission.reply_key is not None:
        try:
            seal(submission.reply_key, "")
        except InputError as error:
            raise InputError(f"reply_key: {error}") from None
    if submission.sealed_secrets is not None and origin.approval:
        raise InputError(
            "secrets: a request for a fork's commit cannot send any, since its code could print them"
        )
    source = SecretSource(config, submission, origin)
    for job in checked.jobs:
        source.values(job.spec)
        source.logins(job.spec, job.demand.images)
