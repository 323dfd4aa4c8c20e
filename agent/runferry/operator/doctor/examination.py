"""Runs the checks in the order of the chain, and prints each finding as it comes."""

import os
import shutil
import sys
from collections.abc import AsyncIterator, Iterable
from dataclasses import asdict
from pathlib import Path
from textwrap import fill, indent

import typer

from runferry.errors import InputError
from runferry.model.config.load import load_config
from runferry.model.config.sections import Config
from runferry.operator.doctor import clusters, disk, github, host, policy
from runferry.results.tail import printable
from runferry.results.wording import plural
from runferry.targets.hosts.local import LocalHost
from runferry.targets.interface import Diagnosis

LABELS = {"ok": ("ok", "green"), "warning": ("WARN", "yellow"), "failure": ("FAIL", "red")}
SUBJECT_COLUMNS = 18
MARGIN = " " * (8 + SUBJECT_COLUMNS)


class Report:
    """Collects the findings, and prints each as it comes unless `quiet`."""

    def __init__(self, quiet: bool) -> None:
        self.findings: list[dict[str, str]] = []
        self._quiet = quiet
        self._section = ""

    def count(self, status: str) -> int:
        return sum(each["status"] == status for each in self.findings)

    def summary(self) -> str:
        return f"{plural(self.count('failure'), 'failure')}, {plural(self.count('warning'), 'warning')}."

    def add(self, section: str, found: Iterable[Diagnosis]) -> None:
        self._begin(section)
        for diagnosis in found:
            self.findings.append({"section": section, **asdict(diagnosis)})
            label, colour = LABELS[diagnosis.status]
            text = diagnosis.detail + (f"\nFix: {diagnosis.fix}" if diagnosis.fix else "")
            head = f"  {typer.style(f'{label:<4}', fg=colour)}  {diagnosis.subject:<{SUBJECT_COLUMNS - 1}} "
            self._show(head + indent(_wrapped(printable(text)), MARGIN).lstrip())

    async def follow(self, section: str, found: AsyncIterator[Diagnosis]) -> None:
        self._begin(section)
        async for diagnosis in found:
            self.add(section, [diagnosis])

    def _begin(self, section: str) -> None:
        if section != self._section:
            self._section = section
            self._show(typer.style(section, bold=True))

    def _show(self, text: str) -> None:
        if not self._quiet:
            typer.echo(text)


def _wrapped(text: str) -> str:
    """For a terminal. Paths, keys and links stay whole."""
    if not sys.stdout.isatty():
        return text
    width = max(shutil.get_terminal_size().columns - len(MARGIN) - 1, 40)
    return "\n".join(
        fill(line, width, break_long_words=False, break_on_hyphens=False) for line in text.split("\n")
    )


def read(config_file: Path, report: Report) -> Config | None:
    try:
        return load_config(config_file)
    except InputError as error:
        fix = "Correct it. docs/config.md lists every key. `runferry init` lists what a new set-up lacks."
        report.add("this host", [Diagnosis("config", "failure", str(error), fix)])
        return None


async def examine(config: Config, config_file: Path, report: Report) -> None:
    report.add("this host", host.diagnose(config, config_file))
    if os.access(config.state_dir, os.R_OK):
        report.add("this host", [await disk.measure(LocalHost(), str(config.state_dir))])
    if warnings := list(policy.diagnose(config)):
        report.add("policy", warnings)
    await report.follow("GitHub", github.diagnose(config))
    for name in config.targets:
        await report.follow(f"target {name}", clusters.diagnose_target(config, config_file, name))
    if config.storage or config.registries or config.destinations:
        await report.follow("stores", clusters.diagnose_stores(config))
