"""What a job may reach. Each way out of its own pods needs an allowance in the target's `allow`."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from runferry.targets.kubernetes.objects import (
    LABEL_PREFIX,
    QUEUE,
    Object,
    annotation_of,
    containers_of,
    dig,
    each,
    name_of,
    title_of,
)
from runferry.targets.kubernetes.workloads import WORKLOADS, resource_of, shape_of, templates_of

# Path -> allowance. In one that ends in a colon, the value at the path is the name.
_POD = {
    "hostNetwork": "host-network",
    "hostPID": "host-pid",
    "hostIPC": "host-ipc",
    "nodeName": "node-name",
    "serviceAccountName": "service-account:",
    "serviceAccount": "service-account:",
    "priorityClassName": "priority-class:",
    "imagePullSecrets.*.name": "secret:",
    "resourceClaims.*.resourceClaimName": "resource-claim:",
    "resourceClaims.*.resourceClaimTemplateName": "resource-claim:",
    "volumes.*.hostPath.path": "host-path:",
    "volumes.*.persistentVolumeClaim.claimName": "pvc:",
    "volumes.*.ephemeral.volumeClaimTemplate.spec.dataSource.name": "pvc:",
    "volumes.*.ephemeral.volumeClaimTemplate.spec.dataSourceRef.name": "pvc:",
    "volumes.*.ephemeral.volumeClaimTemplate.spec.volumeName": "pvc:",
    "volumes.*.secret.secretName": "secret:",
    "volumes.*.configMap.name": "config-map:",
    "volumes.*.projected.sources.*.secret.name": "secret:",
    "volumes.*.projected.sources.*.configMap.name": "config-map:",
    "volumes.*.csi.driver": "csi:",
    "volumes.*.*.nodePublishSecretRef.name": "secret:",
    "volumes.*.*.secretRef.name": "secret:",
    "volumes.*.azureFile.secretName": "secret:",
}
_CONTAINER = {
    "securityContext.privileged": "privileged",
    "securityContext.capabilities.add.*": "capability:",
    "ports.*.hostPort": "host-port",
    "env.*.valueFrom.secretKeyRef.name": "secret:",
    "env.*.valueFrom.configMapKeyRef.name": "config-map:",
    "envFrom.*.secretRef.name": "secret:",
    "envFrom.*.configMapRef.name": "config-map:",
    # The kubelet makes these calls, from the node's network.
    "*.httpGet.host": "host-network",
    "*.tcpSocket.host": "host-network",
    "lifecycle.*.*.host": "host-network",
}
_SECURITY_CONTEXT = {"windowsOptions.hostProcess": "privileged", "seLinuxOptions": "unconfined"}
_WORKLOAD = {
    "spec.runPolicy.schedulingPolicy.priorityClass": "priority-class:",
    "spec.volumeClaimPolicies": "volume:volumeClaimPolicies",
    "spec.runPolicy.schedulingPolicy.queue": "queue:",
}
_SERVICE = {"spec.externalIPs": "external-ips"}

_CHECKED_VOLUMES = {
    "hostPath",
    "persistentVolumeClaim",
    "ephemeral",
    "secret",
    "configMap",
    "projected",
    "csi",
}
_HARMLESS_VOLUMES = {"name", "emptyDir", "downwardAPI", "image"}
_CHECKED_PROJECTIONS = {"secret", "configMap", "downwardAPI", "serviceAccountToken"}

# Labels and annotations by which well-known controllers hand out a place in the queue, devices or credentials.
_POWERFUL_KEYS = (
    "kueue.x-k8s.io/*",
    "*.security.*kubernetes.io/*",
    "k8s.v1.cni.cncf.io/*",
    "v1.multus-cni.io/*",
    "cdi.k8s.io/*",
    "devices.gke.io/*",
    "iam.amazonaws.com/*",
    "vault.hashicorp.com/*",
)
_ORDINARY_KEYS = (QUEUE, "kueue.x-k8s.io/max-exec-time-seconds", "kueue.x-k8s.io/podset-*")
_EVERYONES = {"config-map:kube-root-ca.crt", "service-type:ClusterIP"}

# These would tie an object's life to something else, or let it adopt another job's pods.
_NEVER_IN_METADATA = ("ownerReferences", "finalizers")
_NEVER_IN_LIMITS = ("manualSelector", "selector", "managedBy")


def is_allowed(need: str, allow: Iterable[str]) -> bool:
    """Names may be globs, and a host path covers what is below it."""
    if need.startswith("host-path:"):
        return any(fnmatchcase(need + "/", entry.rstrip("/") + "/*") for entry in allow)
    return any(fnmatchcase(need, entry) for entry in allow)


def brought_by(objects: Sequence[Object]) -> set[str]:
    words = {"Secret": "secret", "ConfigMap": "config-map"}
    return {f"{words[item['kind']]}:{name_of(item)}" for item in objects if item["kind"] in words}


def missing_allowances(objects: Sequence[Object], allow: Sequence[str]) -> list[str]:
    needs = dict.fromkeys(need for item in objects for need in _needs(item))
    granted = brought_by(objects) | _EVERYONES
    return [need for need in needs if need not in granted and not is_allowed(need, allow)]


def never_allowed(objects: Sequence[Object]) -> Iterator[str]:
    """What no allowance unlocks."""
    for item in objects:
        found: list[str] = []
        for metadata in _metadata_in(item):
            keys = [*metadata.get("labels", {}), *metadata.get("annotations", {})]
            found += [key for key in keys if key.startswith(LABEL_PREFIX)]
            found += [f"metadata.{key}" for key in _NEVER_IN_METADATA if metadata.get(key)]
        if resource_of(item) in WORKLOADS:
            for spec in (item["spec"], *each(item, shape_of(item).limits)):
                found += filter(spec.get, _NEVER_IN_LIMITS)
        yield from (f"{title_of(item)} may not set {key}" for key in found)


def _needs(item: Object) -> Iterator[str]:
    for metadata in _metadata_in(item):
        for word in ("label", "annotation"):
            yield from (f"{word}:{key}" for key in metadata.get(word + "s", {}) if _is_powerful(key))
    if resource_of(item) in WORKLOADS:
        yield from _by_table(item, _WORKLOAD)
        for template in templates_of(item):
            yield from _pod_needs(template)
    elif item["kind"] == "Service":
        yield from _by_table(item, _SERVICE)
        yield f"service-type:{dig(item, 'spec.type') or 'ClusterIP'}"
    elif item.get("type") == "kubernetes.io/service-account-token":
        yield f"service-account:{annotation_of(item, 'kubernetes.io/service-account.name') or 'default'}"


def _pod_needs(template: Object) -> Iterator[str]:
    spec = template["spec"]
    containers = [*containers_of(template), *each(spec, "ephemeralContainers.*")]
    yield from _by_table(spec, _POD)
    for container in containers:
        yield from _by_table(container, _CONTAINER)
    for context in each([spec, *containers], "*.securityContext"):
        yield from _by_table(context, _SECURITY_CONTEXT)
        profiles = set(map(str, each(context, "*.type")))
        if profiles & {"Unconfined", "Localhost"} or context.get("procMount") == "Unmasked":
            yield "unconfined"
    for volume in each(spec, "volumes.*"):
        yield from (f"volume:{kind}" for kind in volume.keys() - _CHECKED_VOLUMES - _HARMLESS_VOLUMES)
    for claim in each(spec, "volumes.*.ephemeral"):
        yield f"storage-class:{dig(claim, 'volumeClaimTemplate.spec.storageClassName') or 'default'}"
    sources = [kind for source in each(spec, "volumes.*.projected.sources.*") for kind in source]
    yield from (f"volume:{kind}" for kind in sources if kind not in _CHECKED_PROJECTIONS)
    if spec.get("automountServiceAccountToken") or "serviceAccountToken" in sources:
        yield f"service-account:{account_of(spec) or 'default'}"


def account_of(pod_spec: Object) -> str | None:
    return pod_spec.get("serviceAccountName") or pod_spec.get("serviceAccount")


def _by_table(item: Object, table: dict[str, str]) -> Iterator[str]:
    for path, allowance in table.items():
        for value in filter(None, each(item, path)):
            if allowance == "host-path:":
                yield allowance + posixpath.normpath(str(value))
            elif (allowance, value) != ("service-account:", "default"):
                yield allowance + str(value) if allowance.endswith(":") else allowance


def _is_powerful(key: str) -> bool:
    return is_allowed(key, _POWERFUL_KEYS) and not is_allowed(key, _ORDINARY_KEYS)


def _metadata_in(value: object) -> Iterator[Object]:
    """An object's own metadata, and that of the templates in it."""
    if isinstance(value, dict):
        if isinstance(value.get("metadata"), dict):
            yield value["metadata"]
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _metadata_in(item)
