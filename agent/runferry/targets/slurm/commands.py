"""Runs Slurm's commands on a host, many jobs to a call."""

import asyncio
import re
from collections.abc import Collection
from shlex import join
from typing import NamedTuple

from runferry.errors import UnavailableError
from runferry.event_loop import loop_time
from runferry.model.config.sections import SlurmConfig
from runferry.targets.batch.commands import COMMAND_SECONDS, Commands, clean_environment
from runferry.targets.hosts.interface import Host
from runferry.targets.shell import with_values
from runferry.targets.slurm.nodes import SINFO_FORMAT, NodeGroup, read_groups
from runferry.targets.slurm.sbatch.options import cluster_in
from runferry.targets.slurm.sbatch.time_limits import (
    ASSOCIATION_FORMAT,
    QOS_FORMAT,
    TimeLimits,
    read_time_limits,
)
from runferry.targets.slurm.states.output import (
    HISTORY_FORMAT,
    SACCT_FORMAT,
    SEPARATOR,
    SQUEUE_FORMAT,
    Row,
    read_history,
    read_sacct,
    read_squeue,
)

ACCOUNTING_SECONDS = 10  # sacct waits for ever on a stopped slurmdbd
LIMITS_SECONDS = 5  # submits wait for these queries
FOR_COMMANDS = ("SLURM_JWT",)

FOR_JOBS = ("SLURM_CONF", "SLURM_CONF_SERVER")
_QUERY = "export SLURM_TIME_FORMAT=%s\n"
_HAS_ENDED = re.compile("already complet|Invalid job id")
_NO_CONTROLLER = re.compile("timed out|Unable to contact|Communication|Zero Bytes")


class Queue(NamedTuple):
    """One answer of squeue."""

    rows: list[Row]
    now: int  # by the cluster's clock
    asked_at: float = 0  # in the event loop's time


class NoAccountingError(Exception):
    """The cluster keeps no record of ended jobs."""


class SlurmCommands(Commands):
    """The queries and the cancel, for the one cluster that a target addresses."""

    def __init__(self, host: Host, config: SlurmConfig) -> None:
        prelude = clean_environment(config, "sbatch", FOR_JOBS, FOR_COMMANDS)
        super().__init__(host, prelude + with_values("slurm/commands.sh", sbatch_seconds=COMMAND_SECONDS))
        cluster = cluster_in(config.defaults)
        self.cluster = [f"--clusters={cluster}"] if cluster else []
        self.newest_queue = Queue([], 0)  # the answer to the squeue that began last

    async def squeue(self) -> Queue:
        """All of this user's jobs, in hidden partitions too: one call, whatever their number."""
        options = [*self.cluster, "--all", "--states=all", "--array", f"--Format={SQUEUE_FORMAT}"]
        command = f'squeue --user="$UID" {join(options)}'
        asked_at = loop_time()
        result = await self.run(f"{_QUERY}date +%s; within {COMMAND_SECONDS} {command}")
        now, _, text = result.checked("run squeue").partition("\n")
        queue = Queue(await asyncio.to_thread(read_squeue, text), int(now), asked_at)
        self.newest_queue = max(queue, self.newest_queue, key=lambda each: each.asked_at)
        return queue

    async def sacct(self, ids: Collection[str]) -> list[Row]:
        """Given no id, sacct would list every job."""
        if not ids:
            return []
        text = await self._run_sacct(
            join(["--duplicates", f"--format={SACCT_FORMAT}", f"--jobs={','.join(ids)}"])
        )
        return await asyncio.to_thread(read_sacct, text)

    async def history(self, ids: Collection[str], since: float | None) -> list[Row]:
        """These jobs, and with `since` all of this user's that have waited or run since then."""
        choices = [f"--jobs={','.join(ids)}"] if ids else []
        choices += [f'--user="$UID" --starttime="$(date -d @{since:.0f} +%FT%T)"'] if since else []
        fields = join([f"--delimiter={SEPARATOR}", f"--format={HISTORY_FORMAT}"])
        texts = [await self._run_sacct(f"{fields} {choice}") for choice in choices]
        return await asyncio.to_thread(read_history, "".join(texts)) if texts else []

    async def _run_sacct(self, options: str) -> str:
        command = join(["sacct", "--allocations", "--parsable2", *self.cluster])
        result = await self.run(f"{_QUERY}within {ACCOUNTING_SECONDS} {command} {options}")
        if re.search(r"accounting storage is disabled|sacct: command not found", result.complaint):
            raise NoAccountingError
        return result.checked("run sacct")

    async def scancel(self, ids: Collection[str]) -> dict[str, str]:
        """Return Slurm's complaint about each job that it would not cancel."""
        command = ["scancel", "--quiet", *self.cluster, *ids]
        result = await self.run(f"within {COMMAND_SECONDS} {join(command)}")
        complaints = dict(re.findall(r"job id (\d+)\S*: (.*)", result.stderr.decode(errors="replace")))
        is_about_jobs = complaints or _HAS_ENDED.search(result.complaint)
        if result.code and (not is_about_jobs or _NO_CONTROLLER.search(result.complaint)):
            raise UnavailableError(f"Could not run scancel: {result.complaint}")
        return {job: words for job, words in complaints.items() if not _HAS_ENDED.search(words)}

    async def time_limits(self) -> TimeLimits:
        """Whatever of them Slurm tells promptly. A cluster may have no accounting, or hide it."""
        partitions = join(["scontrol", *self.cluster, "--all", "--oneliner", "show", "partition"])
        show = f"within {LIMITS_SECONDS} sacctmgr --noheader --parsable2 show"
        associations = join(["assoc", *(option.removeprefix("--") for option in self.cluster)])
        result = await self.run(
            f"within {LIMITS_SECONDS} {partitions} && {show} qos format={QOS_FORMAT} &&\n"
            f'{show} {associations} user="$USER" format={ASSOCIATION_FORMAT}'
        )
        return read_time_limits(result.text)

    async def stores_comments(self) -> bool:
        """Whether accounting keeps jobs' comments. Releases before 21.08 have a setting of another name."""
        command = join(["scontrol", *self.cluster, "show", "config"])
        result = await self.run(f"within {LIMITS_SECONDS} {command}")
        return bool(re.search(r"AccountingStore(Flags *=.*job_comment|JobComment *= Yes)", result.text))

    async def sinfo(self) -> list[NodeGroup]:
        command = join(["sinfo", *self.cluster, "--all", "--exact", "--noheader", f"--format={SINFO_FORMAT}"])
        return read_groups((await self.run(f"within {LIMITS_SECONDS} {command}")).checked("run sinfo"))

    async def user_name(self, uid: str) -> str:
        result = await self.host.run(join(["id", "-nu", uid]))
        return f"{result.text.strip()} (uid {uid})" if result.code == 0 else f"uid {uid}"
