"""One daemon at a time has the state folder, whatever its file system's locks can do."""

import errno
import fcntl
import os
import signal
import time

import pytest

from runferry.errors import InputError
from runferry.operator.doctor import host
from runferry.store import lock
from runferry.store.control import Control, Health
from tests.support import login_node


def report(state_dir, **fields):
    health = Health(host="login2", pid=7, version="", started_at=0, written_at=time.time(), **fields)
    Control(state_dir).write_health(health)


def test_a_file_system_without_locks_is_named(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)

    with pytest.raises(InputError, match="has no file locks"):
        lock.StateLock(tmp_path)
    [diagnosis] = host._locks(tmp_path)
    assert (diagnosis.status, "has no file locks" in diagnosis.detail) == ("failure", True)


def test_a_daemon_on_another_host_is_noticed_though_its_lock_does_not_hold_here(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: report(tmp_path))
    report(tmp_path)

    with pytest.raises(lock.InUseError, match=r"process 7 on login2\. Locks .* hold only on one host"):
        lock.StateLock(tmp_path)
    assert Control(tmp_path).running_daemon().host == "login2"
    assert [each.status for each in host._locks(tmp_path)] == ["warning"]


def test_its_folder_is_taken_once_it_has_fallen_silent(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.02)
    monkeypatch.setattr(lock, "LOOK_SECONDS", 0.01)
    report(tmp_path)
    lock.StateLock(tmp_path).close()
    assert str(os.getpid()) in (tmp_path / "lock").read_text()


def waiting_job(tmp_path):
    script = f"echo ran >>{tmp_path}/runs; until [ -e {tmp_path}/gate ]; do sleep 0.1; done"
    return f"jobs: {{a: {{run: '{script}'}}, b: {{needs: a, run: 'echo ran >>{tmp_path}/runs'}}}}"


@pytest.mark.slow
async def test_a_standby_takes_over_after_a_kill_and_runs_nothing_twice(stack, tmp_path):
    stack.use(local={"kind": "local"})
    await stack.start()
    first, client = stack.daemon, stack.submit(waiting_job(tmp_path))
    standby = stack.spawn_daemon(flags=["--standby"])
    await standby.event("daemon.standing_by")
    await first.event("job.started")
    assert (await stack.spawn_daemon(flags=["--standby"]).ended()).code == 0

    first.signal(signal.SIGKILL)
    await standby.event("daemon.started")
    (tmp_path / "gate").touch()

    assert (await client.ended()).code == 0
    assert (tmp_path / "runs").read_text() == "ran\nran\n"


@pytest.mark.slurm
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
async def test_a_standby_that_shares_no_locks_takes_over_and_runs_nothing_twice(
    stack, cluster_folder, operate, how
):
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder), "poll_seconds": 1})
    client = stack.submit(waiting_job(cluster_folder))
    first = await stack.start(login_node.program("login1", heartbeat_seconds=2))
    standby = stack.spawn_daemon(login_node.program("login2", heartbeat_seconds=2), ["--standby"])
    assert "hold only on one host" in (await standby.event("daemon.standing_by"))["reason"]
    await first.event("job.started")
    assert (await operate("status", "--json")).json["daemon"].items() >= {
        "state": "running",
        "host": "login1",
    }.items()

    first.signal(how)
    await standby.event("daemon.started")
    (cluster_folder / "gate").touch()
    await standby.event("job.finished")
    first.signal(signal.SIGCONT)  # its record still has the second job as waiting

    assert (await client.ended()).code == 0
    assert (await first.ended()).code == (3 if how == signal.SIGSTOP else -signal.SIGKILL)
    assert (cluster_folder / "runs").read_text() == "ran\nran\n"
    assert [len(each.events("job.submitted")) for each in (first, standby)] == [1, 1]
    assert not standby.events("outage.started")


def test_a_standby_that_has_taken_over_is_not_listed_as_one(tmp_path):
    control, health = (
        Control(tmp_path),
        Health.of_this_process(0).model_copy(update={"written_at": time.time()}),
    )
    Control(tmp_path, health.host).write_health(health)
    assert control.standbys() == [health]

    control.write_health(health)
    assert control.standbys() == []
