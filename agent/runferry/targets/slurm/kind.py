"""The `slurm` kind of target."""

from dataclasses import replace

from runferry.errors import InputError
from runferry.model.config.sections import SlurmConfig
from runferry.model.data.plan import JobSpec
from runferry.model.data.state import Demand
from runferry.targets.batch import scripts
from runferry.targets.batch.target import BatchTarget
from runferry.targets.hosts import open_host
from runferry.targets.interface import Launch, Site, Target
from runferry.targets.kinds import PolicyKeys
from runferry.targets.launching import launch_notes
from runferry.targets.slurm import pyxis
from runferry.targets.slurm.login_node import jobs as login_node
from runferry.targets.slurm.sbatch.components import components_of
from runferry.targets.slurm.sbatch.demand import demand_of
from runferry.targets.slurm.sbatch.submission import make_submission
from runferry.targets.slurm.scheduler import Slurm
from runferry.targets.workspace.folder import Folder
from runferry.targets.workspace.layout import Layout

POLICY_KEYS = PolicyKeys(partitions=True, accounts=True, qos=True)


def inspect(config: SlurmConfig, spec: JobSpec) -> Demand:
    scripts.check_job(config, spec)
    if spec.login_node:
        return Demand(nodes=0, minutes=login_node.minutes_of(spec))
    components = components_of(config.defaults, spec)
    if not spec.script and "container-image" in components[0]:
        raise InputError(f"{spec.where}: give a `run` job's container as `image`, not as --container-image")
    if spec.is_allocation and "array" in components[0]:
        raise InputError(f"{spec.where}: {spec.name} cannot be an array")
    demand = demand_of(spec, components)
    if spec.launches_once and spec.image and demand.nodes != 1:
        raise InputError(
            f"{spec.where}: `launch: once` cannot reach other nodes from inside an `image`. Leave `image` out, "
            "and start it in `run`, with `srun --container-image=IMAGE` or `srun apptainer exec IMAGE`"
        )
    is_script_in_pyxis = pyxis.starts_script(config, spec, components[0])
    if is_script_in_pyxis and any(mount.is_in_workspace for mount in spec.mounts):
        raise InputError(
            f"{spec.where}: pyxis starts a script's container before there is a workspace, so `mounts` "
            "cannot name a folder in it. Use `run`"
        )
    notes = [*demand.notes, *launch_notes(spec)]
    if config.health_check and is_script_in_pyxis:
        notes.append("The nodes' health was not checked, since pyxis runs a `script` inside its image")
    if spec.mounts and not demand.images:
        notes.append("`mounts` was not used: the job has no `image`")
    return demand.model_copy(update={"notes": tuple(notes)})


def preview(config: SlurmConfig, launch: Launch) -> str:
    layout = Layout.of(config.workspace, launch.mark)
    launch = scripts.with_cache_path(layout, launch)
    if launch.spec.login_node:
        in_words = "# Its commands run on the login node, as the jobs' user. Nothing is sent to Slurm."
        submission = replace(login_node.make_submission(config, layout, launch), command=in_words)
    else:
        submission = make_submission(config, layout, launch, components_of(config.defaults, launch.spec))
    return scripts.preview(config, layout, submission)


def open_target(config: SlurmConfig, site: Site) -> Target:
    folder = Folder(open_host(config), Layout(config.workspace, site.instance))
    return BatchTarget(config, site, folder, Slurm(config, site, folder))
