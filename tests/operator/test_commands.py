"""The operator's commands beside a running daemon, and without one."""

import asyncio
import os
import shutil
import signal
import time

import pytest

from runferry.daemon.coordination import leases
from runferry.model.config.load import load_config
from runferry.operator.targets import connected
from runferry.store import database
from runferry.store.control import Control
from tests.support.operating import run_command
from tests.support.stack import stop
from tests.support.waiting import until

JOBS = """
name: nightly
jobs:
  first: {run: "echo token is $TOKEN; sleep 600", secrets: TOKEN, nodes: 2, checkout: false}
  second: {run: echo done, checkout: false}
  third: {run: sleep 600, needs: second, checkout: false}
"""


@pytest.mark.slow
async def test_watching_and_intervening(stack, operate):
    (stack.folder / "token").write_text("hunter2hunter2")
    stack.config["secrets"] = {"TOKEN": {"file": "token"}}
    stack.config["targets"]["local"]["max_jobs"] = 1
    stack.config["repos"]["acme/absent"] = {}
    stack.policy["secrets"] = ["TOKEN"]
    assert "has not run yet" in (await operate("status")).output
    client = stack.submit(JOBS)
    await stack.start()
    await stack.shown("runferry / nightly / first", "token is")

    async def has_caught_up():  # the record and the daemon's report of itself may trail the check
        data = (await operate("status", "--json")).json
        has_reported = data["missing_repositories"] and data["budgets"]
        return has_reported and data["targets"][0]["running"] and data["requests"][0]["jobs"][1]["reason"]

    await until(has_caught_up)
    table = (await operate("status")).output
    assert (
        "is running on" in table and "GitHub quota: 4," in table and "not installed on acme/absent" in table
    )
    assert "All 1 slots of local are taken" in next(line for line in table.splitlines() if "second " in line)
    overview = (await operate("status", "--json")).json
    first = overview["requests"][0]["jobs"][0]
    assert (overview["targets"][0]["state"], overview["targets"][0]["running"]) == ("up", 1)
    for word in (first["id"], first["native_id"], "first"):
        assert "token is ***" in (await operate("logs", word)).stdout
    assert "Submitted to local" in (await operate("status", "first")).output
    assert "several jobs" in (await operate("logs", "nightly")).output
    assert (await operate("cancel", "absent")).code == 2

    following = asyncio.create_task(stack.operate("logs", "second", "--follow"))
    assert (await operate("cancel", "first", "--wait")).code == 0
    assert "already ended" in (await operate("cancel", "first")).output
    assert (await following).stdout == "done\n"

    await stop(stack.daemon)
    assert "is not running" in (await operate("status")).output
    assert (await operate("logs", "second")).stdout == "done\n"
    assert (await operate("cancel", "nightly")).code == 3
    await stack.start()
    await client.ended()
    assert [job["conclusion"] for job in client.result["jobs"]] == ["cancelled", "success", "cancelled"]
    assert "operator" in client.jobs["third"]["reason"]

    [line] = (await operate("status", "--usage", "--json")).json["usage"]
    jobs = (await operate("status", "nightly", "--json")).json["request"]["jobs"]
    node_seconds = sum(job["nodes"] * job["run_seconds"] for job in jobs)
    assert line["node_hours"] * 3600 == pytest.approx(node_seconds, abs=2) and line["node_hours"] > 0
    assert "sandbox/repo" in (await operate("status", "--usage")).output


@pytest.mark.slow
async def test_a_drain_outlasts_a_restart_and_a_sweep_spares_what_is_live(stack, operate):
    stack.config["housekeeping"] = {"orphan_grace_seconds": 3600}
    assert "next start" in (await operate("drain")).output
    client = stack.submit("{name: long, jobs: {a: {run: sleep 600, checkout: false}}}")
    await stack.start()
    holder = leases.holder(load_config(stack.config_file))
    await until(lambda: "waiting: The operator is draining" in client.output)
    assert not stack.events("request.admitted")
    assert "No new request is admitted" in (await operate("status")).output
    assert (await operate("drain", "--wait")).output.endswith("Drained: no job is left.\n")

    await operate("drain", "--undo")
    await stack.daemon.event("job.started")
    assert (await operate("sweep", "--dry-run")).output == "local: nothing to remove\n"
    [root] = stack.state_dir.glob("workspace/local/rf-*")
    (root / "requests/forgotten").mkdir()
    roundabout = stack.checkout / ".." / stack.config_file.name
    stack.config["state_dir"] = "state"  # the same folder, spelled otherwise than the daemon has it
    stack.write_config()
    listed = await asyncio.to_thread(run_command, "sweep", "--dry-run", "--config", roundabout)
    assert (listed.code, listed.output.count("would remove")) == (0, 1) and "forgotten" in listed.output

    client.kill()
    await stop(stack.daemon)
    (stack.state_dir / database.FILE_NAME).unlink()
    assert (await operate("sweep")).code == 2
    database.connect(stack.state_dir).close()
    stack.config["housekeeping"]["orphan_grace_seconds"] = 0
    stack.write_config()
    for _ in range(2):
        assert "would remove job" in (await operate("sweep", "--dry-run")).output
    async with connected(load_config(stack.config_file), "local") as target:
        await target.hold_lease(holder, 0)  # a daemon that stops waits only briefly for this
        await target.hold_lease("another-host:/state", 600)
        refusals = [await operate("sweep"), await operate("sweep", "--dry-run")]
        control = Control(
            stack.state_dir
        )  # as if this folder's daemon ran, with a config from before an edit
        running = control.read_health().model_copy(update={"host": "login2", "stopped": False})
        control.write_health(running.model_copy(update={"written_at": time.time()}))
        refusals.append(await operate("sweep"))
        control.write_health(running.model_copy(update={"stopped": True}))
        await target.hold_lease("another-host:/state", 0)
    for refused in refusals:
        assert refused.code == 3 and "another-host" in refused.output and "remove" not in refused.output
    removed = (await operate("sweep")).output
    assert "removed job" in removed and "removed workspace" not in removed

    async def is_clean():
        return "nothing to remove" in (await operate("sweep")).output

    await until(is_clean)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
@pytest.mark.parametrize(
    "command", [["status"], ["logs", "a"], ["cancel", "a"], ["drain"], ["sweep"], ["doctor"]]
)
async def test_another_users_daemon_is_left_alone(stack, operate, command):
    stack.state_dir.mkdir()
    shutil.chown(stack.state_dir, "nobody")

    ended = await operate(*command)

    assert ended.code == 2 and "sudo -u nobody" in ended.output
    assert not list(stack.state_dir.iterdir())


@pytest.mark.slow
async def test_watch_ends_quietly_at_ctrl_c(stack):
    stack.write_config()
    watching = asyncio.create_task(stack.operate("status", "--watch", "--json"))
    await until(lambda: stack.others and stack.others[0].stdout.startswith('{"version": 1'))

    stack.others[0].signal(signal.SIGINT)

    assert ((await watching).code, stack.others[0].stderr.strip()) == (130, "")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
async def test_serve_with_sudo_leaves_nothing_that_would_lock_the_daemon_out(stack):
    stack.state_dir.mkdir()
    shutil.chown(stack.state_dir, "nobody")

    failure = await stack.spawn_daemon().event("daemon.failed")

    assert "sudo -u nobody" in failure["error"] and not list(stack.state_dir.iterdir())


@pytest.mark.parametrize("command", [["status"], ["drain", "--undo"]])
async def test_a_state_folder_that_is_a_file(stack, operate, command):
    stack.state_dir.touch()

    ended = await operate(*command)

    assert ended.code == 2 and "not a folder" in ended.output


async def test_a_name_that_is_not_utf8(operate):
    assert "No request or job" in (await operate("logs", os.fsdecode(b"\xff"))).output


@pytest.mark.slow
async def test_an_error_of_the_system_is_one_line_without_escape_sequences(stack):
    stack.config["state_dir"] = str(folder := stack.folder / "\x1b[2Jstate")
    (folder / "control/drain").mkdir(parents=True)
    stack.write_config()

    ended = await stack.operate("drain", "--undo")

    assert (ended.code, ended.output.count("\n")) == (3, 1) and "\x1b" not in ended.output


def test_only_known_files_are_orders(tmp_path):
    control = Control(tmp_path)
    for name in ("drain", "cancel-job-a", ".nfs0001", "health.json", "pause-target-dgx"):
        control.give(name)

    assert control.orders() == {"drain", "cancel-job-a"}
