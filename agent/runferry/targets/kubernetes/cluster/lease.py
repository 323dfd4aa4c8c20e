"""A Lease in the namespace, so that a second daemon of the same instance refuses to start."""

import math
from datetime import UTC, datetime

from runferry.errors import UnavailableError
from runferry.targets.interface import LeaseHeldError, Site
from runferry.targets.kubernetes.cluster.api import KubernetesApi, ignoring
from runferry.targets.kubernetes.objects import dig, seconds_of
from runferry.targets.kubernetes.workloads import LEASE

LONGEST_SECONDS = 600  # that another's lease counts without being renewed, whatever it says


async def hold_lease(
    api: KubernetesApi, site: Site, first_seen: dict[str, float], holder: str, seconds: float
) -> None:
    """`first_seen` is kept between calls: since when another's lease has been unchanged, by its version."""
    name = f"runferry-{site.instance}"
    for _ in range(3):
        lease, now = await api.get(LEASE, name), site.clock()
        other = dig(lease, "spec.holderIdentity")
        if other and other != holder:
            seen = dig(lease, "metadata.resourceVersion")
            since = first_seen.get(seen, now)
            first_seen.clear()
            first_seen[seen] = since
            renewed_at = seconds_of(dig(lease, "spec.renewTime")) or 0
            stated_end = renewed_at + (dig(lease, "spec.leaseDurationSeconds") or 0)
            seconds_left = math.ceil(min(stated_end, since + LONGEST_SECONDS) - now)
            if seconds_left > 0:
                if not seconds:
                    return
                raise LeaseHeldError(f"Target {site.name} is held by {other}, for {seconds_left} s more.")
        version = {"resourceVersion": lease["metadata"]["resourceVersion"]} if lease else {}
        spec = {
            "holderIdentity": holder,
            "leaseDurationSeconds": math.ceil(seconds),
            "renewTime": f"{datetime.fromtimestamp(now, UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
        }
        with ignoring(*((404, 409) if lease else (409,))):  # another daemon was quicker: look again
            if seconds and lease:
                await api.call("PATCH", api.path(LEASE, name), {"metadata": version, "spec": spec})
            elif seconds:
                await api.call("POST", api.path(LEASE), {"metadata": {"name": name}, "spec": spec})
            elif lease:
                await api.call("DELETE", api.path(LEASE, name), {"preconditions": version})
            return
    raise UnavailableError(f"Lease {name} keeps changing")
