"""One request's place in storage: its keys, its links, and how each kind of file gets there."""

import asyncio
import html
import math
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

from runferry.model.common.base import Clock
from runferry.model.data.state import Job, Request
from runferry.model.protocol.feed import Artifact, ArtifactListing, Block, FeedJob, Index
from runferry.results.check_sections import ARTIFACTS_LABEL, LOG_LABEL
from runferry.store.spool import Spool
from runferry.store.storage import BINARY, Storage

REQUESTS = "requests/"
JSON = "application/json"
TEXT = "text/plain; charset=utf-8"
BLOCK_BYTES = (4 << 20, 512 << 10, 64 << 10)
MAX_BLOCKS_PER_ROUND = 4
SMALL_BYTES = 512 << 10
SMALL_FILES_AT_ONCE = 8  # to hide the network's delay
RENEW_SECONDS = 86400


def day_folder(when: float) -> str:
    """Folders sort by age, so retention need not list what is young."""
    return f"{REQUESTS}{datetime.fromtimestamp(when, UTC).date().isoformat()}/"


def request_folder(request: Request) -> str:
    return f"{day_folder(request.intent.admitted_at)}{request.origin.repository.id}-{request.id}/"


def artifacts_folder(request: Request, job: Job) -> str:
    """A job that was carried over leaves its artifacts where an earlier request stored them."""
    inherited = job.reused_from and job.reused_from.artifacts_folder
    return inherited or f"{request_folder(request)}{job.spec.slug}/artifacts/"


def block_spans(size: int) -> list[tuple[int, int]]:
    """How a growing log is cut, given that an object cannot be appended to.

    Whole big blocks come first, then ever finer remainders. So new lines cost a small upload, the index
    stays short, and the block at any offset only grows: a reader with an older index finds its bytes there.
    """
    edges = sorted({*range(0, size, BLOCK_BYTES[0]), *(size - size % unit for unit in BLOCK_BYTES), size})
    return list(pairwise(edges))


class RequestStorage:
    """Writes one request's objects to storage, and signs the links to them."""

    def __init__(self, storage: Storage, spool: Spool, clock: Clock, request: Request) -> None:
        self.renew_at = -math.inf
        self.writes = 0
        self._spool, self._clock = spool, clock
        self._storage = storage
        self._request = request
        self._folder = request_folder(request)
        self._links: dict[str, str] = {}
        self._blocks: dict[str, dict[int, int]] = {}  # job id -> start -> end
        self._stored: set[str] = set()  # so that a retry does not begin again

    def forget_links(self) -> None:
        self._links.clear()
        self.renew_at = math.inf

    async def index_link(self) -> str:
        return await self._link(f"{self._folder}index.json")

    async def open_links(self, job: Job) -> dict[str, str]:
        links = {LOG_LABEL: await self._link(self._key(job, "log.txt"))}
        if job.spec.artifacts:
            links[ARTIFACTS_LABEL] = await self._link(self._key(job, "artifacts.html"))
        return links

    async def put_index(self, index: Index) -> None:
        await self._put(f"{self._folder}index.json", index.model_dump_json().encode(), JSON)

    async def put_growing_log(self, job: Job, size: int) -> FeedJob:
        """Upload a few more blocks of a running job's log, and return the index's entry for all that are stored."""
        stored = self._blocks.setdefault(job.id, {})
        blocks, allowance = [], MAX_BLOCKS_PER_ROUND
        for start, end in block_spans(size):
            key = self._key(job, f"blocks/{start}")
            if stored.get(start) != end:
                if not allowance:
                    break
                data = await asyncio.to_thread(_read_span, self._spool.log_path(job), start, end)
                await self._put(key, data, BINARY)
                stored[start], allowance = end, allowance - 1
            blocks.append(Block(start=start, end=end, url=await self._link(key)))
        return FeedJob(blocks=tuple(blocks))

    async def remove_blocks(self, job: Job) -> None:
        """Delete the blocks of a log that is now stored whole.

        They are listed, since an earlier daemon may have written some.
        """
        if job.log.size:
            await self._storage.delete(
                [each.key async for each in self._storage.list(self._key(job, "blocks/"))]
            )

    async def put_files(self, job: Job) -> None:
        """Upload the whole log and the artifacts of a job that is done."""
        if job.log.size:
            await self._put_file(self._key(job, "log.txt"), self._spool.log_path(job), TEXT)
        elif job.attempts or job.reused_from:
            await self._put(self._key(job, "log.txt"), b"", TEXT)
        if job.reused_from and job.reused_from.artifacts_folder:
            return
        sizes = job.findings.artifacts
        small = iter([name for name, size in sizes.items() if size <= SMALL_BYTES])
        big = (name for name, size in sizes.items() if size > SMALL_BYTES)
        lanes = [self._put_artifacts(job, names) for names in (big, *[small] * SMALL_FILES_AT_ONCE)]
        for error in filter(None, await asyncio.gather(*lanes, return_exceptions=True)):
            raise error

    async def _put_artifacts(self, job: Job, names: Iterator[str]) -> None:
        for name in names:
            path = self._spool.job_folder(job) / "artifacts" / name
            await self._put_file(artifacts_folder(self._request, job) + name, path, BINARY)

    async def describe(self, job: Job) -> FeedJob:
        """The index's entry for a job whose files are in storage. Writes the lists of its artifacts."""
        log = Block(start=0, end=job.log.size, url=await self._link(self._key(job, "log.txt")))
        if not job.findings.artifacts:
            return FeedJob(blocks=(log,), complete=True)
        files = []
        for name, size in job.findings.artifacts.items():
            link = await self._storage.link(artifacts_folder(self._request, job) + name)
            files.append(Artifact(path=name, size=size, url=link.url))
        key = self._key(job, "artifacts.json")
        await self._put(key, ArtifactListing(files=tuple(files)).model_dump_json().encode(), JSON)
        await self._put(self._key(job, "artifacts.html"), _page(job, files), "text/html; charset=utf-8")
        return FeedJob(blocks=(log,), artifacts=await self._link(key), complete=True)

    def _key(self, job: Job, name: str) -> str:
        return f"{self._folder}{job.spec.slug}/{name}"

    async def _link(self, key: str) -> str:
        if key not in self._links:
            link = await self._storage.link(key)
            self._links[key] = link.url
            lasts = min(RENEW_SECONDS, max(link.seconds / 3, 5))
            self.renew_at = min(self.renew_at, self._clock() + lasts)
        return self._links[key]

    async def _put(self, key: str, data: bytes, content_type: str) -> None:
        self.writes += 1
        await self._storage.put(key, data, content_type)

    async def _put_file(self, key: str, path: Path, content_type: str) -> None:
        if key not in self._stored:
            await self._storage.put_file(key, path, content_type)
            self._stored.add(key)


def _read_span(path: Path, start: int, end: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(end - start)


def _page(job: Job, files: list[Artifact]) -> bytes:
    items = "".join(
        f'<li><a href="{html.escape(file.url)}">{html.escape(file.path)}</a> ({file.size:,} bytes)</li>\n'
        for file in files
    )
    title = html.escape(f"Artifacts of {job.spec.name}")
    return f"<!doctype html>\n<title>{title}</title>\n<h1>{title}</h1>\n<ul>\n{items}</ul>\n".encode()
