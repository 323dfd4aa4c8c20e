"""A `run` job as objects: an Indexed Job with a pod for each node, a headless Service, and its scripts.

Two helper containers stand in for a shared file system. SOURCE holds the pod back until the daemon has
fed it the repository. FILES prints the `logs` files, and keeps the pod until the daemon has fetched the rest.
"""

import math
import posixpath
import zlib

from runferry.errors import InputError
from runferry.model.common.globs import Globs, as_expressions, in_workspace, top_folders
from runferry.model.config.sections import KubernetesConfig
from runferry.model.data.late_values import mentioned
from runferry.model.data.plan import DEFAULT_TIMEOUT_MINUTES, JobSpec, Mount
from runferry.model.data.step_files import VARIABLES
from runferry.targets import shell
from runferry.targets.interface import GO_AHEAD_SECONDS, Launch
from runferry.targets.kubernetes.objects import MARK, Object, annotation_of, containers_of, dig, shorten
from runferry.targets.kubernetes.workloads import CONFIG_MAP, JOB, SERVICE, Resource
from runferry.targets.watchdog import files as watchdog

MAIN, SOURCE, FILES = "job", "runferry-source", "runferry-files"
GATE = "runferry-gate"  # holds back the pods of a job with several targets until they get the go-ahead
CHECK_BEFORE, CHECK_AFTER = "runferry-health", "runferry-health-after"  # see nodes.py
HELPERS = (GATE, CHECK_BEFORE, CHECK_AFTER, SOURCE, FILES)
WORKSPACE, STATE, SCRIPTS = "/runferry/workspace", "/runferry/state", "/runferry/scripts"
CACHE = "/runferry/cache"
INDEX = "batch.kubernetes.io/job-completion-index"
ZERO, SMALL = {"cpu": "0", "memory": "0"}, {"cpu": "250m", "memory": "256Mi"}  # a limit of zero is no limit
NOBODY = 65534
FETCH_SECONDS = 300  # how long a pod that is being deleted may stay for its files; its tasks get 10 s


def run_objects(config: KubernetesConfig, launch: Launch) -> list[Object]:
    spec, name = launch.spec, shorten(launch.mark)
    assert spec.run
    nodes = spec.nodes or 1
    if "restartPolicy" in spec.kubernetes:
        raise InputError("`kubernetes` may not set `restartPolicy` in a `run` job. Use `retries`.")
    if spec.launches_once and nodes > 1:
        raise InputError(
            "`launch: once` on several nodes needs Slurm: on Kubernetes one pod cannot start programs in another. "
            "Leave it out and use torchrun, or use a `manifest` with an MPIJob."
        )
    job = {"completionMode": "Indexed", "completions": nodes, "parallelism": nodes}
    job_spec = {**job, "template": {"spec": _pod_spec(config, spec, name)}}
    scripts = {"run": spec.run.text, "pod.sh": pod_script(spec), "on_error.sh": shell.SCRIPTS["on_error.sh"]}
    unread = {} if has_files_helper(spec) else {"unread": ""}  # pod.sh then says so if the job writes outputs
    config_map = _object(CONFIG_MAP, name, data=scripts | watchdog.FILES | unread)
    headless = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {MARK: launch.mark}}
    return [_object(SERVICE, name, spec=headless), config_map, _object(JOB, name, spec=job_spec)]


def pod_script(spec: JobSpec) -> str:
    names = (*watchdog.SCRIPTS, "watchdog/task.sh", "watchdog/pod.sh", "kubernetes/rendering/pod.sh")
    return "\n".join([shell.assignments(watchdog.values(spec)), *(shell.SCRIPTS[name] for name in names)])


def run_seconds(spec: JobSpec) -> int:
    return math.ceil(60 * (spec.timeout_minutes or DEFAULT_TIMEOUT_MINUTES))


def deciding_globs(spec: JobSpec) -> Globs:
    """The files in the workspace that have a say in the verdict."""
    return Globs(*_deciding_lists(spec))


def kept_globs(spec: JobSpec) -> Globs:
    """All files that are read after the job has ended."""
    return Globs(*_deciding_lists(spec), in_workspace(spec.artifacts), in_workspace(spec.published))


def has_files_helper(spec: JobSpec) -> bool:
    """It slows a pod's end and changes its QoS class, so a job gets one only if it may have something to fetch."""
    gives = spec.gives_outputs or spec.gives_workspace
    return bool(spec.logs or kept_globs(spec).patterns or gives or mentioned(spec, VARIABLES))


def _deciding_lists(spec: JobSpec) -> list[list[str]]:
    return [in_workspace(gate.files) for gate in (spec.tests, spec.metrics) if gate]


def fit_helpers(pod: Object, config: KubernetesConfig) -> None:
    """Make the helpers of a patched pod template pass the quotas and policies that the job's container does.

    They name the CPU and memory requests and limits that it names, and no others. SOURCE runs before it, so
    the same amounts add nothing to the pod's total. FILES runs beside it, and so asks for zero.
    """
    containers = {str(container.get("name")): container for container in containers_of(pod)}
    main = containers.get(MAIN, {})
    security = {key: value for key, value in main.get("securityContext", {}).items() if key != "privileged"}
    if dropped := dig(security.pop("capabilities", None), "drop"):
        security["capabilities"] = {"drop": dropped}
    user = pod["spec"].get("securityContext", {}) | security
    if config.helper_image and user.get("runAsNonRoot") and "runAsUser" not in user:
        security["runAsUser"] = NOBODY  # the kubelet would refuse a helper image whose own user is root
    for name in HELPERS:
        if helper := containers.get(name):
            runs_beside = name in (FILES, CHECK_AFTER)
            helper.setdefault("resources", resources_like(main, ZERO if runs_beside else None))
            if security:
                helper.setdefault("securityContext", dict(security))
            if "imagePullPolicy" in main and helper.get("image") == main.get("image"):
                helper.setdefault("imagePullPolicy", main["imagePullPolicy"])


def resources_like(main: Object, amounts: dict[str, str] | None = None) -> Object:
    """The CPU and memory entries of a container's `resources`, with other amounts if any are given."""
    return {
        side: {name: (amounts or named)[name] for name in named if name in SMALL}
        for side in ("requests", "limits")
        if (named := dig(main, f"resources.{side}"))
    }


def literal(text: str) -> str:
    """The kubelet expands `$(NAME)` in variables and commands, and turns `$$` into `$`."""
    return text.replace("$", "$$")


def _object(resource: Resource, name: str, **content: object) -> Object:
    return {"apiVersion": resource.api_version, "kind": resource.kind, "metadata": {"name": name}, **content}


def _pod_spec(config: KubernetesConfig, spec: JobSpec, name: str) -> Object:
    image = spec.image or config.default_image
    if not image:
        raise InputError("a `run` job on Kubernetes needs `image`, unless its target has `default_image`")
    shm_bytes = spec.run and spec.run.shm_bytes
    shm = {"medium": "Memory"} | ({"sizeLimit": str(shm_bytes)} if shm_bytes else {})
    pod: Object = {
        "restartPolicy": "Never",
        "subdomain": name,
        "enableServiceLinks": False,
        "containers": [_main_container(config, spec, name, image)],
        "volumes": [
            {"name": "workspace", "emptyDir": {}},
            {"name": "runferry-state", "emptyDir": {}},
            {"name": "runferry-scripts", "configMap": {"name": name}},
            {"name": "shm", "emptyDir": shm},
            *(
                {"name": f"mount-{n}", **_volume_of(mount)}
                for n, mount in enumerate(spec.mounts)
                if not mount.is_in_workspace
            ),
        ],
    }
    helper_image = config.helper_image or image
    has_files = has_files_helper(spec)
    if spec.checkout or spec.download or spec.continues:
        tracked = ["tracked"] if has_files else []
        pod["initContainers"] = [_helper(SOURCE, helper_image, "await_source", *tracked)]
    if spec.other_targets:
        # The go-ahead comes once every pod has a node, so the first may have to wait for the last.
        for_others = int(config.schedule_grace_seconds) if (spec.nodes or 1) > 1 else 0
        gate = _helper(GATE, helper_image, "await_go_ahead", str(GO_AHEAD_SECONDS + for_others))
        pod["initContainers"] = [gate, *pod.get("initContainers", ())]
    if has_files:
        followed = ["\n".join(as_expressions(spec.logs)), *top_folders(Globs(spec.logs))] if spec.logs else []
        pod["terminationGracePeriodSeconds"] = FETCH_SECONDS
        pod["containers"].append(_helper(FILES, helper_image, "keep_files", *followed))
    return pod


def _volume_of(mount: Mount) -> Object:
    if mount.source.startswith("pvc:"):
        return {"persistentVolumeClaim": {"claimName": mount.source.removeprefix("pvc:")}}
    return {"hostPath": {"path": mount.source}}


def _volume_mount(number: int, mount: Mount) -> Object:
    """The kubelet makes a `subPath` that is missing, and follows no link out of the volume."""
    place = {"mountPath": mount.destination, "readOnly": mount.read_only}
    if mount.is_in_workspace:
        return {"name": "workspace", **place, "subPath": "" if mount.source == "." else mount.source}
    return {"name": f"mount-{number}", **place}


def _main_container(config: KubernetesConfig, spec: JobSpec, name: str, image: str) -> Object:
    variables = {
        "GITHUB_WORKSPACE": WORKSPACE,
        "RUNFERRY_NODES": str(spec.nodes or 1),
        "RUNFERRY_HEAD": f"{name}-0.{name}",
        "RUNFERRY_PORT": str(20000 + zlib.crc32(name.encode()) % 9000),  # pods may share their node's network
    }
    tasks = 1 if spec.launches_once else spec.tasks_per_node or 1
    command = pod_command("run_tasks", str(tasks), str(run_seconds(spec)))
    rank = {"fieldRef": {"fieldPath": f"metadata.annotations['{INDEX}']"}}
    requests = {"cpu": spec.cpus_per_node, "memory": spec.memory_bytes}
    limits = {config.gpu_resource: spec.gpus_per_node, "memory": spec.memory_bytes}
    return {
        "name": MAIN,
        "image": image,
        "args" if spec.entrypoint else "command": command,
        "workingDir": posixpath.normpath(posixpath.join(WORKSPACE, spec.working_directory or "")),
        "env": [
            *({"name": key, "value": value} for key, value in variables.items()),
            {"name": "RUNFERRY_NODE_RANK", "valueFrom": rank},
        ],
        "resources": {
            "requests": {key: str(amount) for key, amount in requests.items() if amount},
            "limits": {key: str(amount) for key, amount in limits.items() if amount},
        },
        "volumeMounts": [
            *_shared_mounts(),
            {"name": "shm", "mountPath": "/dev/shm"},
            *(_volume_mount(n, mount) for n, mount in enumerate(spec.mounts)),
        ],
    }


def _helper(name: str, image: str, *arguments: str) -> Object:
    return {
        "name": name,
        "image": image,
        "command": [literal(word) for word in pod_command(*arguments)],
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],  # CUDA images ask for all of them
        "volumeMounts": _shared_mounts(),
    }


def _shared_mounts() -> list[Object]:
    return [
        {"name": "workspace", "mountPath": WORKSPACE},
        {"name": "runferry-state", "mountPath": STATE},
        {"name": "runferry-scripts", "mountPath": SCRIPTS},
    ]


def pod_command(*arguments: str) -> list[str]:
    return ["sh", f"{SCRIPTS}/pod.sh", *arguments]


def node_of(pod: Object) -> int:
    return int(annotation_of(pod, INDEX) or 0)
