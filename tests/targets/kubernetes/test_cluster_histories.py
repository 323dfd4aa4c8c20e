"""What real controllers, webhooks and several nodes leave in a sighting, which the lab cannot produce."""

from datetime import UTC, datetime

import pytest

from runferry.model.state import Attempt
from runferry.targets.interface import Handle, Launch
from runferry.targets.kubernetes.rendering.render import render
from runferry.targets.kubernetes.status import progress
from runferry.targets.kubernetes.status.describe import events_of, index_warnings
from runferry.targets.kubernetes.status.known import KnownObjects
from runferry.targets.kubernetes.workloads import templates_of
from tests.support.kubernetes import config_of, container, custom_workloads, item, job, spec_of, template

MARK = "rf-0123abcd-a-1"
START = 1_800_000_000
RUNNING = {"running": {}}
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
        self.memo = progress.AttemptMemo(workload=progress.Reference.to(self.workload)).model_dump(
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

    def warn(self, job_name, reason, seconds):
        about = {"kind": "Job", "name": job_name, "uid": job_name}
        self.events.append({"involvedObject": about, "reason": reason, "lastTimestamp": at(seconds)})

    def outcome(self, *moments):
        for seconds in moments:
            handle = Handle("request", self.spec, Attempt(mark=MARK, submitted_at=START, memo=self.memo))
            events = events_of(self.seen, index_warnings(self.events))
            facts = progress.Facts(self.seen, events, None, START + seconds)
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


def test_a_bare_pod_that_kueue_preempts_is_the_clusters_fault():
    history = History([item("Pod", **template(container("true")))])
    preempted = [condition("TerminationTarget", 20, reason="WorkloadEvictedDueToPreempted")]
    history.pod("test", "Failed", {"main": exited(143)}, deleted=True, conditions=preempted)
    assert history.outcome(100).cause == "cluster"


def test_run_time_starts_afresh_after_a_preemption_that_the_daemon_missed():
    history = History([job("true")], timeout_minutes=10)
    assert history.outcome(0) is None
    history.status(condition("Suspended", 3000, "False"))
    assert history.outcome(3100) is None
    assert history.outcome(3700).conclusion == "timed_out"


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
