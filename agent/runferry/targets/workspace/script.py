"""Writes the scripts that every attempt runs, wherever it runs.

The outer script claims the attempt, copies the source and leaves the markers. It starts the task
script, once per task, and only that one sees the job's variables and secrets: in a container, so
that they cannot steer what runs outside it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from shlex import join, quote

from runferry.errors import InputError
from runferry.model.data.plan import JobSpec
from runferry.model.rules.caches import CACHE_VARIABLE, with_cache_at
from runferry.targets.interface import GO_AHEAD_SECONDS, Launch
from runferry.targets.workspace.layout import MAIN_LOG, Layout

_FUNCTIONS = Path(__file__).with_name("job.sh").read_text()
_ON_ERROR = (Path(__file__).parents[1] / "on_error.sh").read_text()

_DEFAULTS = f"""\
rf_array= rf_part=0 # whether it is a task of an array, and which
rf_run=0 rf_resumes= # how often it was requeued, and whether it then keeps its folder
rf_log={MAIN_LOG} # where under out/ its output goes
rf_signals= # those that the job's script gets when they are sent to this one
rf_starts_later= # whether the marker of its start is left to what it runs
rf_term_is_notice= # whether the job asked for a SIGTERM ahead of its time limit"""
_RANKS = ("RUNFERRY_RANK", "RUNFERRY_NODE_RANK", "RUNFERRY_LOCAL_RANK")


@dataclass(frozen=True)
class Frame:
    """What a kind of target puts into the outer script. All of it is shell text."""

    identity: str  # sets rf_id, and overrides what it must of _DEFAULTS
    prepare: str  # makes the environment, before `setup`
    start: str  # ends by calling rf_supervise
    health_check: str = ""  # from health.py
    in_task: str = ""  # for any POSIX shell; each task runs it first
    ranks: tuple[str, str, str] = _RANKS  # the variables with a task's rank, node and place on the node


@dataclass(frozen=True)
class Bundle:
    """The files of an attempt's job/ folder."""

    launch: Launch
    files: Mapping[str, str]
    private: Mapping[str, str] = field(default_factory=dict, repr=False)

    def preview(self, layout: Layout) -> str:
        folder = f"{layout.attempt(self.launch.mark)}/job"
        return "\n".join(f"# ---- {folder}/{name}\n{text.rstrip()}\n" for name, text in self.files.items())


def check_text(spec: JobSpec) -> None:
    """Refuse what a shell cannot carry."""
    for name in (*spec.env, *spec.secrets):
        if not (name.isascii() and name.isidentifier()):
            raise InputError(f"{spec.where}: {name!r} cannot be the name of an environment variable")
    texts = (_commands(spec), spec.working_directory, *_arguments(spec), *spec.env.values())
    if any("\0" in text for text in texts if text):
        raise InputError(f"{spec.where}: the job's script, arguments or variables hold a NUL character")
    if spec.manifest:
        raise InputError(f"{spec.where}: a `manifest` job needs a Kubernetes target")
    if spec.script and not spec.script.text.startswith("#!"):
        raise InputError(f"{spec.script.path}:1: a batch script must start with #!, as in #!/bin/bash")


def _commands(spec: JobSpec) -> str:
    body = spec.run or spec.script
    return body.text if body else ""


def _arguments(spec: JobSpec) -> tuple[str, ...]:
    return spec.script.args if spec.script else ()


def with_cache_path(layout: Layout, launch: Launch) -> Launch:
    return replace(launch, spec=with_cache_at(launch.spec, layout.cache(launch.cache)))


def exports(variables: Mapping[str, str]) -> str:
    return "".join(f"export {name}={quote(value)}\n" for name, value in variables.items())


def make_bundle(
    layout: Layout, launch: Launch, setup: Sequence[str], frame: Frame, private: Mapping[str, str] = {}
) -> Bundle:
    spec = launch.spec
    for name, value in launch.secrets.items():
        if "\0" in value:
            raise InputError(f"The secret {name} holds a NUL character, which no variable can")
    scripts = {
        "batch.sh": _outer_script(layout, launch, setup, frame),
        "task.sh": _task_script(layout, launch, frame),
        **({} if spec.script else {"on_error.sh": _ON_ERROR}),
        "script": _commands(spec),
    }
    secrets = {"secrets": exports(launch.secrets)} if launch.secrets else {}
    return Bundle(launch, scripts, {**secrets, **private})


def _outer_script(layout: Layout, launch: Launch, setup: Sequence[str], frame: Frame) -> str:
    source = layout.archive(launch.request_id, launch.source) if launch.source else ""
    lines = [
        "#!/bin/bash",
        f"rf_dir={quote(layout.attempt(launch.mark))}",
        f"rf_source={quote(source)}",
        f"rf_downloads=({join(layout.archive(launch.request_id, each) for each in launch.downloads)})",
        _DEFAULTS,
        frame.identity,
        "",
        _FUNCTIONS,
        *([f"rf_await_go_ahead {GO_AHEAD_SECONDS}"] if launch.spec.other_targets else []),
        *([frame.health_check] if frame.health_check else []),
        "(",
        "trap - INT QUIT",
        frame.prepare,
        'rf_check_out && cd "$rf_work" || exit',
        f'export GITHUB_WORKSPACE="$rf_work" RUNFERRY_SHARED={quote(layout.shared(launch.shared_owner))}',
        f"export {CACHE_VARIABLE}={quote(layout.cache(launch.cache))}",
        'export GITHUB_OUTPUT="$rf_output" GITHUB_STEP_SUMMARY="$rf_summary"',
        *(["set -e", *setup, 'rf_plain_shell; cd "$rf_work"'] if setup else []),
        frame.start,
        ") &",
        "rf_conclude",
    ]
    return "\n".join(lines) + "\n"


def _task_script(layout: Layout, launch: Launch, frame: Frame) -> str:
    """For any POSIX shell, since an image may have no bash."""
    spec = launch.spec
    script = f"{layout.attempt(launch.mark)}/job/script"
    text = frame.in_task + "".join(
        f'export {ours}="${{{given}:-0}}"\n' for ours, given in zip(_RANKS, frame.ranks, strict=True)
    )
    text += exports({name: value for name, value in spec.env.items() if name != "GITHUB_WORKSPACE"})
    if launch.secrets:
        text += f". {quote(layout.private(launch.mark))}/secrets || exit\n"
    if spec.working_directory:
        text += f"cd -- {quote(spec.working_directory)} || exit\n"
    command = join([script, *_arguments(spec)])
    if spec.script:
        return f"{text}exec {command}\n"
    on_error = quote(f"{layout.attempt(launch.mark)}/job/on_error.sh")
    # The shell is found first: the job may set a PATH that has none.
    return (
        "if rf_shell=$(command -v bash); then set -- -eo pipefail; else rf_shell=/bin/sh; set -- -e; fi\n"
        f'{text}export PYTHONUNBUFFERED="${{PYTHONUNBUFFERED-1}}"\n'
        f"""[ "$1" = -e ] || export rf_bash_env="${{BASH_ENV-}}" rf_on_error={on_error} BASH_ENV='$rf_on_error'\n"""
        f'exec "$rf_shell" "$@" {command}\n'
    )
