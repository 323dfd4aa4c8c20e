"""The last release, taken from git's history, as a program that tests can run beside this one."""

import subprocess
import sys

import pytest

from tests.support.lab import ROOT

COMMIT = "9751e78"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The command that stands for the released `runferry`. It uses this environment's libraries."""
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", COMMIT, "agent"], capture_output=True, check=False
    )
    if archive.returncode:
        pytest.skip(f"git's history lacks the release, {COMMIT}: {archive.stderr.decode().strip()}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    python = ("env", f"PYTHONPATH={folder / 'agent'}", sys.executable)
    imported = subprocess.check_output(
        [*python, "-c", "import runferry; print(runferry.__file__)"], text=True
    )
    assert imported.startswith(str(folder)), "the installed runferry hides the release"
    return (*python, "-m", "runferry")
