"""Shows a request on a terminal: logs scroll by above a live table of its jobs."""

import time
from collections.abc import Sequence

from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from runferry.client.output.view import View, verdict
from runferry.model.protocol.reply import JobReport, Reply
from runferry.results.markdown import one_line
from runferry.results.wording import duration, test_tally, with_error

STYLES = {  # in the order in which jobs get a row when there is not room for all
    "failure": "bold red",
    "timed_out": "bold red",
    "running": "cyan",
    "ending": "cyan",
    "queued": "yellow",
    "submitting": "yellow",
    "waiting": "dim",
    "cancelled": "magenta",
    "success": "green",
    "skipped": "dim",
}
RANKS = {standing: rank for rank, standing in enumerate(STYLES)}
NAME_COLOURS = ("cyan", "magenta", "blue", "yellow", "green")


class LiveView(View):
    """The view for a terminal."""

    def __init__(self, console: Console | None = None) -> None:
        super().__init__()
        self._console = console or Console(highlight=False)
        self._jobs: Sequence[JobReport] = ()
        self._colours: dict[str, str] = {}
        self._name_width = 0
        self._updated_at = time.monotonic()
        self._live = Live(console=self._console, get_renderable=self._table, refresh_per_second=4)

    def write(self, text: str) -> None:
        self._console.print(Text(text), soft_wrap=True)

    def fail(self, message: str) -> None:
        self.close()
        super().fail(message)

    def log(self, job: JobReport, lines: Sequence[str]) -> None:
        colour = self._colours.setdefault(job.slug, NAME_COLOURS[len(self._colours) % len(NAME_COLOURS)])
        name = one_line(job.name, 40).ljust(self._name_width)
        shown = (
            Text.assemble((f"{name} │ ", colour), Text.from_ansi(line) if "\x1b" in line else line)
            for line in lines
        )
        self._console.print(Text("\n").join(shown), soft_wrap=True)

    def update(self, reply: Reply) -> None:
        self._jobs, self._updated_at = reply.jobs or self._jobs, time.monotonic()
        self._name_width = max((len(one_line(job.name, 40)) for job in self._jobs), default=0)
        self._live.start()

    def job_moved(self, job: JobReport) -> None:
        """The table shows it."""

    def job_ended(self, job: JobReport) -> None:
        self.log(job, [f"── {one_line(verdict(job))}"])
        self.explain(job)

    def close(self) -> None:
        self._live.stop()

    def _table(self) -> Table:
        last = Column("", no_wrap=True, ratio=1)
        heads = (Column(head, no_wrap=True) for head in ("Job", "State", "Where", "Time"))
        table = Table(*heads, last, box=None, expand=True, pad_edge=False, title=" ")
        room = max(3, self._console.height // 2 - 3)
        first = {job.slug for job in sorted(self._jobs, key=lambda job: RANKS.get(_standing(job), 0))[:room]}
        for job in self._jobs:
            if job.slug in first:
                table.add_row(*self._row(job))
        if len(self._jobs) > room:
            table.add_row(Text(f"and {len(self._jobs) - room:,} more", "dim"))
        return table

    def _row(self, job: JobReport) -> list[Text]:
        since_update = time.monotonic() - self._updated_at if job.phase == "running" else 0
        seconds = job.queued_seconds if job.cause == "queue_timeout" else job.run_seconds + since_update
        standing, why = _standing(job), with_error(job.reason, job.error)
        return [
            Text(one_line(job.name, 40)),
            Text(one_line(standing).replace("_", " "), STYLES.get(standing, "")),
            Text(one_line(f"{job.target} {job.native_id or ''}", 24)),
            Text(duration(seconds) if job.attempts else ""),
            Text(one_line(why or job.waiting_for or (test_tally(job.tests) if job.tests else ""))),
        ]


def _standing(job: JobReport) -> str:
    return job.conclusion or job.phase
