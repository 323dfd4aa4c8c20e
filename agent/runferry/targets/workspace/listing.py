"""Lists many attempts' folders in one go, without letting one that is slow, huge or broken hold up the rest.

All are first listed together, for a short time. The attempt at which that listing stops is from then on
listed alone and in the background, until it is quick again. A listing that hangs is not started again
until it has ended, so a folder that hangs costs two processes, however long that lasts.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from runferry.errors import UnavailableError
from runferry.event_loop import end_tasks, loop_time
from runferry.targets.hosts.interface import Entry, Found, Host, Root
from runferry.targets.interface import Failed

MAX_ENTRIES = 100_000  # one attempt's listing is cut there
QUICK_ENTRIES = 20_000  # these two limit a listing that attempts share
QUICK_SECONDS = 0.5
SLOW_SECONDS = 60  # the limit for a listing of one attempt alone
MAX_STALLS = 3  # shared listings of one call that find nothing in time; the rest waits for the next call


@dataclass(frozen=True)
class Listing:
    """What lies under one attempt's roots. Paths start with its mark."""

    entries: list[Entry]
    began_at: float  # in the event loop's time
    seconds: float
    is_cut: bool = False  # there are more than MAX_ENTRIES
    is_missing: bool = False  # a root's folder does not exist

    @property
    def is_quick(self) -> bool:
        return self.seconds < QUICK_SECONDS and len(self.entries) < QUICK_ENTRIES and not self.is_cut


@dataclass
class _Slow:
    """The state of a listing that is done alone."""

    task: asyncio.Task[Listing | Failed] | None = None
    is_hanging: Callable[[], Awaitable[bool]] | None = None  # set once a listing has run out of time
    latest: Listing | None = None  # unless it was large


class Lister:
    """Lists attempts' folders, and remembers which of them are slow."""

    def __init__(self, host: Host, base: Callable[[], Awaitable[str]]) -> None:
        self._host = host
        self._base = base
        self._slow: dict[tuple[str, tuple[Root, ...]], _Slow] = {}

    async def list_each(self, wanted: Mapping[str, Sequence[Root]]) -> dict[str, Listing | Failed]:
        """By mark. A slow attempt is left out, and a later call gets the listing that this one began."""
        keys = {mark: (mark, tuple(roots)) for mark, roots in wanted.items()}
        usual = {mark: roots for mark, roots in wanted.items() if keys[mark] not in self._slow}
        results, suspects = await self._list_together(usual)
        for mark in suspects:
            self._slow.setdefault(keys[mark], _Slow())
        slow = {mark: self._slow[key] for mark, key in keys.items() if key in self._slow}
        for mark, each in slow.items():
            each.task = each.task or asyncio.create_task(self._list_alone(wanted[mark], each))
        for mark, each in slow.items():
            if each.task and each.task.done():
                results[mark] = result = each.task.result()
                each.task = None
                if isinstance(result, Listing) and result.is_quick:
                    del self._slow[keys[mark]]
                elif isinstance(result, Listing) and len(result.entries) < QUICK_ENTRIES:
                    each.latest = result
            elif each.is_hanging:
                results[mark] = _no_answer()
        return results

    async def list_one(self, mark: str, roots: Sequence[Root]) -> Listing:
        """Wait for a listing that begins now or later. Raises UnavailableError if there is none to be had."""
        asked_at = loop_time()
        while True:
            slow = self._slow.get((mark, tuple(roots)))
            if slow and slow.task:
                await asyncio.wait([slow.task])
            result = (await self.list_each({mark: roots})).get(mark)
            if isinstance(result, Failed):
                raise UnavailableError(result.reason)
            if result and result.began_at >= asked_at:
                return result

    def latest(self, mark: str, roots: Sequence[Root]) -> Listing | None:
        """For an attempt that was left out: its last listing, which another caller may have been given."""
        slow = self._slow.get((mark, tuple(roots)))
        return slow.latest if slow else None

    async def forget(self, marks: Collection[str] | None = None) -> None:
        """End what is under way for these attempts, or for all."""
        dropped = [self._slow.pop(key) for key in list(self._slow) if marks is None or key[0] in marks]
        await end_tasks(*(each.task for each in dropped if each.task))

    async def _list_together(
        self, wanted: Mapping[str, Sequence[Root]]
    ) -> tuple[dict[str, Listing | Failed], list[str]]:
        """The results, and the attempts at which a listing stopped."""
        waiting = [(mark, root) for mark, roots in wanted.items() for root in roots]
        waiting.sort(key=lambda pair: pair[1][1:])  # roots that are alike share a process
        found: dict[str, list[Found]] = {mark: [] for mark in wanted}
        suspects, stalls, began_at = [], 0, loop_time()
        while waiting and stalls < MAX_STALLS:
            roots = [root for _, root in waiting]
            scan = await self._host.scan(await self._base(), roots, QUICK_SECONDS, QUICK_ENTRIES)
            for (mark, _), each in zip(waiting, scan.finished, strict=False):
                found[mark].append(each)
            if waiting := waiting[len(scan.finished) :]:
                suspects.append(waiting[0][0])
                waiting = [pair for pair in waiting if pair[0] != suspects[-1]]
                stalls += not scan.finished
        seconds = (loop_time() - began_at) / (len(wanted) if suspects else 1)  # that wait was not their fault
        whole = {mark: each for mark, each in found.items() if len(each) == len(wanted[mark])}
        return {mark: _result(each, began_at, seconds) for mark, each in whole.items()}, suspects

    async def _list_alone(self, roots: Sequence[Root], slow: _Slow) -> Listing | Failed:
        try:
            if slow.is_hanging and await slow.is_hanging():
                return _no_answer()
            slow.is_hanging, began_at = None, loop_time()
            scan = await self._host.bulk.scan(await self._base(), roots, SLOW_SECONDS, MAX_ENTRIES)
        except UnavailableError as error:
            return Failed(str(error))
        is_cut = len(scan.finished) < len(roots)
        if is_cut and not scan.is_at_limit:
            slow.is_hanging = scan.is_running
            return _no_answer()
        return _result([*scan.finished, scan.unfinished], began_at, loop_time() - began_at, is_cut)


def _result(
    found: Sequence[Found], began_at: float, seconds: float, is_cut: bool = False
) -> Listing | Failed:
    if error := next((each.error for each in found if each.error), None):
        return Failed(f"Could not list {error}")
    entries = [entry for each in found for entry in each.entries]
    return Listing(entries, began_at, seconds, is_cut, any(each.is_missing for each in found))


def _no_answer() -> Failed:
    return Failed(f"A listing of the job's folder gave no answer in {SLOW_SECONDS:g} s")
