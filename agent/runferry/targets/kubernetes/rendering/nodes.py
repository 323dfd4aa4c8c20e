"""Adds the health check to a `run` job's pods, and keeps pods away from bad nodes.

Both come after the job's own patch. The check's containers have the operator's image, their script in their
command, and none of the job's variables, so that the job has no say in their result.
"""

from collections.abc import Sequence

from runferry.errors import InputError
from runferry.model.config.sections import KubernetesConfig
from runferry.targets.health_check import check_values
from runferry.targets.kubernetes.objects import Object, containers_of, dig, ensure
from runferry.targets.kubernetes.rendering.run_job import (
    CHECK_AFTER,
    CHECK_BEFORE,
    GATE,
    MAIN,
    STATE,
    fit_helpers,
    literal,
)
from runferry.targets.shell import SCRIPTS, with_values

UNHEALTHY_CODE = 99  # as in health.sh


def add_health_check(template: Object, config: KubernetesConfig) -> None:
    pod, containers = template["spec"], {each.get("name"): each for each in containers_of(template)}
    if taken := containers.keys() & {CHECK_BEFORE, CHECK_AFTER}:
        raise InputError(
            f"`kubernetes` may not name the container {min(map(str, taken))}, which is runferry's"
        )
    if not config.health_check:
        return
    gpus = (dig(containers.get(MAIN), "resources.limits") or {}).get(config.gpu_resource)
    before = _container(config, CHECK_BEFORE, "before_job", None if gpus else "void")
    starting = pod.setdefault("initContainers", [])
    starting.insert(sum(each.get("name") == GATE for each in starting), before)
    if not (pod.get("shareProcessNamespace") or pod.get("hostPID")):  # or the job could reach into it
        pod["containers"].append(_container(config, CHECK_AFTER, "after_job", "all" if gpus else "void"))
    else:
        before["command"][-1] += " alone"
    fit_helpers(template, config)
    if gpus:  # the job's container gets the same ones afterwards
        ensure(before, "resources.limits")[config.gpu_resource] = gpus


def _container(config: KubernetesConfig, name: str, function: str, visible_gpus: str | None) -> Object:
    functions = (
        with_values("health_check.sh", **check_values(config, "sh"))
        + SCRIPTS["kubernetes/rendering/health.sh"]
    )
    return {
        "name": name,
        "image": config.helper_image,
        "command": ["sh", "-c", literal(functions + function)],
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": visible_gpus}] if visible_gpus else [],
        "volumeMounts": [{"name": "runferry-state", "mountPath": STATE}],
    }


def avoid_nodes(template: Object, avoid: Sequence[Sequence[str]]) -> None:
    """Make the pods prefer other nodes.

    It is no rule, since the daemon may not list nodes to see whether any other would do.
    """
    for nodes in avoid:
        terms = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]
        affinity = ensure(template, "spec.affinity.nodeAffinity")
        affinity.setdefault("preferredDuringSchedulingIgnoredDuringExecution", []).append(
            {"weight": 100, "preference": {"matchFields": terms}}
        )
