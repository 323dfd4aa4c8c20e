"""A request and its reply are public, so what only one side may read is sealed to that side's key.

Links into storage are sealed to a key that the client makes for each request, and secrets, files and vars
to the daemon's. Sealed text is `KEYID.BOX`, where BOX is a libsodium sealed box in URL-safe base64.
"""

import base64
import hashlib
import hmac
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import nacl.public
from nacl.encoding import URLSafeBase64Encoder as Base64
from nacl.exceptions import CryptoError
from pydantic import ValidationError

from runferry.errors import InputError
from runferry.model.common.base import Value
from runferry.model.data.submission import Submission
from runferry.model.protocol.payload import MAX_INFLATED_BYTES, pack, unpack

PRIVATE_PREFIX = "runferry-private-key:"
PUBLIC_KEY = re.compile(r"runferry:(?P<id>[0-9a-f]{8}):(?P<key>[A-Za-z0-9_-]{43}=)")


class PrivateKey:
    """A key that opens sealed text. `public` is the line that others seal to."""

    def __init__(self, key: nacl.public.PrivateKey) -> None:
        self._key = key
        self.id = _key_id(key.public_key)
        self.public = f"runferry:{self.id}:{key.public_key.encode(Base64).decode()}"

    @classmethod
    def generate(cls) -> Self:
        return cls(nacl.public.PrivateKey.generate())

    @classmethod
    def derive(cls, secret: str, request_id: str) -> Self:
        """The same key wherever the secret is known, and another for each request."""
        key = hmac.digest(secret.encode(errors="replace"), request_id.encode(), "sha256")
        return cls(nacl.public.PrivateKey(key))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            line = path.read_text("utf-8-sig", errors="replace").strip()
        except OSError as error:
            raise InputError(f"Cannot read the sealing key {path}: {error.strerror}") from None
        if line.startswith(PRIVATE_PREFIX):
            with suppress(ValueError, CryptoError):
                return cls(nacl.public.PrivateKey(line.removeprefix(PRIVATE_PREFIX).encode(), Base64))
        raise InputError(
            f"{path} is not a private sealing key: it should be one line that starts {PRIVATE_PREFIX}"
        )

    def to_text(self) -> str:
        return PRIVATE_PREFIX + self._key.encode(Base64).decode()

    def save(self, path: Path) -> None:
        """Write a new file that only its owner can read. An existing key is never overwritten."""
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(self.to_text() + "\n")

    def open(self, sealed: str) -> str:
        return self.open_bytes(sealed).decode(errors="replace")

    def open_bytes(self, sealed: str) -> bytes:
        key_id, _, box = sealed.partition(".")
        if key_id != self.id:
            raise InputError(f"This was sealed to another key than {self.id}")
        try:
            return nacl.public.SealedBox(self._key).decrypt(box.encode(), Base64)
        except (ValueError, CryptoError):
            raise InputError(f"What was sealed to the key {self.id} is damaged") from None


def read_public_key(line: str) -> nacl.public.PublicKey:
    """Parse a public key's line. Its id is a digest of the key, so a slip in copying is caught."""
    match = PUBLIC_KEY.fullmatch(line.strip())
    if not match:
        raise InputError("The public key should be one line of the form runferry:KEYID:KEY")
    key = nacl.public.PublicKey(match["key"].encode(), Base64)
    if _key_id(key) != match["id"]:
        raise InputError("The public key does not match its id: copy it again")
    return key


def seal(public_key: str, text: str | bytes) -> str:
    key = read_public_key(public_key)
    try:
        box = nacl.public.SealedBox(key).encrypt(text.encode() if isinstance(text, str) else text, Base64)
    except CryptoError:
        raise InputError("Nothing can be sealed to this public key: make a new one") from None
    return f"{_key_id(key)}.{box.decode()}"


class _BoundSecrets(Value):
    """What is sealed: the secrets, and a digest of the one request that may use them."""

    binding: str
    secrets: dict[str, str]


def seal_secrets(
    public_key: str, secrets: Mapping[str, str], submission: Submission, repository: str, sha: str
) -> str:
    """The value for `submission.sealed_secrets`. The submission must be final in every other field."""
    bound = {"binding": _binding(submission, repository, sha), "secrets": dict(secrets)}
    return seal(public_key, json.dumps(bound))


def open_secrets(
    keys: Sequence[PrivateKey], submission: Submission, repository: str, sha: str
) -> dict[str, str]:
    if submission.sealed_secrets is None:
        return {}
    try:
        bound = _BoundSecrets.model_validate_json(_open_with_any(keys, submission.sealed_secrets, "secrets"))
    except ValidationError:  # its message would quote the secrets
        raise InputError("secrets: what was sealed is not UTF-8 text in the documented format") from None
    if bound.binding != _binding(submission, repository, sha):
        raise InputError("secrets: they were sealed for another request, repository or commit")
    return bound.secrets


class _BoundContents(Value):
    """What is sealed of a submission, and the one request that it belongs to."""

    id: str
    repository: str
    files: dict[str, str]
    vars: dict[str, str]


def seal_contents(public_key: str, submission: Submission, repository: str) -> Submission:
    """The submission as a reader of the repository may see it."""
    contents = _BoundContents(repository=repository.lower(), **dict(submission))
    sealed = seal(public_key, base64.b64decode(pack(contents.model_dump_json())))
    return submission.model_copy(update={"files": {}, "vars": {}, "sealed_contents": sealed})


def open_contents(keys: Sequence[PrivateKey], submission: Submission, repository: str) -> Submission:
    if submission.sealed_contents is None:
        return submission
    packed = base64.b64encode(_open_with_any(keys, submission.sealed_contents, "public-key")).decode()
    contents = unpack(packed, _BoundContents, "sealed_contents", MAX_INFLATED_BYTES)
    if (contents.id, contents.repository) != (submission.id, repository.lower()):
        raise InputError("sealed_contents: they were sealed for another request or repository")
    opened = {"files": contents.files, "vars": contents.vars, "sealed_contents": None}
    return submission.model_copy(update=opened)


def _open_with_any(keys: Sequence[PrivateKey], sealed: str, subject: str) -> bytes:
    key_id = sealed.partition(".")[0][:8]
    key = next((key for key in keys if key.id == key_id), None)
    if key is None:
        hint = f"Its public key is {keys[0].public}" if keys else "Its config has no sealing_key_files"
        raise InputError(f"{subject}: sealed to the key {key_id}, which the daemon lacks. {hint}")
    return key.open_bytes(sealed)


def _binding(submission: Submission, repository: str, sha: str) -> str:
    """A digest of all that decides which code sees the secrets.

    Fields are named one by one, so new ones do not alter it.
    """
    content = submission.model_dump(
        include={"id", "queue", "file", "files", "vars", "only", "detach", "reply_key"}
    )
    content |= {"repository": repository.lower(), "sha": sha}
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _key_id(key: nacl.public.PublicKey) -> str:
    return hashlib.sha256(bytes(key)).hexdigest()[:8]
