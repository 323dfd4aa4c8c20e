"""Each open request's masker, which hides every secret that its jobs could know.

Those are more than the secrets' files hold now. A job may have been given an earlier value, may find one in its
cache, or may name one with `::add-mask::`. The record keeps such values, encrypted with a key that is derived
from the App's.
"""

import asyncio
import base64
import hmac
import json
from collections.abc import Iterable
from dataclasses import replace

import structlog
from nacl.exceptions import CryptoError
from nacl.secret import SecretBox

from runferry.errors import UnavailableError
from runferry.model.config.sections import Config
from runferry.model.data.marks import job_id_of
from runferry.model.data.state import Job, Request
from runferry.model.rules.progress import has_succeeded
from runferry.store.record import Record
from runferry.targets.interface import Launch, LogPiece, LogRead
from runferry.trust.masking import Masker, take_commands
from runferry.trust.secrets import known_secrets

log = structlog.get_logger()

# Each value makes masking slower.
MAX_VALUES_PER_FILE = 20
MAX_ADDED_VALUES = 200
MAX_ADDED_BYTES = 256 * 1024
TOO_MANY = (
    f"::add-mask:: takes {MAX_ADDED_VALUES} values and {MAX_ADDED_BYTES >> 10} KiB for a request. "
    "This value is hidden only in its own line."
)


class Maskers:
    """Makes and keeps the masker of each open request."""

    def __init__(self, config: Config, record: Record, key: bytes) -> None:
        self._config = config
        self._record = record
        self._key = key
        self._box = SecretBox(key)
        self._maskers: dict[str, Masker] = {}  # by request

    async def of(self, job: Job) -> Masker:
        if job.request_id not in self._maskers:
            request = self._record.request_of(job)
            known = await self._known(request)
            self._maskers.setdefault(request.id, Masker([*known, *self._decrypt(request.given_secrets)]))
        return self._maskers[job.request_id]

    async def of_mark(self, mark: str) -> Masker:
        job_id = job_id_of(mark)
        for job in self._record.jobs():
            if job.id == job_id:
                return await self.of(job)
        raise UnavailableError(f"no open request has the attempt {mark}")

    async def include(self, job: Job, launch: Launch) -> None:
        """Mask from now on what this launch hands to the job. Commit before the launch is submitted."""
        request = self._record.request_of(job)
        values = {*launch.secrets.values(), *(login.password for login in launch.logins)}
        if values and not values.issubset(self._decrypt(request.given_secrets)):
            await self._known(request)  # a file may have changed, and later requests must know this value too
            await self._add(job, values)

    async def heed_commands(
        self, job: Job, read: LogRead, is_last: bool = False
    ) -> tuple[LogRead, dict[str, str]]:
        """Mask from now on what the read names with `::add-mask::`.

        Returns the read without those values, and what to store with it as `log.withheld`.
        """
        withheld, pieces, values = dict(job.log.withheld), [], []
        for piece in read.pieces:
            start = "".join(self._decrypt(withheld.pop(piece.stream, None))).encode("latin-1")
            found = take_commands(piece.data if piece.skipped else start + piece.data, is_last)
            if found.withheld:
                withheld[piece.stream] = self._encrypt([found.withheld.decode("latin-1")])
            pieces.append(replace(piece, data=found.output))
            values += found.values
        is_whole = not values or await self._add_within_limits(job, values)
        notes = read.notes if is_whole else [*read.notes, TOO_MANY]
        return replace(read, pieces=pieces, notes=notes), withheld

    async def release_withheld(self, job: Job) -> dict[str, bytes]:
        """The unfinished lines of an attempt that has ended, by stream, with their commands heeded."""
        nothing_more = LogRead([LogPiece(stream, b"") for stream in job.log.withheld], {})
        read, _ = await self.heed_commands(job, nothing_more, is_last=True)
        return {piece.stream: piece.data for piece in read.pieces}

    def digest(self, secret: str) -> str:
        """Tells whether a secret has changed. Without the App's key, no guess can be tested against it."""
        return hmac.new(self._key, f"secret {secret}".encode(), "sha256").hexdigest()[:32]

    def forget(self, request: Request) -> None:
        """The values stay in the record if a re-run may continue in folders that hold them."""
        self._maskers.pop(request.id, None)
        if has_succeeded(request) or not any(job.pass_key for job in request.jobs):
            request.given_secrets = None

    async def _known(self, request: Request) -> list[str]:
        """What the request sent, and the present and earlier values of the operator's files that are open to it."""
        values, by_file = await asyncio.to_thread(known_secrets, self._config, request)
        for file, value in by_file.items():
            key = f"secret values of {file}"
            earlier = self._decrypt(self._record.get_value(key))
            if earlier[:1] != [value]:
                newest_first = list(dict.fromkeys([value, *earlier]))
                self._record.set_value(key, self._encrypt(newest_first[:MAX_VALUES_PER_FILE]))
            values += [value, *earlier]
        return values

    async def _add_within_limits(self, job: Job, values: list[str]) -> bool:
        given = set(self._decrypt(self._record.request_of(job).given_secrets))
        size = sum(map(len, given))
        for value in values:
            if value not in given and len(given) < MAX_ADDED_VALUES and size + len(value) <= MAX_ADDED_BYTES:
                given.add(value)
                size += len(value)
        await self._add(job, given)
        return given.issuperset(values)

    async def _add(self, job: Job, values: set[str]) -> None:
        request = self._record.request_of(job)
        self._maskers[request.id] = (await self.of(job)).including(values)
        request.given_secrets = self._encrypt(values.union(self._decrypt(request.given_secrets)))
        self._record.save(request)

    def _encrypt(self, values: Iterable[str]) -> str:
        return base64.b64encode(self._box.encrypt(json.dumps(list(values)).encode())).decode()

    def _decrypt(self, stored: str | None) -> list[str]:
        try:
            return list(json.loads(self._box.decrypt(base64.b64decode(stored)))) if stored else []
        except CryptoError:  # the App's key was replaced, so only the secrets' current values are masked
            log.warning("secrets.forgotten")
            return []
