"""From a job to the objects that are sent: the policy's verdict, then marks, limits, queue and secrets."""

import base64
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

from runferry.errors import InputError
from runferry.model.common.images import DOCKER_HUB
from runferry.model.config.sections import KubernetesConfig
from runferry.model.data.plan import JobSpec
from runferry.targets.interface import Launch, Login
from runferry.targets.kubernetes.objects import (
    CONTAINERS,
    INSTANCE,
    LABEL_PREFIX,
    MARK,
    QUEUE,
    RUN_SECONDS,
    WORKLOAD,
    WORKLOAD_NAME,
    Object,
    containers_of,
    dig,
    each,
    ensure,
    instance_of,
    labels_of,
    name_of,
    shorten,
    title_of,
)
from runferry.targets.kubernetes.rendering import policy
from runferry.targets.kubernetes.rendering.cache import (
    give_cache,
    refuse_ways_to_other_caches,
    with_cache_path,
)
from runferry.targets.kubernetes.rendering.edits import as_inserted, patch, settle
from runferry.targets.kubernetes.rendering.manifest import manifest_objects
from runferry.targets.kubernetes.rendering.nodes import add_health_check, avoid_nodes
from runferry.targets.kubernetes.rendering.run_job import (
    HELPERS,
    fit_helpers,
    literal,
    run_objects,
    run_seconds,
)
from runferry.targets.kubernetes.workloads import WORKLOADS, resource_of, runs_nothing, shape_of, templates_of
from runferry.targets.launching import launch_notes

# Long enough for a daemon that is down over a weekend to read the verdict. After it, the cluster cleans up.
KEEP_FINISHED_SECONDS = 3 * 24 * 3600
LONGEST_STOP_SECONDS = 600  # or a pod could outlive its deadline and any cancel
PULL_SECONDS = 1800  # what the cluster's deadline allows for pulling images
KUEUE_GATE = {"name": "kueue.x-k8s.io/admission"}
_GIVEN_AWAY = {  # by these allowances, which an operator might otherwise paste without a thought
    "privileged": "`privileged` gives every job of the target root on its node, and with it the other pods' secrets",
    "service-account": "A service account gives every job of the target all of its rights. The daemon's own can read "
    "every job's secrets, and start pods that no policy has judged",
}


@dataclass
class ObjectBundle:
    """The objects of one attempt, with notes for its check on what runferry changed."""

    workload: Object
    companions: list[Object]
    notes: list[str]

    @property
    def objects(self) -> list[Object]:
        """In the order of creation: the workload comes last, so that once it exists, all does."""
        return [*self.companions, self.workload]


def render(config: KubernetesConfig, launch: Launch) -> ObjectBundle:
    """Raises InputError if the job cannot or may not run on this target."""
    spec = launch.spec
    try:
        bundle = _bundle_of(config, launch)
        if spec.credentials or config.registries:
            _drop_pull_placeholders(bundle, config)
        refuse_ways_to_other_caches(bundle.workload, config)
        _enforce(bundle, config)
        bundle.notes += [*give_cache(bundle.workload, config, launch), *launch_notes(spec)]
        if not spec.manifest:
            [template] = templates_of(bundle.workload)
            add_health_check(template, config)
            avoid_nodes(template, launch.avoid)
    except InputError as error:
        raise InputError(f"{spec.where}: {error}") from None
    _place(bundle, config)
    _limit(bundle.workload)
    _set_deadline(bundle.workload, spec, config)
    _default_to_no_restarts(bundle.workload)
    if spec.reuse or launch.has_known_tags:
        _default_to_fresh_images(bundle.workload)
    _enqueue(bundle, config)
    _give_variables(bundle, with_cache_path(launch))
    _give_logins(bundle, launch)
    _mark(bundle, launch)
    return bundle


def workload_of(config: KubernetesConfig, launch: Launch) -> Object:
    """Its kind and name, whatever the policy has become since it was submitted."""
    if launch.spec.manifest:
        return _bundle_of(config, launch).workload
    return {"kind": "Job", "metadata": {"name": shorten(launch.mark)}}


def needed_allowances(config: KubernetesConfig, launch: Launch) -> list[str]:
    """What `allow` lacks for this job. For `check`, which lists them where it knows no real target."""
    bundle = _bundle_of(config, launch)
    if launch.spec.credentials:
        _drop_pull_placeholders(bundle, config)
    return policy.missing_allowances(bundle.objects, config.allow)


def _bundle_of(config: KubernetesConfig, launch: Launch) -> ObjectBundle:
    if launch.spec.script:
        raise InputError(
            "`script` is an sbatch file, and this target is Kubernetes. Use `run` or `manifest`."
        )
    launch = with_cache_path(launch)
    objects, notes = manifest_objects(launch) if launch.spec.manifest else (run_objects(config, launch), [])
    workloads = [item for item in objects if resource_of(item) in WORKLOADS]
    if len(workloads) != 1:
        kinds = ", ".join(resource.kind for resource in WORKLOADS)
        raise InputError(
            f"a manifest needs exactly one workload ({kinds}), and this one has {len(workloads)}"
        )
    workload = workloads[0]
    templates = templates_of(workload)
    for template in templates:
        patched = patch(template.get("spec", {}), as_inserted(launch.spec.kubernetes))
        template["spec"] = settle(patched, "kubernetes")
    if not templates or not all(dig(template, "spec.containers") for template in templates):
        raise InputError(f"{title_of(workload)} has no pod template with containers")
    if not launch.spec.manifest:
        fit_helpers(templates[0], config)
    if runs_nothing(workload):
        raise InputError(f"{title_of(workload)} would run no pod: a count in it is 0")
    names = [str(name) for name in each(templates, "*.spec.containers.*.name")]
    main = launch.spec.manifest and launch.spec.manifest.main_container
    if main and main not in names:
        raise InputError(f"`main-container` is {main}, but there are only {', '.join(names)}")
    return ObjectBundle(workload, [item for item in objects if item is not workload], notes)


def _drop_pull_placeholders(bundle: ObjectBundle, config: KubernetesConfig) -> None:
    """A manifest written for kubectl names a pull secret that its workflow made. The job's own stands in."""
    usable = [*policy.brought_by(bundle.companions), *config.allow]
    for template in templates_of(bundle.workload):
        for entry in list(each(template, "spec.imagePullSecrets.*")):
            if not policy.is_allowed(f"secret:{entry.get('name')}", usable):
                template["spec"]["imagePullSecrets"].remove(entry)
                bundle.notes.append(f"The job's own pull secret stands in for {entry.get('name')}.")


def _enforce(bundle: ObjectBundle, config: KubernetesConfig) -> None:
    if problems := list(policy.never_allowed(bundle.objects)):
        raise InputError("; ".join(problems))
    if missing := policy.missing_allowances(bundle.objects, config.allow):
        words = {allowance.partition(":")[0] for allowance in missing}
        risks = "".join(f"{risk}. " for word, risk in _GIVEN_AWAY.items() if word in words)
        raise InputError(
            f"this job needs more than its target allows. {risks}The operator can add to the target's section in "
            f"config.toml: allow = {json.dumps(missing)}"
        )


def _place(bundle: ObjectBundle, config: KubernetesConfig) -> None:
    for item in bundle.objects:
        if (namespace := item["metadata"].get("namespace", config.namespace)) != config.namespace:
            bundle.notes.append(f"{title_of(item)} is in namespace {config.namespace}, not {namespace}.")
        item["metadata"]["namespace"] = config.namespace
    for template in templates_of(bundle.workload):
        account = policy.account_of(template["spec"]) or "default"
        if not policy.is_allowed(f"service-account:{account}", config.allow):
            template["spec"]["automountServiceAccountToken"] = False


def _limit(workload: Object) -> None:
    shape = shape_of(workload)
    if shape.controls:
        ensure(workload, shape.controls)["ttlSecondsAfterFinished"] = KEEP_FINISHED_SECONDS
    for path, forced in shape.forced.items():
        for place in each(workload, path):
            place.update(forced)
            for key in (key for key, value in forced.items() if value is None):
                del place[key]
    for pod in each(templates_of(workload), "*.spec"):
        if pod.get("terminationGracePeriodSeconds", 0) > LONGEST_STOP_SECONDS:
            pod["terminationGracePeriodSeconds"] = LONGEST_STOP_SECONDS
    for limits in each(workload, shape.limits):
        if shape.retries and "backoffLimitPerIndex" not in limits:
            limits.setdefault("backoffLimit", 0)


def _set_deadline(workload: Object, spec: JobSpec, config: KubernetesConfig) -> None:
    """The daemon enforces run time. The cluster's deadline counts the start too, so it gets time for that.

    Without `timeout-minutes`, a manifest's own deadline means what it does under kubectl.
    """
    to_start = math.ceil(config.schedule_grace_seconds + config.start_grace_seconds + PULL_SECONDS)
    limits_on_run_time = []
    for limits in each(workload, shape_of(workload).limits):
        own = None if spec.timeout_minutes else limits.get("activeDeadlineSeconds")
        limits["activeDeadlineSeconds"] = own or run_seconds(spec) + to_start
        limits_on_run_time.append(own or run_seconds(spec))
    ensure(workload, "metadata.annotations")[RUN_SECONDS] = str(max(limits_on_run_time))


def _default_to_no_restarts(workload: Object) -> None:
    shape = shape_of(workload)
    # A controller that makes no Jobs can retry only by restarting containers.
    retries_in_place = not shape.jobs and any(each(workload, f"{shape.limits}.backoffLimit"))
    if shape.restarts is None or retries_in_place:
        return
    for group in each(workload, shape.groups):
        in_pod = dig(group, "template.spec.restartPolicy")  # Kubeflow overwrites this with the group's
        if isinstance(place := next(each(group, shape.restarts), None), dict):
            place.setdefault("restartPolicy", "OnFailure" if in_pod == "OnFailure" else "Never")


def _default_to_fresh_images(workload: Object) -> None:
    """A pass is stored under the digest that the registry gives a tag, and a node may hold an older image."""
    for template in templates_of(workload):
        for container in containers_of(template):
            if "@" not in str(container.get("image")):
                container.setdefault("imagePullPolicy", "Always")


def _enqueue(bundle: ObjectBundle, config: KubernetesConfig) -> None:
    if not config.queue:
        return
    workload = bundle.workload
    queue = labels_of(workload).get(QUEUE, config.queue)
    if queue != config.queue and not policy.is_allowed(f"queue:{queue}", config.allow):
        bundle.notes.append(f"{title_of(workload)} is in queue {config.queue}, not {queue}.")
        queue = config.queue
    ensure(workload, "metadata.labels")[QUEUE] = queue
    if controls := shape_of(workload).controls:
        ensure(workload, controls)["suspend"] = True
    elif KUEUE_GATE not in (gates := workload["spec"].setdefault("schedulingGates", [])):
        gates.append(dict(KUEUE_GATE))


def _give_variables(bundle: ObjectBundle, launch: Launch) -> None:
    plain = {name: value for name, value in launch.spec.env.items() if name not in launch.secrets}
    variables: list[Object] = [{"name": name, "value": literal(value)} for name, value in plain.items()]
    if launch.secrets:
        secret = _secret(f"{launch.mark}-env", "Opaque", dict(launch.secrets))
        bundle.companions.append(secret)
        for name in launch.secrets:
            source = {"secretKeyRef": {"name": name_of(secret), "key": name}}
            variables.append({"name": name, "valueFrom": source})
    for template in templates_of(bundle.workload):
        for container in containers_of(template):
            own = container.get("env", [])
            taken = [entry.get("name") for entry in own]
            if variables and container.get("name") not in HELPERS:
                container["env"] = [*(entry for entry in variables if entry["name"] not in taken), *own]


def _give_logins(bundle: ObjectBundle, launch: Launch) -> None:
    if launch.logins:
        content = {".dockerconfigjson": _docker_config(launch.logins)}
        secret = _secret(f"{launch.mark}-pull", "kubernetes.io/dockerconfigjson", content)
        bundle.companions.append(secret)
        for template in templates_of(bundle.workload):
            template["spec"].setdefault("imagePullSecrets", []).append({"name": name_of(secret)})


def _docker_config(logins: Sequence[Login]) -> str:
    auths = {login.registry: {"auth": _base64(f"{login.username}:{login.password}")} for login in logins}
    if hub := auths.pop(DOCKER_HUB, None):
        auths["https://index.docker.io/v1/"] = hub  # the kubelet's name for it
    return json.dumps({"auths": auths})


def _secret(name: str, kind: str, content: dict[str, str]) -> Object:
    data = {key: _base64(value) for key, value in content.items()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "type": kind, "data": data}


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _mark(bundle: ObjectBundle, launch: Launch) -> None:
    mark = launch.mark
    for item in (*bundle.objects, *templates_of(bundle.workload)):
        ensure(item, "metadata.labels").update({INSTANCE: instance_of(mark), MARK: mark})
        for name, value in launch.attribution.items():
            ensure(item, "metadata.annotations")[LABEL_PREFIX + name] = value
    bundle.workload["metadata"]["labels"][WORKLOAD] = "true"
    for template in templates_of(bundle.workload):
        own = " ".join(map(str, each(template, "spec.containers.*.name")))
        ensure(template, "metadata.annotations").update(
            {WORKLOAD_NAME: name_of(bundle.workload), CONTAINERS: own}
        )
    services = [item for item in bundle.companions if item["kind"] == "Service"]
    for selector in each(services, "*.spec.selector"):
        selector[MARK] = mark  # so that it reaches no other job's pods
