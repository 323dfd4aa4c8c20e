"""Staying alive without systemd: the entry for cron or scrontab, the script that it runs, and the log file."""

import json
import logging
import os
import shutil
import subprocess
import sys
import textwrap

import pytest
import structlog

from runferry.daemon.process import logging as daemon_logging
from runferry.errors import InputError
from runferry.model.config.load import load_config
from runferry.operator import places
from runferry.operator.doctor import host
from tests.support.operating import run_command
from tests.support.slurm import slurm
from tests.support.waiting import until

TABLE_COMMAND = """#!/bin/sh
[ "$1" = -l ] || exec /bin/cp "$1" "$0.table"
[ ! -e "$0.broken" ] || { echo 'You are not allowed to use this program' >&2; exit 1; }
[ -e "$0.table" ] || { echo 'no crontab for you' >&2; exit 1; }
exec /bin/cat "$0.table"
"""


@pytest.fixture
def programs(home, tmp_path, monkeypatch):
    """The only folder on PATH, with stand-ins that keep their tables beside them."""
    (folder := tmp_path / "bin").mkdir()
    for name in ("crontab", "scrontab"):
        (folder / name).write_text(TABLE_COMMAND)
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    return folder


def keep_alive_finding(config_file):
    [found] = [
        each for each in host.diagnose(load_config(config_file), config_file) if each.subject == "keep-alive"
    ]
    return found.status


def test_the_entry_waits_for_the_app_and_joins_the_other_lines_once(programs, stack, tmp_path):
    table, config = programs / "crontab.table", tmp_path / "100% mine/config.toml"
    table.write_text("MAILTO=ada\n0 3 * * * backup")
    init = ("init", "--keep-alive", "cron", "--config", config)

    first = run_command(*init, "--repo", "acme/jax", "--local", "--app-id", 7, "--jobs-share-my-account")
    assert "runferry init --keep-alive cron" in first.output and "keep-alive" not in table.read_text()
    assert keep_alive_finding(config) == "warning"

    outputs = [run_command(*init, "--app-key", stack.folder / "app.pem").output for _ in range(2)]
    entry = rf"* * * * * /bin/sh '{tmp_path}/100\% mine/keep-alive.sh'"
    assert table.read_text() == f"MAILTO=ada\n0 3 * * * backup\n{entry}\n"
    assert "Added" in outputs[0] and "Added" not in outputs[1] and "systemctl" not in "".join(outputs)
    assert keep_alive_finding(config) == "ok" and not places.user_units().exists()


def test_scrontab_gets_the_targets_account(programs, stack):
    stack.use(dgx={"kind": "slurm", "workspace": str(stack.folder / "ci"), "defaults": {"account": "ml"}})
    stack.write_config()

    assert run_command("init", "--keep-alive", "scrontab", "--config", stack.config_file).code == 0

    options, entry = (programs / "scrontab.table").read_text().splitlines()
    assert options.startswith("#SCRON --job-name=") and options.endswith(" --account=ml")
    assert entry == f"* * * * * exec /bin/sh {stack.folder}/keep-alive.sh"


def test_an_entry_that_scancel_disabled_is_named_and_init_enables_it_as_it_was(programs, stack):
    stack.write_config()
    init, table = (
        ("init", "--keep-alive", "scrontab", "--config", stack.config_file),
        programs / "scrontab.table",
    )
    run_command(*init)
    ours = table.read_text().replace("--mem=1G", "--mem=2G")
    others = "#DISABLED: #SCRON --mem=9G\n#DISABLED: 0 3 * * * backup\n"
    table.write_text(others + textwrap.indent(ours, "#DISABLED: "))  # as Slurm 24.11 leaves it

    assert keep_alive_finding(stack.config_file) == "failure"
    run_command(*init)
    assert (table.read_text(), keep_alive_finding(stack.config_file)) == (others + ours, "ok")


@pytest.mark.slurm
@pytest.mark.skipif(not shutil.which("scrontab"), reason="Debian 12 has no scrontab: make test-slurm-24.11")
async def test_a_job_outlives_a_scancel_of_the_daemon_that_slurm_runs(home, stack, cluster_folder):
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder / "ci"), "poll_seconds": 2})
    stack.write_config()
    init = ("init", "--keep-alive", "scrontab", "--config", stack.config_file)
    log, go = stack.state_dir / "daemon.log", cluster_folder / "go"

    def count(event):
        return log.read_text().count(f'"{event}"') if log.exists() else 0

    try:
        assert run_command(*init).code == 0
        await until(lambda: count("daemon.started"), seconds=150)  # Slurm starts it at the next minute
        client = stack.submit(f"jobs: {{a: {{run: 'echo up; until [ -e {go} ]; do sleep 0.3; done'}}}}")
        await stack.shown("runferry / ci / a", "up")

        slurm("scancel", "--name=runferry-daemon")
        await until(lambda: count("daemon.stopping") and keep_alive_finding(stack.config_file) == "failure")
        go.touch()
        assert run_command(*init).code == 0
        await until(lambda: count("daemon.started") == 2, seconds=150)

        assert (await client.ended()).code == 0, client.output
        assert (client.log("a"), count("job.submitted")) == ("up\n", 1)
    finally:
        go.touch()
        slurm("scrontab", "-r")
        slurm("scancel", "--name=runferry-daemon")


def test_a_table_that_cannot_be_read_is_not_replaced(programs, stack):
    (programs / "crontab.broken").touch()
    (programs / "scrontab").unlink()
    stack.write_config()

    for keeper, words in (("cron", "not allowed"), ("scrontab", "Cannot run scrontab")):
        ended = run_command("init", "--keep-alive", keeper, "--config", stack.config_file)
        assert ended.code == 2 and words in ended.output
    assert not list(programs.glob("*.table"))


@pytest.mark.slow
async def test_the_entry_starts_one_daemon_which_logs_to_its_file(programs, stack, home, monkeypatch):
    monkeypatch.setenv("PATH", f"{programs}:{os.defpath}")
    stack.write_config()
    run_command("init", "--keep-alive", "cron", "--config", stack.config_file)
    command = (programs / "crontab.table").read_text().removeprefix("* * * * * ")
    log = stack.state_dir / "daemon.log"

    def start():
        """As cron would."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(
            ["/bin/sh", "-c", f"exec {command}"], env={"HOME": str(home)}, cwd=home, **pipes
        )

    started = [start()]
    try:
        await until(lambda: log.exists() and "daemon.started" in log.read_text())
        started += [start(), start()]
        await until(lambda: [each.poll() for each in started[1:]].count(0))
        assert (await stack.submit("jobs: {a: {run: umask, checkout: false}}").ended()).log("a") == "0022\n"
    finally:
        for each in reversed(started):
            each.terminate()
        mails = [each.communicate()[0] for each in started]

    events = [json.loads(line)["event"] for line in log.read_text().splitlines()]
    assert mails == [b""] * 3 and {"job.finished", "daemon.stopping"} <= set(events)
    assert events.count("job.submitted") == 1


@pytest.mark.slow
def test_a_unit_of_an_earlier_release_imports_nothing_from_the_home_either(home):
    (home / "random.py").write_text("raise SystemExit('imported')")

    done = subprocess.run(
        [sys.executable, "-m", "runferry", "status", "--help"], cwd=home, capture_output=True
    )

    assert (done.returncode, done.stderr) == (0, b"")


def write(log_file, text):
    log_file.handle(logging.makeLogRecord({"msg": text}))


def test_two_writers_share_a_private_log_that_rotates(tmp_path, monkeypatch):
    monkeypatch.setattr(daemon_logging, "MAX_BYTES", 25)
    standby = daemon_logging.LogFile(path := tmp_path / "logs/daemon.log")
    write(standby, "first")
    daemon = daemon_logging.LogFile(path)
    for number in range(8):
        write(daemon, f"a long line {number}")
    write(standby, "short")

    texts = {each.suffix: each.read_text() for each in path.parent.iterdir()}
    old = {f".{age}": f"a long line {7 - age}\n" for age in range(1, 6)}
    assert texts == {".log": "a long line 7\nshort\n"} | old
    assert {each.stat().st_mode & 0o777 for each in path.parent.iterdir()} == {0o600}


def test_lines_that_could_not_be_written_are_counted(tmp_path):
    log = daemon_logging.LogFile(path := tmp_path / "daemon.log")
    path.unlink()
    path.symlink_to("/dev/full")
    with structlog.testing.capture_logs() as events:
        write(log, "lost")
        path.unlink()
        write(log, "kept")

    assert path.read_text() == "kept\n" and [(each["event"], each["lines"]) for each in events] == [
        ("logging.lost", 1)
    ]
    with pytest.raises(InputError, match="Cannot write the log file"):
        daemon_logging.LogFile(tmp_path)
