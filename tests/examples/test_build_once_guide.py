"""The guide to building once and its example, with real CMake, ccache and an editable install."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.lab import ROOT, lab_env
from tests.support.manual import commands_of, text_of
from tests.support.operating import blocks_of

PAGE, FOLDER = "guides/build-once-test-many.md", "examples/build-once"
PATHS = [path for path in (ROOT / FOLDER).rglob("*") if path.is_file() and "__pycache__" not in path.parts]
FILES = {str(path.relative_to(ROOT)): path.read_text() for path in PATHS}
RUN_FILE, CHECK = FILES[f"{FOLDER}/runferry.yml"], f"{FOLDER}/check.sh"


def offline():
    path = f"{Path(sys.executable).parent}:{os.defpath}"
    return {"PATH": path, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": lab_env("workloads")["WHEELS"]}


def test_the_guide_shows_the_examples_run_file():
    assert blocks_of(PAGE, "yaml") == [RUN_FILE]


@pytest.mark.workloads
def test_the_guides_command_passes(tmp_path):
    for name, text in FILES.items():
        (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "clone" / name).write_text(text)
    [command] = commands_of(PAGE)
    command += "".join(f" --var {name}={value}" for name, value in offline().items() if name != "PATH")
    env = os.environ | {"PATH": offline()["PATH"]}
    done = subprocess.run(
        ["/bin/sh", "-c", command], cwd=tmp_path / "clone", env=env, capture_output=True, text=True
    )
    assert (done.returncode, "8 of 8 jobs" in done.stdout) == (0, True), done.stdout + done.stderr


@pytest.mark.workloads
async def test_an_empty_basedir_keeps_the_path_in_file_absolute(stack):
    run = 'ccache cc -c "$PWD/a.c" && cc a.o && ./a.out'
    env = {"CCACHE_DIR": "${{ job.cache }}/ccache"}
    jobs = {"default": {"run": run, "env": env}, "empty": {"run": run, "env": env | {"CCACHE_BASEDIR": ""}}}
    source = "#include <stdio.h>\nint main() { puts(__FILE__); }\n"
    client = await stack.run(json.dumps({"jobs": jobs}), files={"a.c": source})
    assert [Path(client.log(name)).is_absolute() for name in jobs] == [False, True], client.output
    assert client.code == 0 and '`CCACHE_BASEDIR: ""`' in text_of(PAGE)


@pytest.mark.slurm
@pytest.mark.workloads
async def test_a_rerun_tests_the_kept_build_and_the_next_commit_hits_the_cache(stack, cluster_folder):
    setup = [f"export {name}={value}" for name, value in offline().items()]
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder), "poll_seconds": 1, "setup": setup})
    flaky = 'test "$2 $GITHUB_RUN_ATTEMPT" != "3 1" || exit\n' + FILES[CHECK]
    flaky_pytest = "import os, squares\ndef test(): assert os.environ['GITHUB_RUN_ATTEMPT'] != '1'"
    stack.commit(FILES | {CHECK: flaky, f"{FOLDER}/python/tests/test_squares.py": flaky_pytest})
    first = await stack.run(RUN_FILE)
    failed = [name for name, job in first.jobs.items() if job["conclusion"] != "success"]
    assert failed == ["test (Debug, 1)", "test (Release, 1)", "pytest"], first.output

    second = await stack.run(RUN_FILE, job=first.ci_job.run.rerun())
    assert (second.code, [name for name, job in second.jobs.items() if job["attempts"]]) == (0, failed), (
        second.output
    )
    assert sum(job["tests"]["passed"] for job in second.jobs.values() if job["tests"]) == 9

    counting = RUN_FILE.replace("cmake --build build", "ccache -z; cmake --build build; ccache --print-stats")
    third = await stack.run(counting, "--only", "test-Debug-2", files={CHECK: "exit 1"})
    assert [job["conclusion"] for job in third.jobs.values()] == ["success", "failure"], third.output
    assert "\ncache_miss\t0\n" in third.log("build-Debug") and "_cache_hit\t1\n" in third.log("build-Debug")
