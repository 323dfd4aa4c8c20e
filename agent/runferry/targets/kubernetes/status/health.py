"""Which nodes failed the health check, by the states of its containers. Pure."""

from runferry.targets.kubernetes.objects import dig, statuses_of
from runferry.targets.kubernetes.rendering.nodes import UNHEALTHY_CODE
from runferry.targets.kubernetes.rendering.run_job import CHECK_AFTER, CHECK_BEFORE
from runferry.targets.kubernetes.status.known import KnownObjects


def unhealthy_nodes(seen: KnownObjects) -> dict[str, str]:
    """Only for a `run` job: a manifest could name a container of its own like one of the check's."""
    return {
        pod["spec"]["nodeName"]: end.get("message", "")
        for pod in seen.pods.values()
        for name in (CHECK_BEFORE, CHECK_AFTER)
        if (end := dig(statuses_of(pod).get(name), "state.terminated")) and end["exitCode"] == UNHEALTHY_CODE
    }
