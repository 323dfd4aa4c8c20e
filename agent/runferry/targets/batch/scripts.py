"""Puts together the files of an attempt's job/ folder, from the scheduler's pieces and the layer's own.

batch.sh and task.sh are whole shell files joined end to end. The first reads values.sh. The second runs once
for each task and reads variables.sh, so that a job's variables cannot steer what runs outside its container.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from shlex import join

from runferry.errors import InputError
from runferry.model.config.sections import BatchConfig, LocalConfig
from runferry.model.data.plan import JobSpec
from runferry.model.rules.caches import with_cache_at
from runferry.targets.batch import containers
from runferry.targets.health_check import check_values
from runferry.targets.interface import GO_AHEAD_SECONDS, Launch
from runferry.targets.shell import SCRIPTS, Piece, Values, assignments, exports
from runferry.targets.watchdog import files as watchdog
from runferry.targets.workspace.layout import Bundle, Layout


@dataclass(frozen=True)
class BatchSubmission:
    """What a scheduler adds to an attempt's scripts, and the command that queues them."""

    launch: Launch
    command: str  # shell text, with no secret in it
    pieces: Sequence[Piece]
    runtime: Callable[[Launch], Piece] = containers.apptainer  # for a job with an `image`
    # Whether the scheduler starts the whole batch script in the job's image. The login files and `setup` would
    # then undo its environment, and a health check could be made to say anything, so the layer adds none of them.
    is_in_image: bool = False


def check_job(config: BatchConfig | LocalConfig, spec: JobSpec) -> None:
    """Refuse what a batch script cannot carry."""
    for name in (*spec.env, *spec.secrets):
        if not (name.isascii() and name.isidentifier()):
            raise InputError(f"{spec.where}: {name!r} cannot be the name of an environment variable")
    if "\0" in "".join([*_script_and_arguments(spec), spec.working_directory or "", *spec.env.values()]):
        raise InputError(f"{spec.where}: the job's script, arguments or variables hold a NUL character")
    if spec.manifest:
        raise InputError(f"{spec.where}: a `manifest` job needs a Kubernetes target")
    if spec.script and not spec.script.text.startswith("#!"):
        raise InputError(f"{spec.script.path}:1: a batch script must start with #!, as in #!/bin/bash")
    if isinstance(config, BatchConfig):
        containers.check_container(spec)


def _script_and_arguments(spec: JobSpec) -> list[str]:
    return [spec.script.text, *spec.script.args] if spec.script else [spec.run.text if spec.run else ""]


def with_cache_path(layout: Layout, launch: Launch) -> Launch:
    return replace(launch, spec=with_cache_at(launch.spec, layout.cache(launch.cache)))


def make_bundle(config: BatchConfig | LocalConfig, layout: Layout, submission: BatchSubmission) -> Bundle:
    launch, spec = submission.launch, submission.launch.spec
    for name, value in launch.secrets.items():
        if "\0" in value:
            raise InputError(f"The secret {name} holds a NUL character, which no variable can")
    pieces = [_job(config, layout, submission), watchdog.for_batch_job(spec), *submission.pieces]
    if config.health_check and not (submission.is_in_image or config.is_on_login_node(spec)):
        pieces.append(Piece(["health_check.sh", "batch/health.sh"], check_values(config, "bash")))
    if spec.image and isinstance(config, BatchConfig) and not submission.is_in_image:
        pieces += [containers.any_runtime(layout, launch, config.max_images_mb), submission.runtime(launch)]
    outer = [SCRIPTS[name] for piece in pieces for name in piece.scripts]
    inner = [SCRIPTS[name] for piece in pieces for name in piece.task_scripts]
    head = "#!/bin/bash\n" + assignments({"dir": layout.attempt(launch.mark)})
    files = {
        "values.sh": assignments({name: value for piece in pieces for name, value in piece.values.items()}),
        "variables.sh": _variables(launch),
        "script": _script_and_arguments(spec)[0],
        "batch.sh": "\n".join([head, *outer, SCRIPTS["batch/batch.sh"]]),
        "task.sh": "\n".join([*inner, SCRIPTS["batch/task.sh"]]),
        "on_error.sh": SCRIPTS["on_error.sh"],
        **{name: text for piece in pieces for name, text in piece.files.items()},
    }
    return Bundle(launch, files, {name: text for piece in pieces for name, text in piece.private.items()})


def _job(config: BatchConfig | LocalConfig, layout: Layout, submission: BatchSubmission) -> Piece:
    launch, spec = submission.launch, submission.launch.spec
    is_bare = submission.is_in_image or spec.is_allocation  # each step makes its own environment
    values: Values = {
        "source": layout.archive(launch.request_id, launch.source) if launch.source else None,
        "downloads": [layout.archive(launch.request_id, each) for each in launch.downloads],
        "continues_in": spec.workspace_at and layout.attempt(spec.workspace_at),
        "restores": spec.restores and layout.attempt(spec.restores),
        "restores_for": spec.restores_after or launch.request_id,
        "lists_files": spec.gives_workspace or (launch.may_be_reused and spec.gives_artifacts),
        "shared": layout.shared(launch.shared_owner),
        "cache": layout.cache(launch.cache),
        "go_ahead_seconds": GO_AHEAD_SECONDS if spec.other_targets else None,
        "logs_in": isinstance(config, BatchConfig) and not is_bare,
        "setup": "" if is_bare else "\n".join(config.setup),
        "has_gpus": bool(spec.gpus_per_node),
        **dict.fromkeys(("health_lines", "image_name", "has_entrypoint")),  # later pieces may set these
    }
    private = {"secrets": exports(launch.secrets)} if launch.secrets else {}
    return Piece(["batch/job.sh", "batch/port.sh"], values, private=private)


def _variables(launch: Launch) -> str:
    spec = launch.spec
    values = {"is_script": bool(spec.script), "has_secrets": bool(launch.secrets)}
    variables = {name: value for name, value in spec.env.items() if name != "GITHUB_WORKSPACE"}
    arguments = join(["set", "--", *_script_and_arguments(spec)[1:]])
    return f"{assignments({**values, 'directory': spec.working_directory})}{exports(variables)}{arguments}\n"


def preview(config: BatchConfig | LocalConfig, layout: Layout, submission: BatchSubmission) -> str:
    """The command, and the files that differ from job to job."""
    files, folder = make_bundle(config, layout, submission).files, layout.attempt(submission.launch.mark)
    shown = ("values.sh", "variables.sh", "script")
    texts = (f"# ---- {folder}/job/{name}\n{files[name].rstrip()}\n" for name in shown)
    return "\n".join([f"{submission.command}\n", *texts])
