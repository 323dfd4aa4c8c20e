"""Turns a job into sbatch's arguments and a batch script.

Every option is an argument of its own, and the batch script has no #SBATCH line. Options that concern
names, files and environment are carried out by that script, so that Slurm's own stay runferry's.
"""

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath
from shlex import quote

from runferry.model.config import SlurmConfig
from runferry.model.plan import JobSpec
from runferry.targets.batch import containers
from runferry.targets.batch.commands import COMMAND_SECONDS
from runferry.targets.batch.containers import Container
from runferry.targets.batch.scheduler import Submission
from runferry.targets.batch.script import LOGIN, start_task
from runferry.targets.interface import Launch
from runferry.targets.slurm import pyxis
from runferry.targets.slurm.commands import FOR_COMMANDS
from runferry.targets.slurm.demand import demand_of
from runferry.targets.slurm.options import Options, as_arguments, cluster_in
from runferry.targets.workspace.layout import MAIN_LOG, Layout
from runferry.targets.workspace.script import Frame, exports, make_bundle

_PLACE = "export RUNFERRY_NODES=$SLURM_JOB_NUM_NODES RUNFERRY_HEAD=$HOSTNAME\n"
_AFTER_LOGIN = Path(__file__).with_name("login.sh").read_text()
_REDIRECT = Path(__file__).with_name("redirect.sh").read_text()
_TASKS = Path(__file__).with_name("tasks.sh").read_text()

_JOB_VARIABLES = '"${job_environment[@]}" "RUNFERRY_SLURM_PATH=${sbatch%/*}"'
_REDIRECTIONS = {"input": '<"$rf_input"', "output": '>>"$rf_output" 2>&1', "error": '2>>"$rf_error"'}
_EXPORTED = re.compile(r"""(?:^|,)([A-Za-z_][A-Za-z0-9_]*)=((?:"[^"]*"|'[^']*'|[^,])*)""")  # quotes stay
_KEPT_BACK = {"job-name", "output", "error", "input", "open-mode", "chdir", "export"}
_DROPPED = {"get-user-env", "parsable", "quiet", "verbose", "ignore-pbs"}


def make_submission(
    config: SlurmConfig, layout: Layout, launch: Launch, components: list[Options]
) -> Submission:
    first, folder = components[0], layout.attempt(launch.mark)
    launch = _with_exports(launch, first)
    spec, is_pyxis = launch.spec, config.container_runtime == "pyxis"
    private = containers.private_files(config.container_runtime, launch)
    environment = {}
    if is_pyxis and launch.logins and (spec.image or spec.script):
        private[".credentials"] = pyxis.enroot_credentials(launch.logins)
        environment["ENROOT_CONFIG_PATH"] = layout.private(launch.mark)
    # In an image, the login's files and `setup` would undo its environment, or fail.
    in_image = pyxis.around_script(layout, launch, first, is_pyxis)
    after_setup = [] if in_image else [exports(environment) + "rf_find_slurm"]  # it may have undone both
    container = _container(is_pyxis, layout, launch, demand_of(spec, components).gpus != 0)
    frame = Frame(
        identity=_identity(config, first),
        prepare=_PLACE if in_image else _PLACE + LOGIN + _AFTER_LOGIN,
        start="\n".join(
            [*after_setup, *_as_submitted(spec, first), _start(spec, first, container, is_pyxis)]
        ),
        ranks=("SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID"),
    )
    bundle = make_bundle(layout, launch, () if in_image else config.setup, frame, private)
    command = _command(config, folder, launch, [first | in_image, *components[1:]], environment)
    return Submission(bundle, command)


def _command(
    config: SlurmConfig, folder: str, launch: Launch, components: list[Options], environment: dict[str, str]
) -> str:
    """The job starts with the variables of a file, so it gets none of those that sbatch itself needs."""
    script = f"{folder}/job/batch.sh"
    own: Options = {
        "job-name": launch.mark,
        "chdir": folder,
        "output": f"{folder}/out/{'task-%a.log' if 'array' in components[0] else MAIN_LOG}",
        "open-mode": "append",
        "export": "ALL",
        "export-file": f"{folder}/job/environment",
    }
    if cluster := cluster_in(config.defaults):
        own["clusters"] = cluster
    arguments = ["--parsable", "--ignore-pbs"]
    for index, options in enumerate(components):
        passed = {name: value for name, value in options.items() if name not in _KEPT_BACK | _DROPPED}
        arguments += [":"] * bool(index) + as_arguments(passed | own)
    variables = [_JOB_VARIABLES, *(quote(f"{name}={value}") for name, value in environment.items())]
    steps = [
        f"printf '%s\\0' {' '.join(variables)} >{quote(str(own['export-file']))}",
        " \\\n    ".join([f"within {COMMAND_SECONDS} sbatch", *map(quote, [*arguments, script])]),
    ]
    return " &&\n".join(steps)


def _with_exports(launch: Launch, options: Options) -> Launch:
    """--export=A=1,B=2 sets variables. ALL and NONE change nothing: a job starts from a login either way."""
    given = _EXPORTED.findall(str(options.get("export", "")))
    spec = launch.spec.model_copy(update={"env": launch.spec.env | dict(given)})
    return replace(launch, spec=spec)


def _identity(config: SlurmConfig, options: Options) -> str:
    log = "task-$rf_part.log" if "array" in options else MAIN_LOG
    asked = re.fullmatch(r"R?BR?:(?:SIG)?([A-Z0-9]+)(@.*)?", str(options.get("signal")).upper())
    signals = " ".join(dict.fromkeys(["USR1", "USR2", *([asked[1]] if asked else [])]))
    # Whatever the file of variables holds, sbatch hands on those that start with SLURM_.
    handed_on = [name for name in (*FOR_COMMANDS, *config.command_env) if re.match("SLURM_(?!CONF)", name)]
    return (
        f"unset {' '.join(handed_on)}\n"
        "rf_id=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID} rf_array=$SLURM_ARRAY_JOB_ID\n"
        "rf_part=${SLURM_ARRAY_TASK_ID:-0} rf_run=${SLURM_RESTART_COUNT:-0}\n"
        f"rf_log={log} rf_signals={quote(signals)}"
    )


def _as_submitted(spec: JobSpec, options: Options) -> list[str]:
    """Makes it look as if the user had run sbatch in the repository's root."""
    name = options.get("job-name") or (PurePosixPath(spec.script.path).name if spec.script else spec.slug)
    lines = [exports({"SLURM_JOB_NAME": str(name)}) + 'export SLURM_SUBMIT_DIR="$rf_work"']
    if folder := options.get("chdir"):
        lines.append(f"cd -- {quote(str(folder))} || exit")
    if {"output", "error", "input"} & options.keys():
        lines.append(_REDIRECT)
    for stream in ("output", "error"):
        if stream in options:
            mode = quote(str(options.get("open-mode", "truncate")))
            lines.append(f"rf_open {quote(str(options[stream]))} {mode}; rf_{stream}=$rf_file")
    if "input" in options:
        lines.append(f"rf_expand {quote(str(options['input']))}; rf_input=$rf_file")
    return lines


def _container(is_pyxis: bool, layout: Layout, launch: Launch, has_gpus: bool) -> Container | None:
    """A script's pyxis container is not here: sbatch starts that one."""
    image = launch.spec.image
    if image and not is_pyxis:
        return containers.apptainer(layout, launch, image, has_gpus)
    return pyxis.around_tasks(layout, launch, image) if image and not launch.spec.script else None


def _start(spec: JobSpec, options: Options, container: Container | None, is_pyxis: bool) -> str:
    is_alone = options.get("nodes") == options.get("ntasks-per-node") == "1" and "ntasks" not in options
    has_ranks = not spec.script and not is_alone
    launcher = _srun(options, has_ranks) if has_ranks or (container and is_pyxis) else ""
    redirections = " ".join(text for name, text in _REDIRECTIONS.items() if name in options)
    return (_TASKS if has_ranks else "") + start_task(spec, container, launcher, redirections)


def _srun(options: Options, has_ranks: bool) -> str:
    words = ["srun", "--kill-on-bad-exit=1", "--export=ALL"]
    if "cpus-per-task" in options:  # Slurm 22.05 to 23.02 do not hand it on
        words.append(quote(f"--cpus-per-task={options['cpus-per-task']}"))
    if has_ranks and "output" not in options:
        rank = "rank-%t-of-task-%a" if "array" in options else "rank-%t"
        words.append(f'--open-mode=append --output="$rf_dir/out/{rank}.log"')
    return " ".join(words)
