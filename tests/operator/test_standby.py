"""One daemon at a time has the state folder, whatever its file system's locks can do."""

import errno
import fcntl
import os
import signal
import time
from pathlib import Path

import pytest

from runferry.errors import InputError
from runferry.operator.doctor import host
from runferry.store import lock
from runferry.store.control import Control, Health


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


@pytest.mark.slow
async def test_a_daemon_whose_folder_was_taken_while_it_was_stopped_submits_nothing_and_ends(stack, tmp_path):
    stack.use(local={"kind": "local"})
    await stack.start()
    stack.submit(waiting_job(tmp_path))
    await stack.daemon.event("job.started")

    (Path(stack.config["state_dir"]) / "lock").write_text("process 7 on login2\n")

    assert (await stack.daemon.ended()).code == 3
    assert "has taken over" in stack.daemon.events("daemon.failed")[0]["error"]
    (tmp_path / "gate").touch()
    assert len(stack.daemon.events("job.submitted")) == 1
