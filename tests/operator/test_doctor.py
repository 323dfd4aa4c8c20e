"""Each thing that `doctor` checks is broken, and must be named with a fix and a non-zero exit."""

import os
import re
import shutil
import sys
import time
from pathlib import Path

import pytest

from runferry.model.protocol.texts import DaemonName
from runferry.operator.doctor import disk, host, live
from runferry.operator.doctor.github import is_triggered
from runferry.targets.hosts.local import LocalHost
from runferry.trust.exposure import own_user
from tests.support.slurm import slurm, ssh_settings
from tests.support.stack import stop
from tests.support.waiting import until

DEPLOY = "on: deployment_status\njobs: {smoke: {runs-on: x, steps: [{run: 'true'}]}}\n"


@pytest.fixture
def doctor(stack, operate, tmp_path, monkeypatch, patient_with_slurm):
    monkeypatch.setattr(host, "SYSTEMD", tmp_path / "systemd")
    monkeypatch.setattr(host, "LINGERING", tmp_path / "linger")
    stack.config["targets"]["local"]["workspace"] = str(tmp_path / "work")

    async def doctor(*flags):
        stack.config_file.touch(0o600)
        stack.write_config()
        return await operate("doctor", *flags)

    return doctor


def with_status(ended, status):
    return {each["subject"]: each for each in ended.json["findings"] if each["status"] == status}


def assert_named(ended, subject, words=""):
    failure = with_status(ended, "failure").get(subject)
    assert failure and failure["fix"] and words in failure["detail"], with_status(ended, "failure")
    assert ended.code == 3


async def test_a_sound_set_up_passes_and_strict_counts_jobs_that_can_read_keys(doctor):
    ended = await doctor()

    assert ended.code == 0 and ended.output.endswith("0 failures, 1 warning.\n"), ended.output
    strict = await doctor("--strict", "--json")
    assert (strict.code, list(with_status(strict, "warning"))) == (3, ["keys and jobs"])


@pytest.mark.slow
async def test_another_daemon_of_this_app_and_queue_is_named(doctor, stack):
    assert (await stack.run("jobs: {a: {run: 'true', checkout: false}}")).code == 0
    assert "other daemon" not in with_status(await doctor("--json"), "warning")

    stack.config["state_dir"] = str(stack.folder / "second")
    warning = with_status(await doctor("--json"), "warning")["other daemon"]

    [deployment] = stack.github.deployments(stack.github.repo)
    assert f"Daemon {DaemonName.in_status(deployment.statuses[0].description)} has" in warning["detail"]


async def test_a_bad_config_is_named_with_its_line(doctor, stack):
    stack.config["github"]["app-id"] = 1

    ended = await doctor()

    assert ended.code == 2 and "config.toml:" in ended.output and "app_id" in ended.output


def github_key(name, value):
    return lambda stack: stack.config["github"].update({name: value})


def installation(stack):
    return stack.github.installation(stack.github.repo)


def lacks_issues(stack):
    stack.policy["issues"] = True
    del installation(stack).permissions["issues"]


def spend_quota(stack):
    def spend(request, response):
        if response.status == 201:
            for caller in stack.github.callers.values():
                stack.github.limits.quota(caller).used = 4500

    stack.github.observers.append(spend)


def open_state(stack):
    stack.state_dir.mkdir()
    stack.state_dir.chmod(0o755)


def open_config(stack):
    stack.config_file.touch()
    stack.config_file.chmod(0o666)


BREAKAGES = [
    ("config", "Nothing can run", lambda stack: stack.config["repos"].clear()),
    ("App key", "cannot read", lambda stack: (stack.folder / "app.pem").unlink()),
    ("App key", "not the .pem", lambda stack: (stack.folder / "app.pem").write_text("secret")),
    ("sealing key", "sealing.key", lambda stack: (stack.folder / "sealing.key").write_text("x")),
    ("key files", "gone", lambda stack: stack.config.update(secrets={"TOKEN": {"file": "gone"}})),
    ("file modes", "app.pem", lambda stack: (stack.folder / "app.pem").chmod(0o644)),
    ("file modes", "state", open_state),
    ("file modes", "config.toml", open_config),
    ("state folder", "MB free", lambda stack: stack.config.update(housekeeping={"min_free_mb": 2**40})),
    ("state folder", "Cannot write", lambda stack: stack.config.update(state_dir="app.pem/state")),
    ("CA file", "PEM", github_key("ca_file", "sealing.key")),
    ("clock", "behind", lambda stack: setattr(stack.github, "now", lambda: time.time() + 200)),
    ("OIDC issuer", "503", lambda stack: stack.github.faults.fail("openid-configuration", status=503)),
    ("App", "401", github_key("app_id", 1)),
    ("installation", "acme/jax", lambda stack: stack.config["repos"].update({"acme/jax": {}})),
    ("installation", "suspended", lambda stack: setattr(installation(stack), "suspended", True)),
    ("permissions", "checks: write", lambda stack: installation(stack).permissions.update(checks="read")),
    ("permissions", "issues: write", lacks_issues),
    ("quota", "rate limit", lambda stack: stack.github.faults.rate_limit("/installation/repositories")),
    ("quota", "499 of 5,000", spend_quota),
    (
        "destination",
        "boards",
        lambda stack: stack.config.update(destinations={"boards": {"path": "app.pem/x"}}),
    ),
    ("workflows", "smoke.yml", lambda stack: stack.commit({".github/workflows/smoke.yml": DEPLOY})),
    ("workspace", "", lambda stack: stack.config["targets"]["local"].update(workspace="app.pem/work")),
]


@pytest.mark.parametrize(("subject", "words", "spoil"), BREAKAGES, ids=[f"{a}: {b}" for a, b, _ in BREAKAGES])
async def test_what_is_broken_is_named(doctor, stack, subject, words, spoil):
    spoil(stack)

    assert_named(await doctor("--json"), subject, words)


async def test_github_out_of_reach(doctor, stack, closed_port):
    stack.config["github"]["api_url"] = f"http://127.0.0.1:{closed_port}"

    assert_named(await doctor("--json"), "connection")


async def test_a_dead_proxy_is_named_without_its_password(doctor, stack, closed_port, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", f"http://ada:hunter2@127.0.0.1:{closed_port}")
    stack.config["github"]["api_url"] = stack.github.api_url.replace("http:", "https:")

    ended = await doctor("--json")

    assert_named(ended, "proxy", str(closed_port))
    assert "hunter2" not in ended.output


async def test_a_user_unit_needs_lingering(doctor, home):
    host.SYSTEMD.mkdir()
    (home / ".config/systemd/user").mkdir(parents=True)
    (home / ".config/systemd/user/runferry.service").touch()
    assert_named(await doctor("--json"), "lingering")

    host.LINGERING.mkdir()
    (host.LINGERING / own_user()).touch()
    assert (await doctor()).code == 0


@pytest.mark.parametrize(
    ("workflow", "triggered"),
    [
        ("on: [push, deployment]", True),
        ("'on':\n  deployment_status:\n", True),
        (DEPLOY + "# if: github.event.deployment.task != 'runferry'", False),
        ("on: push\nname: deployment_status", False),
        ("on: [deployment", False),
    ],
)
def test_which_workflows_react_to_deployments(workflow, triggered):
    assert is_triggered(workflow) == triggered


@pytest.fixture
def dgx(stack, cluster_folder):
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder), **ssh_settings()})
    section = stack.config["targets"]["dgx"]
    section["ssh_key_file"] = shutil.copy(
        section["ssh_key_file"], stack.folder
    )  # the lab's is the job user's
    return section


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("subject", "change"),
    [
        ("SSH", {"ssh_key_file": "app.pem"}),
        ("host key", {"known_hosts_file": "/dev/null"}),
        ("workspace", {"workspace": "/usr/runferry"}),
        ("defaults", {"defaults": {"partition": "absent"}}),
        ("setup", {"setup": ["false"]}),
        ("container runtime", {"container_runtime": "apptainer", "setup": ["PATH=/absent"]}),
    ],
)
async def test_a_broken_slurm_target_is_named(doctor, dgx, subject, change):
    dgx.update(change)

    assert_named(await doctor("--json"), subject)


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("subject", "command", "script"),
    [
        ("Slurm", "squeue", "echo 'Unable to contact slurm controller' >&2; exit 1"),
        ("accounting", "sacct", "echo 'Problem talking to the database' >&2; exit 1"),
        ("compute node", "srun", 'rm -f "$HERE"/work/*/probe-*; exec "$REAL" "$@"'),
    ],
)
async def test_a_broken_part_of_slurm_is_named(
    doctor, stack, cluster_folder, shims, subject, command, script
):
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder)})
    shims.put(command, script.replace('"$HERE"/work', str(cluster_folder)))

    assert_named(await doctor("--json"), subject)


@pytest.mark.slurm
async def test_a_key_that_the_job_user_can_read(doctor, stack, dgx, cluster_folder):
    key = shutil.copy(stack.folder / "app.pem", cluster_folder)
    shutil.chown(key, cluster_folder.owner())
    stack.config["github"]["private_key_file"] = key

    assert_named(await doctor("--json"), "keys and jobs", key)


@pytest.mark.kubernetes
async def test_missing_kubernetes_rights(doctor, stack, k8s):
    stack.use(eks=k8s.settings() | {"namespace": "default"})

    assert_named(await doctor("--json"), "rights", "create jobs")


@pytest.mark.s3
async def test_storage(doctor, stack, bucket):
    bucket.serve(stack)
    assert "storage" in with_status(await doctor("--json"), "ok")
    assert not bucket.stored()

    stack.config["storage"]["bucket"] += "-absent"
    assert_named(await doctor("--json"), "storage")


@pytest.mark.registry
async def test_a_registrys_login(doctor, stack, images):
    stack.config["registries"] = {images.host: images.settings}
    Path(images.settings["password_file"]).chmod(0o600)
    assert "registry" in with_status(await doctor("--json"), "ok")

    Path(images.settings["password_file"]).write_text("wrong")
    assert_named(await doctor("--json"), "registry", "401")


@pytest.fixture
def person(stack, home, monkeypatch):
    token = stack.github.add_person("ada", "write", stack.github.repo).token
    monkeypatch.setenv("GH_TOKEN", token)
    return token


LIVE = ("--live", "--repo", "sandbox/repo")


def assert_round_trip(ended, stack, targets=1):
    live = [(each["subject"], each["status"]) for each in ended.json["findings"] if each["section"] == "live"]
    steps = ("request", *["job"] * targets, "check", "cancel", "clean-up")
    assert (ended.code, live) == (0, [(step, "ok") for step in steps]), with_status(ended, "failure")
    assert stack.check("runferry-doctor (manual): doctor").conclusion == "success"
    assert stack.check("runferry-doctor (manual): doctor-cancel").conclusion == "neutral"
    assert {check.conclusion for check in stack.github.checks()} == {"success", "neutral"}
    assert not (stack.state_dir / "doctor").exists()


@pytest.mark.slow
async def test_live_makes_a_round_trip_and_leaves_nothing(doctor, stack, person, tmp_path):
    assert_round_trip(await doctor(*LIVE, "--json"), stack)
    assert {path.parent.name for path in (tmp_path / "work").glob("rf-*/*/*")} == {
        "lease",
        "caches",
        "sources",
    }


def test_every_kind_of_token_is_hidden():
    reply = b'{"token": "one", "temp_clone_token":"two", "url": "/a?token=three", "x": "ghs_four"}'

    assert not re.search('one"(?!:)|two|three|four', live._shown(reply))


@pytest.mark.slurm
@pytest.mark.kubernetes
async def test_live_on_real_clusters(doctor, stack, person, dgx, k8s):
    stack.use(dgx=dgx | {"poll_seconds": 1}, eks=k8s.settings())

    assert_round_trip(await doctor(*LIVE, "--json"), stack, targets=2)
    assert dgx["workspace"] not in slurm("squeue", "-h", "-o", "%Z")


@pytest.mark.slow
async def test_live_shows_a_surprise_without_secrets(doctor, stack, person):
    stack.github.faults.fail("POST .*/deployments$", status=422)

    ended = await doctor(*LIVE)

    assert ended.code == 3
    assert f"> POST {stack.github.api_url}/repos/sandbox/repo/deployments {{" in ended.output
    assert "< 422" in ended.output
    assert person not in ended.output and "ghs_" not in ended.output


async def test_live_needs_a_token(doctor):
    ended = await doctor(*LIVE)

    assert ended.code == 2 and "GH_TOKEN" in ended.output


async def test_an_app_of_an_earlier_release_is_only_warned_of_statuses(stack, doctor):
    del installation(stack).permissions["statuses"]
    ended = await doctor("--json")
    assert "statuses: write" in with_status(ended, "warning")["permissions"]["detail"]
    assert not with_status(ended, "failure")


@pytest.mark.slow
async def test_a_daemon_that_has_run_is_named_with_its_standby_and_when_it_is_down(doctor, stack, operate):
    first = await stack.start()
    standby = stack.spawn_daemon(flags=["--standby"])

    async def shows_standby():
        return "A standby waits on" in (await operate("status")).output

    await until(shows_standby)
    assert "with a standby" in with_status(await doctor("--json"), "ok")["daemon"]["detail"]
    first.kill()
    await standby.event("daemon.started")
    assert not await shows_standby()

    standby.kill()
    assert_named(await doctor("--json"), "daemon", "not running")
    await stop(await stack.start())
    assert "not running" in with_status(await doctor("--json"), "warning")["daemon"]["detail"]


async def test_the_state_folder_and_each_workspace_are_measured_by_part(doctor, stack, tmp_path, monkeypatch):
    await doctor()
    [root] = (tmp_path / "work").iterdir()
    stack.state_dir.mkdir(mode=0o700, exist_ok=True)
    for folder, megabytes in ((root / "attempts", 1), (root / "caches", 2), (stack.state_dir / "mirrors", 3)):
        folder.mkdir(exist_ok=True)
        (folder / "file").write_bytes(os.urandom(megabytes << 20))

    findings = (await doctor("--json")).json["findings"]

    assert {each["section"]: each["detail"] for each in findings if each["subject"] == "disk use"} == {
        "this host": f"{stack.state_dir} holds 3.0 MB: mirrors 3.0 MB",
        "target local": f"{root} holds 3.0 MB: caches 2.0 MB, attempts 1.0 MB",
    }
    monkeypatch.setattr(disk, "MEASURE_SECONDS", 1e-6)
    assert "could not be measured" in (await disk.measure(LocalHost(), sys.prefix)).detail
