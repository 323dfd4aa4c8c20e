"""Storage on S3 and its clones."""

import asyncio
import base64
import hashlib
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

import aioboto3
import aiohttp
from aiobotocore.config import AioConfig
from aiobotocore.session import get_session
from botocore.exceptions import BotoCoreError, ClientError
from botocore.loaders import create_loader

from runferry.errors import UnavailableError
from runferry.model.config.sections import StorageConfig
from runferry.store.storage import BINARY, Link, Stored

PART_BYTES = 5 << 20  # the least that S3 takes
LINK_SECONDS = 7 * 86400  # the most that a signature allows
TOKEN_SECONDS = 900  # assumed of temporary credentials that do not say when they expire
CALL_SECONDS = 300
RECONNECT_SECONDS = 10
_MAX_PARTS = 10_000
_FAULTS = (BotoCoreError, ClientError, aiohttp.ClientError, TimeoutError, ConnectionError)
_OPTIONS = AioConfig(
    signature_version="s3v4",
    # Many clones reject the checksum headers and trailers that newer libraries send unasked.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
    connect_timeout=10,
    read_timeout=60,
    retries={"mode": "standard", "total_max_attempts": 2},
    max_pool_connections=16,
)


class S3Storage:
    """The keys under one prefix of a bucket, as a `Storage`."""

    def __init__(self, config: StorageConfig) -> None:
        self._config = config
        self._prefix = f"{config.prefix.strip('/')}/".lstrip("/")
        self._lock = asyncio.Lock()
        self._connection: _Connection | None = None

    async def close(self) -> None:
        if self._connection:
            await self._connection.stack.aclose()

    async def put(self, key: str, data: bytes, content_type: str = BINARY) -> None:
        await self._call("put_object", Key=self._prefix + key, Body=data, ContentType=content_type)

    async def put_file(self, key: str, path: Path, content_type: str = BINARY) -> None:
        size = (await asyncio.to_thread(path.stat)).st_size
        if size <= PART_BYTES:
            await self.put(key, await asyncio.to_thread(path.read_bytes), content_type)
            return
        begun = await self._call("create_multipart_upload", Key=self._prefix + key, ContentType=content_type)
        upload = {"Key": self._prefix + key, "UploadId": begun["UploadId"]}
        try:
            with await asyncio.to_thread(path.open, "rb") as file:
                parts = await self._put_parts(upload, file, max(PART_BYTES, size // _MAX_PARTS + 1))
            await self._call("complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload)
        except (UnavailableError, OSError):
            with suppress(UnavailableError):  # unfinished parts are billed, though no listing shows them
                await self._call("abort_multipart_upload", **upload)
            raise

    async def _put_parts(self, upload: dict[str, str], file: BinaryIO, size: int) -> Sequence[object]:
        parts: list[object] = []
        while data := await asyncio.to_thread(file.read, size):
            number = len(parts) + 1
            answer = await self._call("upload_part", PartNumber=number, Body=data, **upload)
            parts.append({"PartNumber": number, "ETag": answer["ETag"]})
        return parts

    async def link(self, key: str) -> Link:
        async with self._connected() as connection:
            seconds = await connection.link_seconds()
            wanted = {"Bucket": self._config.bucket, "Key": self._prefix + key}
            url = await connection.client.generate_presigned_url("get_object", wanted, ExpiresIn=LINK_SECONDS)
        await asyncio.sleep(0)  # signing never waits, so thousands of links in a row would stall other loops
        return Link(url, seconds)

    def address(self, key: str) -> str:
        config = self._config
        endpoint = config.endpoint_url or (self._connection and self._connection.client.meta.endpoint_url)
        base = (endpoint or f"https://s3.{config.region or 'us-east-1'}.amazonaws.com").rstrip("/")
        return f"{base}/{config.bucket}/{quote(self._prefix + key)}"

    async def list(self, prefix: str) -> AsyncIterator[Stored]:
        resume: dict[str, str] = {}
        while True:
            page = await self._call("list_objects_v2", Prefix=self._prefix + prefix, **resume)
            for entry in page.get("Contents", ()):
                key = entry["Key"].removeprefix(self._prefix)
                yield Stored(key, entry["Size"], entry["LastModified"].timestamp())
            if not page.get("IsTruncated"):
                return
            resume = {"ContinuationToken": page["NextContinuationToken"]}

    async def read(self, key: str) -> AsyncIterator[bytes]:
        async with self._connected() as connection:
            answer = await connection.client.get_object(Bucket=self._config.bucket, Key=self._prefix + key)
            async with answer["Body"]:
                async for chunk in answer["Body"].iter_chunks(1 << 20):
                    yield chunk

    async def delete(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), 1000):
            objects = [{"Key": self._prefix + key} for key in keys[start : start + 1000]]
            answer = await self._call("delete_objects", Delete={"Objects": objects, "Quiet": True})
            for error in answer.get("Errors", ()):
                raise UnavailableError(f"Cannot delete {error.get('Key')} from storage: {error.get('Code')}")

    async def _call(self, operation: str, **arguments: object) -> Any:
        async with self._connected() as connection, asyncio.timeout(CALL_SECONDS):
            return await getattr(connection.client, operation)(Bucket=self._config.bucket, **arguments)

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator["_Connection"]:
        """After a fault the credentials are looked up anew: their file may have been rewritten."""
        connection = None
        try:
            connection = await self._connect()
            connection.users += 1
            yield connection
        except _FAULTS as error:
            if connection:
                connection.failed = True
            cause = str(error) or type(error).__name__
            raise UnavailableError(f"Storage (bucket {self._config.bucket}): {cause}") from error
        finally:
            if connection:
                connection.users -= 1
                await self._close_if_replaced(connection)

    async def _connect(self) -> "_Connection":
        async with self._lock:
            old = self._connection
            if old and not (old.failed and time.monotonic() - old.opened_at >= RECONNECT_SECONDS):
                return old
            async with asyncio.timeout(CALL_SECONDS):
                self._connection = new = await _Connection().open(self._config)
            if old:
                await self._close_if_replaced(old)
            return new

    async def _close_if_replaced(self, connection: "_Connection") -> None:
        if connection is not self._connection and not connection.users:
            await connection.stack.aclose()


class _Connection:
    """A client and the credentials that it was made with."""

    def __init__(self) -> None:
        self.stack = AsyncExitStack()
        self.opened_at = time.monotonic()
        self.users = 0
        self.failed = False

    async def open(self, config: StorageConfig) -> "_Connection":
        session = await asyncio.to_thread(_prepare_session)
        self._credentials = await session.get_credentials()
        self.client = await self.stack.enter_async_context(
            session.client("s3", endpoint_url=config.endpoint_url, region_name=config.region, config=_OPTIONS)
        )
        self.client.meta.events.register("before-sign.s3.DeleteObjects", _use_md5)
        self.client.meta.events.register_first("before-endpoint-resolution.s3", _use_regional_host)
        return self

    async def link_seconds(self) -> float:
        """A link dies with the credentials that signed it."""
        credentials = self._credentials
        if credentials is None or not (await credentials.get_frozen_credentials()).token:
            return LINK_SECONDS
        expiry = getattr(credentials, "_expiry_time", None)  # botocore has no public way to ask
        return min(LINK_SECONDS, float(expiry.timestamp()) - time.time()) if expiry else TOKEN_SECONDS


def _prepare_session() -> Any:
    core = get_session()
    session = aioboto3.Session(botocore_session=core)
    core.register_component("data_loader", _api_descriptions())
    return session


@cache
def _api_descriptions() -> Any:
    """Parsed once and in a thread. Otherwise each new client would parse megabytes on the event loop."""
    loader = create_loader()
    loader.load_data_with_path("endpoints")
    for part in ("service-2", "endpoint-rule-set-1"):
        loader.load_service_model("s3", part, api_version=None)
    return loader


def _use_regional_host(context: dict[str, object], **_: object) -> None:
    """botocore would sign links for AWS's global host, which newer regions reject.

    Its own setting against that, `addressing_style`, would also change the addresses of a clone.
    """
    context["use_global_endpoint"] = False


def _use_md5(request: Any, **_: object) -> None:
    """A batch delete must carry a checksum, and MD5 is the one that every server knows."""
    for name in [name for name in request.headers if "checksum" in name.lower()]:
        del request.headers[name]
    del request.headers["Content-MD5"]
    digest = hashlib.md5(request.body, usedforsecurity=False).digest()
    request.headers["Content-MD5"] = base64.b64encode(digest).decode()
