"""Each open request's masker, which hides every secret that its jobs were given.

The operator may rotate a secret's file while a job still holds the old value. So the values that jobs were
given are kept in the request's row until it closes, encrypted with a key that is derived from the App's.
"""

import asyncio
import base64
import json

import structlog
from nacl.exceptions import CryptoError
from nacl.secret import SecretBox

from runferry.errors import UnavailableError
from runferry.model.config.sections import Config
from runferry.model.data.state import Job, Request
from runferry.store.record import Record
from runferry.targets.interface import Launch, job_id_of
from runferry.trust.masking import Masker
from runferry.trust.secrets import request_masker

log = structlog.get_logger()


class Maskers:
    """Makes and keeps the masker of each open request."""

    def __init__(self, config: Config, record: Record, key: bytes) -> None:
        self._config = config
        self._record = record
        self._box = SecretBox(key)
        self._maskers: dict[str, Masker] = {}  # by request

    async def of(self, job: Job) -> Masker:
        if job.request_id not in self._maskers:
            request = self._record.request_of(job)
            current = await asyncio.to_thread(request_masker, self._config, request)
            self._maskers.setdefault(request.id, current.including(self._given(request)))
        return self._maskers[job.request_id]

    async def of_mark(self, mark: str) -> Masker:
        job_id = job_id_of(mark)
        for job in self._record.jobs():
            if job.id == job_id:
                return await self.of(job)
        raise UnavailableError(f"no open request has the attempt {mark}")

    async def include(self, job: Job, launch: Launch) -> None:
        """Mask from now on what this launch hands to the job. Commit before the launch is submitted."""
        if values := {*launch.secrets.values(), *(login.password for login in launch.logins)}:
            request = self._record.request_of(job)
            self._maskers[request.id] = (await self.of(job)).including(values)
            if not values <= (given := self._given(request)):
                encrypted = self._box.encrypt(json.dumps(sorted(values | given)).encode())
                request.given_secrets = base64.b64encode(encrypted).decode()
                self._record.save(request)

    def forget(self, request: Request) -> None:
        self._maskers.pop(request.id, None)
        request.given_secrets = None

    def _given(self, request: Request) -> set[str]:
        if request.given_secrets is None:
            return set()
        try:
            return set(json.loads(self._box.decrypt(base64.b64decode(request.given_secrets))))
        except CryptoError:  # the App's key was replaced, so only the secrets' current values are masked
            log.warning("secrets.forgotten", request=request.id)
            request.given_secrets = None
            return set()
