"""`init`, and the units that it installs."""

import os
import re
import resource
import shutil
import stat
import subprocess
import sys
from textwrap import dedent
from urllib.parse import parse_qsl, urlsplit

import pytest

from runferry.model.config.load import load_config
from runferry.model.protocol.sealing import PrivateKey
from runferry.operator import places
from runferry.operator.app import site_of
from tests.support.lab import ROOT
from tests.support.operating import run_command

KUBECONFIG = "current-context: gpu\ncontexts: [{name: gpu, context: {cluster: c, namespace: ci}}]\n"
REPO = ("--repo", "acme/jax")


@pytest.fixture(autouse=True)
def programs(home, tmp_path, monkeypatch):
    """The only folder on PATH."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return tmp_path / "bin"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_configures_what_it_finds_and_overwrites_nothing(home, programs):
    (programs / "sbatch").touch(0o755)
    (home / ".kube").mkdir()
    (home / ".kube/config").write_text(KUBECONFIG)

    ended = run_command("init", *REPO, "--app-id", 7)

    config = load_config(places.find_config(None))
    assert config.repos["acme/jax"].targets == ("slurm", "kubernetes")
    rule, copied = config.repos["acme/jax"].rules
    assert (copied.when.refs, copied.trusted) == (("pull-request/*",), False)
    assert (rule.when.actors, rule.trusted) == (("dependabot[bot]",), False)
    assert config.targets["slurm"].workspace == str(home / "runferry-jobs")
    assert (config.targets["kubernetes"].context, config.targets["kubernetes"].namespace) == ("gpu", "ci")
    assert f"public-key: {PrivateKey.load(config.sealing_key_files[0]).public}" in ended.output
    assert {stat.S_IMODE(path.stat().st_mode) for path in places.user_config().parent.iterdir()} == {0o600}
    assert f"PATH={programs}\n" in (home / ".config/runferry/environment").read_text()
    before = contents(home)
    again = run_command("init", "--repo", "other/repo", "--app-id", 8)
    assert (again.code, contents(home)) == (0, before) and "Wrote" not in again.output


def test_a_relative_folder_lies_beside_the_config_before_the_app_is_known():
    run_command("init", *REPO, "--local")
    file = places.user_config()
    file.write_text(re.sub(r"(?m)^state_dir = .*", 'state_dir = "state"', file.read_text()))

    assert run_command("init").code == 0

    assert file.with_name("state").is_dir()


def test_the_unit_gets_what_modules_and_plugins_need_and_no_secret(monkeypatch):
    for name in ("LD_LIBRARY_PATH", "AWS_PROFILE", "AWS_SECRET_ACCESS_KEY", "GH_TOKEN"):
        monkeypatch.setenv(name, "marked")

    run_command("init", *REPO, "--local")

    text = places.user_config().with_name("environment").read_text()
    assert re.findall(r"(\w+)=marked", text) == ["AWS_PROFILE", "LD_LIBRARY_PATH"]


@pytest.mark.slow
def test_a_file_that_was_cut_short_is_not_kept():
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    command = [sys.executable, "-B", "-m", "runferry", "init", *REPO, "--local"]
    run_command("init", *REPO, "--local", "--app-id", 7)
    (unit := places.user_units() / places.UNIT).unlink()

    done = subprocess.run(command, preexec_fn=limit, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    assert (done.returncode, unit.exists()) == (2, False) and f"Cannot write {unit}" in done.stderr


@pytest.mark.parametrize("shipped", [".", "user"])
def test_a_unit_hands_jobs_an_ordinary_umask_and_locked_memory(shipped):
    lines = (ROOT / "systemd" / shipped / places.UNIT).read_text().splitlines()

    assert {"UMask=0022", "LimitMEMLOCK=infinity"} <= set(lines) and "RestrictSUIDSGID=yes" not in lines


def test_run_again_before_the_app_exists_it_gives_the_same_steps():
    first, again = run_command("init", *REPO, "--local"), run_command("init")

    assert "apps/new" in again.output and again.output.split("\n1. ")[1] == first.output.split("\n1. ")[1]


def test_each_commented_key_can_be_turned_on(home):
    (home / "kubeconfig").write_text(KUBECONFIG)
    run_command("init", *REPO, "--app-id", 7, "--workspace", "/tmp", "--kubeconfig", home / "kubeconfig")
    path = places.user_config()

    path.write_text(re.sub(r"^#(?=\S)", "", path.read_text(), flags=re.M))

    assert load_config(path).monitoring.port == 9464


@pytest.mark.parametrize(
    ("flags", "path", "more"),
    [
        ([], "/organizations/acme/settings/apps/new", {}),
        (["--personal", "--issues"], "/settings/apps/new", {"issues": "write"}),
    ],
)
def test_the_link_asks_for_just_what_is_needed(flags, path, more):
    link = urlsplit(
        re.search(r"https://\S+apps/new\S+", run_command("init", *REPO, "--local", *flags).output)[0]
    )

    form = dict(parse_qsl(link.query))
    assert (link.netloc, link.path, form["webhook_active"], form["public"]) == (
        "github.com",
        path,
        "false",
        "false",
    )
    assert {name: level for name, level in form.items() if level in ("read", "write")} == more | {
        **dict.fromkeys(("checks", "deployments", "statuses"), "write"),
        **dict.fromkeys(("actions", "contents", "pull_requests"), "read"),
    }


@pytest.mark.parametrize(
    ("api", "site"),
    [
        ("https://api.acme.ghe.com", "https://acme.ghe.com"),
        ("https://api.acme.org/api/v3", "https://api.acme.org"),
    ],
)
def test_the_site_follows_from_the_api(api, site):
    assert site_of(api) == site


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "--repo"),
        (["--repo", "jax"], "OWNER/NAME"),
        (["--repo", 'acme/j"ax', "--local"], "owner/name"),
        (REPO, "neither sbatch nor a kubeconfig"),
        ([*REPO, "--ssh", "ci@login"], "--workspace"),
        ([*REPO, "--ssh", "ci@login", "--workspace", "jobs"], "absolute"),
        ([*REPO, "--local", "--app-key", "absent.pem"], "absent.pem"),
        ([*REPO, "--kubeconfig", ROOT / "action.yml" / "absent"], "absent"),
    ],
)
def test_bad_flags_write_nothing(home, flags, words):
    ended = run_command("init", *flags)

    assert (ended.code, list(home.iterdir())) == (2, []) and words in ended.output


@pytest.mark.slow
def test_on_a_terminal_it_asks(home, programs, github):
    (programs / "sbatch").touch(0o755)
    (home / "my key.pem").write_text(github.app_key_pem)
    ours, theirs = os.openpty()
    os.write(ours, b"acme/jax acme/pax\n\ny\nn\n42\nwrong.pem\n~/my key.pem\n")
    command = [sys.executable, "-m", "runferry", "init"]
    done = subprocess.run(command, stdin=theirs, capture_output=True, text=True, timeout=120, check=True)
    os.close(ours)
    os.close(theirs)

    config = load_config(places.user_config())
    assert (list(config.repos), config.github.app_id) == (["acme/jax", "acme/pax"], 42)
    assert config.jobs_share_my_account and "Whoever can push a branch" in done.stdout
    assert config.github.private_key_file.read_text() == github.app_key_pem
    assert "github.com/settings/apps/new" in done.stdout and "cannot read wrong.pem" in done.stdout


def test_the_printed_run_file_is_valid(home, monkeypatch):
    output = run_command("init", *REPO, "--local", "--app-id", 7).output
    monkeypatch.chdir(home)
    (home / "hello.yml").write_text(dedent(re.search(r"ci/hello.yml:\n\n(.*?)\n\n", output, re.S)[1]))

    assert run_command("check", "hello.yml", "--config", places.user_config()).code == 0


def analyze(*arguments, runtime):
    program = shutil.which("systemd-analyze", path=os.defpath)
    env = {"XDG_RUNTIME_DIR": str(runtime), "HOME": str(runtime)}
    return subprocess.run([program, *arguments], env=env, capture_output=True, text=True)


@pytest.mark.tools
@pytest.mark.parametrize(("scope", "shipped"), [("--system", "."), ("--user", "user")])
def test_systemd_accepts_the_units_as_shipped_and_as_installed(tmp_path, scope, shipped):
    text = (ROOT / "systemd" / shipped / places.UNIT).read_text()
    (tmp_path / places.UNIT).write_text(re.sub(r"(?<=^ExecStart=)\S+", sys.executable, text, flags=re.M))
    odd = tmp_path / "100% of $it"
    flags = ["--config", odd / "config.toml", "--state-dir", odd / "state", "--unit-dir", tmp_path / "units"]
    flags += ["--system", "--run-as", "nobody"] if scope == "--system" else []
    assert run_command("init", *REPO, "--workspace", tmp_path / "work space", *flags).code == 0

    for unit in (tmp_path / places.UNIT, tmp_path / "units" / places.UNIT):
        verified = analyze(scope, "verify", "--man=no", unit, runtime=tmp_path)
        complaints = [
            line for line in verified.stderr.splitlines() if "runferry" in line and "nobody" not in line
        ]
        assert (verified.returncode, complaints) == (0, []), verified.stderr
    if scope == "--system":
        assert {path.owner() for path in (*odd.iterdir(), tmp_path / "work space")} == {"nobody"}
        assert (odd.owner(), stat.S_IMODE(odd.stat().st_mode)) == ("root", 0o750)
        assert f'"-{tmp_path}/work space"' in (tmp_path / "units" / places.UNIT).read_text()


@pytest.mark.tools
def test_the_system_unit_is_exposed_at_most_3_of_10(tmp_path):
    unit = ROOT / "systemd" / places.UNIT

    rated = analyze("security", "--offline=true", "--threshold=30", unit, runtime=tmp_path)

    assert rated.returncode == 0 and "Overall exposure level" in rated.stdout, rated.stdout + rated.stderr
