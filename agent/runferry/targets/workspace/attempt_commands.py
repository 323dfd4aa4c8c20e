"""Runs a shell command for each of many attempts in one call, and gives each its own result.

A command that takes too long is left to finish by itself, and counts as failed. It is not started again
until it has ended, and then gets twice the time.
"""

from collections.abc import Mapping
from typing import NamedTuple

from runferry.targets.hosts.interface import COMMAND_SECONDS, Host, is_process_running
from runferry.targets.interface import Failed
from runferry.targets.shell import with_values

MAX_SECONDS = 64


class _Overdue(NamedTuple):
    """A command that was left running, and the time that it had been given."""

    pid: int
    seconds: int


class AttemptCommands:
    """Runs commands, and remembers those that were left running."""

    def __init__(self, prelude: str) -> None:
        self._prelude = prelude
        self._overdue: dict[str, _Overdue] = {}  # by command

    async def run(self, host: Host, commands: Mapping[str, str], seconds: int = 1) -> dict[str, str | Failed]:
        """Each command's output, under its key. It must be safe to run a command twice."""
        results: dict[str, str | Failed] = {}
        waiting = []
        for key, command in commands.items():
            overdue = self._overdue.get(command)
            if overdue and await is_process_running(host, overdue.pid):
                results[key] = _no_answer(overdue.seconds)
            else:
                self._overdue.pop(command, None)
                waiting.append((key, min(2 * overdue.seconds, MAX_SECONDS) if overdue else seconds))
        while waiting:
            pid, replies = await self._run_in_order(host, [(commands[key], limit) for key, limit in waiting])
            results |= {key: reply for (key, _), reply in zip(waiting, replies, strict=False)}
            if waiting := waiting[len(replies) :]:
                key, limit = waiting.pop(0)
                self._overdue[commands[key]] = _Overdue(pid, limit)
                results[key] = _no_answer(limit)
        return results

    async def _run_in_order(self, host: Host, batch: list[tuple[str, int]]) -> tuple[int, list[str | Failed]]:
        """The id of the process that runs them, and the replies up to the first that took too long."""
        commands, limits = [command for command, _ in batch], [seconds for _, seconds in batch]
        script = with_values("workspace/attempt_commands.sh", commands=commands, limits=[*map(str, limits)])
        result = await host.run(self._prelude + script, COMMAND_SECONDS + sum(limits))
        pid, *fields, _ = result.checked("use the workspace").split("\0")
        return int(pid), [
            text if code == "0" else Failed(" ".join(text.split())[-1000:] or f"exit code {code}")
            for text, code in zip(fields[::2], fields[1::2], strict=True)
        ]


def _no_answer(seconds: int) -> Failed:
    return Failed(f"A command on its folder has not finished after {seconds} s")
