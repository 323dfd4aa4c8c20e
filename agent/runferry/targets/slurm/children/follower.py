"""Follows attempts' children in the answer of the poll's one squeue, and ends them when they must not go on."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from runferry.errors import UnavailableError
from runferry.event_loop import paced
from runferry.model.data.children import Child
from runferry.model.data.outcome import Outcome
from runferry.targets.batch.children import must_end_children, with_children
from runferry.targets.batch.scheduler import Listed
from runferry.targets.interface import Failed, Handle, Observation, Site
from runferry.targets.shell import SCRIPTS, Piece
from runferry.targets.slurm.children.rows import ChildRow, as_child, by_parent
from runferry.targets.slurm.commands import NoAccountingError, Queue, SlurmCommands
from runferry.targets.slurm.states.output import Row
from runferry.targets.slurm.states.verdict import ENDED
from runferry.targets.workspace.folder import Folder

PIECE = Piece(["slurm/children/job.sh"], files={"sbatch.sh": SCRIPTS["slurm/children/sbatch.sh"]})

UNKNOWN = "UNKNOWN"  # the state of a child that has left squeue unseen
LATE_SECONDS = 5  # if a script's end is seen later, children may have come and gone
_LOST = Outcome(conclusion="failure", cause="lost", reason="Slurm has no record of how it ended")


@dataclass
class Family:
    """One attempt and its children, during one poll."""

    handle: Handle
    script: Observation
    now: int
    is_in_queue: bool  # squeue still has the attempt itself, and so every child that ended after it
    children: dict[str, Child] = field(default_factory=dict)  # by id

    def rows_among(self, listed: Mapping[str, Sequence[ChildRow]]) -> list[Row]:
        """Its children's rows. In a workspace that it continues, later jobs that name no parent count too."""
        continued = listed.get((self.handle.spec.workspace_at or "").partition("/")[0], ())
        started_at = self.script.started_at or self.now + 1
        rows = [each.row for each in continued if not each.is_named and each.submitted_at >= started_at]
        rows += [each.row for each in listed.get(self.handle.mark, ())]
        return [row for row in rows if row.job != self.handle.attempt.native_id]

    def take_queue(self, rows: Sequence[Row]) -> None:
        listed = {child.id: child for child in (as_child(row, self.now) for row in rows)}
        gone = (child for child in self.handle.attempt.children if child.id not in listed)
        self.children = {child.id: self._as_ended(child) for child in gone} | listed

    def take_history(self, rows: Sequence[Row], asked: Collection[str]) -> None:
        for child in (as_child(row, self.now) for row in rows):
            if child.id not in self.children or (self.children[child.id].state == UNKNOWN and child.ended_at):
                self.children[child.id] = self._as_ended(child)
        # Accounting has one row for all tasks of an array that were cancelled before they started.
        ranges = {row.job for row in rows if row.part.startswith("_[")}
        for child in [each for each in self.children.values() if each.state == UNKNOWN]:
            if _job_of(child) in ranges and not child.started_at:
                del self.children[child.id]
        for job in set(asked) - set(map(_job_of, self.children.values())) if self.is_late else ():
            self.children[job] = self._as_ended(Child(id=job, state=UNKNOWN))

    def _as_ended(self, child: Child) -> Child:
        """For a child that squeue no longer lists. If its end is unknown, it is lost."""
        if child.ended_at:
            return child
        return child.model_copy(update={"state": UNKNOWN, "ended_at": self.now, "outcome": _LOST})

    def missing_ids(self, noted: str) -> set[str]:
        """`noted` is what sbatch.sh has written down."""
        unseen = set(re.findall("^[0-9]+$", noted, re.MULTILINE)) - set(map(_job_of, self.children.values()))
        return unseen | {_job_of(child) for child in self.children.values() if child.state == UNKNOWN}

    @property
    def may_pass(self) -> bool:
        outcome = self.script.outcome if self.script.phase == "ended" and not self.handle.stopping else None
        return outcome is not None and outcome.conclusion == "success"

    @property
    def is_late(self) -> bool:
        is_news = self.may_pass and not (self.is_in_queue or self.handle.attempt.script_end)
        return is_news and self.now - (self.script.ended_at or 0) > LATE_SECONDS

    @property
    def has_just_lost_one(self) -> bool:
        return any((child.state, child.ended_at) == (UNKNOWN, self.now) for child in self.children.values())

    @property
    def needs_history(self) -> bool:
        is_over = bool(self.children) and all(child.ended_at for child in self.children.values())
        return self.script.phase == "ended" and (self.is_late or is_over or self.has_just_lost_one)


def _job_of(child: Child) -> str:
    return re.split("[_+]", child.id)[0]


class ChildFollower:
    """All that it must remember is in each attempt's `children` and `script_end`."""

    def __init__(self, commands: SlurmCommands, folder: Folder, site: Site) -> None:
        self._commands = commands
        self._folder = folder
        self._site = site

    async def list_jobs(self, queue: Queue, marks: Collection[str] | None) -> list[Listed]:
        """Live children, under their parents' marks. A job started by hand in a released workspace is none."""
        live = self._by_parent([row for row in queue.rows if row.state not in ENDED])
        live = {mark: rows for mark, rows in live.items() if marks is None or mark in marks}
        unnamed = [mark for mark, rows in live.items() if not all(each.is_named for each in rows)]
        released = await self._folder.read_each("read_release_time", unnamed)
        until = {
            mark: int(text)
            for mark, text in released.items()
            if isinstance(text, str) and text.strip().isdigit()
        }
        return [
            Listed(each.row.job, mark, True, each.root)
            for mark, rows in live.items()
            for each in rows
            if each.is_named or each.submitted_at <= until.get(mark, -1)
        ]

    async def follow(
        self, scripts: Sequence[tuple[Handle, Observation]], queue: Queue
    ) -> dict[str, Observation | Failed]:
        """The queue must be no older than what was seen of each attempt's own commands."""
        listed, in_queue = self._by_parent(queue.rows), {row.mark for row in queue.rows}
        families = [Family(handle, script, queue.now, handle.mark in in_queue) for handle, script in scripts]
        async for family in paced(families):
            family.take_queue(family.rows_among(listed))
        waiting = await self._look_back([family for family in families if family.needs_history])
        seen: dict[str, Observation | Failed] = {}
        doomed, wanted = set[str](), set[str]()  # jobs that share a workspace may have a child in common
        async for family in paced(families):
            result = with_children(family.handle, family.script, [*family.children.values()], queue.now)
            must_wait = family.may_pass and family.handle.mark in waiting
            seen[family.handle.mark] = waiting[family.handle.mark] if must_wait else result
            live = {row.job for row in family.rows_among(listed) if row.state not in (*ENDED, "COMPLETING")}
            (doomed if must_end_children(family.handle, result) and not must_wait else wanted).update(live)
        with suppress(UnavailableError):  # the next poll tries again
            if doomed - wanted and not await self._commands.scancel(sorted(doomed - wanted)):
                self._site.wake()
        return seen

    def _by_parent(self, rows: Sequence[Row]) -> dict[str, list[ChildRow]]:
        return by_parent(rows, self._folder.layout.mark_prefix)

    async def _look_back(self, families: Sequence[Family]) -> dict[str, Failed]:
        """Add what accounting has of children that squeue has forgotten. Returns the attempts that must wait for it."""
        noted = await self._folder.read_each("read_children", [each.handle.mark for each in families])
        waiting = {mark: text for mark, text in noted.items() if isinstance(text, Failed)}
        asked = [
            (each, each.missing_ids(text))
            for each in families
            if isinstance(text := noted[each.handle.mark], str)
        ]
        since = min((each.script.started_at or each.now for each in families if each.is_late), default=None)
        rows: list[Row] = []
        why: str | None = "Accounting has no result yet for a job that it submitted"
        try:
            rows = await self._commands.history({job for _, ids in asked for job in ids}, since)
        except NoAccountingError:
            why = None
        except UnavailableError as error:
            why = str(error)
        recorded = self._by_parent(rows)
        for family, ids in asked:
            family.take_history([*(row for row in rows if row.job in ids), *family.rows_among(recorded)], ids)
            if why and family.has_just_lost_one:
                waiting[family.handle.mark] = Failed(why)
        return waiting
