"""Says in one line why a job failed, from the end of its log.

A log interleaves processes. Each one's lines are searched apart (error_lines.py), and the process that
failed first is blamed, since the errors of the others follow from it.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from runferry.results.error_lines import (
    HANDLED_AFTER_LINES,
    Clarity,
    ErrorLine,
    excerpt,
    final_error,
    last_output,
)
from runferry.results.markdown import one_line
from runferry.results.tail import readable

SEARCHED_BYTES = 4 << 20  # at the log's end, since the verdict waits for this
SEARCHED_LINES = 50_000
PROCESS_LINES = 2000  # of each process, from its end
_LINE_CHARS = 1000
_ERROR_BYTES = 300

_STREAM = re.compile(r"\[([^\]]+)\] ")
_TASK_STREAM = re.compile(r"(rank|node) \d+( of task \d+)?")
# How torchrun, Open MPI's --tag-output and srun's --label mark a rank's lines.
_RANK = re.compile(r"(?:\[default\d+\]:)?\[rank(\d+)\]: ?|\[\d+,(\d+)\]<std\w+>: ?| *(\d+): ")
# How srun and runferry's own scripts name a task that failed, and then launchers that run inside a task.
_FAILED_TASK = re.compile(r"^srun: error: \S+: tasks? (\d+)\S*: (?!Terminated)|runferry: rank (\d+) exited")
_FAILED_RANK = re.compile(
    r"Root Cause \(first observed failure\):\n(?:.*\n){1,4}? +rank +: (\d+)|Abort\(\d+\) on node \d+ \(rank (\d+) "
    r"|MPI_ABORT was invoked on rank (\d+)|noticed that process rank (\d+)|Process name: \[\[\d+,\d+\],(\d+)\]"
)
_FAILED_COMMAND = re.compile(r"runferry: line (\d+) failed with code \d+: (.*)")  # from targets/on_error.sh
_SILENT_COMMAND = re.compile(r"(test|\[\[?|false|grep|cmp)( [^|]*)?$")  # they fail without a word
_SCRIPT_PATH = re.compile(r"^/.*/(?:job/script|scripts/run): (?=line \d)")


class Failure(NamedTuple):
    """What a log says of why its job failed. Each part may be empty."""

    error: str = ""  # one line, with the rank
    command: str = ""  # the line of `run` that failed
    excerpt: str = ""


@dataclass
class _Process:
    """The lines of one stream of the log, or of one rank that is marked within it."""

    stream: str
    rank: str | None
    lines: list[str] = field(default_factory=list)
    places: list[int] = field(default_factory=list)  # each line's number in the log
    error: ErrorLine | None = None


def find_failure(
    log: BinaryIO, streams: Collection[str] = (), mask: Callable[[str], str] = str, hung: bool = False
) -> Failure:
    """Reads from where the file stands. In a job that `hung`, an error that output follows was not the end."""
    processes, commands, failed_task = _split(_last_lines(log, mask), streams)
    if not processes:
        return Failure()
    task_stream, task = failed_task or (None, None)
    if any(each.stream == f"rank {task}" for each in processes):
        task_stream = f"rank {task}"
    failed_ranks = {each.stream: _failed_rank(each) for each in processes if each.rank is None}
    for each in processes:
        each.error = final_error(each.lines, 0 if hung else HANDLED_AFTER_LINES)

    def blame(process: _Process) -> tuple[int, ...]:
        """The lowest is blamed: a real error, of a process that a launcher names, that came early."""
        named = failed_ranks.get(process.stream) or task
        is_named = named is not None and process.rank in (named, None)
        in_task = process.stream == task_stream
        if error := process.error:
            grade = int(error.clarity == Clarity.CONSEQUENCE)
            return grade, not in_task, not is_named, error.clarity, process.places[error.index]
        grade = 0 if in_task and is_named else 2  # it died without a word
        is_quiet = not last_output(process.lines)
        return grade, not in_task, True, len(Clarity), is_quiet, -max(process.places, default=0)

    culprit = min(processes, key=blame)
    rank = culprit.rank or failed_ranks.get(culprit.stream)
    rank = rank or (task if culprit.stream == task_stream else None)
    who = f"rank {rank}" if rank else culprit.stream
    command = commands.get(culprit.stream)
    what = _what_failed(culprit, command) or ("failed first" if rank else "")
    shown = culprit.error or final_error(culprit.lines, PROCESS_LINES)
    return Failure(
        one_line(f"{who}: {what}" if who and what else what, _ERROR_BYTES),
        one_line(_command_text(command), _ERROR_BYTES) if command else "",
        excerpt(culprit.lines, shown.index) if shown else "",
    )


def _last_lines(log: BinaryIO, mask: Callable[[str], str]) -> list[str]:
    start = log.tell()
    is_cut = log.seek(max(start, log.seek(0, os.SEEK_END) - SEARCHED_BYTES)) > start
    lines = log.read(SEARCHED_BYTES).removesuffix(b"\n").rsplit(b"\n", SEARCHED_LINES)
    if len(lines) > SEARCHED_LINES or (is_cut and len(lines) > 1):
        del lines[0]
    # Masking comes before the cut, and after the removal of control characters, which may have split a secret.
    return [line[:_LINE_CHARS] for line in mask(readable(b"\n".join(lines))).split("\n")]


def _split(
    lines: list[str], streams: Collection[str]
) -> tuple[list[_Process], dict[str, re.Match[str]], tuple[str, str] | None]:
    """The processes, the command that failed in each stream, and the first failed task with who reported it."""
    by_process: defaultdict[tuple[str, str | None], list[tuple[int, str]]] = defaultdict(list)
    commands: dict[str, re.Match[str]] = {}
    failed_task = None
    has_srun = any("srun: " in line for line in lines)  # without it, a number before a colon is no rank
    for place, whole in enumerate(lines):
        stream, rank, line = "", None, whole
        if (found := _STREAM.match(line)) and (found[1] in streams or _TASK_STREAM.fullmatch(found[1])):
            stream, line = found[1], line[found.end() :]
        if (found := _RANK.match(line)) and (has_srun or not found[3]):
            rank, line = _number(found), line[found.end() :]
        if not failed_task and (found := _FAILED_TASK.search(line)):
            failed_task = stream, _number(found)
        if stream in commands or stream == "runferry":  # what follows the failed command only cleans up
            continue
        if found := _FAILED_COMMAND.search(line):
            commands[stream], line = found, line[: found.start()]
        by_process[stream, rank].append((place, _SCRIPT_PATH.sub("", line)))
    processes = []
    for (stream, rank), own in by_process.items():
        places, texts = zip(*own[-PROCESS_LINES:], strict=True)
        processes.append(_Process(stream, rank, list(texts), list(places)))
    return processes, commands, failed_task


def _number(found: re.Match[str]) -> str:
    return next(filter(None, found.groups()))


def _failed_rank(process: _Process) -> str | None:
    found = _FAILED_RANK.search("\n".join(process.lines))
    return _number(found) if found else None


def _command_text(command: re.Match[str]) -> str:
    return f"Line {command[1]} failed: {command[2].strip()}"


def _what_failed(process: _Process, command: re.Match[str] | None) -> str:
    if command and _SILENT_COMMAND.match(command[2].strip()):
        return _command_text(command)
    if process.error:
        return process.lines[process.error.index]
    last = last_output(process.lines)
    facts = [one_line(_command_text(command), 100) if command else "", last and f"Last output: {last}"]
    return ". ".join(filter(None, facts))
