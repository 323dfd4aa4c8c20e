"""The daemon as systemd and Prometheus see it."""

import asyncio
import json
import logging
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import aiohttp
import pytest
import structlog
from ruamel.yaml import YAML

from runferry.daemon.core.context import STUCK_SECONDS, Status
from runferry.daemon.process import systemd
from runferry.daemon.process.logging import configure_logging
from runferry.store import database
from tests.support.lab import ROOT, lab_env
from tests.support.simulation.virtual_time import run_on_virtual_time
from tests.support.stack import RUNFERRY, stop
from tests.support.waiting import until


class Manager:
    """The other end of the notify protocol."""

    def __init__(self, channel):
        self.channel, self.heard = channel, []

    def listen(self):
        try:
            while True:
                self.heard.append(self.channel.recv(4096).decode())
        except BlockingIOError:
            return self.heard

    @property
    def states(self):
        return [each.partition("=")[0] for each in self.listen() if each != "WATCHDOG=1"]


@pytest.fixture
def manager():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as channel:
        channel.bind("")
        manager = Manager(channel)
        manager.env = {"NOTIFY_SOCKET": "@" + channel.getsockname()[1:].decode(), "WATCHDOG_USEC": "3000000"}
        yield manager


@pytest.fixture
async def attentive(manager):
    """The socket holds only ten messages, so unread ones for the watchdog would crowd out the others."""
    loop = asyncio.get_running_loop()
    loop.add_reader(manager.channel, manager.listen)
    yield
    loop.remove_reader(manager.channel)


async def fetch(stack, path):
    port = stack.events("monitoring.started")[-1]["port"]
    async with aiohttp.ClientSession() as session, session.get(f"http://127.0.0.1:{port}{path}") as reply:
        return reply.status, await reply.text()


@pytest.mark.slow
async def test_notify_reload_and_metrics(stack, manager, attentive, operate):
    credentials = stack.folder / "credentials"  # as LoadCredential hands a key over
    credentials.mkdir()
    (stack.folder / "app.pem").rename(credentials / "app.pem")
    stack.env |= manager.env | {"CREDENTIALS_DIRECTORY": str(credentials)}
    gate = stack.folder / "gate"
    client = stack.submit(
        f"jobs: {{a: {{run: 'echo one; until [ -e {gate} ]; do sleep 0.2; done; echo two'}}}}"
    )
    await stack.start()
    await until(lambda: manager.listen() and stack.events("job.started"))
    await until(lambda: "WATCHDOG=1" in manager.listen())
    assert manager.states == ["READY"]
    assert stack.events("keys.exposed")[0]["targets"] == ["local"]
    assert not stack.events("monitoring.started")
    assert "is running" in (await operate("status")).output

    async def reload(**changes):
        before, good = len(manager.states), stack.config
        stack.config = good | changes
        stack.write_config()
        stack.config = good
        stack.daemon.signal(signal.SIGHUP)
        await until(lambda: manager.states[before:] == ["RELOADING", "READY"])

    with socket.create_server(("127.0.0.1", 0)) as taken:
        for words, changes in {
            "unknown key": {"colour": "red"},
            "live jobs": {"targets": {"other": {"kind": "local"}}, "repos": {}},
            "state_dir": {"state_dir": "elsewhere"},
            "queue": {"github": stack.config["github"] | {"queue": "other"}},
            "absent.pem": {"github": stack.config["github"] | {"private_key_file": "absent.pem"}},
            "cannot listen": {"monitoring": {"port": taken.getsockname()[1]}},
        }.items():
            await reload(**changes)
            assert words in stack.events("config.rejected")[-1]["error"]
    assert not stack.events("config.reloaded")
    assert any(re.fullmatch(r"RELOADING=1\nMONOTONIC_USEC=\d+", each) for each in manager.heard)

    await reload(monitoring={"port": 0})
    assert len(stack.events("config.reloaded")) == 1
    assert stack.events("monitoring.started")[0]["host"] == "127.0.0.1"
    assert await fetch(stack, "/healthz") == (200, "ok\n")
    assert 'runferry_jobs{phase="running",target="local"} 1.0' in (await fetch(stack, "/metrics"))[1]

    gate.touch()
    await client.ended()
    assert (client.code, client.log("a"), len(stack.events("job.submitted"))) == (0, "one\ntwo\n", 1)
    metrics = (await fetch(stack, "/metrics"))[1]
    assert 'runferry_jobs_finished_total{cause="",conclusion="success",target="local"} 1.0' in metrics
    assert_alerts_and_docs_match(metrics)
    assert "is running" in (await operate("status")).output
    assert (await stop(stack.daemon)).code == 0
    assert manager.states[-1] == "STOPPING"


# A daemon that stops gives up on its lease after a moment, which a busy machine can miss.
UNHURRIED = """
from runferry.cli.main import main
from runferry.daemon.coordination import leases
from runferry.daemon.process import service
service.STOP_SECONDS = leases.GIVE_UP_SECONDS = 60
main()
"""


@pytest.mark.slow
async def test_a_reload_never_lets_go_of_the_lock_or_the_lease(stack):
    await stack.spawn_daemon((sys.executable, "-c", UNHURRIED)).event("daemon.started")
    [leases] = stack.state_dir.glob("workspace/local/rf-*/lease")
    lock = stack.state_dir / "lock"
    locked_at, last = lock.stat().st_mtime_ns, max(int(each.name) for each in leases.iterdir())

    stack.daemon.signal(signal.SIGHUP)
    await stack.daemon.event("config.reloaded")

    assert lock.stat().st_mtime_ns == locked_at
    assert (leases / str(last + 1)).is_symlink()
    assert all(expiry(each) > time.time() + 60 for each in leases.iterdir())
    await stop(stack.daemon)
    assert min(map(expiry, leases.iterdir())) <= time.time()


def expiry(lease):
    return int(str(lease.readlink()).split()[0])


@pytest.mark.slow
async def test_healthz_answers_503_while_there_is_no_room(stack):
    stack.config |= {"monitoring": {"port": 0}, "housekeeping": {"min_free_mb": 2**40}}
    await stack.start()

    status, text = await fetch(stack, "/healthz")

    assert status == 503 and "min_free_mb" in text


FIRING = {
    "RunferryDown": ('up{job="runferry"}', "0+0x800", "1+0x800"),
    "RunferryTargetDown": ('runferry_target_up{target="dgx"}', "0+0x800", "1+0x800"),
    "RunferryServiceDown": ('runferry_service_up{service="github"}', "0+0x800", "1+0x800"),
    "RunferryDiskFull": ('runferry_admission_held{reason="disk"}', "1+0x800", "0+0x800"),
    "RunferryLeftDraining": ('runferry_admission_held{reason="drain"}', "1+0x800", "0+0x800"),
    "RunferryVerdictLate": ("runferry_verdict_delay_seconds", "0+60x800", "30+0x800"),
    "RunferryLongWait": ('runferry_longest_wait_seconds{target="dgx"}', "0+60x800", "600+0x800"),
    "RunferryClusterFaults": (
        'runferry_jobs_finished_total{cause="lost",target="dgx"}',
        "0+1x800",
        "5+0x800",
    ),
    "RunferryQuotaLow": ("runferry_github_quota_left_ratio", "0.1+0x800", "0.9+0x800"),
}


@pytest.mark.tools
def test_each_alert_fires_on_its_trouble_and_only_then(tmp_path):
    rules = ROOT / "examples/alerts.yml"
    assert set(re.findall(r"alert: (\w+)", rules.read_text())) == set(FIRING)

    def case(series, values, alerts):
        query = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "13h"}
        query["exp_samples"] = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alerts]
        return {
            "interval": "1m",
            "input_series": [{"series": series, "values": values}],
            "promql_expr_test": [query],
        }

    cases = [case(series, bad, [name]) for name, (series, bad, _) in FIRING.items()]
    cases += [case(series, good, []) for series, _, good in FIRING.values()]
    (tmp_path / "cases.yml").write_text(json.dumps({"rule_files": [str(rules)], "tests": cases}))

    command = [f"{lab_env('tools')['TOOLS_BIN']}/promtool", "test", "rules", tmp_path / "cases.yml"]
    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 0 and "SUCCESS" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
async def test_the_daemon_works_on_when_its_log_cannot_be_written(stack):
    stack.write_config()
    with Path("/dev/full").open("wb") as full:
        daemon = subprocess.Popen([*RUNFERRY, "serve", "--config", stack.config_file], stderr=full)
    try:
        client = stack.submit("jobs: {a: {run: echo, checkout: false}}")
        await until(lambda: client.code is not None or daemon.poll() is not None)
        assert (client.code, daemon.poll()) == (0, None)
    finally:
        daemon.kill()
        daemon.wait()


def test_a_terminal_gets_no_escape_sequence_from_a_field(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    try:
        configure_logging()
        structlog.get_logger().info("job.finished", reason="\x1b]0;title\x07")
    finally:
        structlog.reset_defaults()
        logging.captureWarnings(False)

    assert "title" in (shown := capsys.readouterr().err) and "\x1b]" not in shown


def assert_alerts_and_docs_match(metrics):
    served = set(re.findall(r"^# TYPE (runferry_\w+)", metrics, re.M))  # also those that have no sample now
    rules = YAML(typ="safe").load(ROOT / "examples/alerts.yml")["groups"][0]["rules"]
    assert set(re.findall(r"runferry_\w+", " ".join(rule["expr"] for rule in rules))) <= served
    assert set(re.findall(r"^\| `(runferry_\w+)`", (ROOT / "docs/operations.md").read_text(), re.M)) == served


def test_the_watchdog_starves_while_a_loop_is_stuck(manager, monkeypatch):
    for name, value in (manager.env | {"WATCHDOG_USEC": "120000000"}).items():
        monkeypatch.setenv(name, value)

    async def fed_over(seconds):
        before = len(manager.listen())
        await asyncio.sleep(seconds)
        return len(manager.listen()) - before

    async def story():
        status = Status(time.time)
        feeding = asyncio.create_task(systemd.feed_watchdog(status))
        assert await fed_over(120) >= 2
        status.busy_since["observe"] = -STUCK_SECONDS
        assert await fed_over(240) == 0
        status.busy_since.clear()
        assert await fed_over(120) >= 2
        feeding.cancel()

    run_on_virtual_time(story())


async def test_a_bad_config_ends_with_the_code_that_no_unit_restarts(stack):
    stack.config["github"]["private_key_file"] = "absent.pem"

    daemon = await stack.spawn_daemon().ended()

    assert (daemon.code, [line["event"] for line in daemon.events()]) == (2, ["daemon.failed"])
    for unit in ("runferry.service", "user/runferry.service"):
        assert "\nRestartPreventExitStatus=2\n" in (ROOT / "systemd" / unit).read_text()


@pytest.mark.slow
async def test_an_unexpected_error_is_a_json_line_too(stack):
    stack.state_dir.mkdir()
    with closing(database.connect(stack.state_dir)) as connection, connection:
        connection.execute("INSERT INTO facts VALUES ('creations', '5')")

    daemon = await stack.spawn_daemon().ended()

    assert daemon.code == 3 and "Traceback" in daemon.events("daemon.failed")[0]["exception"]
