"""Creating an attempt's objects exactly once.

The workload is created last, so its existence is the one fact that says whether an attempt was submitted.
Whatever was made before it is taken back when it is refused, here or, after a crash, by `find`.
"""

from collections.abc import Iterable
from dataclasses import replace

from runferry.errors import UnavailableError
from runferry.model.common.base import Clock
from runferry.targets.interface import Accepted, Deferred, Handle, Refused, Untraceable
from runferry.targets.kubernetes.cluster.api import (
    CALL_SECONDS,
    METADATA_ONLY,
    KubernetesApi,
    KubernetesError,
    ignoring,
)
from runferry.targets.kubernetes.objects import (
    MARK,
    WORKLOAD,
    Object,
    dig,
    each,
    labels_of,
    name_of,
    state_of,
    title_of,
    uid_of,
)
from runferry.targets.kubernetes.rendering.render import ObjectBundle
from runferry.targets.kubernetes.rendering.run_job import FILES, GATE, MAIN, SMALL, ZERO, resources_like
from runferry.targets.kubernetes.status.describe import is_passing, last_seen
from runferry.targets.kubernetes.status.progress import AttemptMemo, ObjectReference
from runferry.targets.kubernetes.workloads import COMPANIONS, EVENT, POD, Resource, resource_of

EVENTS_LAST_SECONDS = 50 * 60  # clusters keep them for an hour
CLOCK_SKEW_SECONDS = 60


class ObjectSubmitter:
    """Creates, finds and deletes the objects of attempts."""

    def __init__(self, api: KubernetesApi, clock: Clock) -> None:
        self._api, self._clock = api, clock
        self._missed_since: dict[str, float] = {}

    async def create(self, bundle: ObjectBundle) -> Accepted | Refused | Deferred:
        """Create the attempt's objects in order. Raises UnavailableError if it is not known whether that worked."""
        made: list[Object] = []
        await self._meet_limit_ranges(bundle.workload)
        for item in bundle.objects:
            try:
                made.append(await self._api.create(item))
            except KubernetesError as error:
                if error.status >= 500 and "failed calling webhook" not in str(error):
                    raise
                await self.delete_all(made)
                return await self._explain(item, error)
        return await self._accept(made[-1], made[:-1])

    async def find(self, handle: Handle, wanted: Object) -> Accepted | Deferred | Untraceable | None:
        """Settle a submit that got no answer. Returns None while a create that was on its way could still arrive."""
        objects = await self.marked(f"{MARK}={handle.mark}", {resource_of(wanted), POD, *COMPANIONS})
        companions = [item for item in objects if resource_of(item) in COMPANIONS]
        if workload := next((item for item in objects if WORKLOAD in labels_of(item)), None):
            self._missed_since.pop(handle.mark, None)
            accepted = await self._accept(workload, companions)
            return replace(accepted, has_go_ahead=handle.is_candidate and await self._has_passed_gate(handle))
        now = self._clock()
        if now - self._missed_since.setdefault(handle.mark, now) < CALL_SECONDS:
            return None
        has_run = len(companions) < len(objects) or await self._left_events(handle, wanted)
        await self.delete_all(objects)
        del self._missed_since[handle.mark]
        if has_run:
            return Untraceable(f"{title_of(wanted)} was deleted before runferry saw it")
        if now - handle.attempt.submitted_at > EVENTS_LAST_SECONDS:
            return Untraceable(
                f"{title_of(wanted)} is not there, and it is too late to tell whether it ever was"
            )
        return Deferred("Its submit was interrupted")

    async def _has_passed_gate(self, handle: Handle) -> bool:
        pods, _ = await self._api.list(POD, labelSelector=f"{MARK}={handle.mark}")
        return any(state_of(pod, GATE, "terminated.exitCode") == 0 for pod in pods)

    async def marked(self, selector: str, resources: Iterable[Resource]) -> list[Object]:
        return [item for kind in resources for item in await self._list(kind, labelSelector=selector)]

    async def delete_all(self, objects: list[Object]) -> None:
        """Delete the objects. The workload goes first, or it would replace its pods."""
        for item in sorted(objects, key=lambda item: WORKLOAD not in labels_of(item)):
            await self._api.delete(item)

    async def _meet_limit_ranges(self, workload: Object) -> None:
        """Give the files helper more than zero CPU and memory where the namespace sets a minimum or a ratio.

        The Role cannot read LimitRanges, so the pod is tried as a dry run.
        """
        pod = dig(workload, "spec.template.spec")
        containers = {entry.get("name"): entry for entry in each(pod, "containers.*")}
        helper, main = containers.get(FILES), containers.get(MAIN)
        asked = dig(helper, "resources")
        if not (helper and main and asked) or asked != resources_like(main, ZERO):
            return
        trial = {"metadata": {"name": name_of(workload)}, "spec": pod}
        for larger in (resources_like(main, SMALL), resources_like(main)):
            try:
                await self._api.call("POST", self._api.path(POD), trial, dryRun="All")
            except UnavailableError as error:
                if " per Container is " in str(error):
                    helper["resources"] = larger
                    continue
            return

    async def _accept(self, workload: Object, companions: list[Object]) -> Accepted:
        owner = {
            "apiVersion": workload["apiVersion"],
            "kind": workload["kind"],
            "name": name_of(workload),
            "uid": uid_of(workload),
        }
        for item in companions:
            patch = {"metadata": {"uid": uid_of(item), "ownerReferences": [owner]}}
            with ignoring(403, 404, 409, 422):  # `release` and the sweep do not depend on it
                await self._api.call("PATCH", self._api.path(resource_of(item), name_of(item)), patch)
        notes = AttemptMemo(
            workload=ObjectReference.to(workload), companions=tuple(map(ObjectReference.to, companions))
        )
        return Accepted(title_of(workload), memo=notes.model_dump(mode="json"))

    async def _explain(self, item: Object, error: KubernetesError) -> Refused | Deferred:
        title = title_of(item)
        if error.reason == "AlreadyExists":
            holders = await self._holders(item)
            if holders and MARK not in labels_of(holders[0]):
                return Refused(
                    f"{title} exists already and is not runferry's. Remove it, or use another name."
                )
            return Deferred(f"Another runferry job holds the name {title}")
        if error.status in (401, 408, 409, 429) or error.status >= 500 or is_passing(str(error)):
            return Deferred(f"{title}: {error}")
        return Refused(f"{title}: {error}")

    async def _holders(self, item: Object) -> list[Object]:
        return await self._list(resource_of(item), fieldSelector=f"metadata.name={name_of(item)}")

    async def _list(self, resource: Resource, **query: str) -> list[Object]:
        """Only metadata, so that no Secret's content is fetched. A kind that is not installed has no objects."""
        with ignoring(404):
            return (await self._api.list(resource, accept=METADATA_ONLY, **query))[0]
        return []

    async def _left_events(self, handle: Handle, wanted: Object) -> bool:
        """Whether something of this name was active since the submit, other than what holds the name now."""
        selector = f"involvedObject.kind={wanted['kind']},involvedObject.name={name_of(wanted)}"
        events, _ = await self._api.list(EVENT, fieldSelector=selector)
        holders = set(map(uid_of, await self._holders(wanted)))
        since = handle.attempt.submitted_at - CLOCK_SKEW_SECONDS
        return any(
            last_seen(event) >= since and event["involvedObject"].get("uid") not in holders
            for event in events
        )
