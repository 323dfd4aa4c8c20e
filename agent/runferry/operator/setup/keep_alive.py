"""Keeps the daemon alive without systemd: cron or Slurm's scrontab starts a standby daemon again and again."""

import shlex
import subprocess
import tempfile
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from runferry.errors import InputError
from runferry.model.config.sections import Config, SlurmConfig
from runferry.operator.setup import texts
from runferry.targets.shell import assignments

SCRIPT = "keep-alive.sh"
LOG_FILE = "daemon.log"
COMMAND_SECONDS = 60
DISABLED = "#DISABLED"  # how Slurm marks the lines of an entry whose job was cancelled


class Keeper(StrEnum):
    """What starts the daemon again when it has died."""

    SYSTEMD = "systemd"
    CRON = "cron"
    SCRONTAB = "scrontab"

    @property
    def program(self) -> str:
        return "crontab" if self is Keeper.CRON else "scrontab"


def script_text(config_file: Path, config: Config) -> str:
    """Does what the unit does for the daemon."""
    command = [*texts.serve_command(config_file), "--standby", "--log-file", str(config.state_dir / LOG_FILE)]
    values = {"environment": str(config_file.with_name(texts.ENVIRONMENT)), "command": shlex.join(command)}
    return f"#!/bin/sh\n{assignments(values)}{Path(__file__).with_name(SCRIPT).read_text()}"


def schedule(keeper: Keeper, script: Path, config: Config) -> bool:
    """Add the script to the user's table, whose other lines stay. False if it was there."""
    table = _read_table(keeper)
    if _runs(keeper, table, script):
        return False
    lines = table.splitlines()
    if entry := _disabled_entry(lines, script):  # it keeps the options that the operator gave it
        lines[entry] = [line.removeprefix(DISABLED).lstrip(": ") for line in lines[entry]]
    else:
        lines += _entry(keeper, script, config)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", errors="surrogateescape") as file:
        print(*lines, sep="\n", file=file, flush=True)
        done = _run(keeper, file.name)
    if done.returncode:
        raise InputError(f"{keeper.program} refused the entry: {done.stderr.strip()}")
    return True


def scheduled_by(script: Path) -> Keeper | None:
    for keeper in (Keeper.CRON, Keeper.SCRONTAB):
        with suppress(InputError):  # the host lacks this program
            if _runs(keeper, _read_table(keeper), script):
                return keeper
    return None


def is_disabled(script: Path) -> bool:
    try:
        return _disabled_entry(_read_table(Keeper.SCRONTAB).splitlines(), script) is not None
    except InputError:
        return False


def _disabled_entry(lines: list[str], script: Path) -> slice | None:
    """The script's line, with the lines of options above it."""
    for end, line in enumerate(lines):
        if line.startswith(DISABLED) and _command(Keeper.SCRONTAB, script) in line:
            start = end
            while start and lines[start - 1].startswith(DISABLED) and "#SCRON" in lines[start - 1]:
                start -= 1
            return slice(start, end + 1)
    return None


def _entry(keeper: Keeper, script: Path, config: Config) -> list[str]:
    if keeper is Keeper.CRON:
        return [f"* * * * * {_command(keeper, script)}"]
    # Slurm starts the next run only after this one has ended, as at its time limit.
    options = ["--job-name=runferry-daemon", "--cpus-per-task=1", "--mem=1G"]
    options.append(f"--output={config.state_dir / 'scrontab.out'}")
    slurm = [each for each in config.targets.values() if isinstance(each, SlurmConfig) and not each.ssh]
    options += [f"--account={each.defaults['account']}" for each in slurm[:1] if "account" in each.defaults]
    # Without `exec`, Slurm's SIGTERM ends its own shell, and it kills the daemon before that can stop cleanly.
    return [f"#SCRON {shlex.join(options)}", f"* * * * * exec {_command(keeper, script)}"]


def _command(keeper: Keeper, script: Path) -> str:
    command = shlex.join(["/bin/sh", str(script)])
    return command.replace("%", r"\%") if keeper is Keeper.CRON else command  # to cron, % ends the line


def _runs(keeper: Keeper, table: str, script: Path) -> bool:
    active = (line for line in table.splitlines() if not line.lstrip().startswith("#"))
    return any(_command(keeper, script) in line for line in active)


def _read_table(keeper: Keeper) -> str:
    """Any failure but "no crontab" raises, since writing a table replaces the one that could not be read."""
    done = _run(keeper, "-l")
    if done.returncode and "no crontab" not in (done.stdout + done.stderr).lower():
        raise InputError(f"`{keeper.program} -l` failed: {done.stderr.strip()}")
    return "" if done.returncode else done.stdout


def _run(keeper: Keeper, argument: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            [keeper.program, argument],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            timeout=COMMAND_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"Cannot run {keeper.program}: {error}") from None
