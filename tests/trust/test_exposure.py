"""Nothing runs where jobs can reach the daemon's keys unasked, nor untrusted code beside trusted jobs."""

import asyncio
import hashlib
import os
import shutil
import subprocess
import sys

import pytest

from runferry.errors import InputError
from runferry.model.config.load import load_config
from runferry.operator import places
from runferry.store.lock import StateLock
from tests.support.lab import lab_env
from tests.support.operating import run_command
from tests.support.simulation.cluster import Cluster
from tests.support.simulation.world import SECRET, simulated
from tests.support.slurm import ssh_settings
from tests.support.stack import stop
from tests.support.waiting import until

CONSENT = "jobs_share_my_account"
BOT = {"actor": "dependabot[bot]", "ref": "dependabot/x"}
BOT_RULE = {"when": {"actors": [BOT["actor"]]}, "trusted": False, "targets": ["quarantine"]}
READS_TOKEN = hashlib.sha256(SECRET.encode()).hexdigest()


def use_aliases(world):
    """Two targets of which the config does not tell whom jobs run as."""
    world.clusters["quarantine"] = Cluster(world.now, world.chance)
    for name in world.clusters:
        world.config["targets"][name] = {"kind": "slurm", "workspace": "/ci", "ssh": f"{name}.invalid"}
    world.policy["rules"] = [BOT_RULE]
    return world.clusters["quarantine"]


@pytest.mark.slow
async def test_serve_says_what_to_write_and_leaves_running_jobs_alone(stack, operate):
    gate = stack.folder / "gate"
    client = stack.submit(f"jobs: {{a: {{run: 'until [ -e {gate} ]; do sleep 0.1; done'}}}}")
    await (await stack.start()).event("job.started")
    await stop(stack.daemon)
    del stack.config[CONSENT]

    assert (await stack.spawn_daemon(flags=["--standby"]).ended()).code == 2
    assert f"`{CONSENT} = true`" in stack.events("daemon.failed")[0]["error"]
    findings = (await operate("doctor", "--json")).json["findings"]
    assert [each["status"] for each in findings if each["subject"] == "keys and jobs"] == ["failure"]

    stack.config[CONSENT] = True
    await stack.start()
    gate.touch()
    assert ((await client.ended()).code, len(stack.events("job.submitted"))) == (0, 1)


@pytest.mark.slurm
@pytest.mark.parametrize("opening", [None, "key", "config", "folder"])
async def test_the_probe_finds_what_another_user_can_reach_over_ssh(stack, cluster_folder, opening):
    del stack.config[CONSENT]
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder / "ci"), **ssh_settings()})
    if opening == "key":
        stack.config["github"]["private_key_file"] = key = shutil.copy(
            stack.folder / "app.pem", cluster_folder
        )
        shutil.chown(key, lab_env("slurm")["LAB_USER"])
    elif opening:  # the job user owns the folder, so it can replace even a config that it cannot read
        folder = (
            cluster_folder if opening == "folder" else cluster_folder.with_name(f"{cluster_folder.name}-etc")
        )
        folder.mkdir(0o755, exist_ok=True)
        stack.config_file = folder / "config.toml"
        stack.config_file.touch()
        stack.config_file.chmod(0o600 if opening == "folder" else 0o602)
        for name in ("app.pem", "sealing.key"):
            shutil.copy(stack.folder / name, folder)
            (folder / name).chmod(0o600)

    daemon = stack.spawn_daemon()
    await until(lambda: stack.events("daemon.started") or stack.events("daemon.failed"))
    if opening == "config":
        shutil.rmtree(folder)

    assert bool(stack.events("daemon.failed")) == bool(opening)
    assert not opening or (await daemon.ended()).code == 2


@simulated
async def test_a_target_that_answers_only_later_runs_nothing_until_it_is_safe(world):
    use_aliases(world)
    world.config[CONSENT], world.cluster.is_down, world.cluster.probed = False, True, READS_TOKEN
    world.start()
    await asyncio.sleep(15)
    posted = await world.post({"a": {}})
    await world.until(lambda: posted.summary)
    world.cluster.is_down = False

    await world.until(lambda: "so nothing runs there" in posted.summary.summary)
    await asyncio.sleep(100)
    assert not world.cluster.runs
    assert [CONSENT in line["error"] for line in world.logged("loop.delayed")] == [True]

    world.cluster.probed = ""
    assert (await posted.ended()).summary.conclusion == "success"


@pytest.mark.parametrize(
    ("user", "probed", "reason"),
    [
        ("strangers", "", None),
        ("ci", "", "since trusted jobs on dgx have the Unix user ci too"),
        ("strangers", READS_TOKEN, "whose jobs can reach the daemon's keys"),
    ],
)
@pytest.mark.parametrize("is_known", [True, False], ids=["at admission", "later"])
@simulated
async def test_an_untrusted_request_needs_an_account_of_its_own(world, user, probed, reason, is_known):
    quarantine = use_aliases(world)
    world.cluster.job_user, quarantine.job_user, quarantine.probed = "ci", user, probed
    (quarantine if probed else world.cluster).is_down = not is_known
    world.start()
    await asyncio.sleep(15)
    posted = await world.post({"a": {}}, world.github.start_job(**BOT))
    if not is_known:
        await asyncio.sleep(60)
        assert posted.summary and not quarantine.runs
        world.cluster.is_down = quarantine.is_down = False

    await posted.ended()

    assert len(quarantine.runs) == (reason is None)
    if reason:
        assert (
            reason
            in (world.logged("request.refused") if is_known else world.logged("job.finished"))[0]["reason"]
        )


@pytest.mark.parametrize("flags", [[], ["--jobs-share-my-account"]])
def test_init_never_assumes_consent_and_leaves_no_readable_key(home, github, flags):
    (download := home / "downloaded.pem").write_text(github.app_key_pem)
    download.chmod(0o644)

    ended = run_command("init", "--repo", "acme/jax", "--local", "--app-id", 7, "--app-key", download, *flags)

    assert load_config(places.user_config()).jobs_share_my_account == bool(flags)
    assert (f"`{CONSENT} = true`" in ended.output) == (not flags)
    assert [path.stat().st_mode & 0o077 for path in home.rglob("*.pem")] == [0, 0]


@pytest.mark.slow
def test_on_a_terminal_the_default_answer_is_no(home, monkeypatch):
    monkeypatch.setenv("PATH", str(home))  # which has no sbatch
    ours, theirs = os.openpty()
    os.write(ours, b"\n")
    command = [sys.executable, "-m", "runferry", "init", "--repo", "acme/jax", "--local", "--no-kubernetes"]
    done = subprocess.run(command, stdin=theirs, capture_output=True, text=True, timeout=120, check=False)
    os.close(ours)
    os.close(theirs)

    assert done.returncode == 2 and "a Unix user of their own" in done.stderr
    assert not places.user_config().exists()


def test_a_state_folder_is_made_private_unless_it_is_shared(tmp_path):
    tmp_path.chmod(0o755)
    StateLock(tmp_path).close()
    assert tmp_path.stat().st_mode & 0o777 == 0o700

    tmp_path.chmod(0o1777)
    with pytest.raises(InputError, match="is shared"):
        StateLock(tmp_path)
    assert tmp_path.stat().st_mode & 0o777 == 0o777
