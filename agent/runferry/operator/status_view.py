"""Shows the data of `status` to a person, trouble first."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from runferry.model.common.base import Json
from runferry.results.markdown import one_line
from runferry.results.wording import duration, plural

JOBS_SHOWN = 12  # of each request in the overview
NODES_SHOWN = 5  # beside those that are avoided
REFUSAL_SECONDS = 24 * 3600
COLOURS = {
    **dict.fromkeys(("success", "up"), "green"),
    **dict.fromkeys(("failure", "timed_out", "down"), "red"),
    **dict.fromkeys(("waiting", "queued", "unknown"), "yellow"),
    "running": "cyan",
}
ORDER = ("failure", "timed_out", "running", "queued", "waiting")

View = Iterator[RenderableType]


def overview(data: Json) -> View:
    yield _daemon(data)
    yield from (_text(f"! {line}", "bold red") for line in _troubles(data))
    for each in data["budgets"]:
        left = f"{each['remaining']:,} of {each['limit']:,}"
        yield _text(f"GitHub quota: {left} left ({each['resource']}, installation {each['installation']})")
    yield ""
    columns = ("name", "kind", "state", "running", "queued", "waiting", "max_jobs")
    rows = ([target[key] for key in columns] for target in data["targets"])
    yield _table(("TARGET", "KIND", "STATE", "RUNNING", "QUEUED", "WAITING", "MAX"), rows)
    yield from _nodes(data["nodes"], data["time"])
    live = [each for each in data["requests"] if not each["closed"]]
    for request in live:
        yield ""
        yield from _request(request, data["time"], JOBS_SHOWN)
    if not live:
        yield "\nNo request is open."
    yield from _past(data)


def details(data: Json) -> View:
    request, job = data["request"], data.get("job")
    if data["daemon"]["state"] != "running" and not request["closed"]:
        yield _daemon(data)
    if not job:
        yield from _request(request, data["time"], len(request["jobs"]))
        links = (("Check", request["check_url"]), ("Workflow run", request["run_url"]))
        yield from (_text(f"{label}: {url}") for label, url in links if url)
        return
    facts = {
        "Job": f"{job['name']} ({job['id']})",
        "State": job["conclusion"] or job["phase"],
        "Why": job["reason"],
        "Request": f"{request['name']} ({request['id']}) of {_origin(request)}",
        "Target": job["target"] + (f", as {job['native_id']}" if job["native_id"] else ""),
        "Scheduler": job["state"],
        "Nodes": ", ".join(job["node_names"]),
        "Time": f"waited {duration(job['queued_seconds'])}, ran {duration(job['run_seconds'])}",
        "Files": job["location"],
        "Check": job["check_url"] or request["check_url"],
    }
    yield from (_text(f"{label + ':':<11}{value}", keep=True) for label, value in facts.items() if value)
    yield ""
    yield from (_text(f"{_date(each['at'])}  {each['text']}", keep=True) for each in job["timeline"])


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
            yield f"{each['name']} is drained, so its jobs wait" + (
                each["drained"] and f": {each['drained']}"
            )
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


def _request(request: Json, now: float, most: int) -> View:
    age = duration(now - request["admitted_at"])
    yield _text(f"{request['id']} {request['name']}: {request['summary']}", "bold")
    yield _text(f"{_origin(request)}, {age} ago" + (f". {request['note']}" if request["note"] else ""))
    jobs = request["jobs"]
    if len(jobs) > most:
        jobs = sorted(jobs, key=lambda job: (*ORDER, _state(job)).index(_state(job)))
    rows = (
        [job["name"], _state(job), job["target"], job["native_id"] or "-", _time(job), job["reason"]]
        for job in jobs[:most]
    )
    yield _table(("NAME", "STATE", "TARGET", "ID", "TIME", "WHY"), rows)
    if len(jobs) > most:
        yield f"and {len(jobs) - most:,} more: runferry status {request['id']}"


def _past(data: Json) -> View:
    now = data["time"]
    if closed := [each for each in reversed(data["requests"]) if each["closed"]]:
        rows = (
            [
                each["id"],
                each["name"],
                each["repository"],
                each["conclusion"],
                duration(now - each["ended_at"]),
            ]
            for each in closed
        )
        yield ""
        yield _table(("FINISHED", "NAME", "REPOSITORY", "STATE", "AGO"), rows)
    if refusals := [each for each in reversed(data["refusals"]) if now - each["at"] < REFUSAL_SECONDS]:
        rows = ([each["repository"], duration(now - each["at"]), each["reason"]] for each in refusals)
        yield ""
        yield _table(("REFUSED", "AGO", "WHY"), rows)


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


def _text(value: object, style: str = "", keep: bool = False) -> Text:
    """Names and reasons are users' text: never markup, and never an escape sequence. `keep` keeps the spacing."""
    words = str(value).split(" ") if keep else [str(value)]
    return Text(" ".join(one_line(word, 2000) for word in words), style=style)


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        cells = zip(headers, row, strict=True)
        table.add_row(
            *(_text(cell, COLOURS.get(str(cell), "") if name == "STATE" else "") for name, cell in cells)
        )
    return table
