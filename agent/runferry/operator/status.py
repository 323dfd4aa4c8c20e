"""What `status` knows, as the data that `--json` prints. docs/operations.md describes it."""

import csv
import io
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum

from runferry.model.common.base import Json
from runferry.model.config.sections import Config
from runferry.model.data.listing import ListEntry
from runferry.model.data.state import Job, Request
from runferry.model.rules.bad_nodes import NodeHistory, history_key
from runferry.model.rules.flakiness import JOB, JobResult, PastResults
from runferry.model.rules.usage import (
    children_gpu_seconds,
    children_node_seconds,
    current_demand,
    own_seconds,
)
from runferry.operator.reading import NotAdmittedError, Reader
from runferry.results.wording import saved_gpu_hours, standing, tally, with_error
from runferry.store import queries
from runferry.store.control import DRAIN, Control, Health

VERSION = 1
RECENT = 5
FIGURES = ("jobs", "node_hours", "gpu_hours", "saved_gpu_hours", "uncounted_jobs")
CHILD_FIELDS = {"id", "name", "state", "nodes", "gpus"}
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
LISTED = 50  # jobs, and as many tests


class Grouping(StrEnum):
    """The columns that tell lines apart."""

    REPOSITORY = "repository"
    ACTOR = "actor"


def overview(config: Config, reader: Reader, now: float) -> Json:
    control = Control(config.state_dir)
    health = control.read_health()
    current = health if health and health.state(now) == "running" else None
    were_open, closed = reader.open_requests(), reader.last_closed(RECENT)
    # A request that closes between the two reads is in both lists.
    requests = [request for request in were_open if all(request.id != each.id for each in closed)]
    holds = dict(current.holds) if current else {}
    if DRAIN in control.orders():
        holds[DRAIN] = "Draining. To take requests again: runferry drain --undo"
    known = current.model_dump(mode="json") if current else {}
    return {
        "version": VERSION,
        "time": now,
        "daemon": _daemon(config, health, now),
        "holds": holds,
        "rejected_reload": known.get("rejected_reload"),
        **{key: known.get(key, []) for key in ("outages", "budgets", "missing_repositories", "stuck_loops")},
        "refusals": [entry.model_dump() for entry in reversed(reader.entries(RECENT, state="refused"))],
        "targets": _targets(config, requests, current),
        "nodes": _troubled_nodes(config, reader, now),
        "requests": [_request(request, now) for request in (*closed, *requests)],
    }


def details(config: Config, reader: Reader, name: str, now: float) -> Json:
    head = {
        "version": VERSION,
        "time": now,
        "daemon": _daemon(config, Control(config.state_dir).read_health(), now),
    }
    try:
        found = reader.find(name)
    except NotAdmittedError as error:
        return head | {"request": error.entry.model_dump()}
    request = _request(found.request, now)
    if not found.job:
        return head | {"request": request}
    del request["jobs"]
    timeline = [{"at": at, "text": text} for at, text in reader.timeline(found.job)]
    return head | {"request": request, "job": _job(found.job, now) | {"timeline": timeline}}


def listed(entries: list[ListEntry], limit: int, now: float) -> Json:
    requests = [entry.model_dump() for entry in entries[:limit]]
    return {"version": VERSION, "time": now, "requests": requests, "has_more": len(entries) > limit}


def usage(requests: Iterable[Request], since: float, now: float, by: Grouping | None = None) -> Json:
    """What was asked for, times the run time that falls in the period. Retries count.

    There is one line for each repository or actor, or without `by` for each pair of them.
    """
    columns = [by] if by else list(Grouping)
    totals: defaultdict[tuple[str, ...], defaultdict[str, float]] = defaultdict(lambda: defaultdict(int))
    for request in requests:
        names = {Grouping.REPOSITORY: request.origin.repository.name, Grouping.ACTOR: request.origin.actor}
        for job in request.jobs_and_allocations:
            # The time of a job in an allocation is counted with that allocation.
            seconds = 0 if job.spec.allocation else own_seconds(job, now, since)
            of_children = children_node_seconds(job, now, since)
            saved = saved_gpu_hours(job) if (job.ended_at or 0) >= since else 0
            if seconds or saved or of_children:
                total = totals[tuple(names[column] for column in columns)]
                total["jobs"] += bool(seconds)
                total["saved_gpu_hours"] += saved
                total["node_hours"] += ((job.demand.nodes or 0) * seconds + of_children) / 3600
                gpu_seconds = (job.demand.gpus or 0) * seconds + children_gpu_seconds(job, now, since)
                total["gpu_hours"] += gpu_seconds / 3600
                total["uncounted_jobs"] += job.demand.nodes is None or job.demand.gpus is None
    lines: list[Json] = [dict(zip(columns, key, strict=True), **total) for key, total in totals.items()]
    lines.sort(key=lambda line: (-line["gpu_hours"], -line["node_hours"]))
    return {"version": VERSION, "time": now, "since": since, "by": columns, "usage": lines}


def _daemon(config: Config, health: Health | None, now: float) -> Json:
    shown = {"host", "pid", "version", "started_at", "written_at"}
    return {
        "state": health.state(now) if health else "stopped",
        "queue": config.github.queue,
        **(health.model_dump(include=shown) if health else {}),
        "standbys": [each.model_dump(include=shown) for each in Control(config.state_dir).standbys()],
    }


def _targets(config: Config, requests: list[Request], health: Health | None) -> list[Json]:
    counts = Counter((job.target, standing(job)) for request in requests for job in request.jobs)
    running = [job for request in requests for job in request.counted_jobs if standing(job) == "running"]
    drained = Control(config.state_dir).drained_targets()
    down = {each.name for each in health.outages if each.service == "target"} if health else set()
    return [
        {
            "name": name,
            "kind": target.kind,
            "state": "unknown" if not health else "down" if name in down else "up",
            "drained": drained.get(name),
            "max_jobs": target.max_jobs,
            **{word: counts[name, word] for word in ("waiting", "queued", "running")},
            "gpus": sum(current_demand(job).gpus or 0 for job in running if job.target == name),
        }
        for name, target in config.targets.items()
    ]


def _troubled_nodes(config: Config, reader: Reader, now: float) -> list[Json]:
    """The nodes that are avoided, and then those on which jobs have failed lately, the worst first."""
    found: list[Json] = []
    for target in config.targets:
        history = NodeHistory.model_validate(queries.fact(history_key(target), reader.connection) or {})
        avoided, failures = history.avoided_at(now), history.recent_failures(now)
        found += [
            {
                "target": target,
                "name": node,
                "failures": failures[node],
                "avoided": avoided[node].model_dump() if node in avoided else None,
            }
            for node in sorted({*avoided, *failures})
        ]
    return sorted(found, key=lambda node: (not node["avoided"], -node["failures"]))


def _request(request: Request, now: float) -> Json:
    origin, outcome = request.origin, request.outcome
    return {
        "id": request.id,
        "name": request.intent.settings.name,
        "repository": origin.repository.name,
        **origin.model_dump(include={"actor", "event", "ref", "sha"}),
        "admitted_at": request.intent.admitted_at,
        "ended_at": request.ended_at,
        "closed": request.closed_at is not None,
        "conclusion": outcome and outcome.conclusion,
        "summary": tally(request.jobs),
        "note": _note(request),
        "check_url": request.check.url,
        "run_url": origin.run_url,
        "jobs": [_job(job, now) for job in request.jobs],
    }


def _note(request: Request) -> str:
    """Why it ended, or what it still waits for beside its jobs."""
    if not request.outcome:
        return f"Cancelling: {request.stop}" if request.stop else ""
    if request.closed_at is None:
        if pending := [name for name, followup in request.followups.items() if followup.status == "pending"]:
            return f"Still to do: {', '.join(pending)}"
        if request.intent.deployment and not request.check.closed:
            return "Its verdict is not on GitHub yet"
    return "" if request.outcome.conclusion == "success" else request.outcome.reason


def _job(job: Job, now: float) -> Json:
    attempt, outcome = job.attempts[-1] if job.attempts else None, job.outcome
    waiting_for = f"Cancelling: {job.stop.reason}" if job.stop else job.waiting_for
    return {
        "id": job.id,
        "name": job.spec.name,
        "target": job.target,
        "phase": job.phase,
        "conclusion": outcome and outcome.conclusion,
        "cause": outcome and outcome.cause,
        "reason": with_error(outcome.reason, job.findings.error) if outcome else waiting_for,
        "native_id": attempt and attempt.native_id,
        "state": attempt and attempt.state,
        "location": attempt and attempt.location,
        "attempts": len(job.attempts),
        "nodes": job.demand.nodes,
        "node_names": list(attempt.nodes) if attempt else [],
        "gpus": job.demand.gpus,
        "with_children": current_demand(job).model_dump(include={"gpus", "nodes"}),
        "children": [each.model_dump(include=CHILD_FIELDS) for each in attempt.children] if attempt else [],
        "queued_seconds": round(job.queued_seconds(now)),
        "run_seconds": round(job.run_seconds(now)),
        "check_url": job.check.url,
    }


def as_csv(usage: Json) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*usage["by"], *FIGURES])
    for line in usage["usage"]:
        names = (_as_text(line[column]) for column in usage["by"])
        writer.writerow([*names, *(round(line[column], 4) for column in FIGURES)])
    return text.getvalue()


def _as_text(name: str) -> str:
    """An apostrophe keeps a spreadsheet from running a name as a formula, or reading 007 or 1e5 as a number."""
    return f"'{name}" if name.startswith(FORMULA_STARTS) or name[:1].isdigit() else name


def flaky(histories: Iterable[Sequence[JobResult]], since: float, now: float) -> Json:
    jobs: list[Json] = []
    tests: list[Json] = []
    for results in histories:
        for line in _lines(results):
            (tests if "test" in line else jobs).append(line)
    return {
        "version": VERSION,
        "time": now,
        "since": since,
        "jobs": _worst(jobs),
        "tests": _worst(tests),
        "unlisted": max(0, len(jobs) - LISTED) + max(0, len(tests) - LISTED),
    }


def _lines(results: Sequence[JobResult]) -> Iterator[Json]:
    """A failed run costs all its GPU-hours, for each test that failed in it. A run that passed costs none."""
    flakes: defaultdict[str, list[JobResult]] = defaultdict(list)
    for name, result in PastResults(results).flakes():
        flakes[name].append(result)
    for name, runs in flakes.items():
        yield {
            **results[-1].model_dump(include={"repository", "file", "job"}),
            **({} if name == JOB else {"test": name}),
            "flakes": len(runs),
            "runs": len(results),
            "gpu_hours": sum(each.gpu_seconds for each in runs if name in each.failed) / 3600,
        }


def _worst(lines: list[Json]) -> list[Json]:
    return sorted(lines, key=lambda line: (-line["gpu_hours"], -line["flakes"]))[:LISTED]
