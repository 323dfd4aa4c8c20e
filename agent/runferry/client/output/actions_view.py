"""Shows a request in a workflow's log: one group for each job, in which no line is a command.

Groups cannot interleave. So one job at a time is shown live, and the others' lines wait in files.
"""

import secrets
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from runferry.client.output.view import PASSING, View, clean, explanation, verdict
from runferry.model.protocol.reply import JobReport
from runferry.results.markdown import one_line
from runferry.results.tail import printable


class ActionsView(View):
    """The view for a workflow's log."""

    def __init__(self) -> None:
        super().__init__()
        self._folder = tempfile.TemporaryDirectory(prefix="runferry-")
        self._held: dict[str, tuple[JobReport, Path]] = {}
        self._live: str | None = None  # the slug of the job whose group is open
        self._token = ""
        self._ended: set[str] = set()
        self._unannounced: list[JobReport] = []  # they ended while another job's group was open

    def write(self, text: str) -> None:
        super().write(_defused(text))

    def fail(self, message: str) -> None:
        self.close()
        print(_defused(_command("error title=runferry", clean(message))), file=sys.stderr, flush=True)

    def log(self, job: JobReport, lines: Sequence[str]) -> None:
        lines = [_with_own_colour(line) if "\x1b" in line else line for line in lines]
        if self._live is None and job.slug not in self._ended:
            self._open(job)
        if self._live == job.slug:
            self.write("\n".join(lines))
            return
        if job.slug not in self._held:
            self._held[job.slug] = job, Path(self._folder.name, secrets.token_hex(8))
        with self._held[job.slug][1].open("a", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)

    def job_ended(self, job: JobReport) -> None:
        self._ended.add(job.slug)
        if self._live not in (None, job.slug):
            self._unannounced.append(job)
            self.say(f"{job.name}: {verdict(job)}")
            return
        self._unannounced.insert(0, job)
        self._catch_up()
        running = [job for job, _ in self._held.values() if job.slug not in self._ended]
        if running:
            self._open(running[0])

    def close(self) -> None:
        self._catch_up()
        for job, _ in list(self._held.values()):
            self._open(job)
            self._end_group()
        self._folder.cleanup()

    def _catch_up(self) -> None:
        self._end_group()
        for job in self._unannounced:
            if job.slug in self._held:
                self._open(job)
                self._end_group()
            self._announce(job)
        self._unannounced.clear()

    def _announce(self, job: JobReport) -> None:
        if job.conclusion in (*PASSING, "cancelled"):
            super().job_ended(job)
        else:
            lines = [f"{job.name}: {verdict(job)}", *explanation(job)]
            self.write(_command("error", "\n".join(one_line(line) for line in lines)))
            for line in printable(job.excerpt).splitlines():  # its group is closed, so these are shown again
                self.write(f"| {line}")

    def _open(self, job: JobReport) -> None:
        self._live, self._token = job.slug, secrets.token_hex(16)
        self.write(_command("group", one_line(job.name, 200)))
        self.write(_command("stop-commands", self._token))
        if held := self._held.pop(job.slug, None):
            with held[1].open(encoding="utf-8") as file:
                while lines := file.readlines(1 << 16):
                    self.write("".join(lines).removesuffix("\n"))
            held[1].unlink()

    def _end_group(self) -> None:
        if self._live is not None:
            self.write(_command(self._token))
            self.write(_command("endgroup"))
            self._live = None


def _command(name: str, value: str = "") -> str:
    escaped = value.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
    return f"::{name}::{escaped}"


def _with_own_colour(line: str) -> str:
    """A line's colour ends with it, and is dropped where it would hide a command from `_defused`."""
    plain = printable(line)
    return plain if "##[" in plain else f"{line}\x1b[0m"


def _defused(text: str) -> str:
    """The runner obeys `##[` anywhere in a line, and its page renders it even while commands are stopped."""
    return text.replace("##[", "## [")
