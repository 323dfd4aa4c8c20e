"""A Slurm target: a batch target that also presents the steps of shared allocations as ordinary attempts."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from shlex import quote

from runferry.errors import UnavailableError
from runferry.model.config.sections import SlurmConfig
from runferry.model.data.state import Attempt, Within
from runferry.model.rules.bad_nodes import NODE_NAME
from runferry.targets.batch.endings import UNCLEAR_SINCE
from runferry.targets.batch.target import Answer, BatchTarget
from runferry.targets.hosts import open_host
from runferry.targets.interface import Failed, Handle, Launch, Observation, Site
from runferry.targets.slurm.commands import SlurmCommands
from runferry.targets.slurm.nodes import checks_health, read_partitions
from runferry.targets.slurm.scheduler import Slurm
from runferry.targets.slurm.step_states import observe_step
from runferry.targets.workspace.attempt_commands import AttemptCommands
from runferry.targets.workspace.layout import REVOKED
from runferry.targets.workspace.markers import Markers

KNOWN_NODES_SECONDS = 600


class SlurmTarget(BatchTarget):
    """Slurm is asked only about a step's allocation. The step itself is known by its claim and its markers."""

    def __init__(self, config: SlurmConfig, site: Site) -> None:
        open_scheduler, is_checked = partial(Slurm, config, site), partial(checks_health, config)
        super().__init__(open_host(config), config.workspace, site, open_scheduler, is_checked)
        self._commands = SlurmCommands(self.folder.host, config)
        self._default_partitions = str(config.defaults.get("partition", "")).split(",")
        self._partitions: dict[str, list[str]] = {}
        self._partitions_read_at = -math.inf

    async def _nodes(self, partitions: Sequence[str] = ()) -> set[str]:
        """Those of these partitions, or else of all. While sinfo fails, its last answer stands."""
        if abs(self.site.clock() - self._partitions_read_at) > KNOWN_NODES_SECONDS:
            with suppress(UnavailableError):
                self._partitions = read_partitions(await self._commands.sinfo())
                self._partitions_read_at = self.site.clock()
        names = self._partitions.keys() & partitions or self._partitions.keys()
        return {node for name in names for node in self._partitions[name]}

    async def count_nodes(self) -> int:
        return max(1, len(await self._nodes(self._default_partitions)))

    async def submit(self, launches: Sequence[Launch]) -> Mapping[str, Answer]:
        """sbatch refuses to exclude a node that it does not know, so such names are dropped."""
        if any(launch.avoid for launch in launches) and (known := await self._nodes()):
            launches = [_avoiding_only(known, launch) for launch in launches]
        return await super().submit(launches)

    async def observe(self, handles: Sequence[Handle]) -> Mapping[str, Observation | Failed]:
        steps, jobs = _split(handles)
        left: Mapping[str, Markers | Failed]
        try:
            left = await self.folder.markers([handle.mark for handle, _ in steps]) if steps else {}
        except UnavailableError as error:
            left = {handle.mark: Failed(str(error)) for handle, _ in steps}
        asked = {within.mark: _stand_in(handle, within) for handle, within in steps}
        said = await super().observe([*(asked | {handle.mark: handle for handle in jobs}).values()])
        seen = {handle.mark: said[handle.mark] for handle in jobs if handle.mark in said}
        for handle, within in steps:
            markers, allocation = left[handle.mark], said.get(within.mark)
            if isinstance(markers, Failed):
                seen[handle.mark] = markers
            elif isinstance(allocation, Failed):
                seen[handle.mark] = allocation
            elif allocation:
                step = observe_step(handle, markers, allocation, self.site.clock())
                since = (allocation.memo or {}).get(UNCLEAR_SINCE)
                seen[handle.mark] = replace(step, memo={UNCLEAR_SINCE: since} if since else {})
        own = [handle for handle, _ in steps]
        return await self._with_health_reports(own, seen | await self._with_nodes(own, seen))

    async def _with_nodes(
        self, steps: Sequence[Handle], seen: Mapping[str, Observation | Failed]
    ) -> dict[str, Observation | Failed]:
        """The steps that ran and failed, with their nodes. Those that passed are spared the call."""
        failed = {
            handle.mark: each
            for handle in steps
            if isinstance(each := seen.get(handle.mark), Observation)
            if each.phase == "ended" and each.started_at and each.outcome and each.outcome.cause
        }
        files = {mark: quote(f"{self.layout.attempt(mark)}/job/nodes") for mark in failed}
        commands = {mark: f"[ ! -f {file} ] || head -c 4096 {file}" for mark, file in files.items()}
        try:
            read = await self._shell.run(self.folder.host, commands)
        except UnavailableError as error:
            return dict.fromkeys(failed, Failed(str(error)))
        return {
            mark: text if isinstance(text, Failed) else replace(failed[mark], nodes=_node_names(text))
            for mark, text in read.items()
        }

    async def cancel(self, handles: Sequence[Handle]) -> Mapping[str, Failed]:
        """A step whose claim could be revoked will never run. The launcher ends any other."""
        steps, jobs = _split(handles)
        failed = dict(await super().cancel(jobs))
        marks = [handle.mark for handle, _ in steps]
        claims = await self.folder.claims(marks, revoke=marks) if marks else {}
        commands = {}
        for handle, within in steps:
            if isinstance(claim := claims.get(handle.mark), Failed):
                failed[handle.mark] = claim
            elif claim == REVOKED:
                commands[handle.mark] = _touch(f"{self.layout.attempt(handle.mark)}/out", "stopped.0.0.143.0")
            else:
                commands[handle.mark] = _touch(self.layout.steps(within.mark), f"cancel.{handle.mark}")
        done = await self._shell.run(self.folder.host, commands)
        return failed | {mark: each for mark, each in done.items() if isinstance(each, Failed)}

    @cached_property
    def _shell(self) -> AttemptCommands:
        return AttemptCommands(self.folder.enter)


def _node_names(text: str) -> list[str]:
    """One name a line. The job could have written the file, so other lines are dropped."""
    return [line for line in text.splitlines() if NODE_NAME.fullmatch(line)]


def _avoiding_only(known: set[str], launch: Launch) -> Launch:
    choices = ([node for node in nodes if node in known] for nodes in launch.avoid)
    return replace(launch, avoid=[nodes for nodes in choices if nodes])


def _split(handles: Sequence[Handle]) -> tuple[list[tuple[Handle, Within]], list[Handle]]:
    """The steps, each with its allocation, and the attempts that are Slurm jobs."""
    steps = [(handle, handle.attempt.within) for handle in handles if handle.attempt.within]
    return steps, [handle for handle in handles if not handle.attempt.within]


def _stand_in(step: Handle, within: Within) -> Handle:
    """A handle of the step's allocation, for when the daemon does not ask about that in the same call."""
    memo = {name: value for name, value in step.attempt.memo.items() if name == UNCLEAR_SINCE}
    attempt = Attempt(**within.model_dump(), submitted_at=step.attempt.submitted_at, memo=memo)
    return Handle(step.request_id, step.spec.model_copy(update={"timeout_minutes": None}), attempt)


def _touch(folder: str, name: str) -> str:
    return f"mkdir -p {quote(folder)} && touch {quote(f'{folder}/{name}')}"
