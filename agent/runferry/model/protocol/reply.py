"""The machine-readable part of the summary check. docs/protocol.md describes it.

One page holds the request's state, a record of each job, and as much of the logs as still fits.
Records that take too much of it are thinned while the request runs, and move to further pages at its end.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from pydantic import JsonValue, RootModel

from runferry.errors import InputError
from runferry.model.common.base import Json, Value
from runferry.model.data.outcome import Measurement, TestCase, TestCounts
from runferry.model.data.state import Job, Request
from runferry.model.protocol import sealing
from runferry.model.protocol.payload import pack, unpack

VERSION = 1
PAGE_ROOM = 65_000  # of the 65,535 bytes that GitHub allows
RECORDS_ROOM = 48_000  # the rest of the first page is kept for log tails
SUMMARIES_ROOM = 100_000  # characters, which the jobs that wrote a summary share
MAX_PAGES = 20
MAX_NODES = 256  # of one job
MAX_INFLATED_BYTES = 64_000_000
SMALLEST_SHARE = 500  # characters of a log's tail; less would show nothing useful
DUPLICATE = "(duplicate) "  # starts the name of a check whose daemon has left the request to another
CAPTION = "This section holds data for `runferry submit`."


@dataclass(frozen=True)
class Tail:
    """The last lines of one job's log."""

    first_line: int  # the number of the text's first line in the whole log, from 0
    text: str  # already readable, with its colour codes; its last line may be unfinished

    def cut_to(self, characters: int) -> "Tail":
        """Keep the last whole lines that fit, or else the end of the last line."""
        start = len(self.text) - characters
        if start <= 0:
            return self
        whole = self.text.find("\n", start - 1, -1) + 1
        text = self.text[whole:] if whole else "…" + self.text[start:]
        return Tail(self.first_line + self.text.count("\n", 0, whole or start), text)


def share_out(wanted: Mapping[str, tuple[int, Tail]], characters: int) -> dict[str, Tail]:
    """Give each (weight, tail) a share by its weight. What a short tail leaves goes to the others."""
    chosen = []
    spare = characters
    for key, (weight, tail) in sorted(wanted.items(), key=lambda item: -item[1][0]):
        least = min(len(tail.text), SMALLEST_SHARE)
        if 0 < least <= spare:
            spare -= least
            chosen.append((key, weight, tail, least))
    weights = sum(weight for _, weight, _, _ in chosen)
    kept = {}
    for key, weight, tail, least in sorted(chosen, key=lambda each: (len(each[2].text) - each[3]) / each[1]):
        more = min(len(tail.text) - least, spare * weight // weights)
        kept[key] = tail.cut_to(least + more)
        spare -= more
        weights -= weight
    return kept


class JobReport(Value):
    """One job, as the client sees it.

    Its phase and conclusion are plain strings, since a newer daemon may know more.
    """

    name: str
    slug: str
    matrix: dict[str, JsonValue] = {}
    conclusion: str | None = None
    cause: str | None = None
    reason: str = ""
    error: str = ""  # from its log or tests
    state: str | None = None
    exitcode: int | None = None
    native_id: str | None = None
    attempts: int = 0
    queued_seconds: int = 0
    run_seconds: int = 0
    tests: TestCounts | None = None
    reused_from: str | None = None  # the request whose pass was carried over
    key: str = ""  # set if another job needs it
    needs: tuple[str, ...] = ()  # keys
    nodes: tuple[str, ...] = ()  # where a job that failed ran last
    target: str = ""
    phase: str = "done"
    waiting_for: str = ""
    log_lines: int = 0
    details: str = ""
    excerpt: str = ""  # the lines of its log around its error
    failures: tuple[TestCase, ...] = ()
    notes: tuple[str, ...] = ()
    measurements: tuple[Measurement, ...] = ()
    new_baseline: dict[str, JsonValue] | None = None
    outputs: dict[str, str] = {}
    summary: str = ""  # the job's own Markdown, which is not yet safe to show

    @property
    def done(self) -> bool:
        return self.phase == "done"


class FollowupReport(Value):
    """How a followup stands."""

    status: str
    summary: str = ""
    url: str | None = None


class Reply(Value):
    """A request, as the client sees it."""

    request: str
    name: str = ""
    state: str = "running"  # then "cancelling", "done"
    conclusion: str | None = None
    reason: str = ""
    link: str | None = None  # sealed to the request's `reply_key`
    steps: dict[str, FollowupReport] = {}
    notes: tuple[str, ...] = ()
    job_count: int = 0  # `jobs` may hold fewer while the request runs
    jobs: tuple[JobReport, ...] = ()
    tails: dict[str, Tail] = {}  # by slug
    pages: int = 1  # above 1, `jobs` is empty: the further pages hold it

    @property
    def outputs(self) -> dict[str, dict[str, str]]:
        """By slug, for the jobs that wrote any."""
        return {job.slug: job.outputs for job in self.jobs if job.outputs}


def page_name(check_name: str, number: int) -> str:
    """The name of the check that holds a further page. The summary check is page 1."""
    return f"{check_name} / (reply, page {number})"


def encode_reply(request: Request, tails: Mapping[str, Tail], now: float) -> list[str]:
    """`tails` is keyed by job id. Further pages are the same on every call once the request has ended."""
    head = _head(request)
    needed = {key for job in request.jobs for key in job.spec.needs}
    handed = _outputs_and_summaries(request.jobs) if request.outcome else {}
    records = [_record(job, now) | _extras(job, needed) | handed.get(job.id, {}) for job in request.jobs]
    packed = _pack(records)
    further: list[str] = []
    if len(packed) > RECORDS_ROOM:
        if request.outcome:
            records, further = [], _further_pages(request, packed, now)
        else:
            records = _thinned(request.jobs, now)
        packed = _pack(records)
    head |= {"jobs": records, "pages": 1 + len(further)}
    first = _fill_with_tails(head, PAGE_ROOM - len(packed), request.jobs, tails)
    return [f"{CAPTION}\n\n<!-- runferry-reply {VERSION} {first} -->", *further]


def decode_reply(text: str | None) -> Reply | None:
    """Read a summary check's `output.text`. `None` where it holds no reply."""
    found = re.search(r"<!-- runferry-reply (\d{1,9}) (\S*) -->", text or "")
    if not found:
        return None
    if int(found[1]) != VERSION:
        raise InputError(
            f"the daemon's reply has version {found[1]}; this client reads {VERSION}: upgrade it"
        )
    return unpack(found[2], Reply, "the daemon's reply", MAX_INFLATED_BYTES)


def join_pages(reply: Reply, texts: Sequence[str]) -> Reply | None:
    """Add the jobs from the further pages among `texts`. `None` while one is missing."""
    pattern = rf"<!-- runferry-page {re.escape(reply.request)} (\d+) (\S*) -->"
    pieces = dict(re.findall(pattern, "\n".join(texts)))
    numbers = [str(number) for number in range(2, reply.pages + 1)]
    if not pieces.keys() >= set(numbers):
        return None
    packed = "".join(pieces[number] for number in numbers)
    jobs = unpack(packed, RootModel[tuple[JobReport, ...]], "the daemon's reply", MAX_INFLATED_BYTES)
    return reply.model_copy(update={"jobs": jobs.root, "pages": 1})


def _pack(value: object) -> str:
    return pack(json.dumps(value, separators=(",", ":"), ensure_ascii=False))


def _head(request: Request) -> Json:
    outcome, key = request.outcome, request.intent.submission.reply_key
    return {
        "request": request.id,
        "name": request.intent.settings.name[:200],
        "state": "done" if outcome else "cancelling" if request.stop else "running",
        "conclusion": outcome.conclusion if outcome else None,
        "reason": (outcome.reason if outcome else request.stop or "")[:500],
        "link": _sealed(key, request.link) if key and request.link else None,
        "steps": {
            name: {"status": each.status, "summary": each.summary[:300], "url": each.url}
            for name, each in request.followups.items()
        },
        "notes": [note[:500] for note in request.notes],
        "job_count": len(request.jobs),
    }


@lru_cache(maxsize=256)  # sealing is random, and a reply should change only when there is news
def _sealed(key: str, link: str) -> str | None:
    try:
        return sealing.seal(key, link)
    except InputError:
        return None  # a client's bad key costs it the link, not the verdict


def _record(job: Job, now: float) -> Json:
    outcome, tests = job.outcome, job.findings.tests
    attempt = job.attempts[-1] if job.attempts else None
    record: Json = {
        "name": job.spec.name,
        "slug": job.spec.slug,
        "matrix": job.spec.matrix,
        "target": job.target,
        "phase": job.phase,
        "native_id": attempt and attempt.native_id,
        "state": attempt and attempt.state,
        "attempts": len(job.attempts),
        "queued_seconds": round(job.queued_seconds(now)),
        "run_seconds": round(job.run_seconds(job.ended_at or now)),
        "log_lines": job.log.lines,
        "tests": tests and tests.counts.model_dump(),
    }
    if source := job.reused_from:
        record["reused_from"], record["native_id"] = source.request_id, source.native_id
    if outcome:
        record["conclusion"], record["cause"] = outcome.conclusion, outcome.cause
        record["reason"], record["exitcode"] = outcome.reason[:500], outcome.exitcode
        record["error"] = job.findings.error
        record["state"] = outcome.state or record["state"]
    else:
        record["waiting_for"] = job.waiting_for[:300]
    return {key: value for key, value in record.items() if value not in (None, "", {})}


def _extras(job: Job, needed: set[str]) -> Json:
    findings = job.findings
    failures = findings.tests.failures[:5] if findings.tests else ()
    has_failed = job.outcome and job.outcome.conclusion in ("failure", "timed_out")
    extras = {
        "key": job.spec.key in needed and job.spec.key,
        "needs": job.spec.needs,
        "details": job.outcome.details[:2000] if job.outcome else "",
        "excerpt": findings.first_error if has_failed else "",
        "nodes": job.attempts[-1].nodes[:MAX_NODES] if job.attempts and has_failed else (),
        "failures": [
            {"name": case.name[:300], "message": case.message[:300], "file": case.file, "line": case.line}
            for case in failures
        ],
        "notes": [note[:300] for note in (*job.demand.notes, *findings.notes)[:5]],
        "measurements": [each.model_dump(exclude={"trend"}) for each in findings.measurements],
        "new_baseline": findings.new_baseline,
    }
    return {key: value for key, value in extras.items() if value}


def _outputs_and_summaries(jobs: Sequence[Job]) -> dict[str, Json]:
    """Each job's outputs and summary, by its id.

    They are sent only with the verdict, to leave room for logs until then.
    """
    room = SUMMARIES_ROOM // max(1, sum(bool(job.findings.summary) for job in jobs))
    found = {}
    for job in jobs:
        summary = job.findings.summary
        if len(summary) > room:
            summary = f"{summary[:room]}\n\n… The job's check has the rest."
        parts = {"outputs": job.findings.outputs, "summary": summary}
        found[job.id] = {key: value for key, value in parts.items() if value}
    return found


def _weight(job: Job) -> int:
    """A job's share of the reply's room: a failed job gets most, then one that runs."""
    if job.outcome:
        return 16 if job.outcome.conclusion in ("failure", "timed_out") else 2
    return 8 if job.phase in ("running", "ending") else 1


def _thinned(jobs: Sequence[Job], now: float) -> list[Json]:
    records = [_record(job, now) for job in sorted(jobs, key=_weight, reverse=True)]
    while (size := len(_pack(records))) > RECORDS_ROOM:
        records = records[: int(len(records) * 0.9 * RECORDS_ROOM / size)]
    return records


def _further_pages(request: Request, packed: str, now: float) -> list[str]:
    if len(packed) > (MAX_PAGES - 1) * PAGE_ROOM:
        note = {"notes": ["The reply had no room for details: see the checks."]}
        packed = _pack([_record(job, now) | note for job in request.jobs])
    pieces = (packed[start : start + PAGE_ROOM] for start in range(0, len(packed), PAGE_ROOM))
    return [
        f"{CAPTION}\n\n<!-- runferry-page {request.id} {number} {piece} -->"
        for number, piece in enumerate(pieces, start=2)
    ]


def _fill_with_tails(head: Json, room: int, jobs: Sequence[Job], tails: Mapping[str, Tail]) -> str:
    wanted = {job.spec.slug: (_weight(job), tails[job.id]) for job in jobs if job.id in tails}
    characters = room * 4  # a guess at how well logs compress; corrected below
    while True:
        kept = share_out(wanted, characters)
        packed = _pack(head | {"tails": {slug: vars(tail) for slug, tail in kept.items()}})
        if len(packed) <= PAGE_ROOM or not kept:
            return packed
        used = sum(len(tail.text) for tail in kept.values())
        characters = int(min(used, characters) * 0.9 * room / (room + len(packed) - PAGE_ROOM))
