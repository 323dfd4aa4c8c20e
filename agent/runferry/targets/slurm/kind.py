"""The `slurm` kind of target."""

from runferry.errors import InputError
from runferry.model.config.sections import SlurmConfig
from runferry.model.data.plan import JobSpec
from runferry.model.data.state import Demand
from runferry.targets.batch.containers import check_container
from runferry.targets.interface import Launch, Site, Target
from runferry.targets.kinds import PolicyKeys
from runferry.targets.launching import launch_notes
from runferry.targets.slurm.components import components_of
from runferry.targets.slurm.demand import demand_of
from runferry.targets.slurm.nodes import checks_health
from runferry.targets.slurm.script import make_submission
from runferry.targets.slurm.target import SlurmTarget
from runferry.targets.workspace.layout import Layout
from runferry.targets.workspace.script import check_text, with_cache_path

POLICY_KEYS = PolicyKeys(partitions=True, accounts=True, qos=True)


def inspect(config: SlurmConfig, spec: JobSpec) -> Demand:
    check_text(spec)
    check_container(spec)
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
    is_script_in_pyxis = spec.script and (
        config.container_runtime == "pyxis" if spec.image else "container-image" in components[0]
    )
    if is_script_in_pyxis and any(mount.is_in_workspace for mount in spec.mounts):
        raise InputError(
            f"{spec.where}: pyxis starts a script's container before there is a workspace, so `mounts` "
            "cannot name a folder in it. Use `run`"
        )
    notes = [*demand.notes, *launch_notes(spec)]
    if config.health_check and not checks_health(config, spec):
        notes.append("The nodes' health was not checked, since pyxis runs a `script` inside its image")
    if spec.mounts and not demand.images:
        notes.append("`mounts` was not used: the job has no `image`")
    return demand.model_copy(update={"notes": tuple(notes)})


def preview(config: SlurmConfig, launch: Launch) -> str:
    layout = Layout.of(config.workspace, launch.mark)
    launch = with_cache_path(layout, launch)
    components = components_of(config.defaults, launch.spec)
    return make_submission(config, layout, launch, components).preview(layout)


def open_target(config: SlurmConfig, site: Site) -> Target:
    return SlurmTarget(config, site)
