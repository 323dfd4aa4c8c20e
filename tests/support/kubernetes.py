"""A namespace of the lab's cluster for each test, and a small stand-in for the daemon's loops."""

import asyncio
import contextlib
import io
import json
import secrets
import tarfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from runferry.errors import UnavailableError
from runferry.model.common.yaml import read_documents, to_data
from runferry.model.config.sections import KubernetesConfig
from runferry.model.data.marks import make_mark
from runferry.model.data.state import Attempt
from runferry.targets.interface import Accepted, Handle, Launch, Observation, Site
from runferry.targets.kubernetes import kind
from runferry.targets.kubernetes.workloads import EVENT, KUEUE_WORKLOADS, LEASE, RESOURCES, Resource
from runferry.trust.masking import Masker
from tests.support.lab import ROOT, is_up, lab_env
from tests.support.run_files import plan_of
from tests.support.waiting import until

LAB = lab_env("kubernetes") if is_up("kubernetes") else {}
IMAGE = LAB.get("K8S_LAB_IMAGE", "busybox")
only_the_lab = pytest.mark.skipif(
    bool(LAB) and "K8S_LAB_REGISTRY" not in LAB, reason="needs the lab's own cluster, not a named one"
)

INSTANCE = "0123abcd"
KINDS = RESOURCES | {
    resource.kind: resource
    for resource in (
        EVENT,
        LEASE,
        KUEUE_WORKLOADS[1],
        Resource("ServiceAccount", "v1", "serviceaccounts"),
        Resource("ResourceQuota", "v1", "resourcequotas"),
        Resource("LimitRange", "v1", "limitranges"),
        Resource("Role", "rbac.authorization.k8s.io/v1", "roles"),
        Resource("RoleBinding", "rbac.authorization.k8s.io/v1", "rolebindings"),
    )
}
CUSTOM = [KINDS[name] for name in ("JobSet", "MPIJob", "PyTorchJob", "Workload")]
FOREVER = "trap 'exit 143' TERM; echo up; sleep 600 & wait"
TOLD_MOUNT = {"name": "told", "mountPath": "/told"}
TOLD_VOLUME = {
    "name": "told",
    "downwardAPI": {"items": [{"path": "annotations", "fieldRef": {"fieldPath": "metadata.annotations"}}]},
}


def ignoring(*statuses):
    from runferry.targets.kubernetes.cluster import api

    return api.ignoring(*statuses)


def config_of(**settings):
    return KubernetesConfig(**{"kind": "kubernetes", "namespace": "ci", "default_image": IMAGE} | settings)


def spec_of(manifest=None, files=None, **keys):
    """A job from its run file keys, with `_` for `-`. A manifest is text, or a list of objects."""
    keys = {name.replace("_", "-"): value for name, value in keys.items()}
    files = dict(files or {})
    if manifest is not None:
        text = manifest if isinstance(manifest, str) else "\n---\n".join(map(json.dumps, manifest))
        keys["manifest"], files["m.yml"] = "m.yml", text
    run_file = json.dumps({"vars": {"IMAGE": IMAGE}, "jobs": {"a": keys}})
    return plan_of(run_file, files=files, request=f"request-{secrets.token_hex(4)}").jobs[0]


def container(script, name="main", **more):
    return {"name": name, "image": IMAGE, "command": ["sh", "-c", script], **more}


def template(*containers, **more):
    spec = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "containers": list(containers)}
    return {"spec": spec | more}


def listening(pod):
    """The template, with containers that hear `Cluster.tell`."""
    spec = pod["spec"]
    containers = [
        each | {"volumeMounts": [*each.get("volumeMounts", []), TOLD_MOUNT]} for each in spec["containers"]
    ]
    return {"spec": spec | {"containers": containers, "volumes": [*spec.get("volumes", []), TOLD_VOLUME]}}


def is_told(word):
    return f"grep -q ^told-{word}= /told/annotations"


def wait_for(word):
    """Shell, for a pod that is `listening`."""
    return f"until {is_told(word)}; do sleep 0.2; done"


def item(kind, name="test", **content):
    return {"apiVersion": KINDS[kind].api_version, "kind": kind, "metadata": {"name": name}, **content}


def job(pod, name="test", **spec):
    """`pod` is a template, or the script of its one container."""
    return item(
        "Job", name, spec={"template": template(container(pod)) if isinstance(pod, str) else pod, **spec}
    )


def indexed(pod, count=2, **spec):
    return job(pod, completionMode="Indexed", completions=count, parallelism=count, **spec)


def custom_workloads(pod):
    """A JobSet of six pods, and an MPIJob and a PyTorchJob of three, by kind."""
    jobs = [{"name": "slice", "replicas": 2, "template": {"spec": {"parallelism": 3, "template": pod}}}]
    first, workers = {"template": pod}, {"replicas": 2, "template": pod}
    return {
        "JobSet": item("JobSet", spec={"replicatedJobs": jobs}),
        "MPIJob": item("MPIJob", spec={"mpiReplicaSpecs": {"Launcher": first, "Worker": workers}}),
        "PyTorchJob": item("PyTorchJob", spec={"pytorchReplicaSpecs": {"Master": first, "Worker": workers}}),
    }


class Cluster:
    """The admin's view of a new namespace, in which runferry has the shipped Role and nothing else."""

    def __init__(self, folder):
        from runferry.targets.kubernetes.cluster.api import (
            KubernetesApi,  # large, and every test run imports this module
        )

        self.namespace = f"test-{secrets.token_hex(5)}"
        self.kubeconfig = folder / "kubeconfig"
        self.api = KubernetesApi(
            config_of(namespace=self.namespace, kubeconfig=Path(LAB["K8S_LAB_ADMIN_KUBECONFIG"]))
        )
        self._foreign = []

    def settings(self, **more):
        """A target's section of config.toml."""
        ours = {"namespace": self.namespace, "kubeconfig": str(self.kubeconfig), "default_image": IMAGE}
        return {"kind": "kubernetes", **ours, **more}

    async def open(self):
        await self.api.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})
        for node in read_documents((ROOT / "examples/kubernetes-role.yml").read_text(), "role"):
            await self.create(to_data(node))
        self.write_kubeconfig({"token": await self.token()})
        await self._install_custom_kinds()
        await until(lambda: self._allows("create", KINDS["Job"].group, "jobs"))
        await until(lambda: self.api.get(KINDS["ServiceAccount"], "default"))
        await until(lambda: self.api.get(KINDS["ConfigMap"], "kube-root-ca.crt"))
        self._before = await self.contents()

    async def close(self):
        try:
            for made in self._foreign:
                await self.delete(made["kind"], made["metadata"]["name"])
            with contextlib.suppress(AssertionError):
                await until(self.is_as_before, seconds=120)  # the garbage collector finds new kinds late
            assert await self.contents() == self._before
        finally:
            await self.api.call("DELETE", f"/api/v1/namespaces/{self.namespace}")
            await self.api.close()

    async def is_as_before(self):
        return await self.contents() == self._before

    async def token(self, **spec):
        path = self.api.path(KINDS["ServiceAccount"], "runferry", "token")
        return (await self.api.call("POST", path, {"spec": spec}))["status"]["token"]

    @property
    def server(self):
        admin = to_data(read_documents(Path(LAB["K8S_LAB_ADMIN_KUBECONFIG"]).read_text(), "kubeconfig")[0])
        [context] = [
            each["context"] for each in admin["contexts"] if each["name"] == admin["current-context"]
        ]
        return next(each["cluster"] for each in admin["clusters"] if each["name"] == context["cluster"])

    def write_kubeconfig(self, user, **cluster):
        content = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": self.server | cluster}],
            "users": [{"name": "test", "user": user}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(content))

    async def contents(self):
        found = set()
        for name in (*RESOURCES, "Lease"):
            with ignoring(404):
                found |= {f"{name}/{each['metadata']['name']}" for each in await self.list(name)}
        return found

    async def list(self, kind, **query):
        return (await self.api.list(KINDS[kind], **query))[0]

    async def has_no(self, kind):
        return not await self.list(kind)

    async def get(self, kind, name="test"):
        return await self.api.get(KINDS[kind], name)

    async def create(self, content):
        return await self.api.call("POST", self.api.path(KINDS[content["kind"]]), content)

    async def lend(self, content):
        """Create something that is not runferry's, for the length of the test."""
        self._foreign.append(content)
        return await self.create(content)

    async def patch(self, kind, name, patch):
        return await self.api.call("PATCH", self.api.path(KINDS[kind], name), patch)

    async def delete(self, kind, name="test", policy="Background"):
        with ignoring(404):
            await self.api.call("DELETE", self.api.path(KINDS[kind], name), {"propagationPolicy": policy})

    async def evict(self, pod):
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        await self.api.call("POST", self.api.path(KINDS["Pod"], name, "eviction"), eviction)

    async def tell(self, word):
        """End each pod's `wait_for` this word."""
        for pod in await self.list("Pod"):
            await self.patch(
                "Pod", pod["metadata"]["name"], {"metadata": {"annotations": {f"told-{word}": ""}}}
            )

    async def revoke(self, resource):
        """Take the rule that names this resource out of runferry's Role."""
        rules = (await self.get("Role", "runferry"))["rules"]
        [rule] = [each for each in rules if resource in each["resources"]]
        await self.patch("Role", "runferry", {"rules": [each for each in rules if each is not rule]})

        async def is_in_force():
            return not await self._allows(rule["verbs"][0], rule["apiGroups"][0], resource)

        await until(is_in_force)

    async def _allows(self, verb, group, resource):
        """The server judges by a cache of the roles, which lags."""
        plural, _, subresource = resource.partition("/")
        asked = {"verb": verb, "group": group, "resource": plural, "subresource": subresource}
        spec = {
            "user": f"system:serviceaccount:{self.namespace}:runferry",
            "resourceAttributes": asked | {"namespace": self.namespace},
        }
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return (await self.api.call("POST", path, {"spec": spec}))["status"]["allowed"]

    async def _install_custom_kinds(self):
        """Definitions without controllers, which a test then plays. They stay, since tests share them.

        Every test waits for them, because a kind that another worker is just installing answers 429.
        """
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        for resource in CUSTOM:
            version = {
                "name": resource.api_version.partition("/")[2],
                "served": True,
                "storage": True,
                "schema": schema,
            }
            names = {"kind": resource.kind, "plural": resource.plural}
            spec = {"group": resource.group, "scope": "Namespaced", "names": names, "versions": [version]}
            definition = {"metadata": {"name": f"{resource.plural}.{resource.group}"}, "spec": spec}
            with ignoring(409):
                await self.api.call(
                    "POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition
                )

        async def are_served():
            with ignoring(404, 429):
                # With a selector, as runferry asks: only such a list needs the server's cache.
                return [await self.list(resource.kind, labelSelector="any") for resource in CUSTOM]

        await until(are_served)


@dataclass
class Run:
    """One attempt, as the daemon's record would hold it."""

    launch: Launch
    attempt: Attempt
    answer: object = None
    seen: object = None  # the latest observation
    stopping: bool = False
    cancelled: bool = False
    read: bool = False
    streams: dict = field(default_factory=dict)

    @property
    def handle(self):
        return Handle("request", self.launch.spec, self.attempt.model_copy(), self.stopping)

    @property
    def log(self):
        return b"".join(self.streams.values()).decode(errors="replace")

    @property
    def outcome(self):
        return self.attempt.outcome

    @property
    def verdict(self):
        return self.outcome.conclusion, self.outcome.cause, self.outcome.exitcode

    async def ended(self):
        await until(lambda: self.read, f"{self.launch.mark} to end", 90)
        return self

    async def logged(self, text, times=1):
        await until(lambda: self.log.count(text) >= times, f"{text!r} in the log")

    async def waiting(self, text):
        await until(lambda: self.seen and text in self.seen.waiting_for, f"a wait for {text!r}")


class Driver:
    """Calls a target as the daemon does. `stop` and `start` are a restart: only the runs are kept."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        self.settings, self.runs, self.skew = {}, [], 0
        self.target, self._tasks = None, []

    def now(self):
        return time.time() + self.skew

    async def _masking(self, mark):
        return Masker(value for run in self.runs for value in run.launch.secrets.values())

    def start(self, **settings):
        site = Site("k8s", INSTANCE, self.folder, self.now, lambda: None, self._masking)
        self.settings |= settings
        config = KubernetesConfig(**self.cluster.settings(**self.settings))
        self.target = kind.open_target(config, site)
        self._tasks = [asyncio.create_task(work) for work in (self._loop(), self.target.serve())]
        return self.target

    async def stop(self):
        for task in self._tasks:
            task.cancel()
        for result in await asyncio.gather(*self._tasks, return_exceptions=True):
            if isinstance(result, Exception):
                raise result
        self.target, self._tasks = None, []

    async def restart(self, **settings):
        await self.stop()
        return self.start(**settings)

    def prepare(self, manifest=None, source=None, logins=(), values=None, **keys):
        spec = spec_of(manifest, **keys)
        mark = make_mark(INSTANCE, spec.id, 1)
        archive = self._pack(mark, source or {"README": b"read me\n"}) if spec.checkout else None
        launch = Launch("request", spec, mark, archive, values or {}, logins)
        return Run(launch, Attempt(mark=mark, target="cluster", submitted_at=self.now()))

    async def submit(self, manifest=None, **keys):
        run = self.prepare(manifest, **keys)
        return self.take(run, (await (self.target or self.start()).submit([run.launch]))[run.launch.mark])

    def take(self, run, answer):
        run.answer = answer
        if isinstance(answer, Accepted):
            run.attempt.memo = answer.memo
            self.runs.append(run)
        return run

    async def run(self, manifest=None, **keys):
        run = await self.submit(manifest, **keys)
        assert isinstance(run.answer, Accepted), run.answer
        return await run.ended()

    async def collect(self, run, *globs):
        found = {}

        async def sink(name, content, _facts):
            found[name] = b"".join([chunk async for chunk in content])

        return found, await self.target.collect(run.handle, globs, sink)

    async def close(self):
        if self.runs and not self.target:
            self.start()
        try:
            for run in self.runs:
                run.stopping = True
            if not any(task.done() for task in self._tasks):
                await asyncio.gather(*(run.ended() for run in self.runs))
            await until(self._release_all)
        finally:
            await self.stop()
            for run in self.runs[:5]:
                print(run.seen, run.log[-3000:], sep="\n")  # shown when the test fails
        assert not list(self.folder.glob("kubernetes/*/*"))

    async def _release_all(self):
        return not self.runs or not await self.target.release([run.handle for run in self.runs])

    def _pack(self, mark, files):
        path = self.folder / f"{mark}.tar.gz"
        with tarfile.open(path, "w:gz", compresslevel=1) as archive:
            for name, data in files.items():
                member = tarfile.TarInfo(f"top/{name}")
                member.size, member.mtime, member.mode = len(data), time.time() - 3600, 0o755
                archive.addfile(member, io.BytesIO(data))
        return path

    async def _loop(self):
        while True:
            with contextlib.suppress(UnavailableError):
                await self._observe([run for run in self.runs if not run.outcome])
                await self._read([run for run in self.runs if not run.read])
            await asyncio.sleep(0.1)

    async def _observe(self, runs):
        if due := [run for run in runs if run.stopping and not run.cancelled]:
            failures = await self.target.cancel([run.handle for run in due])
            for run in due:
                run.cancelled = run.launch.mark not in failures
        observations = await self.target.observe([run.handle for run in runs]) if runs else {}
        for run in runs:
            if isinstance(seen := observations.get(run.launch.mark), Observation):
                run.seen = seen
                run.attempt.memo = json.loads(json.dumps(seen.memo or run.attempt.memo))
                run.attempt.started_at = run.attempt.started_at or seen.started_at
                run.attempt.outcome = seen.outcome if seen.phase == "ended" else None
                run.stopping |= bool(seen.outcome)

    async def _read(self, runs):
        reads = await self.target.read_logs([run.handle for run in runs])
        for run in runs:
            read = reads[run.launch.mark]
            for piece in read.pieces:
                run.streams.setdefault(piece.stream, bytearray()).extend(piece.data)
            run.attempt.log_cursor = json.loads(json.dumps(read.cursor))
            run.read = bool(run.outcome) and not read.more


@pytest.fixture
async def k8s(tmp_path):
    cluster = Cluster(tmp_path)
    await cluster.open()
    yield cluster
    await cluster.close()


@pytest.fixture
async def kube(k8s, tmp_path):
    driver = Driver(k8s, tmp_path)
    yield driver
    await driver.close()
