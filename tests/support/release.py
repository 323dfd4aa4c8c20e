"""The releases, taken from git's history, as programs that tests can run beside this one."""

import json
import sqlite3
import subprocess
import sys
import tomllib
from collections import Counter
from contextlib import closing

import pytest

from runferry.store import database, rows
from tests.support.lab import ROOT

RELEASES = ("9751e78", "a8869b2")
only_latest = pytest.mark.parametrize("release", RELEASES[-1:], indirect=True)


class Release(tuple):
    unknown_keys = ("jobs_share_my_account",)  # of the config


def export_release(commit, folder, *paths):
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit, *paths], capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"git's history lacks the release, {commit}: {archive.stderr.decode().strip()}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    """The command that stands for the released `runferry`. It uses this environment's libraries."""
    folder = export_release(request.param, tmp_path_factory.mktemp("release"), "agent", "pyproject.toml")
    version = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["version"]
    (metadata := folder / f"agent/runferry-{version}.dist-info").mkdir()  # or it would report this version
    (metadata / "METADATA").write_text(f"Name: runferry\nVersion: {version}\n")
    python = ("env", f"PYTHONPATH={folder / 'agent'}", sys.executable)
    imported = subprocess.check_output(
        [*python, "-c", "import runferry; print(runferry.__file__)"], text=True
    )
    assert imported.startswith(str(folder)), "the installed runferry hides the release"
    return Release((*python, "-m", "runferry"))


def values_lost_in_opening(state_dir):
    """The texts and numbers of a release's rows that today's requests and jobs lack, wherever they stand."""
    with closing(sqlite3.connect(state_dir / database.FILE_NAME)) as connection:
        columns = {"requests": "state", "intents": "intent", "jobs": "state", "specs": "spec"}
        queries = (f"SELECT {column} FROM {table}" for table, column in columns.items())
        stored = [json.loads(text) for query in queries for [text] in connection.execute(query)]
    with database.reading(state_dir) as connection:
        requests = rows.load_requests(connection, "1")
    jobs = [job for request in requests for job in request.jobs_and_allocations]
    loaded = [*requests, *(each.intent for each in requests), *jobs, *(each.spec for each in jobs)]
    for row in stored:
        row.pop("status", None)  # it has become a stage, like the flags
        for key in ("fingerprint", "reuse_key"):  # keys cover more now, so no job would ever match these
            row.pop(key, None)
        if row.get("is_allocation"):
            del row["launch"]
    return _values_in(stored) - _values_in([row.model_dump(mode="json") for row in loaded])


def _values_in(row):
    if isinstance(row, dict | list):
        return sum(map(_values_in, row.values() if isinstance(row, dict) else row), Counter())
    return Counter([row] if row and row is not True else [])
