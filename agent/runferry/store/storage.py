"""Where complete logs and artifacts go. Every call that gets no usable answer raises `UnavailableError`."""

import asyncio
import importlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from runferry.model.config.sections import StorageConfig

BINARY = "application/octet-stream"


@dataclass(frozen=True)
class Stored:
    """One object in a listing."""

    key: str
    size: int
    modified_at: float


@dataclass(frozen=True)
class Link:
    """An address that anyone who holds it can read, with `Range` and `If-None-Match` too."""

    url: str
    seconds: float  # for how long it works


class Storage(Protocol):
    """Keys are relative to the configured prefix. An object appears whole or not at all."""

    async def put(self, key: str, data: bytes, content_type: str = BINARY) -> None: ...

    async def put_file(self, key: str, path: Path, content_type: str = BINARY) -> None:
        """Upload a file of any size in bounded memory."""

    async def link(self, key: str) -> Link:
        """The object need not exist yet."""

    def address(self, key: str) -> str:
        """The object's lasting, unsigned address. It can be read only if the operator made it public."""

    def list(self, prefix: str) -> AsyncIterator[Stored]: ...

    def read(self, key: str) -> AsyncIterator[bytes]: ...

    async def delete(self, keys: Sequence[str]) -> None: ...


@asynccontextmanager
async def open_storage(config: StorageConfig) -> AsyncIterator[Storage]:
    """Contacts nothing, so it works while storage is down. Only this loads the large S3 library."""
    s3 = await asyncio.to_thread(importlib.import_module, "runferry.store.s3")
    storage = s3.S3Storage(config)
    try:
        yield storage
    finally:
        await storage.close()


def bucket_config(bucket: str, configured: StorageConfig | None) -> StorageConfig:
    """For an `s3://` address: a whole bucket at the endpoint of `[storage]`, or else at AWS's default."""
    return (configured or StorageConfig(bucket=bucket)).model_copy(update={"bucket": bucket, "prefix": ""})
