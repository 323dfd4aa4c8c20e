"""What a user installs is complete: it runs the bundled example from an empty folder, and takes over running jobs."""

import asyncio
import os
import shutil
import subprocess
import sys

import pytest

from runferry.store.control import VERSION
from tests.support.checkout import commit_all, copy_project
from tests.support.release import RELEASES, Release, export_release
from tests.support.stack import stop

pytestmark = pytest.mark.tools


def wheel(project):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", project], check=True)  # from the sdist
    return next(project.glob("dist/*.whl"))


def git_url(project):
    commit_all(project)
    return f"git+{project.as_uri()}"


async def test_a_wheel_and_a_git_url_each_install_and_upgrade_the_last_release(stack, tmp_path):
    """They share one environment, since installing the dependencies takes most of the time."""
    venv = tmp_path / "venv"
    program = Release([venv / "bin/runferry"])

    def install(*arguments):
        command = [venv / "bin/pip", "install", "--quiet", "--no-compile", *arguments]
        return asyncio.to_thread(subprocess.run, command, check=True)

    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    (tmp_path / "release").mkdir()
    released = wheel(export_release(RELEASES[-1], tmp_path / "release"))
    for source in (wheel, git_url):
        (folder := tmp_path / source.__name__).mkdir()
        ours = source(copy_project(folder / "project"))
        if source is wheel:  # into the bare environment, so that a dependency that it fails to name shows
            await install(ours)
            assert_the_example_runs(venv, folder / "bare")
        await install(released)
        shutil.rmtree(stack.state_dir, ignore_errors=True)
        stack.config["github"]["queue"], stack.client_program = folder.name.replace("_", "-"), program
        old = await stack.start(program)
        job = f"echo ran >>{folder}/runs; until [ -e {folder}/upgraded ]; do sleep 0.1; done"
        client = stack.submit(f"jobs: {{a: {{run: '{job}'}}}}", "--queue", stack.config["github"]["queue"])
        await old.event("job.started")

        await install("--upgrade", ours)
        shutil.rmtree(folder / "project")
        await stop(old)
        new = await stack.start(tuple(program))
        (folder / "upgraded").touch()

        assert [each.events("daemon.started")[0]["version"] for each in (old, new)] == ["0.1.0", VERSION]
        assert (await client.ended()).code == 0, client.output
        assert (folder / "runs").read_text() == "ran\n" and new.events("job.finished")
        await stop(new)
        assert_the_example_runs(venv, folder / "empty")


def assert_the_example_runs(venv, empty):
    empty.mkdir()
    env = {"PATH": os.defpath, "HOME": str(empty.parent)}
    trial = subprocess.run([venv / "bin/runferry", "try"], cwd=empty, env=env, capture_output=True, text=True)
    assert (trial.returncode, trial.stderr) == (0, ""), trial.stdout
    assert "3 of 3 tests passed" in trial.stdout
    assert "rank 1: step 3: loss is NaN (on purpose)" in trial.stdout
    assert "prepare: On Slurm it would be a step of the allocation shared." in trial.stdout
    assert list(empty.iterdir()) == []
