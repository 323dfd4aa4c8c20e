"""Each way out of a job's own pods is refused with the setting that would allow it, and works with that."""

import json

import pytest
from pydantic import ValidationError

from runferry.errors import InputError
from runferry.targets.kubernetes.kind import inspect
from tests.support.kubernetes import config_of, container, custom_workloads, item, job, spec_of, template


def volume(**source):
    return {"volumes": [{"name": "v", **source}]}


def projected(**source):
    return volume(projected={"sources": [source]})


def main(**settings):
    return {"containers": [container("true", "job", **settings)]}


POD_SPECS = [
    ({"hostNetwork": True}, "host-network"),
    ({"hostPID": True}, "host-pid"),
    ({"hostIPC": True}, "host-ipc"),
    ({"nodeName": "gpu-1"}, "node-name"),
    ({"priorityClassName": "system-node-critical"}, "priority-class:system-node-critical"),
    ({"serviceAccountName": "admin"}, "service-account:admin"),
    ({"serviceAccount": "admin"}, "service-account:admin"),
    ({"automountServiceAccountToken": True}, "service-account:default"),
    ({"imagePullSecrets": [{"name": "theirs"}]}, "secret:theirs"),
    ({"resourceClaims": [{"name": "c", "resourceClaimName": "gpus"}]}, "resource-claim:gpus"),
    ({"securityContext": {"seccompProfile": {"type": "Unconfined"}}}, "unconfined"),
    ({"securityContext": {"seLinuxOptions": {"type": "spc_t"}}}, "unconfined"),
    (volume(hostPath={"path": "/opt/efa/"}), "host-path:/opt/efa"),
    (volume(persistentVolumeClaim={"claimName": "data"}), "pvc:data"),
    (volume(ephemeral={"volumeClaimTemplate": {"spec": {"storageClassName": "fast"}}}), "storage-class:fast"),
    (volume(secret={"secretName": "theirs"}), "secret:theirs"),
    (volume(configMap={"name": "theirs"}), "config-map:theirs"),
    (volume(nfs={"server": "files", "path": "/"}), "volume:nfs"),
    (volume(csi={"driver": "s3", "nodePublishSecretRef": {"name": "theirs"}}), "csi:s3 secret:theirs"),
    (volume(cephfs={"secretRef": {"name": "theirs"}}), "secret:theirs volume:cephfs"),
    (projected(secret={"name": "theirs"}), "secret:theirs"),
    (projected(serviceAccountToken={"path": "t"}), "service-account:default"),
    (projected(podCertificate={"signerName": "s"}), "volume:podCertificate"),
    (main(securityContext={"privileged": True}), "privileged"),
    (main(securityContext={"capabilities": {"add": ["SYS_ADMIN"]}}), "capability:SYS_ADMIN"),
    (main(securityContext={"procMount": "Unmasked"}), "unconfined"),
    (main(ports=[{"containerPort": 22, "hostPort": 2222}]), "host-port"),
    (main(envFrom=[{"secretRef": {"name": "theirs"}}]), "secret:theirs"),
    (
        main(env=[{"name": "A", "valueFrom": {"secretKeyRef": {"name": "theirs", "key": "k"}}}]),
        "secret:theirs",
    ),
    (main(livenessProbe={"httpGet": {"host": "elsewhere", "port": 80}}), "host-network"),
    (main(lifecycle={"postStart": {"httpGet": {"host": "elsewhere", "port": 80}}}), "host-network"),
    ({"initContainers": [container("true", "init", securityContext={"privileged": True})]}, "privileged"),
]
PRIVILEGED = template(container("true", securityContext={"privileged": True}))
TOKEN = {"name": "t", "annotations": {"kubernetes.io/service-account.name": "admin"}}


def labelled(**metadata):
    return [job("true") | {"metadata": {"name": "test", **metadata}}]


MANIFESTS = [
    *(([workload], "privileged") for workload in custom_workloads(PRIVILEGED).values()),
    ([item("Pod", **PRIVILEGED)], "privileged"),
    ([job("true"), item("Service", spec={"type": "LoadBalancer"})], "service-type:LoadBalancer"),
    ([job("true"), item("Service", spec={"externalIPs": ["192.0.2.1"]})], "external-ips"),
    (
        [job("true"), item("Secret", type="kubernetes.io/service-account-token", metadata=TOKEN)],
        "service-account:admin",
    ),
    (
        labelled(labels={"kueue.x-k8s.io/prebuilt-workload-name": "w"}),
        "label:kueue.x-k8s.io/prebuilt-workload-name",
    ),
    (
        [job(template(container("true")) | {"metadata": {"annotations": {"iam.amazonaws.com/role": "r"}}})],
        "annotation:iam.amazonaws.com/role",
    ),
]


def assert_needs(spec, needs):
    with pytest.raises(InputError) as caught:
        inspect(config_of(), spec)
    named = json.loads(str(caught.value).partition("allow = ")[2])
    assert ("root on its node" in str(caught.value)) == ("privileged" in named)
    assert ("The daemon's own can read" in str(caught.value)) == ("service-account:" in " ".join(named))
    assert sorted(named) == needs.split()
    inspect(config_of(allow=named), spec)


@pytest.mark.parametrize(("pod", "needs"), POD_SPECS)
def test_a_pod_spec_needs_the_same_in_a_manifest_and_in_a_patch(pod, needs):
    assert_needs(spec_of([job({"spec": main() | pod})]), needs)
    assert_needs(spec_of(run="true", kubernetes=pod), needs)


@pytest.mark.parametrize(("manifest", "needs"), MANIFESTS)
def test_other_objects(manifest, needs):
    assert_needs(spec_of(manifest), needs)


def test_mounts_and_edits_are_judged_too():
    assert_needs(
        spec_of(run="true", image="i", mounts=["/data:/data:ro", "pvc:sets:/sets"]),
        "host-path:/data pvc:sets",
    )
    assert_needs(spec_of([job("true")], set={"Job.spec.template.spec.hostPID": "true"}), "host-pid")
    assert_needs(spec_of([job("true")], kubernetes={"hostPID": True}), "host-pid")


@pytest.mark.parametrize(
    ("path", "allowed"),
    [
        ("/opt/efa", True),
        ("/opt/efa/lib", True),
        ("/opt/efa2", False),
        ("/opt/efa/../../etc", False),
        ("/opt", False),
    ],
)
def test_a_host_path_covers_what_is_below_it(path, allowed):
    spec, config = (
        spec_of(run="true", kubernetes=volume(hostPath={"path": path})),
        config_of(allow=["host-path:/opt/efa"]),
    )
    if allowed:
        inspect(config, spec)
    else:
        with pytest.raises(InputError, match="host-path:"):
            inspect(config, spec)


def test_what_a_job_brings_is_its_own():
    pod = main(envFrom=[{"secretRef": {"name": "mine"}}, {"configMapRef": {"name": "mine"}}])
    inspect(config_of(), spec_of([item("Secret", "mine"), item("ConfigMap", "mine"), job({"spec": pod})]))
    assert_needs(spec_of([item("ConfigMap", "mine"), job({"spec": pod})]), "secret:mine")


@pytest.mark.parametrize(
    ("manifest", "key"),
    [
        (labelled(labels={"runferry/mark": "theirs"}), "runferry/mark"),
        (
            [job(template(container("true")) | {"metadata": {"labels": {"runferry/workload": "true"}}})],
            "runferry/workload",
        ),
        (labelled(finalizers=["for/ever"]), "metadata.finalizers"),
        (labelled(ownerReferences=[{"name": "x"}]), "metadata.ownerReferences"),
        ([job("true", manualSelector=True)], "manualSelector"),
        ([job("true", managedBy="nobody")], "managedBy"),
    ],
)
def test_what_nothing_allows(manifest, key):
    with pytest.raises(InputError, match=f"Job/test may not set {key}"):
        inspect(config_of(allow=["label:*", "annotation:*"]), spec_of(manifest))


@pytest.mark.parametrize("entry", ["priviledged", "host-path", "pvc:", "*"])
def test_a_misspelt_allowance_is_refused(entry):
    with pytest.raises(ValidationError, match="is none of privileged"):
        config_of(allow=[entry])
