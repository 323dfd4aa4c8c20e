"""Which of Slurm's rows are children of which attempt, and what they say of them. Pure.

A job is a child if sbatch.sh has named the attempt in its comment, or else if it works in the attempt's workspace.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from runferry.model.data.children import Child
from runferry.targets.slurm.states import verdict
from runferry.targets.slurm.states.output import Row

_NAMED = re.compile(r".*runferry parent=(.*)/attempts/(rf-[^/]+)")
_GPUS = (r"\bgpu=(\d+)", r"\bgpu\b[^,]*[:=](\d+)(?:,|$)")  # of all types, or else of one


class ChildRow(NamedTuple):
    """A row, and how it is tied to an attempt."""

    row: Row
    submitted_at: int
    root: str  # the folder that holds attempts/
    is_named: bool  # by its comment, and not only by its working folder


def by_parent(rows: Iterable[Row], mark_prefix: str) -> dict[str, list[ChildRow]]:
    """By mark. Only the first component of a heterogeneous job has the comment, so rows go by their job."""
    jobs = defaultdict(list)
    for row in rows:
        if row.request:
            jobs[row.job].append((row, row.request))
    inside = re.compile(rf"(.*?)/attempts/({mark_prefix}[^/]+)/work\b")
    found: dict[str, list[ChildRow]] = defaultdict(list)
    for parts in jobs.values():
        row, request = parts[0]
        named = next(filter(None, (_NAMED.fullmatch(each.comment) for _, each in parts)), None)
        if match := named or (not row.mark.startswith(mark_prefix) and inside.match(request.folder)):
            found[match[2]] += [
                ChildRow(part, each.submitted_at, match[1], bool(named)) for part, each in parts
            ]
    return found


def as_child(row: Row, now: float) -> Child:
    request = row.request
    assert request is not None
    nodes = _number([r"(\d+)"], request.nodes)
    # Not every site counts GPUs among the resources that it has allocated.
    gpus = _number(_GPUS, request.resources) or nodes * _number(_GPUS, request.resources_per_node)
    has_ended = row.state in verdict.ENDED
    seen = None if has_ended else verdict.while_live([row], now)
    return Child(
        id=row.job + row.part,
        name=request.name[:100],
        state=row.state,
        nodes=nodes,
        gpus=gpus or _number(_GPUS, request.resources_per_job),
        is_batch=request.batch_flag != "0",
        submitted_at=request.submitted_at,
        started_at=seen.started_at if seen else row.started_at,
        ended_at=(row.ended_at or now) if has_ended else None,
        outcome=seen.outcome if seen else verdict.outcome_of([row._replace(part="")], None),
    )


def _number(patterns: Iterable[str], text: str) -> int:
    return next((int(match[1]) for pattern in patterns if (match := re.search(pattern, text))), 0)
