"""Tests Slurm's controller, its accounting and a compute node, for `doctor`."""

from collections.abc import AsyncIterator
from shlex import join, quote
from uuid import uuid4

from runferry.errors import InputError, UnavailableError
from runferry.model.config.sections import SlurmConfig
from runferry.targets.batch.commands import DEFAULT_VARIABLES
from runferry.targets.hosts.interface import Result
from runferry.targets.interface import Diagnosis
from runferry.targets.shell import with_values
from runferry.targets.slurm.commands import FOR_COMMANDS, NoAccountingError, SlurmCommands
from runferry.targets.slurm.sbatch.options import as_arguments, cluster_in, from_mapping
from runferry.targets.workspace.folder import Folder

NODE_WAIT_SECONDS = 20
_PLACING = (
    "clusters",
    "account",
    "partition",
    "qos",
    "reservation",
    "constraint",
    "gres",
    "gpus",
    "gpus-per-node",
)


async def diagnose(
    config: SlurmConfig, commands: SlurmCommands, folder: Folder, has_workspace: bool
) -> AsyncIterator[Diagnosis]:
    yield (controller := await _controller(commands))
    if controller.status == "ok":
        yield await _accounting(commands)
    if controller.status == "ok" and has_workspace:
        for diagnosis in await _compute_node(config, commands, folder):
            yield diagnosis


async def _controller(commands: SlurmCommands) -> Diagnosis:
    version = await commands.run("within 45 sbatch --version")
    if version.code:
        fix = "Run the daemon on a host that has Slurm's commands on its PATH, or set `ssh` to one."
        return Diagnosis("Slurm", "failure", version.complaint, fix)
    try:
        await commands.squeue()
    except UnavailableError as error:
        fix = "Check `scontrol ping`, and ask the cluster's admins."
        return Diagnosis("Slurm", "failure", str(error), fix)
    return Diagnosis("Slurm", "ok", f"{version.text.strip()} answers")


async def _accounting(commands: SlurmCommands) -> Diagnosis:
    try:
        await commands.sacct(["1"])
    except NoAccountingError:
        detail = "There is none. A job that is killed while the daemon is down may be reported as lost"
        return Diagnosis("accounting", "warning", detail, "Ask the cluster's admins for slurmdbd.")
    except UnavailableError as error:
        return Diagnosis("accounting", "failure", str(error), "Ask the cluster's admins to check slurmdbd.")
    if await commands.stores_comments():
        detail = "sacct answers, and stores the comment that says who ran each job"
    else:
        detail = (
            "sacct answers, but does not store the comment that says who ran each job. "
            "That needs AccountingStoreFlags=job_comment in slurm.conf"
        )
    return Diagnosis("accounting", "ok", detail)


async def _compute_node(config: SlurmConfig, commands: SlurmCommands, folder: Folder) -> list[Diagnosis]:
    """Runs one tiny job with the target's defaults and `setup`."""
    try:
        defaults = from_mapping(config.defaults, "`defaults`", cluster_in(config.defaults))
    except InputError as error:
        return [Diagnosis("defaults", "failure", str(error), "Correct the target's `defaults`.")]
    probe = f"{folder.layout.root}/probe-{uuid4().hex}"
    script = with_values("slurm/probe.sh", probe=probe, setup="\n".join(config.setup))
    options = as_arguments({name: value for name, value in defaults.items() if name in _PLACING and value})
    options += [f"--immediate={NODE_WAIT_SECONDS}", f"--job-name={config.job_name_prefix}runferry-doctor"]
    # Like a job, the probe has none of what only Slurm's commands get.
    as_a_job = [f"--unset={name}" for name in (*DEFAULT_VARIABLES, *FOR_COMMANDS, *config.command_env)]
    srun = join(["srun", "--time=2", "--ntasks=1", "--chdir=/", *options, "env", *as_a_job])
    command = f'{srun} "${{job_environment[@]}}" bash -l -c {quote(script)}'
    result = await commands.run(f": >{quote(probe)}; within 45 {command}; rm -f {quote(probe)}")
    return _read_probe(config, result)


def _read_probe(config: SlurmConfig, result: Result) -> list[Diagnosis]:
    passed = {word[1:] for word in result.text.split() if word.startswith("+")}
    if "started" not in passed:
        if "Invalid" in result.complaint or "policy" in result.complaint:
            fix = "Set an account and a partition that the job user may use in the target's `defaults`."
            return [Diagnosis("defaults", "failure", result.complaint, fix)]
        detail = f"No node was free within {NODE_WAIT_SECONDS} s, so none was tested: {result.complaint}"
        return [Diagnosis("compute node", "warning", detail, "Try again when the cluster is less busy.")]
    node = Diagnosis("compute node", "ok", "It can read and write the workspace")
    if "workspace" not in passed:
        fix = "Set `workspace` to a folder on a file system that login and compute nodes share."
        node = Diagnosis("compute node", "failure", f"It cannot see or write {config.workspace}", fix)
    if "setup" not in passed:
        return [node, Diagnosis("setup", "failure", result.complaint, "Correct the target's `setup` lines.")]
    runtime = config.container_runtime
    if runtime in passed:
        return [node, Diagnosis("container runtime", "ok", f"{runtime} is installed")]
    detail = f"{runtime} is not installed, so jobs with an `image` will fail"
    fix = "Set `container_runtime` to what the cluster has; load its module in `setup` if need be."
    was_chosen = "container_runtime" in config.model_fields_set
    return [node, Diagnosis("container runtime", "failure" if was_chosen else "warning", detail, fix)]
