"""The daemon is upgraded first. It serves released clients, and a released daemon refuses this client."""

import pytest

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


async def test_a_released_client_gets_a_verdict_waits_and_cancels(stack, release):
    stack.client_program = release
    await stack.start()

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


async def test_a_released_daemon_refuses_a_request_that_it_would_misread(stack, release):
    await stack.start(release)
    client = await stack.run(
        """{vars: {SUITES: '["a", "b"]'}, jobs: {test: {matrix: {suite: "${{ vars.SUITES }}"}, run: echo}}}"""
    )

    assert client.code == 2 and "the payload has version 3" in client.stderr
    assert not stack.events("request.admitted")
