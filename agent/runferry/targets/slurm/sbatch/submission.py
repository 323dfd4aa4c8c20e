"""Turns a job into sbatch's arguments, and the values of Slurm's shell files.

Every option is an argument of its own, and the batch script has no #SBATCH line. Options that concern
names, files and environment are carried out by that script, so that Slurm's own stay runferry's.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from shlex import join, quote

from runferry.model.config.sections import SlurmConfig
from runferry.model.data.plan import DEFAULT_TIMEOUT_MINUTES, JobSpec
from runferry.targets.batch import containers, steps
from runferry.targets.batch.commands import DEFAULT_VARIABLES, JOB_PATH, JOB_VARIABLES
from runferry.targets.batch.scripts import BatchSubmission
from runferry.targets.interface import Launch
from runferry.targets.shell import Piece, Values
from runferry.targets.slurm import pyxis, srun
from runferry.targets.slurm.children import follower
from runferry.targets.slurm.commands import FOR_COMMANDS, FOR_JOBS
from runferry.targets.slurm.sbatch import as_submitted
from runferry.targets.slurm.sbatch.components import minutes_in, resumes
from runferry.targets.slurm.sbatch.demand import demand_of
from runferry.targets.slurm.sbatch.options import Options, as_arguments, cluster_in
from runferry.targets.watchdog import files as watchdog
from runferry.targets.workspace.layout import MAIN_LOG, Layout

COMMENT_BYTES = 1024  # Slurm refuses a job with a longer one

_SIGNALS = ("HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "TERM", "URG", "XCPU", "WINCH")
_EXPORTED = re.compile(r"""(?:^|,)([A-Za-z_][A-Za-z0-9_]*)=((?:"[^"]*"|'[^']*'|[^,])*)""")  # quotes stay
_KEPT_BACK = {"job-name", "output", "error", "input", "open-mode", "chdir", "export"}
_DROPPED = {"get-user-env", "parsable", "quiet", "verbose", "ignore-pbs"}


def make_submission(
    config: SlurmConfig, layout: Layout, launch: Launch, components: list[Options]
) -> BatchSubmission:
    first = as_submitted.with_defaults(launch.spec, components[0])
    launch = _with_exports(launch, first)
    spec, is_pyxis = launch.spec, config.container_runtime == "pyxis"
    in_image = pyxis.around_script(layout, launch, first) if pyxis.starts_script(config, spec, first) else {}
    logins = pyxis.logins(layout, launch, is_pyxis)
    own = _job(config, spec, [first, *components[1:]], bool(in_image))
    pieces = [own, logins, follower.PIECE, as_submitted.piece(spec, first), *srun.pieces(launch, first)]
    if spec.allocation:
        command = steps.submit_command(layout, launch)
    else:
        command = _command(config, layout.attempt(launch.mark), launch, [first | in_image, *components[1:]])
    runtime = pyxis.around_tasks if is_pyxis else containers.apptainer
    return BatchSubmission(launch, command, pieces, runtime, bool(in_image))


def _job(config: SlurmConfig, spec: JobSpec, components: list[Options], is_in_image: bool) -> Piece:
    asked = re.findall(r"^R?BR?:(?:SIG)?([A-Z0-9]+)(?:@.*)?$", str(components[0].get("signal")).upper())
    # A step keeps its own limit, in step.sh.
    minutes = spec.allocation.timeout_minutes if spec.allocation else minutes_in(str(components[0]["time"]))
    for_commands = {*DEFAULT_VARIABLES, *FOR_COMMANDS, *config.command_env}
    values: Values = {
        "job_path": JOB_PATH,
        "command_variables": sorted(for_commands - {"PATH", *JOB_VARIABLES, *FOR_JOBS}),
        "is_over_ssh": bool(config.ssh),
        "is_in_image": is_in_image,
        "has_gpus": demand_of(spec, components).gpus != 0,
        "signals": " ".join(dict.fromkeys([*_SIGNALS, *asked])),
        "term_is_notice": bool({"TERM", "15"} & {*asked}),
        "resumes": resumes(spec, components[0]),
        **watchdog.limit(minutes or DEFAULT_TIMEOUT_MINUTES),
    }
    return Piece(["slurm/job.sh", "watchdog/slurm.sh"], values, ["slurm/task.sh"])


def _command(config: SlurmConfig, folder: str, launch: Launch, components: list[Options]) -> str:
    log = f"{folder}/out/{'task-%a.log' if 'array' in components[0] else MAIN_LOG}"
    paths = as_submitted.paths_for_slurm(folder, log, launch.spec, components[0])
    own = {"job-name": config.job_name_prefix + launch.mark, **paths.options}
    own |= {"open-mode": "append", "export": "ALL"}
    if cluster := cluster_in(config.defaults):
        own["clusters"] = cluster
    arguments = ["--parsable", "--ignore-pbs"]
    for index, options in enumerate(components):
        passed = {name: value for name, value in options.items() if name not in _KEPT_BACK | _DROPPED}
        if launch.attribution:
            passed["comment"] = _comment(str(passed.get("comment") or ""), launch.attribution)
        if launch.avoid:
            passed.setdefault("exclude", "")
        arguments += [":"] * bool(index) + as_arguments(passed | own)
    avoided = " ".join(",".join(nodes) for nodes in launch.avoid)
    program = join(["sbatch_avoiding", f"{folder}/out/{MAIN_LOG}", avoided]) if avoided else "sbatch"
    if "container-image" in components[0] and launch.logins and config.container_runtime == "pyxis":
        # pyxis pulls the image before the script starts.
        program = f"ENROOT_CONFIG_PATH={quote(f'{folder}/job/private')} {program}"
    sbatch = " \\\n    ".join([program, *map(quote, [*arguments, paths.script])])
    return " &&\n".join([*paths.commands, sbatch])


def _comment(own: str, attribution: Mapping[str, str]) -> str:
    """The job's own comment, cut if need be, and then ours. Ours is always last, so that no job can fake it."""
    ours = " ".join(["runferry", *(f"{name}={value}" for name, value in attribution.items())])
    room = max(0, COMMENT_BYTES - len(f"...; {ours}".encode()))
    if len(own.encode()) > room:
        own = own.encode()[:room].decode(errors="ignore") + "..."
    return f"{own}; {ours}" if own else ours


def _with_exports(launch: Launch, options: Options) -> Launch:
    """--export=A=1,B=2 sets variables. ALL and NONE change nothing: a job starts from a login either way."""
    given = _EXPORTED.findall(str(options.get("export", "")))
    # A task that crashes ends the others of the job's own srun, as it does when runferry starts them.
    env = {"SLURM_KILL_BAD_EXIT": "1"} if launch.spec.launches_once else {}
    env |= launch.spec.env | dict(given)
    return replace(launch, spec=launch.spec.model_copy(update={"env": env}))
