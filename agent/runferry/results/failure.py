"""Says in one line why a job failed, from the end of its log.

A log interleaves processes. Each one's lines are searched apart (error_lines.py), and the process that
failed first is blamed, since the errors of the others follow from it.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from runferry.results.error_lines import HANDLED_AFTER_LINES, WALKED_LINES, Clarity, ErrorLine, Output
from runferry.results.known_tools import any_of
from runferry.results.markdown import one_line
from runferry.results.reports.places import RepositoryFiles
from runferry.results.tail import readable
from runferry.results.wording import LAST_OUTPUT

SEARCHED_BYTES = 4 << 20  # at the log's end, since the verdict waits for this
SEARCHED_LINES = 50_000
_LINE_CHARS = 1000
_ERROR_BYTES = 300

_STREAM = re.compile(r"\[([^\]]+)\] ")
_TASK_STREAM = re.compile(r"(rank|node) \d+( of task \d+)?")
# How torchrun, Open MPI's --tag-output and srun's --label mark a rank's lines.
_RANK = re.compile(r"(?:\[default\d+\]:)?\[rank(\d+)\]: ?|\[\d+,(\d+)\]<std\w+>: ?| *(\d+): ")
# How srun and runferry's own scripts name a task that failed.
_FAILED_TASK = re.compile(r"^srun: error: \S+: tasks? (\d+)\S*: (?!Terminated)|runferry: rank (\d+) exited")
_FAILED_COMMAND = re.compile(r"runferry: line (\d+) failed with code \d+: (.*)")  # from targets/on_error.sh
_REQUEUED = re.compile(r"runferry: the job was requeued.*\n")
_SILENT_COMMAND = re.compile(r"(test|\[\[?|false|grep|cmp)( [^|]*)?$")  # they fail without a word


class Failure(NamedTuple):
    """What a log says of why its job failed. Each part may be empty."""

    error: str = ""  # one line, with the rank
    command: str = ""  # the line of `run` that failed
    excerpt: str = ""
    place: tuple[str, int] | None = None  # the file and line of the error, in the repository


@dataclass
class _Process:
    """The lines of one stream of the log, or of one rank that is marked within it."""

    stream: str
    rank: str | None
    places: tuple[int, ...]  # each line's number in the log
    output: Output
    error: ErrorLine | None
    failed_rank: str | None  # as a launcher inside it names it
    has_proxies: bool


def find_failure(
    log: BinaryIO,
    streams: Collection[str] = (),
    mask: Callable[[str], str] = str,
    hung: bool = False,
    sources: Callable[[], RepositoryFiles] = RepositoryFiles,
) -> Failure:
    """Reads from where the file stands. In a job that `hung`, an error that output follows was not the end."""
    processes, commands, failed_task = _split(_last_lines(log, mask), streams, hung)
    if not processes:
        return Failure()
    task_stream, task = failed_task or (None, None)
    if any(each.stream == task_stream and each.has_proxies for each in processes):
        task_stream = task = None
    if any(each.stream == f"rank {task}" for each in processes):
        task_stream = f"rank {task}"
    failed_ranks = {each.stream: each.failed_rank for each in processes if each.rank is None}

    def blame(process: _Process) -> tuple[int, ...]:
        """The lowest is blamed: a real error, of a process that a launcher names, that came early."""
        named = failed_ranks.get(process.stream) or task
        is_named = named is not None and process.rank in (named, None)
        in_task = process.stream == task_stream
        if error := process.error:
            grade = int(error.clarity == Clarity.CONSEQUENCE)
            return grade, not in_task, not is_named, error.clarity, process.places[error.index]
        grade = 0 if in_task and is_named else 2  # it died without a word
        is_quiet = not process.output.last_line()
        return grade, not in_task, True, len(Clarity), is_quiet, -max(process.places, default=0)

    culprit = min(processes, key=blame)
    rank = culprit.rank or failed_ranks.get(culprit.stream)
    rank = rank or (task if culprit.stream == task_stream else None)
    who = f"rank {rank}" if rank else culprit.stream
    command = commands.get(culprit.stream)
    what = _what_failed(culprit, command) or ("failed first" if rank else "")
    files = sources() if culprit.error else RepositoryFiles()
    return Failure(
        one_line(files.relative(f"{who}: {what}" if who and what else what), _ERROR_BYTES),
        one_line(_command_text(command), _ERROR_BYTES) if command else "",
        culprit.output.excerpt(culprit.error),
        files.first_place(culprit.output.near(culprit.error) if culprit.error else ""),
    )


def _last_lines(log: BinaryIO, mask: Callable[[str], str]) -> list[str]:
    start = log.tell()
    is_cut = log.seek(max(start, log.seek(0, os.SEEK_END) - SEARCHED_BYTES)) > start
    lines = log.read(SEARCHED_BYTES).removesuffix(b"\n").rsplit(b"\n", SEARCHED_LINES)
    if len(lines) > SEARCHED_LINES or (is_cut and len(lines) > 1):
        del lines[0]
    # Masking comes before the cut, and after the removal of control characters, which may have split a secret.
    last_run = _REQUEUED.split(mask(readable(b"\n".join(lines))))[-1]
    return [line[:_LINE_CHARS] for line in last_run.split("\n")]


def _split(
    lines: list[str], streams: Collection[str], hung: bool
) -> tuple[list[_Process], dict[str, re.Match[str]], tuple[str, str] | None]:
    """The processes, the command that failed in each stream, and the first failed task with who reported it."""
    by_process: defaultdict[tuple[str, str | None], list[tuple[int, str]]] = defaultdict(list)
    commands: dict[str, re.Match[str]] = {}
    failed_task, stopped = None, {"runferry"}
    is_stop, is_limit = any_of("stops").search, any_of("time_limits").search
    has_srun = any("srun: " in line for line in lines)  # without it, a number before a colon is no rank
    for place, whole in enumerate(lines):
        stream, rank, line = "", None, whole
        if (found := _STREAM.match(line)) and (found[1] in streams or _TASK_STREAM.fullmatch(found[1])):
            stream, line = found[1], line[found.end() :]
        if (found := _RANK.match(line)) and (has_srun or not found[3]):
            rank, line = _number(found), line[found.end() :]
        if is_stop(line) or (hung and is_limit(line)):
            if hung and not stream:  # the scheduler's signal reaches every stream
                break
            stopped.add(stream)
        if not failed_task and (found := _FAILED_TASK.search(line)):
            failed_task = stream, _number(found)
        if stream in commands or stream in stopped:  # what follows only cleans up
            continue
        if found := _FAILED_COMMAND.search(line):
            commands[stream], line = found, line[: found.start()]
        by_process[stream, rank].append((place, line))
    return [_process(*key, own, hung) for key, own in by_process.items()], commands, failed_task


def _process(stream: str, rank: str | None, own: list[tuple[int, str]], hung: bool) -> _Process:
    places, lines = zip(*own, strict=True)
    output, last = Output(lines), lines[-WALKED_LINES:]
    error = output.final_error(0 if hung else HANDLED_AFTER_LINES)
    named = any_of("ranks").search("\n".join(last))
    has_proxies = any(map(any_of("proxies").search, last))
    return _Process(stream, rank, places, output, error, _number(named) if named else None, has_proxies)


def _number(found: re.Match[str]) -> str:
    return next(filter(None, found.groups()))


def _command_text(command: re.Match[str]) -> str:
    return f"Line {command[1]} failed: {command[2].strip()}"


def _what_failed(process: _Process, command: re.Match[str] | None) -> str:
    if command and _SILENT_COMMAND.match(command[2].strip()):
        return _command_text(command)
    if process.error:
        return process.error.text
    last = process.output.last_line()
    facts = [one_line(_command_text(command), 100) if command else "", last and LAST_OUTPUT + last]
    return ". ".join(filter(None, facts))
