"""One live attempt: its logs, its file transfers, and the few requests that settling its end takes."""

import asyncio
import dataclasses
from functools import partial

from runferry.model.data.outcome import Outcome
from runferry.model.data.plan import JobSpec
from runferry.targets.interface import TOO_LATE, Accepted, Deferred, Handle, Memo, Observation
from runferry.targets.kubernetes.cluster.context import Cluster
from runferry.targets.kubernetes.files.fetched import FetchedFiles
from runferry.targets.kubernetes.files.transfers import Transfers
from runferry.targets.kubernetes.logs.streams import LogStreams
from runferry.targets.kubernetes.objects import Object, is_deleting
from runferry.targets.kubernetes.rendering.run_job import deciding_globs
from runferry.targets.kubernetes.silence import end_when_silent
from runferry.targets.kubernetes.status import progress
from runferry.targets.kubernetes.status.describe import Warnings, events_of
from runferry.targets.kubernetes.status.progress import AttemptMemo, Facts
from runferry.targets.kubernetes.workloads import KUEUE_WORKLOADS, POD, is_suspended
from runferry.targets.watchdog.files import silence_seconds

GATE_LOOKS = 7  # the kubelet reports a gate that has opened within about a second


class AttemptFollower:
    """Follows one live attempt, from its submit until it is released."""

    def __init__(self, cluster: Cluster, mark: str, spec: JobSpec, cursor: Memo) -> None:
        self._cluster, self._mark = cluster, mark
        self._seen = seen = cluster.watches.known[mark]
        self.fetched = FetchedFiles(cluster.folder / mark)
        self.logs = LogStreams(cluster, mark, spec, seen, cursor)
        self._transfers = Transfers(cluster, self.fetched, mark, spec, seen)
        self._has_helpers = not spec.manifest
        if (limit := silence_seconds(spec)) and spec.nodes and spec.nodes > 1:
            cluster.tasks.start(
                (mark, "silence"), partial(end_when_silent, cluster.api, seen, spec.nodes, limit)
            )

    def start_due_work(self) -> None:
        """Start whatever the latest change to its pods calls for."""
        self.logs.follow()
        if self._has_helpers:
            self._transfers.start_due_work()

    async def go_ahead(self, handle: Handle) -> Accepted | Deferred | None:
        """None while it is not yet known whether the pods got it."""
        await self._catch_up(AttemptMemo.model_validate(handle.attempt.memo))
        self._open_gates()
        for _ in range(GATE_LOOKS):
            if (has_passed := self._transfers.has_passed_gate()) is not None:
                return handle.as_accepted if has_passed else TOO_LATE
            await asyncio.sleep(0.2)
        return None

    def _open_gates(self) -> None:
        if not self._transfers.has_go_ahead:
            self._transfers.has_go_ahead = True
            self.start_due_work()

    async def observe(self, handle: Handle, warnings: Warnings, queue: dict[str, Object]) -> Observation:
        notes = AttemptMemo.model_validate(handle.attempt.memo)
        seen, watches = self._seen, self._cluster.watches
        await self._catch_up(notes)
        if handle.spec.other_targets and not handle.is_candidate:  # it got the go-ahead before a restart
            self._open_gates()

        def look() -> tuple[Observation, bool]:
            events, now = events_of(seen, warnings), self._cluster.site.clock()
            facts = Facts(seen, events, queue.get(notes.workload.uid), now, self._transfers.source_stall)
            observation = progress.observe(self._cluster.config, handle, facts)
            return observation, bool((observation.memo or handle.attempt.memo).get("verdict"))

        observation, has_verdict = look()
        if observation.phase == "ended" or (has_verdict and not notes.verdict):
            await watches.refresh(POD, self._mark)  # pods have a watch of their own, which may lag
            observation, has_verdict = look()
        observation = await self._with_masked_memo(observation)
        if observation.phase == "ended":
            return await self._require_all_reports(handle, observation)
        if handle.is_candidate and self._transfers.is_at_gate():
            observation = dataclasses.replace(observation, phase="running")
        if seen.deleted or has_verdict:  # no controller need end these any more
            for pod in progress.remaining_pods(seen, handle):
                if not is_deleting(pod):
                    await self._cluster.api.delete(pod)
        return observation

    async def _catch_up(self, notes: AttemptMemo) -> None:
        seen, watches = self._seen, self._cluster.watches
        if problem := await watches.problem(notes.workload.resource):
            raise problem
        if not seen.workload and not seen.deleted:  # just made, or deleted while no daemon watched
            await watches.refresh(notes.workload.resource, self._mark)
            seen.deleted |= not seen.workload
        if seen.workload and is_suspended(seen.workload):
            for resource in KUEUE_WORKLOADS:
                watches.start(resource)

    async def _with_masked_memo(self, observation: Observation) -> Observation:
        """The memo is stored as it is, and an outcome in it may quote a container's last words."""
        memo = observation.memo or {}
        for outcome in (memo.get("verdict"), memo.get("given_up")):
            if isinstance(outcome, dict):
                masking = await self._cluster.site.masking(self._mark)
                outcome |= {key: masking.mask_text(str(outcome[key])) for key in ("reason", "details")}
        return observation

    async def _require_all_reports(self, handle: Handle, observation: Observation) -> Observation:
        """One node's test reports must not speak for another's that are missing."""
        succeeded = observation.outcome and observation.outcome.conclusion == "success"
        if not (succeeded and deciding_globs(handle.spec).patterns):
            return observation
        if missing := await asyncio.to_thread(self.fetched.missing, handle.spec.nodes or 1):
            outcome = Outcome(conclusion="failure", cause="lost", reason=missing[0], state=observation.state)
            return dataclasses.replace(observation, outcome=outcome)
        return observation
