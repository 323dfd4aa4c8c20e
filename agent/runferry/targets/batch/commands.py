"""Runs a scheduler's commands on a host, many jobs to a call, with only the environment that they need."""

import os
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from runferry.model.config.sections import BatchConfig
from runferry.targets.hosts.interface import Host, Result
from runferry.targets.hosts.streaming import Sink
from runferry.targets.shell import exports, with_values

COMMAND_SECONDS = 45
SLOW_SECONDS = 5
TIMED_OUT = 124

JOB_PATH = "/usr/local/bin:/usr/bin:/bin"
JOB_VARIABLES = ("HOME", "USER", "LOGNAME", "LD_LIBRARY_PATH")
DEFAULT_VARIABLES = ("LD_LIBRARY_PATH", "KRB5CCNAME", "KRB5_CONFIG")  # for any scheduler's commands


class SubmitReply(NamedTuple):
    """The exit code of one submit command, and all that it printed."""

    code: int
    text: str

    @property
    def was_killed(self) -> bool:
        return self.code == TIMED_OUT or 128 < self.code < 255


def clean_environment(
    config: BatchConfig, program: str, for_jobs: Sequence[str] = (), for_commands: Sequence[str] = ()
) -> str:
    """A prelude for `Commands`: see environment.sh."""
    for_jobs = (*JOB_VARIABLES, *for_jobs)
    for_commands = (*DEFAULT_VARIABLES, *for_commands, *config.command_env)
    # A shell on this host starts without the daemon's variables. Over SSH, those of the login count.
    own = {name: os.environ[name] for name in for_commands if name in os.environ and not config.ssh}
    values = {"program": program, "for_jobs": for_jobs, "for_commands": for_commands, "job_path": JOB_PATH}
    return with_values("batch/environment.sh", **values) + exports(own)


class Commands:
    """A shell on the scheduler's host, in which every script starts with the same prelude."""

    def __init__(self, host: Host, prelude: str = "") -> None:
        self.host = host
        self._prelude = prelude

    async def run(self, script: str, seconds: float = COMMAND_SECONDS) -> Result:
        result = await self.host.run(self._prelude + script, seconds + 15)
        if result.code == TIMED_OUT:
            return result._replace(stderr=b"no answer in time")
        return result

    async def stream(self, script: str, stdin: AsyncIterator[bytes], stdout: Sink) -> Result:
        return await self.host.stream(self._prelude + script, stdin, stdout)

    async def submit(self, commands: Sequence[str]) -> list[SubmitReply]:
        """Run them in order. Once the scheduler is seen to be slow the rest are not tried, and have no reply."""
        limits = {"slow_seconds": SLOW_SECONDS, "most_seconds": COMMAND_SECONDS}
        script = with_values("batch/submit.sh", commands=commands, **limits)
        fields = (await self.run(script, 2 * COMMAND_SECONDS)).checked("submit jobs").split("\0")
        return [SubmitReply(int(code), text) for text, code in zip(fields[:-1:2], fields[1::2], strict=True)]
