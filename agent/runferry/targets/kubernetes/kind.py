"""Kubernetes as a kind of target. Only `open_target` loads the cluster's library."""

import io
import re
from collections.abc import Iterator

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from runferry.errors import InputError
from runferry.model.config.sections import KubernetesConfig
from runferry.model.data.marks import make_mark
from runferry.model.data.plan import JobSpec
from runferry.model.data.state import Demand
from runferry.targets.interface import Launch, Site, Target
from runferry.targets.kinds import PolicyKeys
from runferry.targets.kubernetes.objects import Object, containers_of, dig, each
from runferry.targets.kubernetes.rendering.render import render
from runferry.targets.kubernetes.rendering.run_job import HELPERS
from runferry.targets.kubernetes.workloads import pod_groups, run_seconds_of

POLICY_KEYS = PolicyKeys(partitions=False, accounts=False, qos=False)

_GPU = re.compile(r".*/(gpu|mig-)[^/]*")


def inspect(config: KubernetesConfig, spec: JobSpec) -> Demand:
    if spec.login_node:
        raise InputError(
            f"{spec.where}: `login-node` needs a Slurm target, since Kubernetes has no login node"
        )
    bundle = render(config, Launch("", spec, make_mark("00000000", spec.id, 1)))
    groups = list(pod_groups(bundle.workload))
    images = [image for template, _ in groups for image in _images_of(template, config)]
    nodes: int | None = sum(count for _, count in groups)
    gpus: int | None = None
    uncountable = ""
    if dig(bundle.workload, "spec.elasticPolicy"):
        nodes, uncountable = None, "`elasticPolicy` lets the number of pods change"
    elif any(dig(template, "spec.resourceClaims") for template, _ in groups):
        uncountable = "`resourceClaims` ask for devices that only the cluster can count"
    else:
        try:
            gpus = sum(count * _gpus_of(template, config) for template, count in groups)
        except ValueError:
            uncountable = "a number of GPUs under `resources` is not a plain whole number"
    return Demand(
        nodes=nodes,
        gpus=gpus,
        minutes=run_seconds_of(bundle.workload) / 60,
        images=tuple(dict.fromkeys(images)),
        uncountable=uncountable,
        notes=tuple(dict.fromkeys(bundle.notes)),
    )


def preview(config: KubernetesConfig, launch: Launch) -> str:
    objects = render(config, launch).objects
    for secret in (item for item in objects if item["kind"] == "Secret"):
        for key in secret.keys() & {"data", "stringData"}:
            secret[key] = dict.fromkeys(secret[key], "***")
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.version = (1, 1)  # quotes `yes` and `0644` where they are text, as kubectl needs
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 1000
    text = io.StringIO()
    yaml.dump_all(objects, text)
    return re.sub(r"(?m)^(\.\.\.\n)?%YAML 1\.1\n", "", text.getvalue())


def open_target(config: KubernetesConfig, site: Site) -> Target:
    from runferry.targets.kubernetes.target import KubernetesTarget

    return KubernetesTarget(config, site)


def _images_of(template: Object, config: KubernetesConfig) -> Iterator[str]:
    """The operator vouches for the image of a `run` job's helpers."""
    containers = [*each(template, "spec.containers.*"), *each(template, "spec.initContainers.*")]
    for container in containers:
        if not (container.get("name") in HELPERS and container.get("image") == config.helper_image):
            yield str(container.get("image"))
    yield from map(str, each(template, "spec.volumes.*.image.reference"))


def _gpus_of(template: Object, config: KubernetesConfig) -> int:
    """As the scheduler counts: plain init containers run one at a time, before the others."""
    beside, before = 0, [0]
    for container in containers_of(template):
        wanted = (dig(container, "resources.requests") or {}) | (dig(container, "resources.limits") or {})
        gpus = sum(
            abs(int(str(n)))
            for name, n in wanted.items()
            if name == config.gpu_resource or _GPU.fullmatch(name)
        )
        if container in template["spec"]["containers"] or container.get("restartPolicy") == "Always":
            beside += gpus
        else:
            before.append(beside + gpus)
    return max(beside, *before)


class _Representer(SafeRepresenter):
    """Scripts as blocks, and no anchors."""

    def ignore_aliases(self, data: object) -> bool:
        return True


_Representer.add_representer(
    str,
    lambda self, text: self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None),
)
