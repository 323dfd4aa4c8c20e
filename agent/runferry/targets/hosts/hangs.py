"""Keeps a file that hangs from holding up the work on other files.

One thread or one SFTP server works through many files in order, which is cheap. If that takes long, a process
for each folder tries the same files. A folder in which one hangs is left out until that read has ended,
and the work starts again without it. Work that is only slow goes on.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from shlex import join
from typing import NamedTuple, TypeVar

from runferry.errors import UnavailableError
from runferry.event_loop import in_background, loop_time
from runferry.targets.hosts.interface import COMMAND_SECONDS, Host, Span, Unreadable, is_process_running
from runferry.targets.shell import SCRIPTS

SUSPECT_SECONDS = 2.0  # the pause before the first probe. Each later one is twice as long
PROBE_SECONDS = 2.0

Item = TypeVar("Item")
Result = TypeVar("Result")


class Probe(NamedTuple):
    """A simple command that hangs if the work on an item would, and changes nothing."""

    folder: str
    command: str


def probe_span(span: Span) -> Probe:
    part = (f"if={span.path}", f"skip={span.offset}", f"count={span.length}", "bs=1M")
    flags = "iflag=nofollow,nonblock,skip_bytes,count_bytes"
    return Probe(span.path.rpartition("/")[0], join(["dd", *part, flags]))


def probe_links(path: str) -> Probe:
    return Probe(path.rpartition("/")[0], join(["realpath", "-m", "--", path]))


class HangGuard:
    """Remembers which folders hang. `abandon` is called when the thread or channel that works is stuck."""

    def __init__(self, host: Host, abandon: Callable[[], None] = lambda: None) -> None:
        self._host = host
        self._abandon = abandon
        self._hanging: dict[str, int] = {}  # the id of the probe's process, by folder
        self._finds = 0  # how often a probe has hung

    async def run(
        self,
        work: Callable[[Sequence[Item]], Awaitable[Sequence[Result]]],
        items: Sequence[Item],
        probe: Callable[[Item], Probe],
    ) -> list[Result | Unreadable]:
        """A result for each item. It must be safe to do the work twice."""
        probes = [probe(item) for item in items]
        for folder in self._hanging.keys() & {each.folder for each in probes}:
            if (pid := self._hanging.get(folder)) and not await is_process_running(self._host, pid):
                self._hanging.pop(folder, None)
        while True:
            usable = [index for index, each in enumerate(probes) if each.folder not in self._hanging]
            async with in_background(work([items[index] for index in usable])) as task:
                if await self._finishes(task, [probes[index] for index in usable]):
                    results = dict(zip(usable, task.result(), strict=True))
                    return [results.get(index, _no_answer(each)) for index, each in enumerate(probes)]

    async def _finishes(self, task: asyncio.Future[Sequence[Result]], probes: Sequence[Probe]) -> bool:
        """False once a folder is found to hang, by any call: this one's work may be queued behind it."""
        finds, began_at, pause = self._finds, loop_time(), SUSPECT_SECONDS
        while not (await asyncio.wait([task], timeout=SUSPECT_SECONDS))[0]:
            waited = loop_time() - began_at
            if finds != self._finds:
                return False
            if waited > COMMAND_SECONDS:
                self._abandon()
                raise UnavailableError(f"Files could not be read in {COMMAND_SECONDS:g} s")
            if waited >= pause:
                pause = 2 * waited
                if (hanging := await self._find_hanging(probes)) and not task.done():
                    self._hanging |= hanging
                    self._finds += 1
                    self._abandon()
                    return False
        return True

    async def _find_hanging(self, probes: Sequence[Probe]) -> Mapping[str, int]:
        commands = defaultdict(list)
        for folder, command in probes:
            commands[folder].append(command)
        folders = [*commands]
        lines = [f"probe {PROBE_SECONDS} {key} {join(commands[each])} &" for key, each in enumerate(folders)]
        result = await self._host.run("\n".join([SCRIPTS["hosts/hangs.sh"], *lines, "wait"]))
        found = map(str.split, result.checked("look for files that hang").splitlines())
        return {folders[int(key)]: int(pid) for key, pid in found}


def _no_answer(probe: Probe) -> Unreadable:
    return Unreadable(f"A file in {probe.folder} gives no answer")
