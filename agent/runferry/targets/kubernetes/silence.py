"""Ends a job of several pods once all of them are silent. Each pod knows only its own silence."""

import asyncio
from contextlib import suppress

from runferry.errors import RunferryError
from runferry.targets.kubernetes.cluster.api import KubernetesApi
from runferry.targets.kubernetes.files.pod_exec import run_in
from runferry.targets.kubernetes.objects import Object, state_of
from runferry.targets.kubernetes.rendering.run_job import MAIN
from runferry.targets.kubernetes.status.known import KnownObjects

PAUSE_SECONDS = 3  # the least between two looks


async def end_when_silent(api: KubernetesApi, seen: KnownObjects, nodes: int, limit: int) -> None:
    """Never returns, since new pods may take the place of those that are gone."""
    while True:
        seconds = 0
        with suppress(RunferryError, TimeoutError):  # a pod that cannot be asked is not known to be silent
            seconds = await _end_if_silent(api, seen, nodes, limit)
        await asyncio.sleep(max(PAUSE_SECONDS, limit - seconds))


async def _end_if_silent(api: KubernetesApi, seen: KnownObjects, nodes: int, limit: int) -> int:
    """For how long the job has been silent."""
    pods = [pod for pod in seen.present_pods if state_of(pod, MAIN, "running")]
    ended = [pod for pod in seen.present_pods if state_of(pod, MAIN, "terminated")]
    if not pods or len(pods) + len(ended) < nodes:
        return 0
    seconds = min(await asyncio.gather(*(_seconds_silent(api, pod) for pod in pods)))
    if seconds >= limit:
        # No pod ends before all have their stacks, since the others would then fail for want of it.
        for command in (["take_stacks"], ["end_silent_job", str(seconds)]):
            await asyncio.gather(*(run_in(api, pod, MAIN, *command) for pod in pods), return_exceptions=True)
    return seconds


async def _seconds_silent(api: KubernetesApi, pod: Object) -> int:
    printed = await run_in(api, pod, MAIN, "seconds_silent", most_bytes=10)
    return int(printed) if printed.strip().isdigit() else 0
