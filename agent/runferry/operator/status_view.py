"""Shows the data of `status` and `list` to a person, trouble first."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from rich.console import Console, Group, RenderableType
from rich.segment import SegmentLines
from rich.table import Table
from rich.text import Text

from runferry.model.common.base import Json
from runferry.results.markdown import one_line
from runferry.results.wording import duration, plural

JOBS_SHOWN = 100  # in the overview
NOTES_SHOWN = 4  # the lines on why jobs wait, and as many on requests
NODES_SHOWN = 5  # beside those that are avoided
WHY_COLUMNS = 120  # a narrower terminal gets the reasons below the table
PIPE_COLUMNS = 1000  # so that grep sees whole lines
REFUSAL_SECONDS = 24 * 3600
COLOURS = {
    **dict.fromkeys(("success", "up"), "green"),
    **dict.fromkeys(("failure", "timed_out", "down", "refused", "lost"), "red"),
    **dict.fromkeys(("waiting", "queued", "unknown", "held"), "yellow"),
    **dict.fromkeys(("running", "open"), "cyan"),
}
# The overview lists the jobs in these states, in this order.
ORDER = ("running", "ending", "queued", "submitting", "failure", "timed_out", "waiting")
JOB_HEADERS = ("JOB", "STATE", "TARGET", "ID", "GPUS", "NODES", "TIME")

View = Iterator[RenderableType]


def show(console: Console, page: Group) -> None:
    if console.is_terminal:
        console.print(page)
        return
    for line in console.render_lines(page, console.options.update_width(PIPE_COLUMNS), pad=False):
        print("".join(segment.text for segment in line).rstrip(), flush=True)


def cropped(page: Group, console: Console) -> RenderableType:
    """For a screen that cannot scroll."""
    lines, room = console.render_lines(page, pad=False), console.height - 1
    if len(lines) <= console.height:
        return page
    return Group(SegmentLines(lines[:room], new_lines=True), f"and {len(lines) - room:,} more lines")


def fitted_overview(data: Json, console: Console, to_screen: bool) -> View:
    """With `to_screen`, the jobs get the lines of the terminal that the rest leaves them."""
    is_wide, most = console.width >= WHY_COLUMNS or not console.is_terminal, JOBS_SHOWN
    if to_screen and console.is_terminal:
        most = 1 + max(0, console.height - len(console.render_lines(Group(*_overview(data, 1, is_wide)))))
    return _overview(data, most, is_wide)


def _overview(data: Json, most_jobs: int, is_wide: bool) -> View:
    yield _daemon(data)
    yield from (_text(f"A standby waits on {each['host']}") for each in data["daemon"]["standbys"])
    yield from (_text(f"! {line}", "bold red") for line in _troubles(data))
    for each in data["budgets"]:
        left = f"{each['remaining']:,} of {each['limit']:,}"
        yield _text(f"GitHub quota: {left} left ({each['resource']}, installation {each['installation']})")
    yield ""
    columns = ("name", "kind", "state", "running", "gpus", "queued", "waiting", "max_jobs")
    rows = ([target[key] for key in columns] for target in data["targets"])
    yield _table(("TARGET", "KIND", "STATE", "RUNNING", "GPUS", "QUEUED", "WAITING", "MAX"), rows)
    yield from _nodes(data["nodes"], data["time"])
    yield ""
    yield from _open_requests([each for each in data["requests"] if not each["closed"]], most_jobs, is_wide)
    for each in data["refusals"][-1:]:
        if (age := data["time"] - each["at"]) < REFUSAL_SECONDS:
            yield _text(
                f"The last refusal, {duration(age)} ago in {each['repository']}: {each['reason'][:300]}"
            )


def details(data: Json) -> View:
    request, job = data["request"], data.get("job")
    if "admitted_at" not in request:
        yield from _unadmitted(request)
        return
    if data["daemon"]["state"] != "running" and not request["closed"]:
        yield _daemon(data)
    if not job:
        yield from _request(request, data["time"])
        return
    yield from _facts(
        Job=f"{job['name']} ({job['id']})",
        State=_state(job),
        Why=job["reason"],
        Request=f"{request['name']} ({request['id']}) of {_origin(request)}",
        Target=job["target"] + (f", as {job['native_id']}" if job["native_id"] else ""),
        Scheduler=job["state"],
        Nodes=", ".join(job["node_names"]),
        Time=f"waited {duration(job['queued_seconds'])}, ran {duration(job['run_seconds'])}",
        Files=job["location"],
        Check=job["check_url"] or request["check_url"],
    )
    if children := [[str(each[key]) for key in ("id", "state", "gpus", "name")] for each in job["children"]]:
        yield from ("", _table(("SUBMITTED", "STATE", "GPUS", "NAME"), children, cut=("NAME",)))
    yield ""
    yield from (_text(f"{_date(each['at'])}  {each['text']}", keep=True) for each in job["timeline"])


def listed(data: Json) -> View:
    rows = [
        [
            each["id"] or "-",
            f"{datetime.fromtimestamp(each['at']):%m-%d %H:%M}",
            each["state"],
            each["repository"],
            f"#{each['pull']}" if each["pull"] else (each["sha"] or "-")[:7],
            each["actor"] or "-",
            each["name"] or "-",
        ]
        for each in data["requests"]
    ]
    headers = ("REQUEST", "TIME", "STATE", "REPOSITORY", "FOR", "ACTOR", "NAME")
    yield _table(headers, rows, cut=("REPOSITORY", "ACTOR", "NAME")) if rows else "No request fits."
    if data["has_more"]:
        yield "There are more. Raise --limit to see them."


def usage(data: Json) -> View:
    lines = data["usage"]
    yield f"Since {_date(data['since'])}\n"
    total = {key: sum(line[key] for line in lines) for key in ("jobs", "node_hours", "gpu_hours")}
    rows = (
        [
            *(line.get(column, "") for column in data["by"]),
            line["jobs"],
            f"{line['node_hours']:,.2f}",
            f"{line['gpu_hours']:,.2f}",
        ]
        for line in (*lines, {data["by"][0]: "Total", **total})
    )
    yield _table((*map(str.upper, data["by"]), "JOBS", "NODE-HOURS", "GPU-HOURS"), rows)
    if saved := sum(line["saved_gpu_hours"] for line in lines):
        yield f"\nRe-runs and reuse saved {saved:,.2f} GPU-hours."
    if uncounted := sum(line["uncounted_jobs"] for line in lines):
        yield f"\nNodes or GPUs could not be counted for {plural(uncounted, 'job')}."


def flaky(data: Json) -> View:
    yield f"On default branches since {_date(data['since'])}"
    if not (data["jobs"] or data["tests"]):
        yield "\nNothing has both failed and passed on the same code."
    for lines, keys in ((data["jobs"], ["job"]), (data["tests"], ["test", "job"])):
        columns = [*keys, "file", "repository"]
        rows = [
            [
                *(each[key] for key in columns),
                f"{each['flakes']} of {each['runs']}",
                f"{each['gpu_hours']:,.2f}",
            ]
            for each in lines
        ]
        if rows:
            yield ""
            yield _table((*map(str.upper, columns), "FLAKY RUNS", "GPU-HOURS"), rows)
    if data["unlisted"]:
        yield f"and {data['unlisted']:,} more"


def _daemon(data: Json) -> Text:
    daemon, now = data["daemon"], data["time"]
    if daemon["state"] == "running":
        place = f"on {daemon['host']} (pid {daemon['pid']}) for {duration(now - daemon['started_at'])}"
        return _text(f"runferry {daemon['version']} is running {place}, queue {daemon['queue']}", "bold")
    if "host" not in daemon:
        return _text("The daemon has not run yet. Start it: systemctl --user start runferry", "bold red")
    what = "is not running" if daemon["state"] == "stopped" else "is silent"
    seen = f"It was last seen on {daemon['host']} at {_date(daemon['written_at'])}"
    return _text(f"The daemon {what}, so this may be out of date. {seen}.", "bold red")


def _troubles(data: Json) -> Iterator[str]:
    for reason in data["holds"].values():
        yield f"No new request is admitted: {reason}"
    if rejected := data["rejected_reload"]:
        yield f"The reload at {_date(rejected['at'])} was rejected, so the old config stays: {rejected['error']}"
    for each in data["targets"]:
        if each["drained"] is not None:
            why = f": {each['drained']}" if each["drained"] else ""
            yield f"{each['name']} is drained, so its jobs wait{why}"
    for each in data["outages"]:
        name = f"{each['service']} {each['name']}".strip()
        yield f"{name} has been failing for {duration(data['time'] - each['since'])}: {each['error']}"
    for name in data["missing_repositories"]:
        yield f"The GitHub App is not installed on {name}"
    if data["stuck_loops"]:
        yield f"Stuck, so restart the daemon: {', '.join(data['stuck_loops'])}"


def _nodes(nodes: list[Json], now: float) -> View:
    rows = []
    for node in nodes[: NODES_SHOWN + sum(bool(node["avoided"]) for node in nodes)]:
        span, why = "no", ""
        if avoided := node["avoided"]:
            span = f"for {duration(avoided['until'] - now)}" if avoided["until"] else "until cleared"
            why = avoided["evidence"]
        rows.append([node["name"], node["target"], node["failures"], span, why])
    if rows:
        yield ""
        yield _table(("NODE", "TARGET", "FAILURES IN 24H", "AVOIDED", "WHY"), rows)
    if len(nodes) > len(rows):
        yield f"and {len(nodes) - len(rows):,} more: runferry status --json"


def _open_requests(requests: list[Json], most_jobs: int, is_wide: bool) -> View:
    """One row for each job that has yet to end, or has failed."""
    if not requests:
        yield "No request is open. `runferry list` shows the earlier ones."
        return
    jobs = [(request, job) for request in requests for job in request["jobs"] if _state(job) in ORDER]
    jobs.sort(key=lambda pair: ORDER.index(_state(pair[1])))
    rows = [
        [f"{request['id'][:6]} {request['name']}", *_job_cells(job), *[job["reason"]] * is_wide]
        for request, job in jobs[:most_jobs]
    ]
    if rows:
        headers = ("REQUEST", *JOB_HEADERS, *["WHY"] * is_wide)
        yield _table(headers, rows, cut=("REQUEST", "JOB", "TARGET", "ID", "WHY"))
    if len(jobs) > most_jobs:
        yield f"and {len(jobs) - most_jobs:,} more jobs, of {plural(len(requests), 'open request')} in all"
    waiting = defaultdict(list)
    for _, job in () if is_wide else jobs:
        if job["reason"] and not job["conclusion"]:
            waiting[job["reason"]].append(job["name"])
    reasons = [
        f"{names[0] if len(names) == 1 else plural(len(names), 'job')}: {reason}"
        for reason, names in sorted(waiting.items(), key=lambda pair: -len(pair[1]))
    ]
    notes = [f"{each['id'][:6]} {each['name']}: {each['note']}" for each in requests if each["note"]]
    for lines, noun in ((reasons, "more reason"), (notes, "more request")):
        yield from (_text(line, is_cut=True) for line in lines[:NOTES_SHOWN])
        if len(lines) > NOTES_SHOWN:
            yield f"and {plural(len(lines) - NOTES_SHOWN, noun)}"


def _request(request: Json, now: float) -> View:
    age = duration(now - request["admitted_at"])
    yield _text(f"{request['id']} {request['name']}: {request['summary']}", "bold")
    yield _text(f"{_origin(request)}, {age} ago" + (f". {request['note']}" if request["note"] else ""))
    yield _table((*JOB_HEADERS, "WHY"), ([*_job_cells(job), job["reason"]] for job in request["jobs"]))
    links = (("Check", request["check_url"]), ("Workflow run", request["run_url"]))
    yield from (_text(f"{label}: {url}") for label, url in links if url)


def _unadmitted(entry: Json) -> View:
    return _facts(
        Request=f"{entry['name'] or 'unreadable'} ({entry['id']})",
        State=entry["state"],
        Why=entry["reason"],
        From=_origin(entry) if entry["actor"] else f"{entry['repository']}, with no proof of its origin",
        Commit=entry["sha"],
        Posted=_date(entry["at"]),
    )


def _facts(**facts: object) -> View:
    return (_text(f"{label + ':':<11}{value}", keep=True) for label, value in facts.items() if value)


def _job_cells(job: Json) -> list[object]:
    counts = ("?" if (count := job["with_children"][key]) is None else count for key in ("gpus", "nodes"))
    return [job["name"], _state(job), job["target"], job["native_id"] or "-", *counts, _time(job)]


def _origin(request: Json) -> str:
    ref = request["ref"].removeprefix("refs/heads/")
    return f"{request['repository']} at {ref}, {request['event']} by {request['actor']}"


def _state(job: Json) -> str:
    return str(job["conclusion"] or job["phase"])


def _time(job: Json) -> str:
    is_waiting = job["phase"] in ("waiting", "submitting", "queued")
    return duration(job["queued_seconds"] if is_waiting else job["run_seconds"])


def _date(time: float) -> str:
    return f"{datetime.fromtimestamp(time):%Y-%m-%d %H:%M:%S}"


def _text(value: object, style: str = "", keep: bool = False, is_cut: bool = False) -> Text:
    """Names and reasons are users' text: never markup, and never an escape sequence.

    `keep` keeps the spacing. Text that `is_cut` takes one line at most.
    """
    words = str(value).split(" ") if keep else [str(value)]
    text = " ".join(one_line(word, 2000) for word in words)
    return Text(text, style=style, no_wrap=is_cut, overflow="ellipsis" if is_cut else "fold")


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]], cut: Sequence[str] = ()) -> Table:
    """If there are columns to `cut`, only they shrink, and each row is one line. Otherwise cells wrap."""
    table = Table(box=None, pad_edge=False, header_style="dim", padding=(0, 1, 0, 0) if cut else (0, 1))
    for header in headers:
        table.add_column(_text(header, is_cut=bool(cut)), no_wrap=bool(cut) and header not in cut)
    for row in rows:
        cells = []
        for header, value in zip(headers, row, strict=True):
            colour = COLOURS.get(str(value), "") if header == "STATE" else ""
            cells.append(_text(value, colour, is_cut=bool(cut)))
        table.add_row(*cells)
    return table
