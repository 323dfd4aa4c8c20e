"""Gives a job its cache: its own subfolder of the target's `cache_claim`, and no way to the rest of that claim."""

from dataclasses import replace

from runferry.errors import InputError
from runferry.model.config.sections import KubernetesConfig
from runferry.model.rules.caches import CACHE_VARIABLE, asks_for_cache, with_cache_at
from runferry.targets.interface import Launch
from runferry.targets.kubernetes.objects import Object, containers_of, each, instance_of
from runferry.targets.kubernetes.rendering import policy
from runferry.targets.kubernetes.rendering.run_job import CACHE, HELPERS
from runferry.targets.kubernetes.workloads import templates_of

VOLUME = "runferry-cache"
NO_CLAIM = "The cache is an empty folder that goes with the pod, since this target has no `cache_claim`."


def caches_folder(instance: str) -> str:
    """Within the claim."""
    return f"rf-{instance}"


def claim_volume(claim: str) -> Object:
    return {"name": VOLUME, "persistentVolumeClaim": {"claimName": claim}}


def with_cache_path(launch: Launch) -> Launch:
    """The job with `${{ job.cache }}` filled in, less the mounts that `give_cache` makes."""
    others = tuple(mount for mount in launch.spec.mounts if not mount.is_in_cache)
    return replace(launch, spec=with_cache_at(launch.spec.model_copy(update={"mounts": others}), CACHE))


def give_cache(workload: Object, config: KubernetesConfig, launch: Launch) -> list[str]:
    """Returns notes for the check. A manifest runs as it is, so it gets the cache only if it names it."""
    is_asked_for = asks_for_cache(launch.spec)
    if launch.spec.manifest and not is_asked_for:
        return []
    volume: Object = {"name": VOLUME, "emptyDir": {}}
    mount = {"name": VOLUME}
    if config.cache_claim:
        volume = claim_volume(config.cache_claim)
        mount["subPath"] = f"{caches_folder(instance_of(launch.mark))}/{launch.cache}"
    for template in templates_of(workload):
        template["spec"]["volumes"] = [*each(template, "spec.volumes.*"), dict(volume)]
        for container in containers_of(template):
            if container.get("name") not in HELPERS:
                container["env"] = [{"name": CACHE_VARIABLE, "value": CACHE}, *each(container, "env.*")]
                container["volumeMounts"] = [*each(container, "volumeMounts.*"), mount | {"mountPath": CACHE}]
                container["volumeMounts"] += [mount | place for place in _mounts_of_cache(launch)]
    return [NO_CLAIM] if is_asked_for and not config.cache_claim else []


def _mounts_of_cache(launch: Launch) -> list[Object]:
    """Only the whole cache: the kubelet would follow a link that an earlier job left in a subfolder's place."""
    mounts = [mount for mount in launch.spec.mounts if mount.is_in_cache]
    if any(mount.source.count("/") > 1 for mount in mounts):
        raise InputError("on Kubernetes `mounts` takes the whole of ${{ job.cache }}, not a folder in it")
    elsewhere = [mount for mount in mounts if mount.destination != mount.source]
    return [{"mountPath": mount.destination, "readOnly": mount.read_only} for mount in elsewhere]


def refuse_ways_to_other_caches(workload: Object, config: KubernetesConfig) -> None:
    """Whatever `allow` says, since the claim holds the caches of other repositories too."""
    if config.cache_claim and f"pvc:{config.cache_claim}" in policy.missing_allowances([workload], ()):
        raise InputError(
            f"the claim {config.cache_claim} holds the caches of all jobs, so no job may name it. "
            f"Use ${CACHE_VARIABLE}"
        )
    for path in ("spec.volumes.*.name", "spec.*.*.volumeMounts.*.name", "spec.*.*.volumeDevices.*.name"):
        if VOLUME in each(templates_of(workload), f"*.{path}"):
            raise InputError(f"the name {VOLUME} is kept for runferry's own volume. Use ${CACHE_VARIABLE}")
