"""Reaches the target's `cache_claim` for housekeeping, through a pod that mounts all of it for a while."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from uuid import uuid4

from runferry.errors import UnavailableError
from runferry.model.config.sections import KubernetesConfig
from runferry.targets.caches import SLOW_SECONDS, CacheFolder, RunScript
from runferry.targets.kubernetes.cluster.api import KubernetesApi, KubernetesError
from runferry.targets.kubernetes.files.pod_exec import ExecFailedError, execute
from runferry.targets.kubernetes.objects import LABEL_PREFIX, Object, dig, is_finished, name_of
from runferry.targets.kubernetes.rendering.cache import VOLUME, caches_folder, claim_volume
from runferry.targets.kubernetes.rendering.run_job import NOBODY, SMALL
from runferry.targets.kubernetes.workloads import POD
from runferry.targets.shell import SCRIPTS

LABEL = LABEL_PREFIX + "caches-of"  # not the instance's own label, for which the sweep would remove the pod
CONTAINER, MOUNT = "caches", "/claim"
START_SECONDS, LIFE_SECONDS = 300, 3 * 3600
MAX_OWNERS = 10  # in one pass
RESTRICTED = {  # what the Pod Security level of that name asks for
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}

OpenShell = Callable[[int | None], AbstractAsyncContextManager[RunScript]]
_WITH_SIGNS_OF_LIFE = SCRIPTS["kubernetes/signs_of_life.sh"]


@asynccontextmanager
async def open_caches(
    api: KubernetesApi, config: KubernetesConfig, instance: str
) -> AsyncIterator[CacheFolder | None]:
    if not config.cache_claim:
        yield None
        return
    for earlier in (await api.list(POD, labelSelector=f"{LABEL}={instance}"))[0]:
        if is_finished(earlier):  # a daemon that was killed left it
            await api.delete(earlier)
    open_shell = partial(_open_shell, api, partial(_pod, config, config.cache_claim, instance))
    async with open_shell(None) as shell:
        yield _ClaimCaches(f"{MOUNT}/{caches_folder(instance)}", shell, open_shell)


class _ClaimCaches(CacheFolder):
    """Where a namespace allows no root, only a file's owner can remove it."""

    def __init__(self, path: str, shell: RunScript, open_shell: OpenShell) -> None:
        super().__init__(path, shell)
        self._path, self._open_shell = path, open_shell

    async def purge(self) -> None:
        with suppress(UnavailableError):
            await super().purge()
            return
        owners = (await self._run(SLOW_SECONDS, "owners_of_removed")).split()
        for owner in [int(owner) for owner in owners if owner != "0"][:MAX_OWNERS]:
            with suppress(UnavailableError):  # it fails as long as another owner's files are left
                async with self._open_shell(owner) as shell:
                    await CacheFolder(self._path, shell).purge()
        await super().purge()


@asynccontextmanager
async def _open_shell(
    api: KubernetesApi, pod_as: Callable[[int | None], Object], user: int | None
) -> AsyncIterator[RunScript]:
    """Without a user, the pod runs as its image's, unless the namespace forbids that."""
    try:
        pod = await api.create(pod_as(user))
    except KubernetesError as error:
        if user or error.status not in (400, 403, 422):
            raise
        pod = await api.create(pod_as(NOBODY))
    try:
        await _until_running(api, pod)
        yield partial(_run, api, pod)
    finally:
        with suppress(UnavailableError):
            await api.delete(pod)


def _pod(config: KubernetesConfig, claim: str, instance: str, user: int | None) -> Object:
    container: Object = {
        "name": CONTAINER,
        "image": config.helper_image or config.default_image,
        "command": ["sleep", str(LIFE_SECONDS)],
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
        "resources": {"requests": SMALL, "limits": SMALL},
        "volumeMounts": [{"name": VOLUME, "mountPath": MOUNT}],
    }
    if user:
        container["securityContext"] = {"runAsUser": user, **RESTRICTED}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": f"rf-{instance}-caches-{uuid4().hex[:8]}", "labels": {LABEL: instance}},
        "spec": {
            "restartPolicy": "Never",
            "activeDeadlineSeconds": LIFE_SECONDS,
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            "containers": [container],
            "volumes": [claim_volume(claim)],
        },
    }


async def _until_running(api: KubernetesApi, pod: Object) -> None:
    for _ in range(START_SECONDS):
        found, _ = await api.list(POD, fieldSelector=f"metadata.name={name_of(pod)}")
        if not found or is_finished(found[0]):
            break
        if dig(found[0], "status.phase") == "Running":
            return
        await asyncio.sleep(1)
    raise UnavailableError("The pod that mounts `cache_claim` did not start. See the namespace's events")


async def _run(api: KubernetesApi, pod: Object, script: str, seconds: float) -> str:
    try:
        async with asyncio.timeout(seconds):
            output = await execute(api, pod, CONTAINER, ["sh", "-c", _WITH_SIGNS_OF_LIFE, script])
    except (ExecFailedError, TimeoutError) as error:
        raise UnavailableError(f"Could not use `cache_claim`: {str(error) or 'no answer in time'}") from None
    return output.decode(errors="replace")
