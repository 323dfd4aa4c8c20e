"""For `doctor`: whether the cluster answers, and whether the account has the rights of the shipped Role."""

from collections.abc import Sequence

from runferry.errors import UnavailableError
from runferry.model.config.sections import KubernetesConfig
from runferry.targets.interface import Diagnosis
from runferry.targets.kubernetes.cluster.api import KubernetesApi, KubernetesError, ignoring
from runferry.targets.kubernetes.objects import dig
from runferry.targets.kubernetes.workloads import (
    COMPANIONS,
    CONFIG_MAP,
    EVENT,
    KUEUE_WORKLOADS,
    LEASE,
    WORKLOADS,
    Resource,
)

RIGHTS: dict[Resource, tuple[str, ...]] = {
    **dict.fromkeys(WORKLOADS, ("create", "list", "watch", "delete")),
    **dict.fromkeys(COMPANIONS, ("create", "list", "patch", "delete")),
    Resource("", "v1", "pods/log"): ("get",),
    Resource("", "v1", "pods/exec"): ("get", "create"),
    EVENT: ("list", "watch"),
    LEASE: ("create", "get", "patch", "delete"),
}
KUEUE_RIGHTS = ("list", "watch")


async def diagnose(api: KubernetesApi, config: KubernetesConfig) -> Sequence[Diagnosis]:
    try:
        version = await api.call("GET", "/version")
        found = [Diagnosis("API server", "ok", f"Kubernetes {version.get('gitVersion')}")]
        found.append(await _rights(api, config, "rights", [kind for kind in RIGHTS if not kind.is_custom]))
        if found[-1].status == "ok":
            found.append(await _namespace(api, config))
        for resource in RIGHTS:
            if resource.is_custom and await _is_served(api, resource):
                found.append(await _rights(api, config, f"{resource.kind} rights", [resource]))
        return [*found, *([await _queue(api, config)] if config.queue else [])]
    except UnavailableError as error:
        fix = "Check `kubeconfig` and `context`; `kubectl --kubeconfig FILE version` must work for this user."
        return [Diagnosis("API server", "failure", str(error), fix)]


async def _rights(
    api: KubernetesApi, config: KubernetesConfig, subject: str, resources: list[Resource]
) -> Diagnosis:
    missing = [
        f"{verb} {resource.plural}"
        for resource in resources
        for verb in RIGHTS.get(resource, KUEUE_RIGHTS)
        if not await _may(api, config.namespace, resource, verb)
    ]
    if not missing:
        return Diagnosis(subject, "ok", f"all that runferry needs in namespace {config.namespace}")
    fix = (
        f"Check `namespace`, or as admin: kubectl -n {config.namespace} apply -f examples/kubernetes-role.yml"
    )
    detail = f"in namespace {config.namespace} the account may not: {', '.join(missing)}"
    return Diagnosis(subject, "warning" if resources[0].is_custom else "failure", detail, fix)


async def _may(api: KubernetesApi, namespace: str, resource: Resource, verb: str) -> bool:
    plural, _, subresource = resource.plural.partition("/")
    asked = {
        "namespace": namespace,
        "group": resource.group,
        "resource": plural,
        "subresource": subresource,
        "verb": verb,
    }
    path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
    return bool(dig(await api.call("POST", path, {"spec": {"resourceAttributes": asked}}), "status.allowed"))


async def _namespace(api: KubernetesApi, config: KubernetesConfig) -> Diagnosis:
    trial = {"metadata": {"generateName": "runferry-"}}
    try:
        await api.call("POST", api.path(CONFIG_MAP), trial, dryRun="All")
    except KubernetesError as error:
        fix = f"Create it: kubectl create namespace {config.namespace}"
        return Diagnosis("namespace", "failure", str(error), fix)
    return Diagnosis("namespace", "ok", f"{config.namespace} takes new objects")


async def _is_served(api: KubernetesApi, resource: Resource) -> bool:
    with ignoring(404):
        served = await api.call("GET", f"/apis/{resource.api_version}")
        return any(entry["name"] == resource.plural for entry in served["resources"])
    return False


async def _queue(api: KubernetesApi, config: KubernetesConfig) -> Diagnosis:
    for resource in KUEUE_WORKLOADS:
        if await _is_served(api, resource):
            return await _rights(api, config, "Kueue", [resource])
    detail = f"`queue` is {config.queue}, but Kueue is not installed: jobs would stay suspended"
    return Diagnosis("Kueue", "failure", detail, "Install Kueue, or remove `queue`.")
