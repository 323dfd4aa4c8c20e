"""What a user installs is complete: it runs the bundled example from an empty folder."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.checkout import commit_all, copy_project

pytestmark = pytest.mark.tools


def wheel(project):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", project], check=True)  # from the sdist
    return next(project.glob("dist/*.whl"))


def git_url(project):
    commit_all(project)
    return f"git+{project.as_uri()}"


def test_a_wheel_and_a_git_url_each_install_and_run_the_example(tmp_path):
    """They share one environment, since installing the dependencies takes most of the time."""
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    for source in (wheel, git_url):
        project, empty = copy_project(tmp_path / "project"), tmp_path / source.__name__
        subprocess.run([venv / "bin/pip", "install", "--quiet", "--no-compile", source(project)], check=True)
        shutil.rmtree(project)
        empty.mkdir()
        assert_the_example_runs(venv, empty)
        subprocess.run([venv / "bin/pip", "uninstall", "--quiet", "--yes", "runferry"], check=True)


def assert_the_example_runs(venv, empty):
    env = {"PATH": os.defpath, "HOME": str(empty.parent)}
    trial = subprocess.run([venv / "bin/runferry", "try"], cwd=empty, env=env, capture_output=True, text=True)
    assert (trial.returncode, trial.stderr) == (0, ""), trial.stdout
    assert "3 of 3 tests passed" in trial.stdout
    assert "rank 1: step 3: loss is NaN (on purpose)" in trial.stdout
    assert "prepare: On Slurm it would be a step of the allocation shared." in trial.stdout
    assert list(empty.iterdir()) == []
