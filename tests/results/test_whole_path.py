"""Results through a real daemon and a real `submit`."""

import json
import re
import sys

import aiohttp
import pytest
from yarl import URL

from tests.support.slurm import ssh_settings

TESTS = {"tests/test_a.py": "def test_good(): pass\n\ndef test_bad():\n    assert 1 == 2\n"}
PYTEST = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -m pytest -c /dev/null --rootdir ."
LEAVES_FILES = """
    name: ci
    jobs:
      train:
        timeout-minutes: 0.2
        artifacts: out/*
        run: |
          mkdir out; printf 'a\\0b' > out/model.bin
          mkfifo out/pipe; ln -s "$OUTSIDE" out/link
          seq 200000; printf 'caf\\xe9\\n'
          sleep 600
        env: {OUTSIDE: "%s"}
"""


async def test_a_script_that_hides_failing_tests_is_red_and_says_why(stack):
    run_file = f"""
        name: ci
        jobs:
          xml:
            run: {PYTEST} --junitxml=out/a.xml tests || true
            tests: out/*.xml
            artifacts: out/*
          text:
            run: {PYTEST} tests || true
            tests: {{log: true}}
          stale:
            run: python3 -c 'import nonesuch' || true
            tests: committed.xml
    """
    client = await stack.run(run_file, files=TESTS | {"committed.xml": "<testsuite><testcase/></testsuite>"})
    assert client.code == 1, client.output
    for name in ("xml", "text"):
        job = client.jobs[name]
        assert (job["conclusion"], job["exitcode"], job["tests"]["failed"]) == ("failure", 0, 1)
        check = await stack.completed(f"runferry / ci / {name}")
        assert [(each["path"], each["start_line"]) for each in check.annotations] == [("tests/test_a.py", 4)]
        assert json.loads((client.out / name / "badge.json").read_text())["message"] == "Passed 1 out of 2."
    assert "No test report matches committed.xml" in client.jobs["stale"]["reason"]
    summary = stack.check("runferry: ci").summary
    for words in ("assert 1 == 2", "No module named 'nonesuch'", "no storage is configured"):
        assert words in summary


@pytest.mark.s3
async def test_after_a_timeout_the_whole_log_and_the_artifacts_arrive(stack, bucket, tmp_path):
    (tmp_path / "outside").write_text("not the job's")
    bucket.serve(stack)
    stack.policy |= {"open_links": True, "badges": True}
    client = await stack.run(LEAVES_FILES % (tmp_path / "outside") + "    badge: {label: GPU}\n")
    assert client.jobs["train"]["conclusion"] == "timed_out", client.output
    numbers = [str(number) for number in range(1, 200_001)]
    assert re.findall(r"^(?:\S+ \| |\[train\] )?(\d+)$", client.stdout, re.MULTILINE) == numbers
    log = (client.out / "train/log.txt").read_bytes()
    assert "\n".join(numbers).encode() + b"\ncaf\xe9\n" in log
    artifacts = {path.name: path.read_bytes() for path in (client.out / "train/artifacts/out").iterdir()}
    assert artifacts == {"model.bin": b"a\0b"}

    summary = (await stack.completed("runferry / ci / train")).summary
    assert "out/pipe was passed over" in summary
    assert "out/link was passed over" in summary
    for label, content in (("Complete log", log), ("Artifacts", b"out/model.bin")):
        link = re.search(rf"\[{label}\]\((.*?)\)", summary)[1]
        async with aiohttp.request("GET", URL(link, encoded=True)) as response:
            assert content in await response.read()
    await stack.daemon.event("badge.written")
    assert json.loads(bucket.get("runferry/badges/sandbox/repo/main/ci.json"))["color"] == "red"


@pytest.mark.s3
async def test_the_verdict_arrives_while_storage_is_down_and_the_files_follow(stack, bucket, s3_gate):
    s3_gate.fails = lambda request: True
    bucket.serve(stack, endpoint_url=s3_gate.url)
    client = await stack.run("{name: ci, jobs: {a: {run: echo hello | tee out.txt, artifacts: out.txt}}}")
    assert client.code == 0, client.output
    assert "hello" in client.stdout
    assert "X-Amz" not in client.output + stack.check("runferry: ci").summary
    assert bucket.stored() == []

    await stack.crash()
    s3_gate.fails = lambda request: False
    await stack.daemon.event("job.uploaded")
    [key] = [key for key in bucket.stored() if key.endswith("/out.txt")]
    assert bucket.get(key) == b"hello\n"


@pytest.mark.s3
@pytest.mark.slurm
async def test_a_failed_job_over_ssh_gives_each_nodes_report_and_artifacts(stack, bucket, cluster_folder):
    bucket.serve(stack)
    stack.use(dgx={"kind": "slurm", "workspace": str(cluster_folder), "poll_seconds": 2, **ssh_settings()})
    run_file = """
        jobs:
          a:
            nodes: 2
            tests: {files: "*.xml", min-files: 3}
            artifacts: "*.txt"
            run: |
              echo '<testsuite><testcase/></testsuite>' > $RUNFERRY_RANK.xml
              seq 1000000 > $RUNFERRY_RANK.txt
    """
    client = await stack.run(run_file)
    assert client.jobs["a"]["reason"].startswith("Only 2 test reports of 3"), client.output
    expected = "".join(f"{number}\n" for number in range(1, 1_000_001))
    assert [path.read_text() == expected for path in (client.out / "a/artifacts").iterdir()] == [True, True]
