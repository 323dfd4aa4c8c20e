import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import pytest
import typer

from runferry.cli.sandbox import command
from runferry.errors import InputError
from runferry.model.config.load import load_config
from tests.support.waiting import until

RUNFERRY = Path(sys.executable).with_name("runferry")
RUN_FILE = """
jobs:
  sees-the-folder-and-its-secret-but-not-the-keys:
    secrets: WORD
    run: test -f a.txt && test $WORD = sealed && test ! -e trial
"""
OPERATORS_CONFIG = """
state_dir = "/var/lib/runferry"
[github]
app_id = 7
private_key_file = "app.pem"
[repos."acme/jax"]
targets = ["dgx"]
promote = ["*"]
[targets.dgx]
kind = "slurm"
workspace = "/nfs/ci"
ssh = "ci@login.example.org"
ssh_key_file = "id_ed25519"
[storage]
bucket = "results"
[destinations.board]
path = "/srv/tensorboard"
"""


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def launch(*arguments):
            line = [RUNFERRY, *arguments]
            process = stack.enter_context(subprocess.Popen(line, cwd=tmp_path, stdout=subprocess.DEVNULL))
            stack.callback(process.kill)
            return process

        yield launch


@pytest.mark.slow
async def test_it_serves_the_folder_and_writes_what_serve_and_submit_need(tmp_path, start):
    folder = tmp_path / "trial"
    (tmp_path / "a.txt").touch()
    (tmp_path / "ci.yml").write_text(RUN_FILE)
    folder.mkdir(0o755)
    sandbox = start("sandbox", "--dir", "trial")
    await until((folder / "ci.env").exists, "ci.env")
    assert folder.stat().st_mode & 0o777 == 0o700
    with pytest.raises(InputError, match="Another sandbox is running"):
        command(folder)
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir() if path.stat().st_size} == {0o600}

    start("serve", "--config", "trial/config.toml")
    script = 'set -a; . trial/ci.env; WORD=sealed "$0" submit ci.yml --secret WORD'
    subprocess.run(["sh", "-c", script, RUNFERRY], cwd=tmp_path, env={"PATH": os.defpath}, check=True)

    def read_env():
        return dict(line.split("=", 1) for line in (folder / "ci.env").read_text().splitlines())

    for attempt, route in (("2", "rerun"), ("3", "rerun-failed-jobs")):
        env = read_env()
        url = f"{env['GITHUB_API_URL']}/repos/sandbox/repo/actions/runs/{env['GITHUB_RUN_ID']}/{route}"
        async with aiohttp.request(
            "POST", url, headers={"Authorization": f"Bearer {env['GITHUB_TOKEN']}"}
        ) as made:
            assert (made.status, read_env()["GITHUB_RUN_ATTEMPT"]) == (201, attempt)

    env = read_env()
    cancel = f"{env['GITHUB_API_URL']}/repos/sandbox/repo/actions/runs/{env['GITHUB_RUN_ID']}/cancel"
    async with aiohttp.request(
        "POST", cancel, headers={"Authorization": f"Bearer {env['GITHUB_TOKEN']}"}
    ) as answer:
        assert answer.status == 202
    sandbox.send_signal(signal.SIGTERM)
    assert sandbox.wait(30) == 130
    assert not (folder / "ci.env").exists()


def test_the_config_has_the_operators_targets_and_none_of_the_live_daemons_powers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("runferry.cli.sandbox._instructions", lambda *_: signal.raise_signal(signal.SIGTERM))
    (tmp_path / "live.toml").write_text(OPERATORS_CONFIG)
    folder, configs = tmp_path / "trial", []
    for _ in range(2):
        with pytest.raises(typer.Exit):
            command(folder, Path("live.toml"))
        configs.append(load_config(folder / "config.toml"))
    config, live = configs[0], load_config(tmp_path / "live.toml")
    assert (config.targets, config.storage) == (live.targets, live.storage)
    assert config.instance == configs[1].instance != live.instance
    assert config.state_dir.parent == folder
    assert config.repo_section("sandbox/repo").promote == ()
    assert Path(config.destinations["board"].path).is_relative_to(folder)


@pytest.mark.parametrize("name", ["config.toml", "ci.env"])
def test_someones_own_file_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="would be lost"):
        command(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_a_dir_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"Cannot write to .*file"):
        command(tmp_path / "file")


def test_a_port_in_use_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="Cannot listen"):
        command(tmp_path, port=taken.getsockname()[1])
