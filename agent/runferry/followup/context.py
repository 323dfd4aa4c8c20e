"""What a followup is handed, and what it hands back.

A followup may be started again at any point, after an error or a restart. It raises UnavailableError to be
tried again, and InputError to fail.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from runferry.github.api import Api
from runferry.model.common.base import Clock
from runferry.model.config.sections import Config
from runferry.model.data.origin import Origin
from runferry.model.data.state import Job
from runferry.model.data.submission import Submission
from runferry.store.record import Record
from runferry.store.spool import Spool


@dataclass(frozen=True)
class Ending:
    """How a followup ended, for the summary check."""

    status: Literal["done", "failed", "skipped"]
    summary: str
    url: str | None = None


class Planner(Protocol):
    """Makes the jobs of a bisection's rerun. The daemon hands it in, since it applies the policy."""

    def __call__(
        self, submission: Submission, origin: Origin, overrides: Mapping[str, str], vouched: Collection[str]
    ) -> list[Job]:
        """Expand a run file under the operator's policy. Blocks; raises InputError."""


@dataclass
class Context:
    """The parts of the daemon that followups may use."""

    config: Config
    clock: Clock
    record: Record
    spool: Spool
    api: Api
    plan: Planner
    holds: Mapping[str, str]  # while there are any, the daemon takes no new work
    locks: defaultdict[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))
    _change: asyncio.Event = field(default_factory=asyncio.Event)

    def notice_change(self) -> None:
        self._change.set()
        self._change.clear()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._change.wait()
