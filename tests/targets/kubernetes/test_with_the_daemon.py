"""Through the real client and daemon: one run file on each kind of target, and faults in the middle of a job."""

import json
import signal

import pytest

from tests.support.kubernetes import FOREVER, container, job, listening, template, wait_for
from tests.support.stack import stop
from tests.support.waiting import until

RUN_FILE = """
    name: on-TARGET
    jobs:
      portable:
        target: TARGET
        nodes: 2
        secrets: [TOKEN]
        env: {GREETING: "it's $HOME, $(pwd)"}
        working-directory: ci
        run: sh task.sh
        logs: ci/out/*.log
        tests: {files: ci/out/*.xml, min-files: 2}
        artifacts: ci/out/*.txt
"""
TASK = """\
mkdir -p out
echo "node $RUNFERRY_NODE_RANK of $RUNFERRY_NODES: $GREETING, $TOKEN"
[ -n "$RUNFERRY_HEAD" ] && [ -e "$GITHUB_WORKSPACE/ci/task.sh" ] || exit
echo "followed $RUNFERRY_RANK" >out/$RUNFERRY_RANK.log
echo "$GITHUB_SHA" >out/$RUNFERRY_RANK.txt
echo "<testsuite><testcase name='rank$RUNFERRY_RANK'/></testsuite>" >out/$RUNFERRY_RANK.xml
"""
STALE = "<testsuite><testcase name='old'><failure/></testcase></testsuite>"


@pytest.mark.kubernetes
@pytest.mark.slurm
async def test_the_same_run_file_passes_everywhere(k8s, cluster_folder, stack):
    stack.use(
        here={"kind": "local"}, dgx={"kind": "slurm", "workspace": str(cluster_folder)}, eks=k8s.settings()
    )
    stack.commit({"ci/task.sh": TASK, "ci/out/stale.xml": STALE})
    await stack.start()
    clients = [
        stack.submit(
            RUN_FILE.replace("TARGET", name),
            "--secret",
            "TOKEN",
            env={"TOKEN": "hunter2-hunter2"},
            name=f"{name}.yml",
        )
        for name in stack.config["targets"]
    ]
    for client in clients:
        assert (await client.ended()).code == 0, client.output
        assert client.jobs["portable"]["tests"] == {
            "total": 2,
            "passed": 2,
            "failed": 0,
            "errors": 0,
            "skipped": 0,
        }
        for node in (0, 1):
            assert f"node {node} of 2: it's $HOME, $(pwd), ***\n" in client.log("portable")
            assert f"[ci/out/{node}.log] followed {node}\n" in client.log("portable")
    await until(lambda: k8s.has_no("Job"))
    await stack.let_objects_go()
    await stop(stack.daemon)


@pytest.mark.kubernetes
async def test_a_killed_daemon_resumes_an_eviction_is_retried_and_a_cancel_cleans_up(k8s, stack):
    stack.use(eks=k8s.settings(poll_seconds=1))
    script = f"echo $HOSTNAME; ({wait_for('speak')}; echo resumed) & {FOREVER}"
    files = {"m.json": json.dumps(job(listening(template(container(script)))))}
    client = stack.submit("{name: ci, jobs: {a: {manifest: m.json}}}", files=files)
    await stack.start()
    await stack.shown("runferry / ci / a", "] up")
    await stack.crash()
    await k8s.tell("speak")
    await stack.shown("runferry / ci / a", "] resumed")  # an eviction that nobody watches counts as a loss
    [first] = await k8s.list("Pod")
    await k8s.evict(first)
    await stack.daemon.event("job.retrying")
    await until(lambda: stack.check("runferry / ci / a").text.count("] up") == 2)
    client.signal(signal.SIGTERM)
    check = await stack.completed("runferry / ci / a")
    assert (check.conclusion, await k8s.list("Pod")) == ("cancelled", [])
    assert check.text.count(f"] {first['metadata']['name']}\n") == 1
    await stack.let_objects_go()
    await stop(stack.daemon)
