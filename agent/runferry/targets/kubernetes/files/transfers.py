"""Carries the source into a `run` job's pods, and its files out of them before they end."""

import asyncio
import time
from collections import Counter
from functools import partial
from pathlib import Path

from runferry.backoff import Backoff, retry
from runferry.errors import UnavailableError, describe_error
from runferry.event_loop import one_chunk, read_chunks
from runferry.model.common.globs import top_folders
from runferry.model.data.plan import JobSpec
from runferry.model.data.source_paths import SourcePaths
from runferry.model.data.step_files import READ_BYTES, StepFiles, parse_step_files
from runferry.targets.hosts.streaming import Sink
from runferry.targets.kubernetes.cluster.context import Cluster, spare_bytes
from runferry.targets.kubernetes.files.fetched import FetchedFiles, Receipt, choose_files, links_in, receive
from runferry.targets.kubernetes.files.indexes import dated_indexes
from runferry.targets.kubernetes.files.pod_exec import ExecFailedError, run_in
from runferry.targets.kubernetes.files.workspaces import PackedWorkspace
from runferry.targets.kubernetes.objects import (
    Object,
    is_deleting,
    name_of,
    state_of,
    uid_of,
)
from runferry.targets.kubernetes.rendering.run_job import (
    FILES,
    GATE,
    MAIN,
    SOURCE,
    deciding_globs,
    kept_globs,
    node_of,
)
from runferry.targets.kubernetes.status.known import KnownObjects
from runferry.targets.kubernetes.status.stalls import Stall

MAX_LISTED_BYTES = 64 << 20
STOP_SECONDS = 15  # a little more than pod.sh gives the tasks of a pod that is being deleted
LONGEST_PAUSE_SECONDS = 4  # a pod that is being deleted waits only a minute
MAX_FETCHES = 5  # how often a fetch may break off, from a pod that does answer


class Transfers:
    """The copies into and out of one attempt's pods. Each runs in a task of its own."""

    def __init__(
        self, cluster: Cluster, fetched: FetchedFiles, mark: str, spec: JobSpec, seen: KnownObjects
    ) -> None:
        self.source_stall: Stall | None = None
        self.has_go_ahead = False  # once it has, so does every pod that takes the place of another
        self._cluster, self._api, self._fetched = cluster, cluster.api, fetched
        self._mark, self._spec, self._seen = mark, spec, seen
        self._room = partial(spare_bytes, cluster.site)
        self._begun: set[tuple[str, str]] = set()
        self._fetches: Counter[str] = Counter()

    def start_due_work(self) -> None:
        """No node gets the source until all have their image and address, so that they start together."""
        ready = [pod for pod in self._seen.present_pods if not is_deleting(pod) and _has_started(pod, SOURCE)]
        for pod in self._seen.active_pods:
            if self.has_go_ahead and _is_running(pod, GATE):
                self._begin(pod, GATE)
            if _is_running(pod, SOURCE) and len(ready) >= (self._spec.nodes or 1):
                self._begin(pod, SOURCE)
            main_is_over = state_of(pod, MAIN, "terminated") or is_deleting(pod)
            if _is_running(pod, FILES) and main_is_over:
                self._begin(pod, FILES)

    def is_at_gate(self) -> bool:
        """Whether every node's pod is waiting for the go-ahead."""
        return sum(_is_running(pod, GATE) for pod in self._seen.active_pods) >= (self._spec.nodes or 1)

    def has_passed_gate(self) -> bool | None:
        """False if every pod gave up waiting, and None while some still wait. Pods that are gone may have run."""
        ends = [state_of(pod, GATE, "terminated.exitCode") for pod in self._seen.pods.values()]
        if 0 not in ends and any(_is_running(pod, GATE) for pod in self._seen.active_pods):
            return None
        return not ends or any(code != 1 for code in ends)

    def _begin(self, pod: Object, container: str) -> None:
        key = (uid_of(pod), container)
        if key not in self._begun:
            self._begun.add(key)
            self._cluster.tasks.start((self._mark, key), partial(self._transfer_until_done, pod, container))

    async def _transfer_until_done(self, pod: Object, container: str) -> None:
        work = {GATE: self._open_gate, SOURCE: self._feed, FILES: self._fetch_and_release}[container]

        async def transfer() -> None:
            if uid_of(pod) not in self._seen.gone and _is_running(self._seen.pods[uid_of(pod)], container):
                await work(pod)

        def note(error: Exception, _: Backoff) -> None:  # whatever it is, it concerns this job alone
            problem = describe_error(error, f"transfer:{self._mark}")
            if container == SOURCE:
                grace = self._cluster.config.start_grace_seconds if isinstance(error, UnavailableError) else 0
                reason = f"The source could not be put into pod {name_of(pod)}: {problem}"
                self.source_stall = Stall("source", grace, "job", "Failed", reason, pod)

        await retry(transfer, note, Backoff(LONGEST_PAUSE_SECONDS), Exception)
        self.source_stall = None

    async def _open_gate(self, pod: Object) -> None:
        await run_in(self._api, pod, GATE, "go_ahead")

    async def _feed(self, pod: Object) -> None:
        await asyncio.to_thread(self._fetched.begin, node_of(pod))  # a preempted pod's files no longer count
        shared = ["shared"] if self._cluster.config.helper_image else []
        if self._spec.workspace_at:
            packed = PackedWorkspace(self._cluster.folder, self._spec.workspace_at)
            await self._send(pod, "take_workspace", packed.archive, *shared)
            return
        source, archives = await asyncio.to_thread(self._fetched.archives, self._spec)
        if source:
            await self._check_out(pod, source)
        for archive in archives[:-1]:
            await self._send(pod, "unpack", archive)
        if archives:
            await self._send(pod, "take_source", archives[-1], *shared)
        else:
            await run_in(self._api, pod, SOURCE, "take_source", "0", *shared)

    async def _check_out(self, pod: Object, source: SourcePaths) -> None:
        """The pod's git writes the files, so that none is sent twice. A pod that has none prints its time."""
        if printed := await self._send(pod, "take_repository", source.archive):
            await self._send(pod, "unpack", source.files)
            indexes = await asyncio.to_thread(dated_indexes, source.indexes, int(printed))
            now = time.strftime("%Y%m%d%H%M.%S", time.gmtime(int(printed)))
            await run_in(
                self._api, pod, SOURCE, "take_indexes", str(len(indexes)), now, stdin=one_chunk(indexes)
            )

    async def _send(self, pod: Object, function: str, archive: Path, *options: str) -> bytes:
        size = (await asyncio.to_thread(archive.stat)).st_size
        return await run_in(self._api, pod, SOURCE, function, str(size), *options, stdin=read_chunks(archive))

    async def _fetch_and_release(self, pod: Object) -> None:
        is_over = state_of(pod, MAIN, "terminated")
        await self._fetch_step_files(pod, 0 if is_over else STOP_SECONDS)
        is_fetched = await asyncio.to_thread(self._fetched.has, node_of(pod), uid_of(pod))
        if kept_globs(self._spec).patterns and not is_fetched:
            try:
                await self._fetch(pod)
            except Exception as error:
                self._fetched.problems[node_of(pod)] = describe_error(error, f"collect:{self._mark}")
                self._fetches[uid_of(pod)] += 1
                if isinstance(error, UnavailableError) and self._fetches[uid_of(pod)] < MAX_FETCHES:
                    raise
        if self._spec.gives_workspace and node_of(pod) == 0:
            await self._fetch_workspace(pod)
        await run_in(self._api, pod, FILES, "release")
        if not self._spec.logs:  # with `logs`, the helper still has their last lines to print
            self._seen.emptied.add(uid_of(pod))
            self._cluster.site.wake()

    async def _fetch_workspace(self, pod: Object) -> None:
        packed, site = PackedWorkspace(self._cluster.folder, self._mark), self._cluster.site

        async def pack(write: Sink) -> None:
            await run_in(self._api, pod, FILES, "pack_workspace", stdout=write)

        try:
            receive_once = partial(packed.receive, await site.masking(self._mark), self._room, pack)
            await retry(receive_once, backoff=Backoff(LONGEST_PAUSE_SECONDS, max_failures=MAX_FETCHES))
        except Exception as error:
            await asyncio.to_thread(packed.note_problem, describe_error(error, f"collect:{self._mark}"))

    async def _fetch_step_files(self, pod: Object, patience_seconds: int) -> None:
        """The call that waits for the tasks to end brings them along."""
        call = ("await_end", str(patience_seconds), str(READ_BYTES))
        printed = await run_in(self._api, pod, FILES, *call, most_bytes=2 * READ_BYTES + 1)
        output, _, summary = printed.partition(b"\0")
        files = StepFiles()
        if output or summary:
            masking = await self._cluster.site.masking(self._mark)
            files = await asyncio.to_thread(parse_step_files, output, summary, masking.mask_text)
        await asyncio.to_thread(self._fetched.store_step_files, node_of(pod), files)

    async def _fetch(self, pod: Object) -> None:
        archive = await asyncio.to_thread(self._fetched.begin, node_of(pod))
        receipt = Receipt(uid_of(pod))
        # Reports are listed apart, so that no number of artifacts can crowd them out.
        first = top_folders(deciding_globs(self._spec))
        others = [root for root in top_folders(kept_globs(self._spec)) if root not in first]
        listed = [(roots, await self._list(pod, roots)) for roots in (first, others) if roots]
        listings = [listing for _, listing in listed]
        whole = [roots for roots, listing in listed if not listing.endswith(b"\ncut\n")]
        if len(whole) < len(listings):
            receipt.whole_roots = [root for roots in whole for root in roots]
        paths, receipt.passed_over = await asyncio.to_thread(
            lambda: choose_files(listings, self._spec, self._room())
        )
        receipt.links = await asyncio.to_thread(links_in, listings, only_written=True)
        names = "".join(f"./{path}\0" for path in paths).encode(errors="surrogateescape")

        async def pack(write: Sink) -> None:
            await run_in(
                self._api, pod, FILES, "pack_files", str(len(names)), stdin=one_chunk(names), stdout=write
            )

        masking = await self._cluster.site.masking(self._mark)
        if paths:
            await receive(archive, receipt, masking, self._room, pack)
        receipt.files = {path: receipt.files[path] for path in paths if path in receipt.files}
        for path in set(paths) - receipt.files.keys():
            receipt.passed_over.setdefault(path, "it cannot be read")
        await asyncio.to_thread(self._fetched.finish, node_of(pod), receipt, masking)

    async def _list(self, pod: Object, roots: list[str]) -> bytes:
        listing = await run_in(self._api, pod, FILES, "list_written", *roots, most_bytes=MAX_LISTED_BYTES + 1)
        if len(listing) > MAX_LISTED_BYTES:
            raise ExecFailedError("there are too many to list; start each glob with a folder's name")
        return listing


def _is_running(pod: Object, container: str) -> bool:
    return state_of(pod, container, "running") is not None


def _has_started(pod: Object, container: str) -> bool:
    return _is_running(pod, container) or state_of(pod, container, "terminated") is not None
