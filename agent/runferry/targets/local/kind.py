"""The `local` kind of target."""

from pathlib import Path

from runferry.model.config.sections import LocalConfig
from runferry.model.data.plan import JobSpec
from runferry.model.data.state import Demand
from runferry.targets.batch import scripts
from runferry.targets.batch.target import BatchTarget
from runferry.targets.hosts.local import LocalHost
from runferry.targets.interface import Launch, Site, Target
from runferry.targets.kinds import PolicyKeys
from runferry.targets.launching import launch_notes
from runferry.targets.local.scheduler import LocalScheduler, make_submission, size_of
from runferry.targets.workspace.folder import Folder
from runferry.targets.workspace.layout import Layout

POLICY_KEYS = PolicyKeys(partitions=False, accounts=False, qos=False)


def inspect(config: LocalConfig, spec: JobSpec) -> Demand:
    scripts.check_job(config, spec)
    nodes, _, minutes = size_of(spec)
    notes = [
        f"`{key}` was not used: a local target runs the job as a plain process"
        for key, value in (("image", spec.image), ("mounts", spec.mounts))
        if value
    ]
    if spec.gpus_per_node:
        notes.append("`gpus-per-node` was not used: a local target reserves no GPU")
    if nodes > 1:
        notes.append(f"A local target has no nodes, so the tasks of all {nodes} ran on this machine")
    return Demand(
        nodes=nodes,
        gpus=nodes * (spec.gpus_per_node or 0),
        minutes=minutes,
        images=(spec.image,) if spec.image else (),
        notes=(*notes, *launch_notes(spec)),
    )


def preview(config: LocalConfig, launch: Launch) -> str:
    layout = Layout.of(config.workspace or "STATE_DIR/workspace", launch.mark)
    return scripts.preview(config, layout, make_submission(layout, scripts.with_cache_path(layout, launch)))


def open_target(config: LocalConfig, site: Site) -> Target:
    workspace = Path(config.workspace or site.state_dir / "workspace" / site.name).expanduser().absolute()
    folder = Folder(LocalHost(), Layout(str(workspace), site.instance))
    return BatchTarget(config, site, folder, LocalScheduler(folder))
