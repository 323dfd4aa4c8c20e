"""Jobs that continue in another's folder, on real targets."""

import json
import re
import shutil
from pathlib import Path

import pytest

from runferry.store.database import reading
from runferry.store.rows import load_open
from runferry.targets.kubernetes.folders import all_workspace_folders
from tests.support.kubernetes import LAB
from tests.support.lab import ROOT
from tests.support.slurm import ssh_settings
from tests.support.stack import stop
from tests.support.waiting import until

RUN_FILE = """
    rerun: failed
    HEAD
    jobs:
      fetch:
        run: |
          pwd >where; rm removed; mkdir empty; ln -s /bin/sh shell; echo old >old.log
          touch -d '2001-02-03 04:05:06' old
      build:
        workspace: fetch
        run: |
          echo '<testsuite><testcase name="stale"><failure/></testcase></testsuite>' | tee stale-1.xml >stale-2.xml
          echo "attempt $GITHUB_RUN_ATTEMPT" >app
        artifacts: [app, where]
      test:
        workspace: build
        matrix: {n: [1, 2]}
        fail-fast: false
        run: |
          test "$(cat where)" = "$PWD" && test -e kept -a ! -e removed -a -d empty -a -L shell -a old -ot kept || exit 9
          git status >/dev/null 2>&1 || true
          cat app; echo new >"new-$MATRIX_N.log"; cp -p old "copy-$MATRIX_N"; chmod 600 "stale-$MATRIX_N.xml"
          echo '<testsuite><testcase name="a"/></testsuite>' >"report-$MATRIX_N-$GITHUB_RUN_ATTEMPT.xml"
          test "$MATRIX_N" = 1 || test "$GITHUB_RUN_ATTEMPT" = 3
        tests: ["report-${{ matrix.n }}-*.xml", "stale-${{ matrix.n }}.xml"]
        artifacts: copy-${{ matrix.n }}
        logs: [old.log, "new-${{ matrix.n }}.log"]
"""


async def stop_when_idle(stack):
    def has_open_requests():
        with reading(stack.state_dir) as connection:
            return load_open(connection)

    await until(lambda: not has_open_requests())
    await stop(stack.daemon)


async def continue_and_rerun(stack, damage, head=""):
    stack.commit({"kept": "", "removed": ""})
    run_file = RUN_FILE.replace("HEAD", head)
    first = await stack.run(run_file)
    assert [job["exitcode"] for job in first.result["jobs"]] == [0, 0, 0, 1], first.output
    assert sorted(first.log("test-1").splitlines()) == ["[new-1.log] new", "attempt 1"]
    kept = {
        slug: [*stack.state_dir.glob(f"requests/*/jobs/{slug}-*/artifacts/*")] for slug in ("build", "test-1")
    }
    assert [[path.name for path in paths] for paths in kept.values()] == [["app"], ["copy-1"]]

    second = await stack.run(run_file, job=first.ci_job.run.rerun())
    assert [job["attempts"] for job in second.result["jobs"]] == [0, 0, 0, 1], second.output
    assert "attempt 1\n" in second.log("test-2")
    assert [job["tests"]["total"] for each in (first, second) for job in each.result["jobs"][2:]] == [1] * 4

    damage()
    third = await stack.run(run_file, job=second.ci_job.run.rerun())
    assert (third.code, "no longer whole" in third.stdout) == (0, True), third.output
    assert "attempt 3\n" in third.log("test-1")
    await stop_when_idle(stack)


def remove_one_file(folder):
    [path] = Path(folder).glob("rf-*/attempts/*-fetch-*/work/kept")
    path.unlink()


@pytest.mark.slow
async def test_on_a_local_target(stack):
    await continue_and_rerun(stack, lambda: remove_one_file(stack.state_dir / "workspace/local"))


@pytest.mark.slow
async def test_a_downloaded_virtualenv_and_an_earlier_jobs_report_are_explained(stack):
    run_file = """
    jobs:
      install: {run: "mkdir -p venv/bin; ln -s /bin/sh venv/bin/python; touch venv/cfg r.xml", artifacts: venv}
      downloads: {needs: install, download: install, run: "true"}
      continues: {workspace: install, run: "true", tests: r.xml}
    """
    client = await stack.run(run_file)
    assert "give that job `workspace`, not `download`" in client.jobs["downloads"]["reason"]
    assert "r.xml; a report that an earlier job left" in client.jobs["continues"]["reason"]


@pytest.mark.slow
async def test_a_rerun_does_not_pass_on_the_source_that_the_failed_job_has_mended(stack):
    run_file = """
    rerun: failed
    jobs:
      install: {run: "true"}
      lint: {workspace: install, run: "grep ' = ' a.py || { echo 'x = 1' >a.py; exit 1; }"}
    """
    first = await stack.run(run_file, files={"a.py": "x=1"})
    second = await stack.run(run_file, job=first.ci_job.run.rerun())
    assert (first.code, second.code, "whole and unchanged: install" in second.stdout) == (1, 1, True)


@pytest.mark.slow
async def test_a_rerun_does_not_pass_on_what_the_failed_job_has_added(stack, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").touch()
    run_file = f"""
    rerun: failed
    jobs:
      build: {{run: "ln -s {outside} kept"}}
      test:
        workspace: build
        run: |
          mkdir new && ln -s {outside} new/link && ln -s {outside} $'odd\\n name' || exit 9
          chmod 500 new && test -L kept || exit 9
          make check
    """
    client = await stack.run(run_file, files=UNSAFE_MAKEFILE)
    for _ in range(2):
        client = await stack.run(run_file, job=client.ci_job.run.rerun())
        build, test = client.result["jobs"]
        assert (client.code, build["attempts"], test["exitcode"]) == (1, 0, 2), client.output
    assert (outside / "file").exists()


@pytest.mark.slow
@pytest.mark.parametrize("is_merged", [False, True])
async def test_the_shards_of_a_rerun_keep_the_files_that_are_needed(stack, is_merged):
    run_file = """
    rerun: failed
    jobs:
      build: {run: "true"}
      test:
        workspace: build
        matrix: {n: [1, 2, 3]}
        fail-fast: false
        max-parallel: PARALLEL
        run: |
          mkdir "shard-$MATRIX_N"
          test "$MATRIX_N" = 1 || test "$GITHUB_RUN_ATTEMPT" = 2
          test "$MATRIX_N" != 3 || until test -d shard-2; do sleep 0.1; done
    """.replace("PARALLEL", "3" if is_merged else "1")
    run_file += "  merge: {workspace: build, needs: test, run: ls -d shard-1 shard-2 shard-3}" * is_merged
    first = await stack.run(run_file)
    second = await stack.run(run_file, job=first.ci_job.run.rerun())
    assert (first.code, second.code, second.result["jobs"][0]["attempts"]) == (1, 0, is_merged), second.output
    assert ("without losing the files of test (1)" in second.stdout) == is_merged


RETRIED = """
    HEAD
    jobs:
      build: {run: "touch built"}
      test:
        workspace: build
        matrix: {n: [1, 2]}
        fail-fast: false
        retry-on: {exit-codes: [75]}
        run: |
          test -e built || exit 9
          if [ "$MATRIX_N" = 2 ]; then
            touch mine; until [ -e "$RUNFERRY_SHARED/tried" ]; do sleep 0.1; done; sleep 2; test -e mine; exit
          fi
          make check || { mkdir "$RUNFERRY_SHARED/tried" && exit 75; exit 3; }
"""
UNSAFE_MAKEFILE = {"Makefile": "check: out.txt\nout.txt: ; false >out.txt\n"}


async def retry_beside_another_shard(stack, head=""):
    client = await stack.run(RETRIED.replace("HEAD", head), files=UNSAFE_MAKEFILE)
    ends = [(job["attempts"], job["exitcode"]) for job in client.result["jobs"]]
    assert ends == [(1, 0), (2, 3), (1, 0)], client.output


@pytest.mark.slow
async def test_a_retry_does_not_pass_on_what_the_failed_try_has_added(stack):
    await retry_beside_another_shard(stack)


@pytest.mark.slurm
@pytest.mark.parametrize("head", ["", "allocations: {a: {cpus-per-node: 4}}\n    defaults: {allocation: a}"])
async def test_nor_does_it_on_slurm(stack, cluster_folder, head):
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder), "poll_seconds": 1} | ssh_settings())
    await retry_beside_another_shard(stack, head)


@pytest.mark.slow
async def test_a_try_that_has_changed_the_builds_files_is_not_repeated(stack):
    run_file = """
    jobs:
      build: {run: "true"}
      lint: {workspace: build, retry-on: {exit-codes: [75]}, run: "grep x a.py || { echo x >a.py; exit 75; }"}
    """
    lint = (await stack.run(run_file, files={"a.py": ""})).jobs["lint"]
    assert (lint["conclusion"], lint["attempts"]) == ("failure", 1)
    assert "not tried again, since files that it found in its workspace have changed" in lint["reason"]


@pytest.mark.slurm
async def test_a_job_whose_retry_is_given_up_keeps_its_reports(stack, cluster_folder):
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder), "poll_seconds": 1})
    run_file = """
    jobs:
      build: {run: "true"}
      other: {workspace: build, run: "true"}
      test:
        workspace: build
        retry-on: {exit-codes: [75]}
        run: echo '<testsuite><testcase name="a"><failure/></testcase></testsuite>' >r.xml; exit 75
        tests: r.xml
      merge: {workspace: build, needs: [test, other], run: "true"}
    """
    client = await stack.run(run_file)
    assert (client.jobs["test"]["attempts"], client.jobs["test"]["tests"]["failed"]) == (1, 1)
    assert "It is not tried again" in client.log("test").splitlines()[-1]


@pytest.mark.slurm
async def test_slurm_may_not_requeue_a_job_into_its_used_folder(stack, cluster_folder):
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder), "poll_seconds": 1})
    show = "scontrol show job $SLURM_JOB_ID | grep -o 'Requeue=.'"
    jobs = {"build": {"run": show}, "test": {"workspace": "build", "run": show}}
    client = await stack.run(json.dumps({"defaults": {"slurm": {"requeue": True}}, "jobs": jobs}))
    assert [client.log(key) for key in jobs] == ["Requeue=1\n", "Requeue=0\n"], client.output


@pytest.mark.slurm
async def test_in_an_allocation_on_slurm(stack, cluster_folder):
    head = "allocations: {a: {cpus-per-node: 4}}\n    defaults: {allocation: a}"
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder), "poll_seconds": 1} | ssh_settings())
    await continue_and_rerun(stack, lambda: remove_one_file(cluster_folder), head)


@pytest.mark.slurm
@pytest.mark.workloads
async def test_what_the_login_node_fetched_is_built_and_tested_for_each_compiler(stack, cluster_folder):
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder), "poll_seconds": 1} | ssh_settings())
    stack.policy["login_node"] = True
    run_file = """
    jobs:
      fetch:
        login-node: true
        matrix: {compiler: [gcc, nvhpc]}
        run: '[ -z "$SLURM_JOB_ID" ] && echo "$MATRIX_COMPILER" >fetched'
      build:
        workspace: fetch
        matrix: {compiler: [gcc, nvhpc]}
        run: cmake -B build && cmake --build build
      test:
        workspace: build
        matrix: {compiler: [gcc, nvhpc], shard: [1, 2]}
        gpus-per-node: 1
        run: cat fetched; ctest --test-dir build -I "$MATRIX_SHARD,,2" --output-junit "$PWD/report-$MATRIX_SHARD.xml"
        tests: report-${{ matrix.shard }}.xml
    """
    names = ("CMakeLists.txt", "square.c", "check.sh")
    client = await stack.run(
        run_file, files={name: (ROOT / "examples/build-once" / name).read_text() for name in names}
    )
    tests = [
        (client.log(job["slug"]).split()[0], job["tests"]["passed"]) for job in client.result["jobs"][4:]
    ]
    assert (client.code, tests) == (0, [("gcc", 2), ("gcc", 2), ("nvhpc", 2), ("nvhpc", 2)]), client.output


@pytest.mark.kubernetes
async def test_on_kubernetes(stack, k8s, tmp_path):
    """A re-run needs the image's digest, which the node tells once it has pulled the image."""
    (tmp_path / "password").write_text(LAB["K8S_LAB_REGISTRY_PASSWORD"])
    stack.config["secrets"], stack.policy["secrets"] = (
        {"LOGIN": {"file": str(tmp_path / "password")}},
        ["LOGIN"],
    )
    stack.use(eks=k8s.settings())
    tag, login = (
        LAB["K8S_LAB_PRIVATE_IMAGE"],
        {"username": LAB["K8S_LAB_REGISTRY_USER"], "password-secret": "LOGIN"},
    )
    await stack.run(json.dumps({"jobs": {"pull": {"image": tag, "credentials": login, "run": "true"}}}))

    async def by_digest():
        nodes = json.dumps(await k8s.api.call("GET", "/api/v1/nodes"))
        return re.search(rf"{tag.rpartition(':')[0]}@sha256:\w+", nodes)

    head = "defaults: " + json.dumps({"image": (await until(by_digest))[0], "credentials": login})
    await continue_and_rerun(
        stack, lambda: [shutil.rmtree(path) for path in all_workspace_folders(stack.state_dir)], head
    )


@pytest.mark.kubernetes
async def test_a_workspace_with_a_secret_does_not_leave_its_pod(stack, k8s):
    stack.use(eks=k8s.settings())
    run_file = "jobs: {a: {secrets: TOKEN, run: 'echo $TOKEN >file'}, b: {workspace: a, run: cat file}}"
    client = await stack.run(run_file, "--secret", "TOKEN", env={"TOKEN": "hunter2-hunter2"})
    assert (client.code, "a file in it holds a secret" in client.jobs["b"]["reason"]) == (1, True), (
        client.output
    )
    assert not [*stack.state_dir.glob("kubernetes/*/workspaces/*/workspace.*")]
    await stop_when_idle(stack)


@pytest.mark.slurm
async def test_a_script_continues_in_the_partition_and_the_last_folder_of_a_requeued_build(
    stack, cluster_folder
):
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder), "poll_seconds": 1})
    run_file = """
    jobs:
      build:
        slurm: {partition: grace, requeue: true}
        run: |
          [ "$SLURM_RESTART_COUNT" ] || { scontrol requeue "$SLURM_JOB_ID"; sleep 60; }
          echo built >app; echo "partition=$SLURM_JOB_PARTITION" >>"$GITHUB_OUTPUT"
      test: {workspace: build, script: test.sub, slurm: {partition: "${{ needs.build.outputs.partition }}"}}
    """
    client = await stack.run(
        run_file, files={"test.sub": '#!/bin/sh\necho $(cat app) "$SLURM_JOB_PARTITION" "${PWD##*/}"\n'}
    )
    assert (client.code, client.log("test")) == (0, "built grace work.1\n"), client.output
