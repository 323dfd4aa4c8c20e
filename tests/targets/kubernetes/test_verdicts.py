"""How workloads end on a real cluster, and what is said of it."""

import asyncio

import pytest

from runferry.targets.interface import Login
from runferry.targets.kubernetes.cluster.api import KubernetesError
from runferry.targets.kubernetes.cluster.watches import Watches
from tests.support.kubernetes import (
    FOREVER,
    KINDS,
    LAB,
    container,
    indexed,
    item,
    job,
    listening,
    only_the_lab,
    template,
    wait_for,
)
from tests.support.waiting import until

pytestmark = pytest.mark.kubernetes

SMALL = {"resources": {"limits": {"memory": "32Mi"}}}
HOG = "dd if=/dev/zero of=/dev/null bs=200M count=1"
NO_SUCH_COMMAND = container("", command=["/no/such/command"])
OTHER_SECRET = {"envFrom": [{"secretRef": {"name": "absent"}}]}

ENDINGS = {
    "success": (job("echo fine"), ("success", None, 0), ""),
    "exit code": (job("exit 3"), ("failure", "job", 3), "exited with code 3"),
    "no such command": (job(template(NO_SUCH_COMMAND)), ("failure", "job", 128), "could not start"),
    "init container": (
        job(template(container("true"), initContainers=[container("exit 4", "setup")])),
        ("failure", "job", 4),
        "Container setup of pod",
    ),
    "ttl of 0": (job("exit 5", ttlSecondsAfterFinished=0), ("failure", "job", 5), "exited with code 5"),
    "its own deadline": (
        job(FOREVER, activeDeadlineSeconds=3),
        ("timed_out", "job", None),
        "Hit its limit of 3s",
    ),
    "pod": (item("Pod", **template(container("true"))), ("success", None, 0), ""),
    "failing pod": (
        item("Pod", **template(container("exit 6"))),
        ("failure", "job", 6),
        "exited with code 6",
    ),
    "pod's deadline": (
        item("Pod", **template(container(FOREVER), activeDeadlineSeconds=3)),
        ("timed_out", "job", None),
        "Hit its limit of 3s",
    ),
}
STUCK = {
    "image": (
        template(container("true", image="localhost:5000/none:1")),
        "job",
        "cannot start",
        "Failed to pull image",
    ),
    "secret": (
        template(container("true", **OTHER_SECRET)),
        "job",
        'secret "absent" not found',
        "CreateContainerConfigError",
    ),
    "volume": (
        template(
            container("true", volumeMounts=[{"name": "v", "mountPath": "/v"}]),
            volumes=[{"name": "v", "secret": {"secretName": "absent"}}],
        ),
        "job",
        "FailedMount",
        'SetUp failed for volume "v"',
    ),
    "no room": (
        template(container("true", resources={"limits": {"nvidia.com/gpu": 999}})),
        "queue_timeout",
        "Insufficient nvidia.com/gpu",
        "FailedScheduling",
    ),
    "account": (
        template(container("true"), serviceAccountName="absent"),
        "job",
        "cannot be created",
        "FailedCreate",
    ),
}


@pytest.mark.parametrize(("workload", "verdict", "reason"), ENDINGS.values(), ids=ENDINGS)
async def test_ending(kube, workload, verdict, reason):
    run = await kube.run([workload])
    assert run.verdict == verdict
    assert reason in run.outcome.reason


async def run_out_of_memory(kube, k8s, then):
    """The runtime misses a kill that comes before it reports the start, or together with the exit."""
    script = f"{wait_for('eat')}; {HOG}; touch /tmp/killed; {wait_for('end')}; {then}"
    killed = {"exec": {"command": ["test", "-e", "/tmp/killed"]}, "periodSeconds": 1, "timeoutSeconds": 60}
    run = await kube.submit([job(listening(template(container(script, readinessProbe=killed, **SMALL))))])

    async def is_ready_or_over():
        [pod] = await k8s.list("Pod")
        return pod["status"]["containerStatuses"][0]["ready"] or pod["status"]["phase"] != "Running"

    await until(lambda: k8s.list("Pod", fieldSelector="status.phase=Running"))
    await k8s.tell("eat")
    await until(is_ready_or_over)
    await k8s.tell("end")
    return await run.ended()


async def test_running_out_of_memory(kube, k8s):
    run = await run_out_of_memory(kube, k8s, then=f"exec {HOG}")
    assert run.verdict == ("failure", "job", 137)
    assert "ran out of memory" in run.outcome.reason


@only_the_lab  # with cgroup v2 the whole container is killed
async def test_a_killed_child_is_no_success_even_if_the_watch_on_pods_lags(kube, k8s, monkeypatch):
    watch = Watches._watch

    async def lagging(self, resource, *arguments):
        return await (asyncio.Event().wait() if resource.kind == "Pod" else watch(self, resource, *arguments))

    monkeypatch.setattr(Watches, "_watch", lagging)
    run = await run_out_of_memory(kube, k8s, then="exit 0")
    assert (run.verdict, run.outcome.state) == (("failure", "job", 0), "OOMKilled")


@pytest.mark.parametrize(("pod", "cause", "reason", "detail"), STUCK.values(), ids=STUCK)
async def test_what_would_wait_for_ever_fails_after_a_grace_time(kube, k8s, pod, cause, reason, detail):
    kube.start(
        allow=["secret:absent", "service-account:absent"], start_grace_seconds=60, schedule_grace_seconds=60
    )
    run = await kube.submit([job(pod)])
    await run.waiting(reason)
    await kube.stop()  # the grace time goes on where it was
    assert (run.seen.phase, run.seen.outcome) == ("queued", None)

    async def detail_is_reported():
        events = await k8s.list("Event", fieldSelector="type=Warning")
        said = [f"{event['reason']}: {event['message']}" for event in events]
        return any(detail in text for text in [*said, str(await k8s.list("Pod"))])

    await until(detail_is_reported)
    kube.skew = 61
    kube.start()
    await run.ended()
    assert run.verdict == ("failure", cause, None)
    assert reason in run.outcome.reason
    assert detail in run.outcome.details


async def test_quota_fails_after_a_grace_time(kube, k8s):
    bare = item("Pod", "bare", **template(container("true")))

    async def is_enforced():
        try:
            await k8s.api.call("POST", k8s.api.path(KINDS["Pod"]), bare, dryRun="All")
        except KubernetesError as error:
            return "exceeded quota" in str(error)

    await k8s.create(item("ResourceQuota", spec={"hard": {"pods": "0"}}))
    await until(is_enforced)
    kube.start(schedule_grace_seconds=2)
    run = await kube.run([job("true")])
    assert run.verdict == ("failure", "queue_timeout", None)
    assert "exceeded quota" in run.outcome.reason
    assert "exceeded quota" in (await kube.submit([bare])).answer.reason


@pytest.mark.parametrize("main_container", [None, "work"])
async def test_an_uploader_that_waits_for_ever_is_not_waited_for(kube, main_container):
    containers = [container("echo broke; exit 7", "work"), container(FOREVER, "upload")]
    keys = {"main_container": main_container} if main_container else {}
    kube.start(sidecar_grace_seconds=300)
    run = await kube.submit(
        [job(template(*(reversed(containers) if main_container else containers)))], **keys
    )
    await run.logged("up")
    await run.waiting("the containers beside it did not end")
    kube.skew = 301
    assert (await run.ended()).verdict == ("failure", "job", 7)
    assert "work: exit code 7" in run.outcome.details
    assert "upload: running" in run.outcome.details


async def test_one_of_two_pods_fails_and_all_logs_are_kept(kube, k8s):
    script = f"""
        if [ $JOB_COMPLETION_INDEX = 0 ]; then echo | nc -l -p 7000; {FOREVER}; fi
        until nc test-0.peers 7000 </dev/null 2>/dev/null; do sleep 0.2; done
        {wait_for("fail")}; echo broke; exit 3
    """
    pod = template(container(script), initContainers=[container("echo prepared", "setup")], subdomain="peers")
    service = item("Service", "peers", spec={"clusterIP": "None", "selector": {"job-name": "test"}})
    run = await kube.submit([service, indexed(listening(pod))])
    await run.logged("prepared", times=2)
    await run.logged("up")
    await k8s.tell("fail")
    assert (await run.ended()).verdict == ("failure", "job", 3)
    assert run.outcome.details.startswith("Pod test-1-")
    logs = {(name[0], name.partition("/")[2]): data.strip().decode() for name, data in run.streams.items()}
    assert logs == {
        ("0", "setup"): "prepared",
        ("1", "setup"): "prepared",
        ("0", "main"): "up",
        ("1", "main"): "broke",
    }


async def test_with_its_own_retries_the_jobs_condition_decides(kube, k8s):
    script = f"[ -e /state/tried ] || {{ touch /state/tried; echo first; {wait_for('fail')}; exit 1; }}; echo second"
    main = container(script, volumeMounts=[{"name": "state", "mountPath": "/state"}])
    pod = template(main, restartPolicy="OnFailure", volumes=[{"name": "state", "emptyDir": {}}])
    run = await kube.submit([job(listening(pod), backoffLimit=2)])
    await run.logged("first")
    await k8s.tell("fail")
    assert (await run.ended()).verdict == ("success", None, 0)
    assert run.log == "first\n[runferry] The container was restarted, or lines are missing here.\nsecond\n"


async def test_each_pod_of_a_retried_job_has_its_log(kube):
    run = await kube.run([job("echo tried; exit 1", backoffLimit=1)])
    assert run.verdict == ("failure", "job", 1)
    assert list(run.streams.values()) == [b"tried\n", b"tried\n"]


@pytest.mark.parametrize(
    "workload",
    [job(FOREVER), item("Pod", **template(container(FOREVER.replace("143", "0"))))],
    ids=["job", "pod that exits 0"],
)
async def test_eviction_is_the_clusters_fault(kube, k8s, workload):
    run = await kube.submit([workload])
    await run.logged("up")
    await k8s.evict(*await k8s.list("Pod"))
    await run.ended()
    assert run.verdict == ("failure", "cluster", None)
    assert "EvictionByEvictionAPI" in run.outcome.reason


@pytest.mark.parametrize(
    ("kind", "policy"), [("Job", "Background"), ("Job", "Orphan"), ("Pod", "Background")]
)
async def test_a_workload_that_someone_deletes_is_lost_and_leaves_no_pod(kube, k8s, kind, policy):
    pod = template(container(FOREVER.replace("143", "0")))
    run = await kube.submit([job(pod) if kind == "Job" else item("Pod", **pod)])
    await run.logged("up")
    await k8s.delete(kind, policy=policy)
    await run.ended()
    assert run.verdict == ("failure", "lost", None)
    assert not [pod for pod in await k8s.list("Pod") if pod["status"]["phase"] == "Running"]


async def test_a_pod_that_answers_its_deletion_with_exit_0_does_not_complete_its_job(kube, k8s):
    pod = template(container(FOREVER.replace("143", "0")), terminationGracePeriodSeconds=30)
    run = await kube.submit([job(pod, podReplacementPolicy="Failed")])
    await run.logged("up")
    [pod] = await k8s.list("Pod")
    await k8s.delete("Pod", pod["metadata"]["name"])
    assert (await run.ended()).verdict == ("failure", "lost", None)


async def test_a_verdict_that_was_seen_outlives_the_job_and_one_that_was_not_is_lost(kube, k8s):
    seen, unseen = [
        await kube.submit([job(script, name)]) for script, name in (("exit 3", "seen"), (FOREVER, "unseen"))
    ]
    await seen.ended()
    await kube.stop()
    seen.attempt.outcome, seen.read, seen.stopping = None, False, False  # only the memo was stored
    for name in ("seen", "unseen"):
        await k8s.delete("Job", name)
    await until(k8s.is_as_before)
    kube.start()
    assert (await seen.ended()).verdict == ("failure", "job", 3)
    assert (await unseen.ended()).verdict == ("failure", "lost", None)


async def test_a_pod_that_was_evicted_unseen_is_not_the_jobs_fault(kube, k8s):
    run = await kube.submit([job(FOREVER)])
    await run.logged("up")
    await kube.stop()
    await k8s.evict(*await k8s.list("Pod"))
    await until(lambda: k8s.has_no("Pod"))
    kube.start()
    assert (await run.ended()).verdict == ("failure", "lost", None)


async def test_last_words_are_shown_and_stored_masked(kube):
    script = "echo refused $TOKEN >/dev/termination-log; exit 1"
    run = await kube.run([job(script)], secrets=["TOKEN"], values={"TOKEN": "s3cret-value"})
    assert "main: exit code 1, Error: refused ***" in run.attempt.memo["verdict"]["details"]
    assert "s3cret" not in str(run.attempt.memo)


async def test_a_cancel_has_ended_when_the_pods_are_gone(kube, k8s):
    run = await kube.submit(
        [indexed(template(container("echo up; sleep 600"), terminationGracePeriodSeconds=3))]
    )
    await run.logged("up", times=2)
    run.stopping = True
    await until(lambda: run.outcome)
    assert await k8s.list("Pod") == []
    assert run.verdict == ("cancelled", None, None)


@only_the_lab
async def test_a_private_image_needs_the_login(kube):
    image = {"image": LAB["K8S_LAB_PRIVATE_IMAGE"], "imagePullPolicy": "Always"}
    login = Login(LAB["K8S_LAB_REGISTRY"], LAB["K8S_LAB_REGISTRY_USER"], LAB["K8S_LAB_REGISTRY_PASSWORD"])
    without = await kube.submit([job(template(container("true", **image)), "without")])
    given = await kube.submit([job(template(container("true", **image)), "given")], logins=[login])
    # With the full grace time: a busy kubelet makes its first pull without the Secret, and tries again later.
    assert (await given.ended()).verdict == ("success", None, 0)
    await without.waiting("401 Unauthorized")
    await kube.restart(start_grace_seconds=0)
    assert (await without.ended()).verdict == ("failure", "job", None)
    assert "cannot start" in without.outcome.reason
