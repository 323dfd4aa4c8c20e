"""What the attempts on one target share."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from runferry.event_loop import KeyedTasks
from runferry.model.config.sections import KubernetesConfig
from runferry.targets.interface import Site
from runferry.targets.kubernetes.cluster.api import KubernetesApi
from runferry.targets.kubernetes.cluster.watches import Watches


@dataclass(frozen=True)
class Cluster:
    """The settings, client and watches that all attempts on one target share."""

    config: KubernetesConfig
    site: Site
    api: KubernetesApi
    tasks: KeyedTasks[object]
    watches: Watches
    folder: Path  # holds each attempt's fetched files


def spare_bytes(site: Site) -> int:
    """How much the target may still write to the daemon's disk."""
    return shutil.disk_usage(site.state_dir).free - site.min_free_bytes
