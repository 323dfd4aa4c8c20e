"""Slurm, as the batch layer sees it. A job is known by its name, which is its attempt's mark."""

import asyncio
import math
import re
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from runferry.errors import UnavailableError
from runferry.model.config.sections import SlurmConfig
from runferry.model.data.plan import JobSpec
from runferry.targets.batch.commands import SubmitReply
from runferry.targets.batch.scheduler import Listed, Scheduler
from runferry.targets.batch.scripts import BatchSubmission
from runferry.targets.interface import (
    Deferred,
    Diagnosis,
    Failed,
    Handle,
    Launch,
    Memo,
    Observation,
    Refused,
    Site,
)
from runferry.targets.slurm import pyxis
from runferry.targets.slurm.children.follower import ChildFollower
from runferry.targets.slurm.commands import SlurmCommands
from runferry.targets.slurm.diagnose import diagnose
from runferry.targets.slurm.login_node import jobs as login_node
from runferry.targets.slurm.nodes import NodeGroup, in_whole_cores
from runferry.targets.slurm.sbatch.components import array_size, components_of, resumes
from runferry.targets.slurm.sbatch.demand import demand_of
from runferry.targets.slurm.sbatch.options import Options
from runferry.targets.slurm.sbatch.submission import make_submission
from runferry.targets.slurm.sbatch.time_limits import TimeLimits
from runferry.targets.slurm.states.observer import Observer, Seen
from runferry.targets.slurm.states.output import read_job_id
from runferry.targets.slurm.states.verdict import ENDED
from runferry.targets.workspace.folder import Folder

KNOWN_NODES_SECONDS = 600
KNOWN_LIMITS_SECONDS = 600
UNKNOWN_LIMITS_SECONDS = 2
RETRY_SECONDS = 30  # after sinfo has failed, so that the jobs of one submit do not each wait for it

_LATER = re.compile(
    r"Submit\w*Limit|MaxSubmit|temporarily|Unable to contact|connect failure|inactive or drain|standby mode"
    r"|munge|authentication|I/O error|rate limit|submissions disabled|queue (is )?full|nodes are busy",
    re.IGNORECASE,
)
_MAYBE_QUEUED = re.compile(
    r"timed out|Zero Bytes|Connection reset|Communication \w+ failure|Unexpected m|Insane", re.IGNORECASE
)


class Slurm(Scheduler):
    """One Slurm cluster, reached through its commands."""

    name = "Slurm"
    commands: SlurmCommands

    def __init__(self, config: SlurmConfig, site: Site, folder: Folder) -> None:
        self.commands = SlurmCommands(folder.host, config)
        self._config = config
        self._folder = folder
        self._observer = Observer(self.commands, folder, site.clock)
        self._children = ChildFollower(self.commands, folder, site)
        self._login_node = login_node.LoginNode(folder, site.clock)
        self._clock = site.clock
        self._limits, self._limits_read_at = TimeLimits(), 0.0
        self._groups: list[NodeGroup] = []
        self._groups_read_at = -math.inf

    def on_node(self, job_id: str, node: str) -> list[str]:
        if not job_id.isdigit():  # it runs on the login node
            return []
        place = [*self.commands.cluster, f"--jobid={job_id}", f"--nodelist={node}"]
        one_task = ["--nodes=1", "--ntasks=1", "--overlap", "--gres=none", "--mpi=none", "--chdir=/"]
        return ["srun", *place, *one_task, "--unbuffered"]

    async def prepare(self, launch: Launch) -> BatchSubmission:
        if launch.spec.login_node:
            return login_node.make_submission(self._config, self._folder.layout, launch)
        asked = components_of(self._config.defaults, launch.spec, default_minutes=0)
        names_no_time = asked[0]["time"] == "0"
        if names_no_time and self._are_limits_old(asked):
            limits = await self.commands.time_limits()
            self._limits = limits if limits.partitions else self._limits
            self._limits_read_at = self._clock()
        if launch.avoid and (known := await self._nodes()):  # sbatch refuses to exclude any other
            choices = ([node for node in nodes if node in known] for nodes in launch.avoid)
            launch = replace(launch, avoid=[nodes for nodes in choices if nodes])
        if launch.spec.is_allocation:
            launch = replace(launch, spec=in_whole_cores(launch.spec, asked[0], await self._node_groups()))
        return make_submission(self._config, self._folder.layout, launch, self._components(launch.spec))

    async def _node_groups(self) -> list[NodeGroup]:
        """While sinfo fails, its last answer stands."""
        if abs(self._clock() - self._groups_read_at) > KNOWN_NODES_SECONDS:
            self._groups_read_at = self._clock() - KNOWN_NODES_SECONDS + RETRY_SECONDS
            with suppress(UnavailableError):
                self._groups, self._groups_read_at = await self.commands.sinfo(), self._clock()
        return self._groups

    async def _nodes(self, partitions: Sequence[str] = ()) -> set[str]:
        """Those of these partitions, or else of all."""
        groups = await self._node_groups()
        chosen = [each for each in groups if each.partition in partitions] or groups
        return {name for each in chosen for name in each.names}

    async def count_nodes(self) -> int:
        return max(1, len(await self._nodes(str(self._config.defaults.get("partition", "")).split(","))))

    async def list_nodes(self) -> set[str]:
        return {name for group in await self.commands.sinfo() for name in group.names}

    def starts_in_image(self, spec: JobSpec) -> bool:
        return pyxis.starts_script(self._config, spec, components_of(self._config.defaults, spec)[0])

    def _are_limits_old(self, components: Sequence[Options]) -> bool:
        """They are read again soon if a partition was not among them, as when the controller did not answer."""
        named = {name for options in components for name in self._limits.partitions_of(options)}
        are_known = named and named <= self._limits.partitions.keys()
        age = abs(self._clock() - self._limits_read_at)
        return age > (KNOWN_LIMITS_SECONDS if are_known else UNKNOWN_LIMITS_SECONDS)

    def _components(self, spec: JobSpec) -> list[Options]:
        minutes = self._limits.default_minutes(components_of(self._config.defaults, spec))
        return components_of(self._config.defaults, spec, minutes)

    def read_reply(self, reply: SubmitReply) -> str | Refused | Deferred | None:
        if started := login_node.STARTED.search(reply.text):
            return started[1]
        if reply.code == 0 and (job_id := read_job_id(reply.text)):
            return job_id
        lines = [re.sub(r"^sbatch: (error: )?", "", line).strip() for line in reply.text.splitlines()]
        message = "; ".join(dict.fromkeys(filter(None, lines)))[-1000:]
        if _LATER.search(message):
            return Deferred(f"Slurm does not take the job for now: {message}")
        if reply.code == 0 or reply.was_killed or _MAYBE_QUEUED.search(message):
            return None
        return Refused(f"sbatch refused the job: {message or f'exit code {reply.code}'}")

    def memo(self, job: Launch | Handle) -> Memo:
        if job.spec.login_node:
            return {}
        components = self._components(job.spec)
        tasks = array_size(components[0], job.spec.where)
        return {
            "parts": tasks or len(components),
            "array": bool(tasks),
            "resumes": resumes(job.spec, components[0]),
            "minutes": demand_of(job.spec, components).minutes,
        }

    async def list_jobs(self) -> Sequence[Listed]:
        return [*await self._login_node.list_jobs(), *await self._list_queue()]

    async def _list_queue(self, parents: Collection[str] | None = None) -> list[Listed]:
        queue = await self.commands.squeue()
        jobs = [Listed(row.job, row.mark, row.state not in ENDED, row.root) for row in queue.rows]
        return await self._children.list_jobs(queue, parents) + jobs

    async def with_children(
        self, scripts: Sequence[tuple[Handle, Observation]]
    ) -> Mapping[str, Observation | Failed]:
        was_asked = any(not handle.attempt.script_end for handle, _ in scripts)  # by `observe`, just now
        queue = self.commands.newest_queue if was_asked else await self.commands.squeue()
        return await self._children.follow(scripts, queue)

    async def observe(self, handles: Sequence[Handle]) -> Mapping[str, Seen]:
        seen = await self._login_node.observe([each for each in handles if each.spec.login_node])
        return {**seen, **await self._observer.observe([each for each in handles if each.mark not in seen])}

    async def cancel(self, marks: Collection[str]) -> Mapping[str, Failed]:
        _, failed = await asyncio.gather(self._login_node.cancel(marks), self._cancel_in_queue(marks))
        return failed

    async def _cancel_in_queue(self, marks: Collection[str]) -> Mapping[str, Failed]:
        """The ids come from the queue as it is now. `scancel --name` would load the queue once for each job."""
        live = {
            job.job_id: job.mark for job in await self._list_queue(marks) if job.is_live and job.mark in marks
        }
        complaints = await self.commands.scancel(sorted(live)) if live else {}
        return {
            live[job]: Failed(f"scancel failed: {words}") for job, words in complaints.items() if job in live
        }

    def diagnose(self, has_workspace: bool) -> AsyncIterator[Diagnosis]:
        return diagnose(self._config, self.commands, self._folder, has_workspace)
