"""What real controllers, webhooks and several nodes leave in a sighting, which the lab cannot produce."""

from datetime import UTC, datetime

import pytest

from runferry.model.data.state import Attempt
from runferry.targets.interface import Handle, Launch
from runferry.targets.kubernetes.objects import each
from runferry.targets.kubernetes.rendering.render import render
from runferry.targets.kubernetes.status import progress
from runferry.targets.kubernetes.status.describe import events_of, index_warnings
from runferry.targets.kubernetes.status.known import KnownObjects
from runferry.targets.kubernetes.workloads import templates_of
from tests.support.kubernetes import config_of, container, custom_workloads, item, job, spec_of, template

MARK = "rf-0123abcd-a-1"
START = 1_800_000_000
RUNNING = {"running": {}}
STARTED = {"running": {"startedAt": datetime.fromtimestamp(START + 5, UTC).isoformat()}}
PULLING = {"waiting": {"reason": "ContainerCreating"}}
CUSTOM = custom_workloads(template(container("true")))


def at(seconds):
    return datetime.fromtimestamp(START + seconds, UTC).isoformat()


def exited(code, seconds=50):
    return {"terminated": {"exitCode": code, "startedAt": at(5), "finishedAt": at(seconds)}}


def condition(kind, seconds=0, status="True", **more):
    return {"type": kind, "status": status, "lastTransitionTime": at(seconds), **more}


class History:
    """An attempt whose objects the test writes, in seconds from its submit."""

    def __init__(self, manifest=None, **keys):
        self.spec = spec_of(manifest, **keys)
        self.workload = render(config_of(), Launch("request", self.spec, MARK)).workload
        self.workload["metadata"] |= {"uid": "workload", "resourceVersion": "1", "creationTimestamp": at(0)}
        self.seen, self.events = KnownObjects(workload=self.workload), []
        self.queue_entry = None
        self.memo = progress.AttemptMemo(workload=progress.ObjectReference.to(self.workload)).model_dump(
            mode="json"
        )

    def status(self, *conditions, **more):
        self.workload["status"] = {"conditions": list(conditions), **more}

    def pod(self, name, phase, states, born=0, deleted=False, conditions=()):
        metadata = {"name": name, "uid": name, "resourceVersion": "1", "creationTimestamp": at(born)}
        metadata |= {"deletionTimestamp": at(60)} if deleted else {}
        statuses = [{"name": key, "state": state} for key, state in states.items()]
        pod = {
            "kind": "Pod",
            "metadata": templates_of(self.workload)[0]["metadata"] | metadata,
            "spec": template(*({"name": key} for key in states))["spec"],
            "status": {"phase": phase, "containerStatuses": statuses, "conditions": list(conditions)},
        }
        self.seen.note(pod, gone=deleted)

    def warn(self, job_name, reason, seconds, message=""):
        """About a Job that the workload's controller made, or with no name about the workload."""
        about = {"kind": "Job", "name": job_name, "uid": job_name} if job_name else {"uid": "workload"}
        event = {"involvedObject": about, "reason": reason, "message": message, "lastTimestamp": at(seconds)}
        self.events.append(event)

    def outcome(self, *moments):
        for seconds in moments:
            handle = Handle(
                "request", self.spec, Attempt(mark=MARK, target="cluster", submitted_at=START, memo=self.memo)
            )
            events = events_of(self.seen, index_warnings(self.events))
            facts = progress.Facts(self.seen, events, self.queue_entry, START + seconds)
            seen = progress.observe(config_of(), handle, facts)
            self.memo = seen.memo or self.memo
        return seen.outcome


@pytest.mark.parametrize(("replaced", "cause"), [(False, "lost"), (True, None)])
def test_a_deleted_pod_that_exits_0_is_no_success_unless_another_did_its_work(replaced, cause):
    history = History([job("true")])
    history.pod("first", "Succeeded", {"main": exited(0)}, deleted=True)
    if replaced:
        history.pod("second", "Succeeded", {"main": exited(0)}, born=70)
    history.status(condition("Complete"), succeeded=1)
    assert history.outcome(100).cause == cause


@pytest.mark.parametrize(
    ("phase", "code", "word", "cause"), [("Succeeded", 0, "Complete", None), ("Failed", 3, "Failed", "job")]
)
def test_a_finished_pod_still_counts_when_its_node_is_scaled_away(phase, code, word, cause):
    history = History([job("true")])
    history.pod("only", phase, {"main": exited(code)})
    drained = [condition("DisruptionTarget", 60)]
    history.pod("only", phase, {"main": exited(code)}, deleted=True, conditions=drained)
    history.status(condition(word), succeeded=1 - bool(code))
    outcome = history.outcome(100)
    assert (outcome.cause, outcome.exitcode) == (cause, code)


@pytest.mark.parametrize(("born", "cause"), [(0, "cluster"), (30, "job")], ids=["peer", "replacement"])
def test_an_eviction_excuses_only_the_pods_that_were_there(born, cause):
    history = History([job("true", backoffLimit=1)])
    evicted = [condition("DisruptionTarget", 20)]
    history.pod("evicted", "Failed", {"main": exited(143, 21)}, deleted=True, conditions=evicted)
    history.pod("other", "Failed", {"main": exited(3)}, born=born)
    history.status(condition("Failed"))
    assert history.outcome(100).cause == cause


COMPLETED = {"terminated": exited(0)["terminated"] | {"reason": "Completed"}}
CHILD_KILLED = {"terminated": exited(0)["terminated"] | {"reason": "OOMKilled"}}


@pytest.mark.parametrize(
    ("states", "nodes", "more", "has_passed"),
    [
        ({"job": COMPLETED}, 1, {}, True),
        ({"job": COMPLETED}, 2, {}, False),
        ({"job": CHILD_KILLED}, 1, {}, False),
        ({"job": COMPLETED, "injected": RUNNING}, 1, {}, False),
        ({"job": COMPLETED, "runferry-files": RUNNING}, 1, {}, False),
        ({"job": COMPLETED}, 1, {"deleted": True}, False),
        ({"job": COMPLETED}, 1, {"conditions": [condition("DisruptionTarget", 20)]}, False),
    ],
)
def test_only_a_plain_pass_of_a_run_job_is_known_before_its_job_says_so(states, nodes, more, has_passed):
    history = History(run="true", image="busybox", nodes=nodes)
    history.pod("only", "Running", states, **more)
    outcome = history.outcome(100)
    assert (outcome and outcome.conclusion) == ("success" if has_passed else None)


def test_a_files_helper_that_has_given_all_is_not_waited_for():
    history = History(run="true", image="busybox")
    history.pod("only", "Running", {"job": COMPLETED, "runferry-files": RUNNING})
    history.seen.emptied.add("only")
    assert history.outcome(100).conclusion == "success"


def test_a_bare_pod_that_kueue_preempts_is_the_clusters_fault():
    history = History([item("Pod", **template(container("true")))])
    preempted = [condition("TerminationTarget", 20, reason="WorkloadEvictedDueToPreempted")]
    history.pod("test", "Failed", {"main": exited(143)}, deleted=True, conditions=preempted)
    assert history.outcome(100).cause == "cluster"


def test_run_time_starts_afresh_after_a_preemption_that_the_daemon_missed():
    history = History([job("true")], timeout_minutes=10)
    history.pod("p", "Running", {"main": STARTED})
    assert history.outcome(10) is None
    history.status(condition("Suspended", 3000, "False"))
    assert history.outcome(3100) is None
    assert history.outcome(3701).conclusion == "timed_out"


@pytest.mark.parametrize(
    ("keys", "states", "reason"),
    [
        (
            {"manifest": [job("true")]},
            {"proxy": RUNNING, "main": exited(7)},
            "main of pod p exited with code 7",
        ),
        ({"manifest": [job("true")]}, {"main": exited(0), "proxy": RUNNING}, "the cluster added proxy"),
        ({"manifest": [job("true")]}, {"proxy": exited(1), "main": RUNNING}, None),
        ({"run": "true"}, {"job": exited(7), "proxy": RUNNING}, "job of pod p exited with code 7"),
        ({"run": "true"}, {"job": exited(0), "proxy": RUNNING}, "the cluster added proxy"),
        ({"run": "true", "tests": "t.xml"}, {"job": exited(7), "runferry-files": RUNNING}, None),
        (
            {"run": "true", "tests": "t.xml"},
            {"job": exited(7), "runferry-files": RUNNING, "proxy": RUNNING},
            None,
        ),
        (
            {"manifest": [job(template(container("true"), container("true", "upload")))]},
            {"main": exited(0), "upload": RUNNING, "proxy": RUNNING},
            None,
        ),
    ],
)
def test_an_injected_sidecar_neither_holds_nor_fails_a_job(keys, states, reason):
    history = History(**keys)
    history.pod("p", "Running", states)
    assert history.outcome(100) is None
    outcome = history.outcome(500)
    assert reason in outcome.reason if reason else outcome is None


@pytest.mark.parametrize(
    ("kind", "job_name", "seconds", "fails"),
    [
        ("JobSet", "test-slice-1", 20, True),
        ("MPIJob", "test-launcher", 20, True),
        ("JobSet", "test-slice-1", 5, False),  # pods were made since, and the others wait for `dependsOn`
        ("JobSet", "test-big-slice-1", 20, False),
        ("MPIJob", "test-big-launcher", 20, False),
        ("PyTorchJob", "test-big", 20, False),
    ],
)
def test_only_its_own_lasting_failure_to_create_pods_ends_a_job(kind, job_name, seconds, fails):
    history = History([CUSTOM[kind]])
    history.pod("p", "Running", {"main": RUNNING}, born=10)
    history.warn(job_name, "FailedCreate", seconds)
    assert bool(history.outcome(30, 500)) == fails


def test_a_job_that_got_over_an_eviction_is_not_run_again():
    history = History([job("true", backoffLimit=1)])
    evicted = [condition("DisruptionTarget", 20)]
    history.pod("evicted", "Succeeded", {"main": exited(0, 21)}, deleted=True, conditions=evicted)
    history.pod("replacement", "Succeeded", {"main": exited(0)}, born=30)
    history.status(condition("Complete", 52), succeeded=1)
    assert history.outcome(100).conclusion == "success"


@pytest.mark.parametrize(("kind", "word"), [("JobSet", "Completed"), ("PyTorchJob", "Succeeded")])
@pytest.mark.parametrize(
    ("ended", "peer_born", "cause"),
    [(48, 1, "lost"), (50, 1, None), (20, 30, None)],
    ids=["it made the success", "it was cleaned up", "it was replaced"],
)
def test_a_deleted_pod_that_exits_0_under_an_operator(kind, word, ended, peer_born, cause):
    history = History([CUSTOM[kind]])
    history.pod("deleted", "Succeeded", {"main": exited(0, ended)}, deleted=True)
    history.pod("peer", "Succeeded", {"main": exited(0, 45)}, born=peer_born)
    history.status(condition(word, 50))
    assert history.outcome(100).cause == cause


def test_run_time_counts_from_when_no_pod_waits_for_a_node_or_an_image():
    history = History([job("true", parallelism=2)], timeout_minutes=1)
    history.pod("early", "Running", {"main": STARTED})
    history.pod("late", "Pending", {"main": PULLING})
    assert history.outcome(10, 1200) is None
    history.pod("late", "Running", {"main": STARTED})
    assert history.outcome(1210, 1270) is None
    outcome = history.outcome(1271)
    assert (outcome.conclusion, outcome.reason) == ("timed_out", "Hit its limit of 1m 00s")


@pytest.mark.parametrize("ended_by_cluster", [False, True])
def test_a_pod_that_never_fits_is_a_queue_timeout_however_short_the_limit(ended_by_cluster):
    history = History([job("true")], timeout_minutes=1)
    unschedulable = [condition("PodScheduled", status="False", reason="Unschedulable")]
    history.pod("p", "Pending", {"main": PULLING}, conditions=unschedulable)
    assert history.outcome(1, 800) is None
    if ended_by_cluster:
        history.pod("p", "Pending", {"main": PULLING}, deleted=True, conditions=unschedulable)
        history.status(condition("Failed", reason="DeadlineExceeded"))
    assert history.outcome(801 if ended_by_cluster else 902).cause == "queue_timeout"


@pytest.mark.parametrize(
    ("code", "ended", "conclusion"),
    [(0, 80, "success"), (0, 200, "timed_out"), (3, 64, "failure"), (143, 65, "timed_out")],
)
def test_a_job_that_ran_past_its_limit_while_the_daemon_was_away_timed_out(code, ended, conclusion):
    history = History([job("true")], timeout_minutes=1)
    history.pod("p", "Failed" if code else "Succeeded", {"main": exited(code, ended)})
    history.status(condition("Failed" if code else "Complete"), succeeded=int(not code))
    assert history.outcome(1000).conclusion == conclusion


def test_fetching_files_is_not_run_time():
    history = History(run="true", artifacts="out", timeout_minutes=1)
    history.pod("p", "Running", {"job": STARTED, "runferry-files": STARTED})
    assert history.outcome(10) is None
    done = {"terminated": exited(0)["terminated"] | {"reason": "Completed"}}
    history.pod("p", "Running", {"job": done, "runferry-files": STARTED})
    assert history.outcome(500) is None


def test_a_job_that_the_release_started_keeps_its_clocks():
    history = History([job("true")])
    del history.workload["metadata"]["annotations"]
    history.workload["spec"]["activeDeadlineSeconds"] = 600
    released = {"workload": history.memo["workload"], "running_since": START, "stalls": {"start": START}}
    history.memo = released
    history.pod("p", "Running", {"main": STARTED})
    assert (history.outcome(590), history.outcome(601).reason) == (None, "Hit its limit of 10m 00s")
    history.memo = released
    history.pod("p", "Pending", {"main": {"waiting": {"reason": "ErrImagePull"}}})
    assert history.outcome(301).state == "ErrImagePull"


INVALID = (
    'Job.batch "test-slice-0" is invalid: spec.template.spec.containers[0].volumeMounts[0].name: Not found'
)


@pytest.mark.parametrize(
    ("kind", "reason", "message", "cause"),
    [
        ("JobSet", "JobCreationFailed", INVALID, "job"),
        ("JobSet", "HeadlessServiceCreationFailed", "services is forbidden: a policy says no", "job"),
        ("JobSet", "PVCCreationFailed", "admission webhook denied the request", "job"),
        ("MPIJob", "ValidationError", "Found validation errors: spec.slotsPerWorker", "job"),
        ("MPIJob", "MPIJobFailed", "worker pod created failed: Pod is invalid: spec", "job"),
        ("MPIJob", "MPIJobFailed", "1/2 workers are evicted", None),
        ("JobSet", "JobCreationFailed", "forbidden: exceeded quota: q", None),
        ("JobSet", "JobCreationFailed", 'jobs.batch "test-slice-0" already exists', None),
    ],
)
def test_children_that_cannot_be_created_fail_the_job_at_once_unless_that_may_pass(
    kind, reason, message, cause
):
    history = History([CUSTOM[kind]])
    history.warn(None, reason, 1, message)
    outcome = history.outcome(2)
    assert (outcome and outcome.cause) == cause
    assert not outcome or message in outcome.reason


def test_a_deactivated_kueue_workload_ends_and_is_not_retried():
    history = History([job("true", suspend=True)])
    history.queue_entry = {"spec": {"active": True}}
    assert history.outcome(10) is None
    history.queue_entry = {"spec": {"active": False}}
    assert history.outcome(20).cause == "lost"
    bare = History([item("Pod", **template(container("true")))])
    stopped = [condition("TerminationTarget", 20, reason="WorkloadEvictedDueToDeactivated")]
    bare.pod("test", "Failed", {"main": exited(143)}, deleted=True, conditions=stopped)
    assert bare.outcome(100).state == "Deactivated"


@pytest.mark.parametrize("own", [None, "OnFailure"])
@pytest.mark.parametrize("kind", CUSTOM)
def test_the_pods_of_an_operator_do_not_restart_unless_asked_to(kind, own):
    workload = History([custom_workloads(template(container("true"), restartPolicy=own))[kind]]).workload
    path = "spec.replicatedJobs.*.template.spec.template.spec" if kind == "JobSet" else "spec.*.*"
    assert set(each(workload, f"{path}.restartPolicy")) == {own or "Never"}


@pytest.mark.parametrize(
    ("phase", "sidecar", "fails"),
    [
        ("Pending", {"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": exited(1)}, True),
        ("Pending", {"state": exited(0)}, True),
        ("Pending", {"state": STARTED}, False),
        ("Pending", {"state": STARTED, "lastState": exited(1)}, False),
        ("Running", {"state": exited(1)}, False),
    ],
    ids=["crashes", "exits", "is slow", "is slow after one crash", "holds nothing up"],
)
def test_a_native_sidecar_that_keeps_its_pod_from_starting_fails_the_job(phase, sidecar, fails):
    history = History([job("true")])
    history.pod("p", phase, {"main": {"waiting": {"reason": "PodInitializing"}}})
    [pod] = history.seen.pods.values()
    pod["spec"]["initContainers"] = [{"name": "db", "restartPolicy": "Always"}]
    pod["status"]["initContainerStatuses"] = [{"name": "db", "started": False, **sidecar}]

    assert history.outcome(10, 309) is None
    outcome = history.outcome(310)
    assert (outcome and (outcome.cause, "Container db of pod p" in outcome.reason)) == (
        ("job", True) if fails else None
    )


@pytest.mark.parametrize(("nodes", "seconds"), [(1, "100"), (2, "1000")])
def test_a_pod_waits_for_the_go_ahead_as_long_as_its_fellows_may_wait_for_a_node(nodes, seconds):
    spec = spec_of(run="true", nodes=nodes).model_copy(update={"other_targets": ("slurm",)})
    [pod] = templates_of(render(config_of(), Launch("request", spec, MARK)).workload)
    assert pod["spec"]["initContainers"][0]["command"][-1] == seconds
