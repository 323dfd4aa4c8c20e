"""One watch for each kind in use, however many jobs there are. All states come from here."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Callable, Iterable

from runferry.backoff import Backoff
from runferry.errors import UnavailableError
from runferry.event_loop import KeyedTasks
from runferry.targets.kubernetes.cluster.api import KubernetesApi, KubernetesError
from runferry.targets.kubernetes.objects import INSTANCE, MARK, Object, dig, each, labels_of, uid_of
from runferry.targets.kubernetes.status.known import KnownObjects
from runferry.targets.kubernetes.status.stalls import is_creation_failure
from runferry.targets.kubernetes.workloads import EVENT, KUEUE_WORKLOADS, WORKLOADS, Resource

WATCH_SECONDS = 45  # the server ends each watch by then, so a longer silence is a dead connection
SILENCE_SECONDS = 60.0
MAX_EVENTS = 5000
NOT_OFFERED_SECONDS = 300


class Watches:
    """Keeps what is known of this instance's objects current, with one watch for each kind."""

    def __init__(
        self,
        api: KubernetesApi,
        instance: str,
        tasks: KeyedTasks[object],
        changed: Callable[[str | None], None],
    ) -> None:
        """`changed` gets the mark, or None if the change is not one attempt's."""
        self.known: dict[str, KnownObjects] = defaultdict(KnownObjects)
        self._api, self._instance, self._tasks, self._changed = api, instance, tasks, changed
        self._others: dict[Resource, dict[str, Object]] = defaultdict(dict)
        self._tried: dict[Resource, asyncio.Event] = defaultdict(asyncio.Event)
        self._errors: dict[Resource, UnavailableError | None] = {}

    def start(self, resource: Resource) -> None:
        self._tasks.start(resource, lambda: self._keep_watching(resource))

    async def problem(self, resource: Resource) -> UnavailableError | None:
        """Why what is known of this kind is not current, if it is not."""
        self.start(resource)
        await self._tried[resource].wait()
        return self._errors[resource]

    def note(self, item: Object, gone: bool = False) -> None:
        item["metadata"].pop("managedFields", None)
        if mark := labels_of(item).get(MARK):
            self.known[mark].note(item, gone)
            self._changed(mark)
            if self.known[mark].released:
                self.forget_if_gone(mark)

    async def refresh(self, resource: Resource, mark: str) -> None:
        """Ask directly, where a watch that lags would mislead."""
        items, version = await self._api.list(resource, labelSelector=f"{MARK}={mark}")
        self._take_list(resource, items, version, [mark])

    def release(self, mark: str) -> None:
        """Forget an attempt's objects, which are large, as soon as the cluster has deleted them."""
        self.known[mark].released = True
        self.forget_if_gone(mark)

    def forget_if_gone(self, mark: str) -> None:
        seen = self.known[mark]
        if (seen.deleted or not seen.workload) and not seen.present_pods:
            del self.known[mark]

    def events(self) -> Iterable[Object]:
        return self._others[EVENT].values()

    def queue_entries(self) -> dict[str, Object]:
        """Kueue's Workloads, by the uid of the object that each stands for."""
        entries = (entry for resource in KUEUE_WORKLOADS for entry in self._others[resource].values())
        return {owner: entry for entry in entries for owner in each(entry, "metadata.ownerReferences.*.uid")}

    async def _keep_watching(self, resource: Resource) -> None:
        query = {"fieldSelector": "type=Warning"} if resource == EVENT else {}
        if resource in WORKLOADS:
            query = {"labelSelector": f"{INSTANCE}={self._instance}"}
        backoff = Backoff(longest=5)
        while True:
            try:
                items, version = await self._api.list(resource, **query)
                self._take_list(resource, items, version, self.known)
                self._set_error(resource, None)
                while version := await self._watch(resource, query, version):
                    backoff.worked()
            except UnavailableError as error:
                self._set_error(resource, error)
                is_refused = isinstance(error, KubernetesError) and error.status in (403, 404)
                if is_refused and resource in KUEUE_WORKLOADS:
                    await asyncio.sleep(NOT_OFFERED_SECONDS)
            await asyncio.sleep(backoff.failed())

    async def _watch(self, resource: Resource, query: dict[str, str], version: str) -> str:
        """Return the version to go on from, or "" if the server no longer has it."""
        options = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(WATCH_SECONDS)}
        query = query | options | {"resourceVersion": version}
        async with self._api.stream(self._api.path(resource), query, SILENCE_SECONDS) as content:
            rest = b""
            async for chunk in content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for event in map(json.loads, lines):
                    if event["type"] == "ERROR":
                        return ""
                    version = event["object"]["metadata"]["resourceVersion"]
                    if event["type"] != "BOOKMARK":
                        self._take(resource, event["object"], event["type"] == "DELETED")
        await asyncio.sleep(0.1)  # a proxy that ends every watch at once must not make this spin
        return version

    def _take_list(self, resource: Resource, items: list[Object], version: str, marks: Iterable[str]) -> None:
        self._others[resource].clear()
        for item in items:
            self._take(resource, item, gone=False)
        present = set(map(uid_of, items))
        for mark in list(marks) if resource in WORKLOADS else ():
            self.known[mark].note_absent(resource.kind, present, int(version))

    def _take(self, resource: Resource, item: Object, gone: bool) -> None:
        if resource in WORKLOADS:
            self.note(item, gone)
            return
        known = self._others[resource]
        known.pop(uid_of(item), None)
        if not gone:
            item["metadata"].pop("managedFields", None)
            item["spec"] = {"active": dig(item, "spec.active")}  # all that is read of Kueue's large Workloads
            known[uid_of(item)] = item
        if len(known) > MAX_EVENTS:
            del known[next(iter(known))]
        if resource != EVENT or item.get("reason") == "FailedMount" or is_creation_failure(item):
            self._changed(None)

    def _set_error(self, resource: Resource, error: UnavailableError | None) -> None:
        self._errors[resource] = error
        self._tried[resource].set()
        if not error:
            self._changed(None)
