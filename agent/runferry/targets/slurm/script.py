"""Turns a job into sbatch's arguments and a batch script.

Every option is an argument of its own, and the batch script has no #SBATCH line. Options that concern
names, files and environment are carried out by that script, so that Slurm's own stay runferry's.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from shlex import quote

from runferry.model.config.sections import SlurmConfig
from runferry.model.data.plan import JobSpec
from runferry.targets.batch import containers
from runferry.targets.batch.commands import DEFAULT_VARIABLES, JOB_PATH, JOB_VARIABLES
from runferry.targets.batch.containers import Container
from runferry.targets.batch.scheduler import BatchSubmission
from runferry.targets.batch.script import LOGIN, start_task
from runferry.targets.interface import Launch
from runferry.targets.launching import HINT
from runferry.targets.slurm import pyxis, step_scripts
from runferry.targets.slurm.as_submitted import before_task, paths_for_slurm, redirections, with_defaults
from runferry.targets.slurm.commands import FOR_COMMANDS, FOR_JOBS
from runferry.targets.slurm.demand import demand_of
from runferry.targets.slurm.nodes import health_check, submit_avoiding
from runferry.targets.slurm.options import Options, as_arguments, cluster_in
from runferry.targets.workspace.layout import MAIN_LOG, Layout
from runferry.targets.workspace.script import Frame, exports, make_bundle

_PLACE = "export RUNFERRY_NODES=$SLURM_JOB_NUM_NODES RUNFERRY_HEAD=$HOSTNAME\n"
_AFTER_LOGIN = Path(__file__).with_name("login.sh").read_text()
_TASKS = Path(__file__).with_name("tasks.sh").read_text()
_WHOLE_NODE = (
    'srun --export=ALL --nodes=1 --ntasks=1 --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE"'
)
_NESTED = f"rf_launch_hint={quote(HINT)}\n" + Path(__file__).with_name("nested.sh").read_text()

COMMENT_BYTES = 1024  # Slurm refuses a job with a longer one

_SENT = (
    "RUNFERRY_SLURM_PATH=${sbatch%/*} RUNFERRY_SENT_PATH=$PATH RUNFERRY_SENT_LD_LIBRARY_PATH=$LD_LIBRARY_PATH"
)
_KEPT_FOR_JOBS = ("PATH", *JOB_VARIABLES, *FOR_JOBS)
_SIGNALS = ("HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "TERM", "URG", "XCPU", "WINCH")
_EXPORTED = re.compile(r"""(?:^|,)([A-Za-z_][A-Za-z0-9_]*)=((?:"[^"]*"|'[^']*'|[^,])*)""")  # quotes stay
_KEPT_BACK = {"job-name", "output", "error", "input", "open-mode", "chdir", "export"}
_DROPPED = {"get-user-env", "parsable", "quiet", "verbose", "ignore-pbs"}


def make_submission(
    config: SlurmConfig, layout: Layout, launch: Launch, components: list[Options]
) -> BatchSubmission:
    first, folder = with_defaults(launch.spec, components[0]), layout.attempt(launch.mark)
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
    container = _container(config, layout, launch, demand_of(spec, components).gpus != 0)
    frame = Frame(
        identity=f"{_drop_command_variables(config, bool(in_image))}\n{_identity(spec, first)}",
        prepare=_PLACE if in_image else _PLACE + LOGIN + _AFTER_LOGIN,
        start="\n".join([*after_setup, *before_task(spec, first), _start(spec, first, container, is_pyxis)]),
        health_check=health_check(config, spec),
        ranks=("SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID"),
    )
    if spec.allocation:
        frame = step_scripts.step_frame(frame, spec, launch.avoid)
    elif spec.is_allocation:
        frame = step_scripts.allocation_frame(frame)
    setup = () if in_image or spec.is_allocation else config.setup
    bundle = make_bundle(layout, launch, setup, frame, private)
    if spec.allocation:
        return step_scripts.step_submission(layout, bundle)
    command = _command(config, folder, launch, [first | in_image, *components[1:]], environment)
    return BatchSubmission(bundle, command)


def _command(
    config: SlurmConfig, folder: str, launch: Launch, components: list[Options], environment: dict[str, str]
) -> str:
    log = f"{folder}/out/{'task-%a.log' if 'array' in components[0] else MAIN_LOG}"
    paths = paths_for_slurm(folder, log, launch.spec, components[0])
    own: Options = {
        "job-name": config.job_name_prefix + launch.mark,
        **paths.options,
        "open-mode": "append",
        "export": "ALL",
    }
    if cluster := cluster_in(config.defaults):
        own["clusters"] = cluster
    variables = [_SENT, *(f"{name}={quote(value)}" for name, value in environment.items())]

    def sbatch(components: list[Options]) -> str:
        arguments = ["--parsable", "--ignore-pbs"]
        for index, options in enumerate(components):
            passed = {name: value for name, value in options.items() if name not in _KEPT_BACK | _DROPPED}
            if launch.attribution:
                passed["comment"] = _comment(str(passed.get("comment") or ""), launch.attribution)
            arguments += [":"] * bool(index) + as_arguments(passed | own)
        command = " \\\n    ".join(["sbatch", *map(quote, [*arguments, paths.script])])
        return f"{' '.join(variables)} \\\n{command}"

    submit = submit_avoiding(launch.avoid, components, sbatch, f"{folder}/out/{MAIN_LOG}")
    return " &&\n".join([*paths.commands, submit])


def _comment(own: str, attribution: Mapping[str, str]) -> str:
    """The job's own comment, cut if need be, and then ours. Ours is always last, so that no job can fake it."""
    ours = " ".join(["runferry", *(f"{name}={value}" for name, value in attribution.items())])
    room = max(0, COMMENT_BYTES - len(f"...; {ours}".encode()))
    if len(own.encode()) > room:
        own = own.encode()[:room].decode(errors="ignore") + "..."
    return f"{own}; {ours}" if own else ours


def _drop_command_variables(config: SlurmConfig, in_image: bool) -> str:
    """sbatch hands on all of its variables. With --export-file it would also drop the options of plugins.

    The script then starts itself again, so that they are gone from /proc too.
    """
    names = {*DEFAULT_VARIABLES, *FOR_COMMANDS, *config.command_env} - {*_KEPT_FOR_JOBS}
    resets = {"PATH": f"PATH={JOB_PATH}"}
    if not config.ssh:  # over SSH it is the job user's own
        resets["LD_LIBRARY_PATH"] = "unset LD_LIBRARY_PATH"
    if in_image:  # the image's own values stay
        resets = {
            name: f'[ "${name}" != "$RUNFERRY_SENT_{name}" ] || {text}' for name, text in resets.items()
        }
    unset = f"unset RUNFERRY_SENT_PATH RUNFERRY_SENT_LD_LIBRARY_PATH {' '.join(sorted(names))}"
    return "\n    ".join(
        ['if [ "$RUNFERRY_SENT_PATH" ]; then', *resets.values(), unset, 'exec "$BASH" "$0"\nfi']
    )


def _with_exports(launch: Launch, options: Options) -> Launch:
    """--export=A=1,B=2 sets variables. ALL and NONE change nothing: a job starts from a login either way."""
    given = _EXPORTED.findall(str(options.get("export", "")))
    spec = launch.spec.model_copy(update={"env": launch.spec.env | dict(given)})
    return replace(launch, spec=spec)


def _identity(spec: JobSpec, options: Options) -> str:
    log = "task-$rf_part.log" if "array" in options else MAIN_LOG
    asked = re.findall(r"^R?BR?:(?:SIG)?([A-Z0-9]+)(?:@.*)?$", str(options.get("signal")).upper())
    lines = [
        "exec >&2",  # Slurm's stdout may be a stand-in for the script's own file
        "rf_id=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID} rf_array=$SLURM_ARRAY_JOB_ID",
        "rf_part=${SLURM_ARRAY_TASK_ID:-0} rf_run=${SLURM_RESTART_COUNT:-0}",
        f"rf_log={log} rf_signals={quote(' '.join(dict.fromkeys([*_SIGNALS, *asked])))}",
        *["rf_resumes=1"] * resumes(spec, options),
        *["rf_term_is_notice=1"] * bool({"TERM", "15"} & {*asked}),
    ]
    return "\n".join(lines)


def resumes(spec: JobSpec, options: Options) -> bool:
    """Whether a requeued job goes on in the folder that it had."""
    return bool(spec.script) or "array" in options


def _container(config: SlurmConfig, layout: Layout, launch: Launch, has_gpus: bool) -> Container | None:
    """A script's pyxis container is not here: sbatch starts that one."""
    image, max_mb = launch.spec.image, config.max_images_mb
    if image and config.container_runtime != "pyxis":
        return containers.apptainer(layout, launch, image, has_gpus, max_mb)
    return pyxis.around_tasks(layout, launch, image, max_mb) if image and not launch.spec.script else None


def _has_ranks(spec: JobSpec, options: Options) -> bool:
    """Whether srun starts `run` once for each task."""
    is_alone = options.get("nodes") == options.get("ntasks-per-node") == "1" and "ntasks" not in options
    return not spec.script and not spec.launches_once and not is_alone


def _start(spec: JobSpec, options: Options, container: Container | None, is_pyxis: bool) -> str:
    before = launcher = ""
    if _has_ranks(spec, options):
        before, launcher = _TASKS, _srun(spec, options, has_ranks=True)
        if not container:
            before, launcher = before + _NESTED, f'{launcher} env "PATH=$rf_bin:$PATH"'
    elif spec.allocation:
        launcher = _srun(spec, options, has_ranks=False)
    elif container and is_pyxis:
        launcher = _WHOLE_NODE if spec.launches_once else _srun(spec, options, has_ranks=False)
    elif spec.launches_once and "cpus-per-task" in options:  # Slurm 22.05 to 23.02 do not hand it on
        before = exports({"SRUN_CPUS_PER_TASK": str(options["cpus-per-task"])})
    return before + start_task(spec, container, launcher, redirections(options))


def _srun(spec: JobSpec, options: Options, has_ranks: bool) -> str:
    words = ["srun", "--kill-on-bad-exit=1", "--export=ALL"]
    if spec.allocation:
        words += step_scripts.srun_options(spec)
    elif "cpus-per-task" in options:  # Slurm 22.05 to 23.02 do not hand it on
        words.append(quote(f"--cpus-per-task={options['cpus-per-task']}"))
    if has_ranks and "output" not in options:
        rank = "rank-%t-of-task-%a" if "array" in options else "rank-%t"
        words.append(f'--open-mode=append --output="$rf_dir/out/{rank}.log"')
    return " ".join(words)
