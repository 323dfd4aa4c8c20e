"""What a user installs is complete: it runs the bundled example from an empty folder."""

import os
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


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_runs_the_example(source, tmp_path):
    project, venv, empty = copy_project(tmp_path / "project"), tmp_path / "venv", tmp_path / "empty"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "--quiet", "--no-compile", source(project)], check=True)
    project.rename(tmp_path / "gone")
    empty.mkdir()
    env = {"PATH": os.defpath, "HOME": str(tmp_path)}
    trial = subprocess.run([venv / "bin/runferry", "try"], cwd=empty, env=env, capture_output=True, text=True)
    assert (trial.returncode, trial.stderr) == (0, ""), trial.stdout
    assert "3 of 3 tests passed" in trial.stdout
    assert "rank 1: step 3: loss is NaN (on purpose) (Exited with code 1)" in trial.stdout
    assert "prepare: On Slurm it would be a step of the allocation shared." in trial.stdout
    assert list(empty.iterdir()) == []
