"""Reads what sbatch, squeue and sacct print. Formats are explicit, as --json differs in every release."""

import re
from typing import NamedTuple

from runferry.errors import UnavailableError

# Free text comes last: Slurm does not escape it. The fields of `AsRequested` follow, each after a SEPARATOR.
SEPARATOR = "\x1f"
_REQUESTED = "SubmitTime,NumNodes,WorkDir,Comment,tres-alloc,tres-per-node,tres-per-job,BatchFlag"
SQUEUE_FORMAT = (
    "JobArrayID:|,State:|,exit_code:|,StartTime:|,EndTime:|,NodeList:|,RestartCnt:|,PreemptTime:|,"
    "Name:|,Command:|,Reason:"
) + "".join(f"{SEPARATOR},{name}:" for name in _REQUESTED.split(","))
SACCT_FORMAT = "JobID,State,ExitCode,Start,End,NodeList,ElapsedRaw,WorkDir,JobName"
HISTORY_FORMAT = f"{SACCT_FORMAT},Submit,NNodes,WorkDir,Comment,AllocTRES"

_ID = r"(?P<job>\d+)(?P<part>[_+](?:\d+|\[[^|]*))?"
_COMMON = (
    _ID + r"\|(?P<state>[^| ]+)(?: by (?P<uid>\d+))?\|(?P<code>\d+)(?::(?P<signal>\d+))?"
    r"\|(?P<start>[^|]*)\|(?P<end>[^|]*)\|(?P<nodes>[^|]*)\|"
)
_SQUEUE_ROW = re.compile(
    _COMMON + r"(?P<restarts>\d+)\|(?P<preempted>[^|]*)\|(?P<name>.*)\|(?P<path>[^|]*)\|(?P<reason>[^|]*)",
    re.ASCII,
)
_SACCT_ROW = re.compile(_COMMON + r"(?P<elapsed>\d+)\|(?P<path>[^|]*)\|(?P<name>.*)", re.ASCII)
_OWN_ROW = re.compile(r"(\d+).*\|(?:.*/attempts/)?(rf-[0-9a-f]{8}-[^|/]*)")
_OWN_PATH = re.compile(r"/attempts/([^/]+)(?:/job/batch\.sh|/repo(?:/.*)?)?$")

UNREADABLE = "UNREADABLE"  # the state of a row of ours that has an unknown shape; its reason is the line


class AsRequested(NamedTuple):
    """What is needed of a job that runferry did not submit itself."""

    name: str
    submitted_at: int
    nodes: str = ""
    folder: str = ""
    comment: str = ""
    resources: str = ""
    # Only squeue gives these.
    resources_per_node: str = ""
    resources_per_job: str = ""
    batch_flag: str = ""


class Row(NamedTuple):
    """A job, one task of an array, or one component of a heterogeneous job."""

    job: str  # the id that sbatch printed
    part: str  # "", "_3", "_[4-9]" or "+1"
    mark: str
    state: str
    code: int = 0
    signal: int = 0
    started_at: int | None = None
    ended_at: int | None = None
    nodes: str = ""
    restarts: int = 0
    reason: str = ""
    cancelled_by: str | None = None  # a user id
    run_seconds: int = 0  # without the time for which it was suspended; only sacct gives it
    preempted_at: int | None = None  # when the grace time of its latest run began
    expected_at: int | None = None  # when Slurm thinks that a pending job will start
    root: str | None = None  # the folder that holds attempts/, if its path names one
    request: AsRequested | None = None


def read_squeue(text: str) -> list[Row]:
    matches, rows = _matches(text, _SQUEUE_ROW, "squeue")
    for match in matches:
        row = _row(match)
        if match["signal"] is None:  # before Slurm 23, a raw wait status
            row = row._replace(code=row.code >> 8 & 0xFF, signal=row.code & 0x7F)
        # A preempted job's tasks get SIGTERM and a grace time. Older releases then go by its exit code.
        preempted_at = _time(match["preempted"])
        if preempted_at and row.started_at and preempted_at >= row.started_at:
            state = "PREEMPTED" if row.state in ("COMPLETED", "FAILED") else row.state
            row = row._replace(state=state, preempted_at=preempted_at)
        rows.append(row._replace(restarts=int(match["restarts"]), reason=match["reason"].strip()))
    return rows


def read_sacct(text: str) -> list[Row]:
    """The last run of each part. Its earlier runs count as restarts."""
    latest: dict[tuple[str, str, str], Row] = {}
    matches, unreadable = _matches(text, _SACCT_ROW, "sacct")
    for match in matches:
        row = _row(match)._replace(run_seconds=int(match["elapsed"]))
        earlier = latest.get(row[:3])
        latest[row[:3]] = row._replace(restarts=earlier.restarts + 1) if earlier else row
    return [*latest.values(), *unreadable]


def read_history(text: str) -> list[Row]:
    """sacct has one delimiter for all fields, so the first ones are given their usual one here."""
    lines = (line.replace(SEPARATOR, "|", SACCT_FORMAT.count(",")) for line in text.split("\n"))
    return [row for row in read_sacct("\n".join(lines)) if row.request]


def _matches(text: str, pattern: re.Pattern[str], command: str) -> tuple[list[re.Match[str]], list[Row]]:
    """The lines that can be read, and those of ours that cannot. The rest is a site's chatter."""
    lines = text.split("\n")
    if not any(line.upper().startswith("JOBID|") for line in lines):  # an empty list has a header too
        raise UnavailableError(f"{command} printed no list of jobs")
    matches, unreadable = [], []
    for line in lines:
        head = line.partition(SEPARATOR)[0]
        if match := pattern.fullmatch(line, endpos=len(head)):
            matches.append(match)
        elif own := _OWN_ROW.match(head):  # if it were skipped, a live job would count as lost
            reason = f"{command} printed a line that runferry cannot read: {line[:300]}"
            unreadable.append(Row(own[1], "", own[2], UNREADABLE, reason=reason))
    return matches, unreadable


def _row(match: re.Match[str]) -> Row:
    nodes = "" if match["nodes"] == "None assigned" else match["nodes"]
    own = _OWN_PATH.search(match["path"])  # it is still ours if it, or the site, has changed its name
    return Row(
        job=match["job"],
        part=match["part"] or "",
        mark=own[1] if own else match["name"],
        state=match["state"],
        code=int(match["code"]),
        signal=int(match["signal"] or 0),
        started_at=_time(match["start"]) if nodes else None,  # else a forecast, or the time of a cancel
        ended_at=_time(match["end"]),
        nodes=nodes,
        root=match["path"][: own.start()] if own else None,
        cancelled_by=match["uid"],
        expected_at=_time(match["start"]) if match["state"] == "PENDING" else None,
        request=_as_requested(match),
    )


def _as_requested(match: re.Match[str]) -> AsRequested | None:
    fields = match.string.split(SEPARATOR)[1 : len(AsRequested._fields)]
    return AsRequested(match["name"], _time(fields[0]) or 0, *fields[1:]) if fields else None


def _time(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() else None


def read_job_id(text: str) -> str | None:
    """sbatch --parsable prints `4711` or `4711;cluster`, after whatever the site's plugins say."""
    ids = re.findall(
        r"^(?:Submitted batch job )?([0-9]+)(?:;\S+| on cluster \S+)?[ \r]*$", text, re.MULTILINE
    )
    return ids[-1] if ids else None
