"""Kueue, JobSet, MPIJob and PyTorchJob. The API server and pods are real; the tests play those controllers."""

import pytest

from runferry.errors import UnavailableError
from runferry.targets.interface import Refused
from runferry.targets.kubernetes.objects import QUEUE
from runferry.targets.kubernetes.workloads import templates_of
from tests.support.kubernetes import FOREVER, container, custom_workloads, item, job, template
from tests.support.waiting import until

pytestmark = pytest.mark.kubernetes

NO_QUOTA = "insufficient unused quota for nvidia.com/gpu in flavor h100, 8 more needed"


def owned_by(owner):
    return [
        {key: owner[key] for key in ("apiVersion", "kind")}
        | {key: owner["metadata"][key] for key in ("name", "uid")}
    ]


def condition(kind, status="True", **more):
    return {"status": {"conditions": [{"type": kind, "status": status, **more}]}}


async def start_pod(k8s, workload, name, script):
    pod = templates_of(workload)[0]
    metadata = pod["metadata"] | {"name": f"test-{name}", "ownerReferences": owned_by(workload)}
    await k8s.create(item("Pod", metadata=metadata, spec=pod["spec"] | {"containers": [container(script)]}))


async def test_hours_in_kueues_queue_are_not_run_time(kube, k8s):
    kube.start(queue="gpus")
    run = await kube.submit([job("echo ran")], timeout_minutes=30)
    created = await k8s.get("Job")
    assert (created["spec"]["suspend"], created["metadata"]["labels"][QUEUE]) == (True, "gpus")
    metadata = {"name": "job-test", "ownerReferences": owned_by(created)}
    await k8s.create(
        item(
            "Workload",
            metadata=metadata,
            **condition("QuotaReserved", "False", reason="Pending", message=NO_QUOTA),
        )
    )
    await run.waiting(f"In Kueue's queue gpus: Pending: {NO_QUOTA}")
    kube.skew = 5 * 3600
    [seen] = (await kube.target.observe([run.handle])).values()
    assert (seen.phase, seen.state, seen.started_at, seen.outcome) == ("queued", "Suspended", None, None)
    assert "startTime" not in (await k8s.get("Job"))["status"]
    await k8s.patch("Job", "test", {"spec": {"suspend": False}})
    assert ((await run.ended()).verdict, run.log) == (("success", None, 0), "ran\n")


async def test_a_job_that_kueue_preempts_waits_again_and_keeps_its_log(kube, k8s):
    kube.start(queue="gpus")
    run = await kube.submit(run=f"cat README; {FOREVER}", timeout_minutes=30)
    name = run.answer.native_id.removeprefix("Job/")
    await k8s.patch("Job", name, {"spec": {"suspend": False}})
    await run.logged("up")
    await until(lambda: run.seen.phase == "running")
    await k8s.patch("Job", name, {"spec": {"suspend": True}})
    await run.waiting("In Kueue's queue gpus")
    await until(lambda: k8s.has_no("Pod"))
    kube.skew = 3600
    await k8s.patch("Job", name, {"spec": {"suspend": False}})
    await run.logged("read me\nup\n", times=2)
    await until(lambda: run.seen.phase == "running")
    assert run.seen.outcome is None


async def test_kueues_own_time_limit_is_a_timeout(kube, k8s):
    kube.start(queue="gpus")
    run = await kube.submit([job("true")])
    metadata = {"name": "job-test", "ownerReferences": owned_by(await k8s.get("Job"))}
    evicted = condition("Evicted", reason="DeactivatedDueToMaximumExecutionTimeExceeded")
    await k8s.create(item("Workload", metadata=metadata, **evicted))
    assert (await run.ended()).verdict == ("timed_out", "job", None)


async def test_a_workload_that_is_deactivated_ends(kube, k8s):
    kube.start(queue="gpus")
    run = await kube.submit([job("true")])
    metadata = {"name": "job-test", "ownerReferences": owned_by(await k8s.get("Job"))}
    await k8s.create(item("Workload", metadata=metadata, spec={"active": False}))
    assert (await run.ended()).outcome.reason == "Its Kueue workload was deactivated"


async def test_a_jobset_whose_jobs_are_invalid_fails_at_once(kube, k8s):
    pod = template(container("true", volumeMounts=[{"name": "absent", "mountPath": "/v"}]))
    run = await kube.submit([custom_workloads(pod)["JobSet"]])
    with pytest.raises(UnavailableError) as refusal:
        await k8s.create(job(pod, "test-slice-0"))
    [about] = owned_by(await k8s.get("JobSet"))
    event = {"type": "Warning", "reason": "JobCreationFailed", "message": str(refusal.value)}
    await k8s.create(item("Event", involvedObject=about | {"namespace": k8s.namespace}, **event))
    assert (await run.ended()).verdict == ("failure", "job", None)
    assert 'volumeMounts[0].name: Not found: "absent"' in run.outcome.reason


async def test_a_bare_pod_waits_behind_kueues_gate(kube, k8s):
    kube.start(queue="gpus")
    run = await kube.submit([item("Pod", **template(container("true")))])
    await run.waiting("In Kueue's queue gpus")
    await k8s.patch("Pod", "test", {"spec": {"schedulingGates": None}})
    assert (await run.ended()).verdict == ("success", None, 0)


@pytest.mark.parametrize(
    ("kind", "word", "code", "verdict"),
    [
        ("JobSet", "Completed", 0, ("success", None, 0)),
        ("JobSet", "Failed", 3, ("failure", "job", 3)),
        ("MPIJob", "Succeeded", 0, ("success", None, 0)),
        ("PyTorchJob", "Failed", 4, ("failure", "job", 4)),
    ],
)
async def test_the_condition_decides_and_workers_that_stay_are_ended(kube, k8s, kind, word, code, verdict):
    run = await kube.submit([item("Secret"), custom_workloads(template(container("true")))[kind]])
    workload = await k8s.get(kind)
    await start_pod(k8s, workload, "worker", FOREVER)
    await start_pod(k8s, workload, "launcher", f"echo launched; exit {code}")
    await run.logged("up")
    await until(lambda: k8s.list("Pod", fieldSelector=f"status.phase={'Failed' if code else 'Succeeded'}"))
    await k8s.patch(kind, "test", condition(word, "False"))
    [seen] = (await kube.target.observe([run.handle])).values()
    assert (seen.phase, seen.outcome) == ("running", None)
    await k8s.patch(kind, "test", condition(word))
    assert (await run.ended()).verdict == verdict
    assert run.streams == {"worker/main": b"up\n", "launcher/main": b"launched\n"}
    assert not await k8s.list("Pod", fieldSelector="status.phase=Running")


async def test_a_controller_that_misses_the_deadline_does_not_extend_it(kube, k8s):
    run = await kube.submit([custom_workloads(template(container("true")))["JobSet"]], timeout_minutes=10)
    await start_pod(k8s, await k8s.get("JobSet"), "slice", FOREVER)
    await until(lambda: run.attempt.memo["running_since"])
    kube.skew = 11 * 60
    assert (await run.ended()).verdict == ("timed_out", "job", None)


async def test_a_kind_that_the_account_may_not_create_is_refused(kube, k8s):
    await k8s.revoke("mpijobs")
    run = await kube.submit([item("Secret"), custom_workloads(template(container("true")))["MPIJob"]])
    assert isinstance(run.answer, Refused)
    assert 'cannot create resource "mpijobs"' in run.answer.reason
    assert await kube.target.leftovers() == []
