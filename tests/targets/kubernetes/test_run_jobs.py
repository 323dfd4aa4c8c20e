"""`run` jobs on a real cluster, in an image that has only busybox."""

import hashlib
import os

import pytest

from runferry.targets.kubernetes.files import pod_exec
from runferry.targets.kubernetes.objects import statuses_of
from runferry.targets.kubernetes.rendering.run_job import FILES, MAIN, pod_command
from tests.support.kubernetes import IMAGE, TOLD_MOUNT, TOLD_VOLUME, item, wait_for
from tests.support.waiting import until

pytestmark = pytest.mark.kubernetes


async def test_tasks_get_the_source_their_ranks_and_each_other(kube):
    data = os.urandom(20 << 20)
    script = """
        echo "rank $RUNFERRY_RANK/$RUNFERRY_LOCAL_RANK node $RUNFERRY_NODE_RANK/$RUNFERRY_NODES in $PWD"
        [ $RUNFERRY_LOCAL_RANK = 0 ] || exit 0
        sha256sum "$GITHUB_WORKSPACE/data.bin"; ./tool.sh; echo "$TEXT"; echo "token $TOKEN"; df -k /dev/shm
        if [ $RUNFERRY_NODE_RANK = 0 ]; then echo greetings | nc -l -p 7000
        else until nc $RUNFERRY_HEAD 7000 </dev/null; do sleep 0.2; done; fi
    """
    run = await kube.run(
        run=script,
        source={"data.bin": data, "sub/tool.sh": b"#!/bin/sh\necho tool ran\n"},
        nodes=2,
        tasks_per_node=2,
        gpus_per_node=1,
        shm_size="128M",
        working_directory="sub",
        env={"TEXT": "$(CI) $$ 'é'"},
        secrets=["TOKEN"],
        values={"TOKEN": "s3cret"},
    )
    assert run.verdict == ("success", None, 0)
    for node in (0, 1):
        log = run.streams[f"node {node}"].decode()
        for task in (0, 1):
            assert f"rank {2 * node + task}/{task} node {node}/2 in /runferry/workspace/sub\n" in log
        for text in (hashlib.sha256(data).hexdigest(), "tool ran", "$(CI) $$ 'é'", "token s3cret", "131072"):
            assert text in log
    assert b"greetings" in run.streams["node 1"]


async def test_one_failing_task_ends_all_and_every_nodes_files_arrive(kube):
    script = """
        [ $RUNFERRY_LOCAL_RANK = 0 ] || exec sleep 600
        echo "node $RUNFERRY_NODE_RANK" | tee out/same.txt out/changed.txt >"out/own $RUNFERRY_NODE_RANK é.txt"
        if [ $RUNFERRY_NODE_RANK = 0 ]; then echo | nc -l -p 7000; sleep 600; fi
        ln -s /etc/passwd out/link.txt; ln -s same.txt out/inside.txt; mkfifo out/pipe.txt
        until nc $RUNFERRY_HEAD 7000 </dev/null; do sleep 0.2; done
        exit 3
    """
    source = {"out/committed.txt": b"old\n", "out/changed.txt": b"node x\n"}
    run = await kube.run(run=script, source=source, nodes=2, tasks_per_node=2, artifacts="out/*.txt")
    assert run.verdict == ("failure", "job", 3)
    files, notes = await kube.collect(run, "out/*.txt")
    assert files == {
        **dict.fromkeys(("out/same.txt", "out/changed.txt", "out/own 0 é.txt"), b"node 0\n"),
        **dict.fromkeys(
            ("out/same.node1.txt", "out/changed.node1.txt", "out/own 1 é.txt", "out/inside.txt"), b"node 1\n"
        ),
    }
    assert sorted(each.path for each in notes) == ["out/link.txt", "out/pipe.txt"]


async def pass_the_deadline(k8s, run):
    await k8s.patch("Job", run.answer.native_id.removeprefix("Job/"), {"spec": {"activeDeadlineSeconds": 1}})

    async def has_passed():
        return "DeadlineExceeded" in str(await k8s.list("Job"))

    await until(has_passed)


async def test_files_arrive_after_a_timeout_even_if_the_script_exits_0(kube, k8s):
    script = "trap 'echo last words >out.txt; exit 0' TERM; echo up; sleep 600 & wait"
    run = await kube.submit(run=script, artifacts="out.txt", checkout=False)
    await run.logged("up")
    await pass_the_deadline(k8s, run)
    assert (await run.ended()).verdict == ("timed_out", "job", None)
    assert await kube.collect(run, "out.txt") == ({"out.txt": b"last words\n"}, [])


async def test_log_files_are_followed_live_and_to_their_end(kube):
    script = """
        trap 'printf "two\\nthree" >>logs/a.txt; exit 1' TERM
        echo ignored >logs/a.bin; echo one >>logs/a.txt; sleep 600 & wait
    """
    run = await kube.submit(run=script, logs="logs/**/*.txt", source={"logs/old.txt": b"old\n"})
    await run.logged("[logs/a.txt] one\n")
    run.stopping = True
    await run.ended()
    assert [line for line in run.log.splitlines() if "logs/" in line] == [
        f"[logs/a.txt] {n}" for n in ("one", "two", "three")
    ]
    assert run.outcome.conclusion == "cancelled"


async def test_source_and_files_cross_restarts_of_the_daemon(kube, k8s):
    kube.start(helper_image=IMAGE)
    script = "id -u; head -c 30000000 /dev/urandom >sub/big.bin; sha256sum sub/big.bin"
    patch = {"containers": [{"name": "job", "securityContext": {"runAsUser": 1234}}]}
    run = await kube.submit(run=script, artifacts="sub", source={"sub/old": b""}, kubernetes=patch)
    await kube.stop()
    kube.start()
    await run.logged("1234")
    await kube.stop()
    kube.start()
    await run.ended()
    await kube.stop()
    kube.start()
    files, notes = await kube.collect(run, "sub")
    assert (list(files), notes) == (["sub/big.bin"], [])
    assert run.log == f"1234\n{hashlib.sha256(files['sub/big.bin']).hexdigest()}  sub/big.bin\n"


async def test_what_waits_in_the_state_folder_is_masked(kube):
    keys = {"secrets": ["TOKEN"], "values": {"TOKEN": "s3cret-value"}}
    run = await kube.run(
        run='echo "is $TOKEN" >"saved-$TOKEN.txt"', artifacts="saved-*", checkout=False, **keys
    )
    stored = [path.read_bytes() for path in kube.folder.glob("kubernetes/*/*/*")]
    assert stored and not any(b"s3cret" in data for data in stored)
    assert await kube.collect(run, "saved-*") == ({"saved-***.txt": b"is ***\n"}, [])


async def test_a_source_that_cannot_be_unpacked_fails_the_job(kube):
    run = kube.prepare(run="true")
    run.launch.source.write_bytes(b"not an archive" * 100)
    kube.take(run, (await kube.start().submit([run.launch]))[run.launch.mark])
    await run.ended()
    assert run.verdict == ("failure", "job", None)
    assert "The source could not be put into pod" in run.outcome.reason


async def test_a_feed_that_its_own_success_kills_is_no_failure(kube, monkeypatch):
    def lingering(*arguments):
        linger = ["sh", "-c", '"$@" && sleep 600', "sh"] if arguments[0] == "take_source" else []
        return [*linger, *pod_command(*arguments)]

    monkeypatch.setattr(pod_exec, "pod_command", lingering)
    run = await kube.run(run="cat README; sleep 3")
    assert (run.verdict, run.log) == (("success", None, 0), "read me\n")


async def test_reports_that_were_not_fetched_are_never_a_success(kube, k8s):
    async def helper_has_ended():
        states = [statuses_of(pod).get(FILES, {}).get("state", {}) for pod in await k8s.list("Pod")]
        return any("terminated" in state for state in states)

    script = f"echo x >report.xml; : >/runferry/state/released; {wait_for('end')}"
    patch = {"containers": [{"name": MAIN, "volumeMounts": [TOLD_MOUNT]}], "volumes": [TOLD_VOLUME]}
    run = await kube.submit(run=script, tests="report.xml", kubernetes=patch)
    await until(helper_has_ended)
    await k8s.tell("end")
    assert (await run.ended()).verdict == ("failure", "lost", None)
    assert run.outcome.reason == "The files of node 0 are missing: its pod ended before they were fetched"


async def test_a_deadline_that_passes_while_a_pod_waits_for_the_daemon_is_no_timeout(kube, k8s):
    async def tasks_have_ended():
        return "Completed" in str(await k8s.list("Pod"))

    run = await kube.submit(run="echo kept >out.txt", artifacts="out.txt", checkout=False)
    await kube.stop()
    await until(tasks_have_ended)
    await pass_the_deadline(k8s, run)
    kube.start()
    assert (await run.ended()).verdict == ("success", None, 0)
    assert await kube.collect(run, "out.txt") == ({"out.txt": b"kept\n"}, [])


async def test_the_checkout_is_dated_now_and_only_what_the_job_wrote_counts(kube):
    script = """
        printf same >out/rewritten.xml; chmod 600 out/chmod.xml; printf new | tee out/new.xml >out/excluded.xml
        find . -type f -mmin +10
    """
    source = dict.fromkeys(("out/committed.xml", "out/rewritten.xml", "out/chmod.xml"), b"same")
    globs = ["out", "!**/excluded.*"]
    run = await kube.run(run=script, source=source, tests=globs)
    assert (run.verdict, run.log) == (("success", None, 0), "")
    assert await kube.collect(run, "out") == ({"out/new.xml": b"new", "out/rewritten.xml": b"same"}, [])


RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 1234,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
LIMITS = {"cpu": "200m", "memory": "64Mi"}
NAMESPACE_RULES = {
    "a quota that the job fills": item(
        "ResourceQuota", spec={"hard": {f"limits.{key}": value for key, value in LIMITS.items()}}
    ),
    "a minimum": item("LimitRange", spec={"limits": [{"type": "Container", "min": LIMITS, "max": LIMITS}]}),
}


@pytest.mark.parametrize("rule", NAMESPACE_RULES.values(), ids=NAMESPACE_RULES)
async def test_the_helpers_pass_wherever_the_jobs_container_does(kube, k8s, rule):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    await k8s.api.call("PATCH", f"/api/v1/namespaces/{k8s.namespace}", {"metadata": {"labels": labels}})
    await k8s.create(rule)
    main = {"name": MAIN, "securityContext": RESTRICTED, "resources": {"limits": LIMITS}}
    run = await kube.run(
        run="cp README out; echo more >>README", artifacts="out", kubernetes={"containers": [main]}
    )
    assert run.verdict == ("success", None, 0)
    assert await kube.collect(run, "out") == ({"out": b"read me\n"}, [])
