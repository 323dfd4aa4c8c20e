"""The Kubernetes target: wires submits, watches, logs and transfers together, and holds no decisions."""

import asyncio
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TypeVar

from runferry.errors import describe_error
from runferry.event_loop import KeyedTasks
from runferry.model.config.sections import KubernetesConfig
from runferry.model.data.plan import JobSpec
from runferry.model.data.step_files import StepFiles
from runferry.targets.caches import CacheFolder
from runferry.targets.interactive import Terminal, WaitingShell
from runferry.targets.interface import (
    Accepted,
    Deferred,
    Diagnosis,
    Failed,
    FileSink,
    Handle,
    Launch,
    Leftover,
    Login,
    LogRead,
    Memo,
    Observation,
    Omission,
    Refused,
    Site,
    SourceCheckout,
    Traces,
    Untraceable,
    WorkspaceLink,
)
from runferry.targets.kubernetes.attempt_tasks import AttemptTasks
from runferry.targets.kubernetes.cache_pod import open_caches
from runferry.targets.kubernetes.cluster.api import KubernetesApi, ignoring
from runferry.targets.kubernetes.cluster.context import Cluster
from runferry.targets.kubernetes.cluster.diagnose import diagnose
from runferry.targets.kubernetes.cluster.lease import hold_lease
from runferry.targets.kubernetes.cluster.submit import ObjectSubmitter
from runferry.targets.kubernetes.cluster.watches import Watches
from runferry.targets.kubernetes.files.fetched import FetchedFiles
from runferry.targets.kubernetes.files.pod_exec import execute
from runferry.targets.kubernetes.files.workspaces import PackedWorkspace
from runferry.targets.kubernetes.folders import attempt_folders, target_folder
from runferry.targets.kubernetes.follower import AttemptFollower
from runferry.targets.kubernetes.objects import INSTANCE, MARK, Object, dig, labels_of, title_of
from runferry.targets.kubernetes.rendering.render import render, workload_of
from runferry.targets.kubernetes.rendering.run_job import MAIN, kept_globs, node_of
from runferry.targets.kubernetes.status.describe import index_warnings
from runferry.targets.kubernetes.status.progress import AttemptMemo
from runferry.targets.kubernetes.workloads import EVENT, POD, RESOURCES

READ_BYTES = 4 << 20
READ_SHARES = 8  # one job gets at most this part of a read while others wait for their turn
FOLDER = "Folder"

Item = TypeVar("Item")
Marked = TypeVar("Marked", Launch, Handle)
Result = TypeVar("Result")


class KubernetesTarget:
    """One namespace of a cluster, as a `Target`."""

    def __init__(self, config: KubernetesConfig, site: Site) -> None:
        self._config, self._site = config, site
        self._folder = target_folder(site.state_dir, site.name)
        self._api = KubernetesApi(config)
        self._tasks = KeyedTasks[object]()  # watches and streams, which calls start and `serve` ends
        self._watches = Watches(self._api, site.instance, self._tasks, self._changed)
        self._submitter = ObjectSubmitter(self._api, site.clock)
        self._followed: dict[str, AttemptFollower] = {}
        self._cluster = Cluster(config, site, self._api, self._tasks, self._watches, self._folder)
        self._turns = itertools.count()
        self._lease_first_seen: dict[str, float] = {}
        self._submit_failures: dict[str, Failed] = {}  # until `find` has told them
        self._calls = defaultdict(AttemptTasks, observe=AttemptTasks(site.wake))  # by method

    async def serve(self) -> None:
        try:
            await self._tasks.own()
        finally:
            for tasks in list(self._calls.values()):
                await tasks.stop()
            while self._followed:
                self._followed.popitem()[1].logs.close()
            await self._api.close()

    async def hold_lease(self, holder: str, seconds: float) -> None:
        await hold_lease(self._api, self._site, self._lease_first_seen, holder, seconds)

    async def run_as_job_user(self, script: str) -> str:
        raise NotImplementedError("Pods have no user on a host")

    async def diagnose(self) -> Sequence[Diagnosis]:
        return await diagnose(self._api, self._config)

    async def stage(self, request_id: str, archive: Path) -> None:
        """Each pod is fed from the daemon's own copy."""

    async def stage_source(self, request_id: str, source: SourceCheckout) -> None:
        await source.make_archives()

    async def trim(self, request_id: str, passed: Sequence[Handle]) -> None:
        """A pod's workspace goes with the pod, unless another job continued it."""
        for handle in (each for each in passed if each.spec.gives_workspace):
            await asyncio.to_thread(PackedWorkspace(self._folder, handle.mark).remove)

    async def count_nodes(self) -> int:
        """Those that have had its recent pods, since the account may not list nodes."""
        pods = (pod for seen in self._watches.known.values() for pod in seen.pods.values())
        return max(1, len({node for pod in pods if (node := dig(pod, "spec.nodeName"))}))

    async def unknown_nodes(self, names: Sequence[str]) -> Sequence[str]:
        unknown = set(names)
        for name in names:
            with ignoring(404):
                await self._api.call("GET", f"/api/v1/nodes/{name}")
                unknown.discard(name)
        return sorted(unknown)

    async def read_traces(self, handle: Handle) -> Traces:
        return await asyncio.to_thread(PackedWorkspace(self._folder, handle.mark).traces)

    async def is_workspace_whole(self, mark: str) -> bool:
        return await asyncio.to_thread(PackedWorkspace(self._folder, mark).archive.exists)

    async def identify_image(self, image: str, logins: Sequence[Login] | None) -> str | None:
        return None

    async def find_shared(self, request_id: str) -> bool | None:
        return None

    def open_caches(self) -> AbstractAsyncContextManager[CacheFolder | None]:
        return open_caches(self._api, self._config, self._site.instance)

    async def submit(self, launches: Sequence[Launch]) -> Mapping[str, Accepted | Refused | Deferred]:
        if problem := await self._watches.problem(POD):
            return {launch.mark: Deferred(str(problem)) for launch in launches}
        answers = await self._each("submit", _by_mark(launches), self._submit)
        self._submit_failures |= {
            mark: answer for mark, answer in answers.items() if isinstance(answer, Failed)
        }
        return {mark: answer for mark, answer in answers.items() if not isinstance(answer, Failed)}

    async def find(
        self, handles: Sequence[Handle]
    ) -> Mapping[str, Accepted | Refused | Deferred | Untraceable | Failed]:
        """A submit that is still under way, or whose error has not been told, gives the answer."""

        async def find(handle: Handle) -> Accepted | Deferred | Untraceable | Failed | None:
            if failure := self._submit_failures.pop(handle.mark, None):
                return failure
            launch = Launch(handle.request_id, handle.spec, handle.mark)
            wanted = await asyncio.to_thread(workload_of, self._config, launch)
            result = await self._submitter.find(handle, wanted)
            if result and not isinstance(result, Accepted):
                await self._forget(handle.mark)
            return result

        answers = await self._each("submit", _by_mark(handles), find)
        return {mark: answer for mark, answer in answers.items() if answer}

    async def go_ahead(self, handles: Sequence[Handle]) -> Mapping[str, Accepted | Deferred | Failed]:
        if problem := await self._watches.problem(POD):
            raise problem

        async def go_ahead(handle: Handle) -> Accepted | Deferred | None:
            follower = self._follower_of(handle)
            return await follower.go_ahead(handle) if follower else None

        answers = await self._each("go_ahead", _by_mark(handles), go_ahead)
        return {mark: answer for mark, answer in answers.items() if answer}

    async def observe(self, handles: Sequence[Handle]) -> Mapping[str, Observation | Failed]:
        if problem := await self._watches.problem(POD):
            raise problem
        await self._watches.problem(EVENT)
        warnings, queue = index_warnings(self._watches.events()), self._watches.queue_entries()

        async def observe(handle: Handle) -> Observation | None:
            follower = self._follower_of(handle)
            return await follower.observe(handle, warnings, queue) if follower else None

        answers = await self._each("observe", _by_mark(handles), observe)
        return {mark: answer for mark, answer in answers.items() if answer}

    async def read_logs(self, handles: Sequence[Handle]) -> Mapping[str, LogRead | Failed]:
        """The streams have done the slow part, so this only empties their buffers."""
        reads: dict[str, LogRead | Failed] = {}
        is_current = bool(handles) and not await self._watches.problem(POD)
        room, first = READ_BYTES, next(self._turns) % max(len(handles), 1)
        for index, handle in enumerate([*handles[first:], *handles[:first]]):  # each is first in turn
            try:
                if not (follower := self._follower_of(handle)):
                    continue
                read = await follower.logs.read(handle, room // min(len(handles) - index, READ_SHARES))
            except Exception as error:
                reads[handle.mark] = Failed(describe_error(error, f"logs:{handle.mark}"))
                continue
            room -= sum(len(piece.data) for piece in read.pieces)
            may_have_missed_pods = bool(handle.attempt.outcome) and not is_current
            reads[handle.mark] = dataclasses.replace(read, more=read.more or may_have_missed_pods)
        return reads

    async def cancel(self, handles: Sequence[Handle]) -> Mapping[str, Failed]:
        async def cancel(handle: Handle) -> None:
            if handle.attempt.memo and not self._watches.known[handle.mark].deleted:
                await self._api.delete(AttemptMemo.model_validate(handle.attempt.memo).workload.stub)

        return await self._failures("cancel", _by_mark(handles), cancel)

    async def open_shell(self, handle: Handle, shell: WaitingShell, terminal: Terminal) -> None:
        command = shell.command("take_over", terminal)
        for pod in [pod for pod in self._watches.known[handle.mark].active_pods if node_of(pod) == 0][:1]:
            await execute(self._api, pod, MAIN, command, terminal.events, terminal.show, has_terminal=True)

    async def collect(
        self, handle: Handle, globs: Sequence[str], sink: FileSink
    ) -> Sequence[Omission | WorkspaceLink]:
        if handle.spec.manifest or not kept_globs(handle.spec).patterns:
            return []
        fetched, nodes = self._fetched(handle.mark), handle.spec.nodes or 1
        links = await asyncio.to_thread(fetched.links, nodes) if handle.spec.gives_artifacts else []
        return [*await fetched.collect(nodes, globs, sink), *links]

    async def keep_artifacts(self, handle: Handle, archive: Path) -> Mapping[str, int]:
        """A pod's workspace goes with the pod."""
        return {}

    async def read_step_files(self, handle: Handle) -> StepFiles:
        return await asyncio.to_thread(self._fetched(handle.mark).step_files, handle.spec.nodes or 1)

    async def release(self, handles: Sequence[Handle]) -> Mapping[str, Failed]:
        async def release(handle: Handle) -> None:
            for method in ("observe", "cancel"):
                await self._calls[method].stop(handle.mark)
            if handle.attempt.memo:
                notes = AttemptMemo.model_validate(handle.attempt.memo)
                for item in (notes.workload, *notes.companions):
                    await self._api.delete(item.stub)
                if (seen := self._watches.known[handle.mark]).deleted:  # someone may have orphaned them
                    await self._submitter.delete_all(seen.present_pods)
            await self._forget(handle.mark)
            self._watches.release(handle.mark)

        return await self._failures("release", _by_mark(handles), release)

    async def leftovers(self) -> Sequence[Leftover]:
        found = await self._own_objects()
        for mark in self._watches.known.keys() - self._followed.keys() - {each.mark for each in found}:
            self._watches.forget_if_gone(mark)
        folders = await asyncio.to_thread(attempt_folders, self._folder, self._site.instance)
        return [*found, *(Leftover("workspace", f"{FOLDER}/{path.name}", path.name) for path in folders)]

    async def remove(self, leftovers: Sequence[Leftover]) -> Mapping[str, Failed]:
        objects = await self._own_objects()
        groups: dict[str, list[Leftover]] = defaultdict(list)  # an attempt's objects are deleted in order
        for leftover in leftovers:
            groups[leftover.mark or leftover.name].append(leftover)

        async def remove(group: list[Leftover]) -> None:
            await self._submitter.delete_all([objects[each] for each in group if each in objects])
            for leftover in group:
                if leftover.mark and leftover.kind == "workspace":
                    await self._forget(leftover.mark)
                    await asyncio.to_thread(PackedWorkspace(self._folder, leftover.mark).remove)

        failures = await self._failures("remove", groups, remove)
        return {leftover.name: failure for key, failure in failures.items() for leftover in groups[key]}

    async def _each(
        self, method: str, items: Mapping[str, Item], work: Callable[[Item], Awaitable[Result]]
    ) -> dict[str, Result | Failed]:
        """Raises only if the work failed for all, and the watch on pods shows that the cluster is the cause."""
        results = await self._calls[method].run(items, work)
        all_failed = results and all(isinstance(result, Failed) for result in results.values())
        if all_failed and (problem := await self._watches.problem(POD)):
            raise problem
        return results

    async def _failures(
        self, method: str, items: Mapping[str, Item], work: Callable[[Item], Awaitable[None]]
    ) -> dict[str, Failed]:
        """For the methods where no result means success, so that unfinished work must count as failed."""
        unanswered = dict.fromkeys(items, Failed("Kubernetes has not answered yet"))
        results = unanswered | await self._each(method, items, work)
        return {key: failure for key, failure in results.items() if failure}

    async def _submit(self, launch: Launch) -> Accepted | Refused | Deferred:
        try:
            bundle = await asyncio.to_thread(render, self._config, launch)
        except Exception as error:  # the config has changed since admission, or the job has met a bug
            return Refused(describe_error(error, f"submit:{launch.mark}"))
        self._follow(launch.mark, launch.spec, {})
        if launch.source or launch.downloads:
            await asyncio.to_thread(self._fetched(launch.mark).link_archives, launch.source, launch.downloads)
        result = await self._submitter.create(bundle)
        if not isinstance(result, Accepted):
            await self._forget(launch.mark)
        return result

    def _follower_of(self, handle: Handle) -> AttemptFollower | None:
        """None if the attempt ended during the call. It may be released, and nothing would drop a new follower."""
        if handle.attempt.stage in ("ended", "released"):
            return None
        return self._follow(handle.mark, handle.spec, handle.attempt.log_cursor)

    def _follow(self, mark: str, spec: JobSpec, cursor: Memo) -> AttemptFollower:
        if mark not in self._followed:
            self._followed[mark] = AttemptFollower(self._cluster, mark, spec, cursor)
            self._followed[mark].start_due_work()
        return self._followed[mark]

    def _fetched(self, mark: str) -> FetchedFiles:
        return self._followed[mark].fetched if mark in self._followed else FetchedFiles(self._folder / mark)

    def _changed(self, mark: str | None) -> None:
        if mark in self._followed:
            self._followed[mark].start_due_work()
        if mark in self._followed or (mark is None and self._followed):
            self._site.wake()

    async def _forget(self, mark: str) -> None:
        fetched, followed = self._fetched(mark), self._followed.pop(mark, None)
        await self._tasks.stop(lambda key: isinstance(key, tuple) and key[0] == mark)
        if followed:
            followed.logs.close()
        await asyncio.to_thread(fetched.remove)

    async def _own_objects(self) -> dict[Leftover, Object]:
        """All on the cluster that have this instance's label."""
        objects = []
        for resource in RESOURCES.values():
            with ignoring(*((403,) if resource.is_custom else ())):
                objects += await self._submitter.marked(f"{INSTANCE}={self._site.instance}", [resource])
        return {Leftover("job", title_of(item), labels_of(item).get(MARK)): item for item in objects}


def _by_mark(items: Sequence[Marked]) -> dict[str, Marked]:
    return {item.mark: item for item in items}
