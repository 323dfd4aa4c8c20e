"""Exactly once, names, clean-up, the lease and `doctor`, on a real cluster."""

import asyncio
import json
from functools import partial

import pytest
import structlog

from runferry.errors import UnavailableError
from runferry.targets.interface import Accepted, Deferred, Failed, LeaseHeldError, Refused, Untraceable
from runferry.targets.kubernetes import attempt_tasks
from runferry.targets.kubernetes.cluster.api import KubernetesApi, KubernetesError
from runferry.targets.kubernetes.cluster.diagnose import KUEUE_RIGHTS, RIGHTS
from runferry.targets.kubernetes.rendering import render
from runferry.targets.kubernetes.workloads import RESOURCES, Resource
from tests.support.kubernetes import FOREVER, container, indexed, item, job, template
from tests.support.waiting import until

pytestmark = pytest.mark.kubernetes

COMPANIONS = [item("ConfigMap", data={"a": "b"}), item("Service", spec={"clusterIP": "None"})]
WITH_SECRET = {"secrets": ["TOKEN"], "values": {"TOKEN": "s3cret"}}


async def interrupted_submit(kube, monkeypatch, kind, arrives, script="echo ran"):
    """The daemon dies on the call that creates this kind, before or after the server takes it."""
    create = KubernetesApi.create

    async def dying(api, content):
        if content["kind"] != kind:
            return await create(api, content)
        if arrives:
            await create(api, content)
        raise UnavailableError("cut off")

    run = kube.prepare([*COMPANIONS, job(script)], **WITH_SECRET)
    with monkeypatch.context() as patch:
        patch.setattr(KubernetesApi, "create", dying)
        assert await kube.start().submit([run.launch]) == {}
    assert await kube.target.find([run.handle]) == {run.launch.mark: Failed("cut off")}
    await kube.stop()
    return run


async def find_after_waiting(kube, run, seconds=31):
    assert await kube.start().find([run.handle]) == {}  # a create may be on its way
    kube.skew += seconds
    return (await kube.target.find([run.handle]))[run.launch.mark]


@pytest.mark.parametrize(("kind", "arrives"), [("ConfigMap", False), ("Service", True), ("Job", False)])
async def test_a_submit_that_stopped_short_of_the_workload_is_taken_back(
    kube, k8s, monkeypatch, kind, arrives
):
    run = await interrupted_submit(kube, monkeypatch, kind, arrives)
    assert isinstance(await find_after_waiting(kube, run), Deferred)
    assert await k8s.is_as_before()


async def test_a_workload_whose_answer_was_lost_is_adopted(kube, k8s, monkeypatch):
    run = await interrupted_submit(kube, monkeypatch, "Job", arrives=True)
    kube.take(run, (await kube.start().find([run.handle]))[run.launch.mark])
    assert ((await run.ended()).verdict, run.log) == (("success", None, 0), "ran\n")
    await k8s.delete("Job")  # its owner references alone take the rest
    await until(k8s.is_as_before)


async def test_one_that_ran_and_was_deleted_meanwhile_is_not_run_again(kube, k8s, monkeypatch):
    run = await interrupted_submit(kube, monkeypatch, "Job", arrives=True, script=FOREVER)
    await until(lambda: k8s.list("Event", fieldSelector="reason=SuccessfulCreate"))
    await k8s.delete("Job")
    await until(lambda: k8s.has_no("Pod"))
    assert isinstance(await find_after_waiting(kube, run), Untraceable)


async def test_absence_proves_nothing_once_events_have_expired(kube, monkeypatch):
    run = await interrupted_submit(kube, monkeypatch, "Job", arrives=False)
    assert isinstance(await find_after_waiting(kube, run, seconds=3600), Untraceable)


async def test_a_name_that_another_job_holds_is_waited_for(kube):
    first = await kube.run([job("echo first")])
    second = await kube.submit([*COMPANIONS, job("echo second")])
    assert second.answer == Deferred("Another runferry job holds the name Job/test")
    await kube.target.release([first.handle])
    assert (await kube.run([*COMPANIONS, job("echo second")])).log == "second\n"


@pytest.mark.parametrize("foreign", [job("true", suspend=True), COMPANIONS[1]], ids=["Job", "Service"])
async def test_a_name_that_anything_else_holds_is_left_alone(kube, k8s, foreign):
    made = await k8s.lend(foreign)
    before = await k8s.contents()
    run = await kube.submit([*COMPANIONS, job("true")], **WITH_SECRET)
    assert isinstance(run.answer, Refused)
    assert f"{foreign['kind']}/test exists already and is not runferry's" in run.answer.reason
    assert await k8s.contents() == before
    assert (await k8s.get(foreign["kind"]))["metadata"]["uid"] == made["metadata"]["uid"]


async def test_a_later_object_of_the_same_name_is_never_deleted(kube, k8s):
    run = await kube.submit([job("true", suspend=True)])
    await kube.stop()
    await k8s.delete("Job")
    made = await k8s.lend(job("true", suspend=True))
    await kube.start().cancel([run.handle])
    await run.ended()
    await kube.target.release([run.handle])
    assert (await k8s.get("Job"))["metadata"]["uid"] == made["metadata"]["uid"]


async def test_what_the_server_rejects_is_refused_in_its_words(kube, k8s):
    run = await kube.submit([*COMPANIONS, job(template(container("true", comand="x")))])
    assert isinstance(run.answer, Refused)
    assert 'unknown field "spec.template.spec.containers[0].comand"' in run.answer.reason
    assert await k8s.is_as_before()


async def test_long_names_octal_modes_and_placeholders_for_numbers_run(kube):
    name = "long" * 20
    main = container("stat -L -c %a /v/a", volumeMounts=[{"name": "v", "mountPath": "/v"}])
    pod = template(
        main, subdomain=name, volumes=[{"name": "v", "configMap": {"name": name, "defaultMode": "MODE"}}]
    )
    objects = [item("ConfigMap", name, data={"a": "b"}), indexed(pod, "COUNT", name=name)]
    run = await kube.run(objects, replace={"COUNT": 2, "MODE": "0750"})
    assert (run.verdict, run.log) == (("success", None, 0), "750\n750\n")


async def test_the_sweep_sees_and_removes_only_what_has_this_instances_mark(kube, k8s):
    labels = {"runferry/instance": "ffffffff", "runferry/mark": "rf-ffffffff-a-1"}
    await k8s.lend(item("ConfigMap", metadata={"name": "theirs", "labels": labels}))
    await k8s.lend(item("ConfigMap", "plain"))
    before = await k8s.contents()
    run = await kube.submit(run=FOREVER, **WITH_SECRET)
    await run.logged("up")
    await kube.stop()
    kube.runs.clear()  # the state folder was lost
    leftovers = await kube.start().leftovers()
    kinds = sorted(each.name.partition("/")[0] for each in leftovers)
    assert kinds == ["ConfigMap", "Folder", "Job", "Pod", "Secret", "Service"]
    assert {each.mark for each in leftovers} == {run.launch.mark}
    await kube.target.remove(leftovers)
    await until(lambda: k8s.has_no("Pod"))
    assert (await kube.target.leftovers(), await k8s.contents()) == ([], before)


async def test_the_time_limit_ends_a_job_without_the_daemon(kube, k8s, monkeypatch):
    script = await kube.submit(run=FOREVER, checkout=False, timeout_minutes=0.05)
    monkeypatch.setattr(render, "PULL_SECONDS", 0)
    await kube.restart(schedule_grace_seconds=0, start_grace_seconds=0)
    manifest = await kube.submit([job(FOREVER)], timeout_minutes=0.05)
    await kube.stop()
    for reason in ("DeadlineExceeded", "BackoffLimitExceeded"):
        await until(partial(k8s.list, "Event", fieldSelector=f"reason={reason}"))
    await until(lambda: k8s.list("Pod", fieldSelector="status.phase=Failed"))
    kube.start()
    assert (await script.ended()).verdict == ("timed_out", "job", None)
    assert (await manifest.ended()).outcome.state == "DeadlineExceeded"


@pytest.mark.parametrize(
    ("status", "message", "answer"),
    [
        (403, 'jobs.batch "test" is forbidden: status unknown for quota: q', Deferred),
        (403, 'pods "test" is forbidden: not yet ready to handle request', Deferred),
        (403, 'error looking up service account ci/default: serviceaccount "default" not found', Deferred),
        (422, 'Job.batch "test" is invalid: Invalid value: "try again"', Refused),
        (403, 'pods "test" is forbidden: violates PodSecurity "restricted:latest"', Refused),
    ],
)
async def test_only_a_refusal_that_passes_is_tried_again(kube, monkeypatch, status, message, answer):
    async def refusing(api, content):
        raise KubernetesError(status, json.dumps({"message": message}).encode())

    monkeypatch.setattr(KubernetesApi, "create", refusing)
    assert isinstance((await kube.submit([job("true")])).answer, answer)


async def test_a_job_whose_calls_hang_or_fail_holds_up_no_other(kube, k8s, monkeypatch):
    create, delete, answers = KubernetesApi.create, KubernetesApi.delete, asyncio.Event()

    async def slow(api, content):
        if content["metadata"]["name"] == "slow":
            await answers.wait()
        return await create(api, content)

    async def broken(api, content):
        if content["metadata"]["name"] == "slow":
            raise KeyError("a bug")
        await delete(api, content)

    monkeypatch.setattr(KubernetesApi, "create", slow)
    monkeypatch.setattr(attempt_tasks, "PATIENCE_SECONDS", 0.1)
    stuck, neighbour = (kube.prepare([job("true", name, suspend=True)]) for name in ("slow", "neighbour"))
    [(mark, accepted)] = (await kube.start().submit([stuck.launch, neighbour.launch])).items()
    kube.take(neighbour, accepted)
    assert (mark, await kube.target.find([stuck.handle])) == (neighbour.launch.mark, {})
    answers.set()
    [accepted] = (await until(lambda: kube.target.find([stuck.handle]))).values()
    assert isinstance(kube.take(stuck, accepted).answer, Accepted)

    with monkeypatch.context() as patch, structlog.testing.capture_logs() as logged:
        patch.setattr(KubernetesApi, "delete", broken)
        failures = await kube.target.cancel([stuck.handle, neighbour.handle])
    assert failures[stuck.launch.mark] == Failed("An error in runferry (KeyError); see the daemon's log")
    assert [(line["event"], type(line["exc_info"])) for line in logged] == [("loop.failed", KeyError)]
    await neighbour.ended()
    assert await k8s.get("Job", "slow")


async def test_one_daemon_holds_the_lease(kube):
    target = kube.start()
    results = await asyncio.gather(
        *(target.hold_lease(name, 60) for name in ("a", "b")), return_exceptions=True
    )
    assert sorted(type(result).__name__ for result in results) == ["LeaseHeldError", "NoneType"]
    winner, loser = ("a", "b") if results[0] is None else ("b", "a")
    await target.hold_lease(winner, 60)
    await target.hold_lease(loser, 0)
    with pytest.raises(LeaseHeldError, match=f"held by {winner}"):
        await target.hold_lease(loser, 60)
    kube.skew = 61
    await target.hold_lease(loser, 10**9)
    with pytest.raises(LeaseHeldError, match="for 600 s more"):
        await target.hold_lease(winner, 60)
    kube.skew += 601
    await target.hold_lease(winner, 60)
    await target.hold_lease(winner, 0)


async def test_the_role_holds_just_what_doctor_asks_for(kube, k8s):
    assert {each.status for each in await kube.start(queue="ci").diagnose()} == {"ok"}
    rules = (await k8s.get("Role", "runferry"))["rules"]
    granted = {name: set(rule["verbs"]) for rule in rules for name in rule["resources"]}
    assert granted == {resource.plural: set(verbs) for resource, verbs in RIGHTS.items()} | {
        "workloads": set(KUEUE_RIGHTS)
    }


async def test_a_missing_right_is_named_by_doctor_and_by_the_job(kube, k8s):
    await k8s.revoke("pods/exec")
    run = await kube.run(run="true")
    assert "may not use pods/exec" in run.outcome.reason
    [failure] = [each for each in await kube.target.diagnose() if each.status == "failure"]
    assert failure.detail.endswith("may not: get pods/exec, create pods/exec")
    assert "kubernetes-role.yml" in failure.fix


@pytest.mark.parametrize("content", [None, "", "not: [yaml", "users: 5"])
async def test_a_bad_kubeconfig_is_named_and_nothing_is_submitted(kube, k8s, content):
    k8s.kubeconfig.unlink()
    if content is not None:
        k8s.kubeconfig.write_text(content)
    [failure] = await kube.start().diagnose()
    assert (failure.status, str(k8s.kubeconfig) in failure.detail) == ("failure", True)
    assert isinstance((await kube.submit([job("true")])).answer, Deferred)


async def test_the_sweep_passes_over_a_kind_that_the_cluster_does_not_serve(kube, monkeypatch):
    monkeypatch.setitem(RESOURCES, "JobSet", Resource("JobSet", "jobset.x-k8s.io/v0", "jobsets"))
    await kube.submit([job("true", suspend=True)])
    assert [each.name for each in await kube.target.leftovers() if each.kind == "job"] == ["Job/test"]


async def test_a_released_job_is_not_held_in_memory_until_the_sweep(kube):
    run = await kube.run([job("true")])
    known = kube.target._watches.known
    assert known[run.launch.mark].pods
    await kube.target.release([run.handle])
    await until(lambda: not known)
