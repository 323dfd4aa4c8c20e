"""A client and a daemon are upgraded apart, so each must work with the other's last release."""

import pytest

from tests.support.stack import RUNFERRY
from tests.support.waiting import until

pytestmark = pytest.mark.slow

RUN_FILE = """
vars: {WORD: default}
jobs:
  good:
    secrets: TOKEN
    run: |
      echo "$WORD $TOKEN"
      echo '<testsuite><testcase name="a"/></testsuite>' >report.xml
    tests: report.xml
  bad: {run: exit 3}
"""


@pytest.mark.parametrize("released", ["client", "daemon"])
async def test_a_verdict_a_wait_and_a_cancel_cross_releases(stack, release, released):
    stack.client_program = release if released == "client" else RUNFERRY
    await stack.start(release if released == "daemon" else RUNFERRY)

    client = await stack.run(RUN_FILE, "--var=WORD=hello", "--secret=TOKEN", env={"TOKEN": "sealed-value"})
    assert client.code == 1, client.output
    assert client.log("good") == "hello ***\n"
    assert (client.jobs["good"]["conclusion"], client.jobs["good"]["tests"]["passed"]) == ("success", 1)
    assert (client.jobs["bad"]["conclusion"], client.jobs["bad"]["exitcode"]) == ("failure", 3)

    detached = await stack.run("jobs: {a: {run: echo later}}", "--detach")
    assert detached.code == 0, detached.output
    waiting = await stack.client("wait", detached.result["request"]).ended()
    assert (waiting.code, waiting.log("a")) == (0, "later\n"), waiting.output

    endless = stack.submit("{name: endless, jobs: {a: {run: echo begun; sleep 600}}}")
    await until(lambda: "begun" in endless.stdout, "the job's first line")
    endless.popen.terminate()
    assert (await endless.ended()).code == 130
    assert (await stack.completed("runferry: endless")).conclusion == "cancelled"


async def test_a_released_daemon_refuses_what_it_lacks_and_the_client_says_why(stack, release):
    await stack.start(release)
    suffixed = await stack.run("jobs: {a: {run: echo}}", "--name-suffix=cuda12")
    with_rerun = await stack.run("{rerun: failed, jobs: {a: {run: echo}}}")

    for client, lacking in ((suffixed, "leave --name-suffix out"), (with_rerun, "unknown key 'rerun'")):
        assert client.code == 2
        assert "The daemon is older than this client" in client.stderr
        assert lacking in client.stderr
    assert not stack.events("request.admitted")


async def test_a_released_client_follows_a_rerun_with_carried_jobs(stack, release, tmp_path):
    run_file = (
        f"{{rerun: failed, jobs: {{good: {{run: echo once}}, flaky: {{run: test -e {tmp_path}/fixed}}}}}}"
    )
    first = await stack.run(run_file)
    (tmp_path / "fixed").touch()
    second = await stack.run(run_file, "--detach", job=first.ci_job.run.rerun())

    stack.client_program = release
    waiting = await stack.client("wait", second.result["request"]).ended()
    assert (waiting.code, waiting.log("good")) == (0, "once\n"), waiting.output
    assert "Carried over from attempt 1" in waiting.jobs["good"]["reason"]
