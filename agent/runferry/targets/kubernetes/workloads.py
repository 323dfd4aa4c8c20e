"""The kinds of object that a job may create, as data. A new workload kind is one more entry in WORKLOADS."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from runferry.targets.kubernetes.objects import RUN_SECONDS, Object, annotation_of, dig, each, name_of


@dataclass(frozen=True)
class Resource:
    """A kind of object, and where the API serves it."""

    kind: str
    api_version: str
    plural: str

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @property
    def is_custom(self) -> bool:
        return self.group not in ("", "batch", "coordination.k8s.io")


@dataclass(frozen=True)
class WorkloadShape:
    """Where a workload keeps things. Paths are dotted, and `*` is every item."""

    groups: str  # each is a set of like pods
    template: str  # from a group to its pod template
    counts: tuple[str, ...]  # from a group to the factors of its number of pods
    limits: str  # the mappings that take activeDeadlineSeconds
    controls: str | None  # the mapping that takes suspend and ttlSecondsAfterFinished
    succeeded: tuple[str, ...]  # condition types, or phases
    failed: tuple[str, ...]
    retries: bool = True  # `limits` also take backoffLimit
    restarts: str | None = None  # from a group to the mapping whose restartPolicy defaults to Never
    forced: Mapping[str, Object] = field(default_factory=dict)  # by path; None removes
    tail: str = ""  # the longest that its controller appends to its name, by a group and its last indexes
    jobs: str | None = None  # what follows its own name in those of the Jobs that it makes, as a pattern


JOB = Resource("Job", "batch/v1", "jobs")
POD = Resource("Pod", "v1", "pods")
SECRET = Resource("Secret", "v1", "secrets")
CONFIG_MAP = Resource("ConfigMap", "v1", "configmaps")
SERVICE = Resource("Service", "v1", "services")
EVENT = Resource("Event", "v1", "events")
LEASE = Resource("Lease", "coordination.k8s.io/v1", "leases")
KUEUE_WORKLOADS = tuple(
    Resource("Workload", f"kueue.x-k8s.io/{v}", "workloads") for v in ("v1beta2", "v1beta1")
)


def _kubeflow(replicas: str, jobs: str | None = None) -> WorkloadShape:
    return WorkloadShape(
        groups=f"spec.{replicas}.*",
        template="template",
        counts=("replicas",),
        limits="spec.runPolicy",
        controls="spec.runPolicy",
        succeeded=("Succeeded",),
        failed=("Failed",),
        # By default workers keep their GPUs after the end or the deadline. `All` would remove the evidence.
        forced={"spec.runPolicy": {"cleanPodPolicy": "Running"}},
        restarts="",
        tail="-worker-{0}",
        jobs=jobs,
    )


WORKLOADS = {
    JOB: WorkloadShape(
        groups="spec",
        template="template",
        counts=("parallelism",),
        limits="spec",
        controls="spec",
        succeeded=("Complete",),
        failed=("Failed", "FailureTarget"),
    ),
    POD: WorkloadShape(
        groups="",
        template="",
        counts=(),
        limits="spec",
        controls=None,
        succeeded=("Succeeded",),
        failed=("Failed",),
        retries=False,
        restarts="spec",  # with Always, it could never end
    ),
    Resource("JobSet", "jobset.x-k8s.io/v1alpha2", "jobsets"): WorkloadShape(
        groups="spec.replicatedJobs.*",
        template="template.spec.template",
        counts=("replicas", "template.spec.parallelism"),
        limits="spec.replicatedJobs.*.template.spec",
        controls="spec",
        succeeded=("Completed",),
        failed=("Failed",),
        # It would make a finished Job again once that is deleted.
        forced={"spec.replicatedJobs.*.template.spec": {"ttlSecondsAfterFinished": None}},
        restarts="template.spec.template.spec",  # with OnFailure it runs twice, and its exit code is deleted
        tail="-{group}-{0}-{1}-xxxxx",
        jobs=r"-{group}-\d+",
    ),
    Resource("MPIJob", "kubeflow.org/v2beta1", "mpijobs"): _kubeflow("mpiReplicaSpecs", jobs="-launcher"),
    Resource("PyTorchJob", "kubeflow.org/v1", "pytorchjobs"): _kubeflow("pytorchReplicaSpecs"),
}
COMPANIONS = (SECRET, CONFIG_MAP, SERVICE)
RESOURCES = {resource.kind: resource for resource in (*WORKLOADS, *COMPANIONS)}


def resource_of(item: Object) -> Resource:
    return RESOURCES[item["kind"]]


def shape_of(workload: Object) -> WorkloadShape:
    return WORKLOADS[resource_of(workload)]


def pod_groups(workload: Object) -> Iterator[tuple[Object, int]]:
    """Each pod template, with the most pods that it has at one time."""
    shape = shape_of(workload)
    for group in each(workload, shape.groups):
        for template in each(group, shape.template):
            yield template, math.prod(_counts_of(group, shape))


def _counts_of(group: Object, shape: WorkloadShape) -> list[int]:
    return [next(each(group, path), 1) for path in shape.counts]


def longest_tail(workload: Object) -> int:
    """How many characters longer than its name are the labels and host names that are made from it."""
    if dig(workload, "spec.completionMode") == "Indexed":
        return len(f"-{dig(workload, 'spec.completions')}")
    shape = shape_of(workload)
    tails = [
        shape.tail.format(
            *(max(count - 1, 0) for count in _counts_of(group, shape)), group=dig(group, "name")
        )
        for group in each(workload, shape.groups)
    ]
    return max(map(len, tails), default=0)


def templates_of(workload: Object) -> list[Object]:
    return [template for template, _ in pod_groups(workload)]


def runs_nothing(workload: Object) -> bool:
    """Such a workload completes at once, or never."""
    completions = [limits.get("completions") for limits in each(workload, shape_of(workload).limits)]
    return not any(count for _, count in pod_groups(workload)) or set(completions) == {0}


def makes_job(workload: Object, name: str) -> bool:
    shape = shape_of(workload)
    groups = "|".join(re.escape(str(group)) for group in each(workload, f"{shape.groups}.name"))
    suffix = shape.jobs and shape.jobs.format(group=f"({groups})")
    return bool(suffix and re.fullmatch(re.escape(name_of(workload)) + suffix, name))


def is_suspended(workload: Object) -> bool:
    controls = shape_of(workload).controls
    return bool(dig(workload, f"{controls}.suspend" if controls else "spec.schedulingGates"))


def deadline_of(workload: Object) -> int | None:
    return max(each(workload, shape_of(workload).limits + ".activeDeadlineSeconds"), default=None)


def run_seconds_of(workload: Object) -> int:
    """Its limit on run time. Without the annotation, as from earlier releases, that is its deadline."""
    return int(annotation_of(workload, RUN_SECONDS) or deadline_of(workload) or 0)
