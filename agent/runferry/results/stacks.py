"""Reads the stacks that the watchdog put into a job's log, groups equal ones, and names the one that differs."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from pathlib import PurePosixPath
from typing import NamedTuple

MAX_GROUPS = 6  # that are shown
MAX_FRAMES = 15  # of each
MAX_DUMP_CHARS = 100_000
MAX_NAMED = 3  # ranks in one phrase. More are only counted

NO_STACK = (
    "No stack. Python gives one if PYTHONPATH keeps what it had, or to py-spy. Others need eu-stack or gdb."
)

_LINE = re.compile(r"runferry: stack of ([^\n]{1,16}?) \((\w+=\S*(?: \w+=\S*){2,8})\): ([^\r\n]*)")
_SILENCE = re.compile(r"runferry: stopping the job, which has been silent for (\d{1,9}) seconds")
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_FRAME = re.compile(r"(.*?) ?\(([^()]*)\)")
_LIBRARY = re.compile(
    r"(site|dist)-packages/|/lib(64)?/python|^[<[]|^$|\.so\b|^/usr/(s?bin|include)/"
    r"|^\.\.?/(sysdeps|csu|nptl|libio|io|posix|misc|stdlib|malloc)/"  # glibc's own source
)
_COLLECTIVE = re.compile(r"P?(MPI_\w+|nccl\w+)")
# The variables that give a process its rank. A launcher's own comes first, since it runs inside a task.
_LAUNCHER_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")
_TASK_RANKS = ("SLURM_PROCID", "RUNFERRY_RANK")


class Frame(NamedTuple):
    function: str
    place: str  # FILE:LINE, or a program or library

    @property
    def is_own(self) -> bool:
        """Whether it is in the job's code, and not in a library or one of the system's programs."""
        return not _LIBRARY.search(self.place)


class Process(NamedTuple):
    program: str
    facts: dict[str, str]  # its node, pid and parent, and the variables with its rank
    frames: tuple[Frame, ...]  # innermost first


class Group(NamedTuple):
    """Processes that are at the same place."""

    frames: tuple[Frame, ...]
    names: list[int | str]  # each is a rank, or a program where there are no ranks

    @property
    def ranks(self) -> list[int]:
        return sorted({name for name in self.names if isinstance(name, int)})

    @property
    def size(self) -> int:
        return len(self.ranks) or len(self.names)


class Hang(NamedTuple):
    summary: str  # one line, or empty if the stacks say nothing of the job's code
    details: str


def seconds_silent(log: str) -> int | None:
    """None unless the watchdog ended the job for its silence."""
    match = _SILENCE.search(log)
    return int(match[1]) if match else None


def read_hang(log: str) -> Hang:
    processes = sorted(map(_process, _LINE.finditer(log)), key=lambda each: bool(each.frames))
    by_id = {(each.facts.get("node"), each.facts.get("pid")): each for each in processes}  # the last counts
    by_place: defaultdict[tuple[Frame, ...], list[int | str]] = defaultdict(list)
    for name, process in _named([*by_id.values()]):
        by_place[_place(process.frames)].append(name)
    groups = sorted((Group(*each) for each in by_place.items()), key=_oddity)
    details = "\n\n".join(map(_details, groups[:MAX_GROUPS]))
    if len(groups) > MAX_GROUPS:
        details += f"\n\nThe log has {len(groups) - MAX_GROUPS} more."
    if not any(_runs_own_code(group.frames) for group in groups):
        return Hang("", details)
    first, *others = groups
    phrases = [_leading_phrase(first), *(_other_phrase(group) for group in others[-1:])]
    if len(others) > 1:
        phrases.append(f"{sum(group.size for group in others[:-1])} more elsewhere")
    return Hang("; ".join(phrases), details)


def _process(line: re.Match[str]) -> Process:
    facts = dict(word.split("=", 1) for word in line[2].split())
    matches = filter(None, map(_FRAME.fullmatch, line[3].split(" <- ")))
    frames = tuple(Frame(m[1].partition("@")[0] or "?", m[2]) for m in matches)
    return Process(line[1], facts, frames or _dump_after(line))


def _dump_after(line: re.Match[str]) -> tuple[Frame, ...]:
    """What an aborted Python printed next in the same stream of the log. Its main thread comes last."""
    log = line.string
    stream = log[log.rfind("\n", 0, line.start()) + 1 : line.start()]
    following = log[line.end() : line.end() + MAX_DUMP_CHARS].partition(f"\n{stream}runferry: ")[0]
    own = "\n".join(each[len(stream) :] for each in following.split("\n") if each.startswith(stream))
    if not own.lstrip().startswith("Fatal Python error: Aborted"):
        return ()
    main = own.rpartition("(most recent call first):\n")[2].split("\n")
    return tuple(Frame(m[3], f"{m[1]}:{m[2]}") for m in takewhile(bool, map(_DUMPED_FRAME.match, main)) if m)


def _named(processes: Sequence[Process]) -> list[tuple[int | str, Process]]:
    """One process for each rank where a launcher gave ranks, which leaves out it and the ranks' helpers."""
    for variable in _LAUNCHER_RANKS:
        ranked = [each for each in processes if each.facts.get(variable, "").isdecimal()]
        ids = {(each.facts.get("node"), each.facts.get("pid"), each.facts[variable]) for each in ranked}
        tops = [
            p for p in ranked if (p.facts.get("node"), p.facts.get("parent"), p.facts[variable]) not in ids
        ]
        if tops:
            return [(int(each.facts[variable][:9]), each) for each in tops]
    ranks = [next(filter(None, map(each.facts.get, _TASK_RANKS)), "0")[:9] for each in processes]
    has_ranks = len(set(ranks)) > 1 and all(map(str.isdecimal, ranks))
    at_work = {rank for rank, each in zip(ranks, processes, strict=True) if _runs_own_code(each.frames)}
    return [
        (int(rank) if has_ranks else each.program, each)
        for rank, each in zip(ranks, processes, strict=True)
        if rank not in at_work or _runs_own_code(each.frames)  # not a task's helpers
    ]


def _runs_own_code(frames: Sequence[Frame]) -> bool:
    return any(frame.is_own for frame in frames)


def _place(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """Drop the frames inside MPI or NCCL, which differ from moment to moment while a rank waits there."""
    inside = [index for index, frame in enumerate(frames) if _COLLECTIVE.match(frame.function)]
    if not inside:
        return frames
    call = frames[inside[-1]]
    return (Frame(call.function.removeprefix("P"), call.place), *frames[inside[-1] + 1 :])


def _oddity(group: Group) -> tuple[bool, int, bool, bool]:
    """The fewest come first. Of two groups of one size, one that waits in a collective or a library is the victim."""
    is_waiting = any(
        _COLLECTIVE.match(frame.function) or "/distributed" in frame.place or "mpi4py" in frame.place
        for frame in group.frames[:1]
    )
    return not _runs_own_code(group.frames), group.size, is_waiting, not _runs_own_code(group.frames[:1])


def _who(group: Group) -> str:
    names, ranks = group.names, group.ranks
    if not ranks:
        return str(names[0]) if len(names) == 1 else f"{len(names)} processes"
    if len(ranks) > MAX_NAMED:
        return f"{len(ranks)} ranks"
    *others, last = map(str, ranks)
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


def _leading_phrase(group: Group) -> str:
    own = next(frame for frame in group.frames if frame.is_own)
    verb = "is" if group.size == 1 else "are"
    return f"{_who(group)} {verb} in `{own.function}` ({PurePosixPath(own.place).name})"


def _other_phrase(group: Group) -> str:
    if not group.frames:
        return f"{_who(group)} gave no stack"
    if group.frames[0].is_own:
        return _leading_phrase(group)
    return f"{_who(group)} wait{'s' * (group.size == 1)} in `{group.frames[0].function}`"


def _details(group: Group) -> str:
    """Frames of the job's own are shown even where libraries fill the first of the list."""
    ranks = group.ranks
    listed = f" ({', '.join(map(str, ranks[:32]))}{', …' * (len(ranks) > 32)})" * (len(ranks) > MAX_NAMED)
    shown = [frame for index, frame in enumerate(group.frames) if index < MAX_FRAMES // 3 or frame.is_own]
    lines = [f"  {frame.function} ({frame.place})" for frame in shown[:MAX_FRAMES]]
    return "\n".join([f"{_who(group)}{listed}:", *(lines or [f"  {NO_STACK}"])])
