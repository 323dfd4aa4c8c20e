"""An interactive shell in place of a job's commands, for `runferry try --shell`. See interactive.sh."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from itertools import takewhile
from shlex import quote
from typing import NamedTuple, Protocol, runtime_checkable

from runferry.model.data.plan import JobSpec
from runferry.targets.interface import Handle
from runferry.targets.shell import SCRIPTS, exports

_SOURCE = SCRIPTS["interactive.sh"]
_WAITS = re.compile(r"runferry: the shell waits in job (\S+) on (\S+) at (.+)")


class WindowSize(NamedTuple):
    """The size of the user's terminal, in characters."""

    rows: int
    columns: int


@dataclass(frozen=True)
class Terminal:
    """The user's end of a shell."""

    name: str  # for TERM
    size: WindowSize  # at the start
    events: AsyncIterator[bytes | WindowSize]  # keys, and the size whenever it may have changed
    show: Callable[[bytes], Awaitable[None]]


class WaitingShell(NamedTuple):
    """Where a job's task waits for a terminal, as its log says."""

    job_id: str
    node: str
    path: str

    def command(self, function: str, terminal: Terminal) -> list[str]:
        return ["sh", "-c", _SOURCE, "sh", function, self.path, terminal.name, *map(str, terminal.size)]


@runtime_checkable
class HasShells(Protocol):
    """A target that can connect a terminal to a running job."""

    async def open_shell(self, handle: Handle, shell: WaitingShell, terminal: Terminal) -> None:
        """Returns when the shell has ended."""


def waiting_shell(line: str) -> WaitingShell | None:
    found = _WAITS.search(line)
    return WaitingShell(*found.groups()) if found else None


def with_shell(spec: JobSpec) -> JobSpec:
    """The same job, whose first task waits for a terminal. Nothing judges its files, and it runs only once."""
    start = exports({"rf_source": _SOURCE}) + 'exec "${BASH:-sh}" -c "$rf_source" sh hold\n'
    if script := spec.script:
        first, *others = script.text.split("\n")
        directives = takewhile(lambda line: not line.strip() or line.lstrip().startswith("#"), others)
        command = quote(f"{first.removeprefix('#!').strip()} {quote(script.path)}")
        text = "\n".join(
            ["#!/bin/bash", *directives, f'export RUNFERRY_COMMANDS={command}" ${{*@Q}}"', start]
        )
    else:
        assert spec.run
        text = exports({"RUNFERRY_COMMANDS": spec.run.text}) + start
    assert spec.body
    unused = dict.fromkeys(("tests", "metrics", "reuse", "retry_on", "silence_minutes"))
    return spec.model_copy(
        update={"body": spec.body.model_copy(update={"text": text}), "retries": 0} | unused
    )


async def as_lines(events: AsyncIterator[bytes | WindowSize]) -> AsyncIterator[bytes]:
    """The input of `relay`."""
    async for event in events:
        if isinstance(event, bytes):
            yield b"keys %s\n" % b"".join(rb"\0%03o" % byte for byte in event)
        else:
            yield b"size %d %d\n" % event
