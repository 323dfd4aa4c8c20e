"""Runs a job's tasks in its `image`: what any container runtime needs, and Apptainer."""

import re
from shlex import join, quote
from typing import NamedTuple

from runferry.errors import InputError
from runferry.model.common.images import is_file, normalise
from runferry.model.data.plan import JobSpec, Mount
from runferry.targets.batch.images import Runtime, curl_config, login_for, use_cached_image
from runferry.targets.interface import Launch
from runferry.targets.workspace.layout import Layout
from runferry.targets.workspace.script import exports

# Variables that would steer the programs which start the container, rather than what is in it.
_STEERING = re.compile(
    r"PATH|HOME|ENV|IFS|SHELLOPTS|PS4|TMPDIR|GCONV_PATH|LOCPATH"
    r"|(rf_|BASH|LD_|GLIBC_|XDG_|_?SLURM|SRUN_|PMI|PYXIS_|ENROOT_|APPTAINER|SINGULARITY).*"
)
_PULL = '. "$rf_dir/job/private/login"; apptainer pull'
_APPTAINER = Runtime(
    program="apptainer",
    suffix="sif",
    pull=f'{_PULL} "$2" "docker://$rf_host/$rf_path@$1"',
    allows_http="[[ $APPTAINER_NOHTTPS =~ ^(1|[tT].*)$ ]]",
)


class Container(NamedTuple):
    """Shell text around the task."""

    before: str = ""
    prefix: str = ""  # stands between the launcher, if there is one, and the task's shell


def check_container(spec: JobSpec) -> None:
    if spec.image and (spec.image.startswith("-") or not re.fullmatch(r"[!-~]+", spec.image)):
        raise InputError(f"{spec.where}: {spec.image!r} is not the name of an image")
    for mount in spec.mounts:
        if mount.source.startswith("pvc:"):
            raise InputError(f"{spec.where}: on this target a mount's source is a path, not {mount.source!r}")
        for path in (mount.source, mount.destination):
            if set(path) & set(',:\\"') or not path.isprintable():
                raise InputError(
                    f"{spec.where}: on this target a mount's path cannot hold , : \\ or \": {path!r}"
                )


def private_files(runtime: str, launch: Launch) -> dict[str, str]:
    spec = launch.spec
    files: dict[str, str] = {}
    login = login_for(spec.image, launch.logins) if spec.image else None
    if spec.image:
        files["curl"] = curl_config(login)
    if runtime == "apptainer" and spec.image:
        names = ("APPTAINER_DOCKER_USERNAME", "APPTAINER_DOCKER_PASSWORD")
        files["login"] = exports({names[0]: login.username, names[1]: login.password}) if login else ""
    if spec.image and spec.entrypoint:  # it runs before the task script has set them
        variables = {**spec.env, **launch.secrets}
        files["entrypoint"] = exports({k: v for k, v in variables.items() if not _STEERING.fullmatch(k)})
    return files


def mounts_of(spec: JobSpec) -> list[str]:
    """Those whose source is known before the job starts."""
    return [_as_option(mount) for mount in spec.mounts if not mount.is_in_workspace]


def _as_option(mount: Mount) -> str:
    return f"{mount.source}:{mount.destination}{':ro' if mount.read_only else ''}"


def lasting_folders(layout: Layout, launch: Launch) -> list[str]:
    """RUNFERRY_SHARED and RUNFERRY_CACHE."""
    return [layout.shared(launch.shared_owner), layout.cache(launch.cache)]


def make_mount_sources(layout: Layout, launch: Launch) -> str:
    """Shell text that makes the sources which lie in the workspace or the cache, since both may start empty."""
    in_cache = f"{layout.cache(launch.cache)}/"
    sources = [
        '"$rf_work"/' * mount.is_in_workspace + quote(mount.source)
        for mount in launch.spec.mounts
        if mount.is_in_workspace or mount.source.startswith(in_cache)
    ]
    return "".join(f"[ -e {source} ] || mkdir -p {source} || exit\n" for source in sources)


def task_mounts(layout: Layout, launch: Launch) -> str:
    """The job's own files, each at its own path. Logs, markers and registry logins stay outside."""
    job = f"{layout.attempt(launch.mark)}/job"
    scripts = ["task.sh", "script", *(["private/secrets"] if launch.secrets else [])]
    scripts += [] if launch.spec.script else ["on_error.sh"]
    own = [f"{folder}:{folder}" for folder in lasting_folders(layout, launch)]
    own += [f"{job}/{name}:{job}/{name}:ro" for name in scripts]
    asked = ['"$rf_work"/' * mount.is_in_workspace + quote(_as_option(mount)) for mount in launch.spec.mounts]
    return ",".join(
        ['"$rf_work:$rf_work,$rf_output:$rf_output,$rf_summary:$rf_summary"', quote(",".join(own)), *asked]
    )


def apptainer(
    layout: Layout, launch: Launch, image: str, has_gpus: bool, max_images_mb: int = 0
) -> Container:
    before, file = "", quote(image)
    if not is_file(image) or "://" in image:
        # Apptainer refuses a tag beside a digest.
        address = image if is_file(image) else "docker://" + re.sub(r":[^/@:]*@", "@", normalise(image))
        file = '"$rf_image"'
        before = use_cached_image(layout, launch, _APPTAINER, max_images_mb) + (
            'if [ -z "$rf_image" ]; then\n'
            '    rf_image=$rf_dir/job/private/image-$rf_part.sif; rm -f "$rf_image"\n'
            f"    ({_PULL} {file} {quote(address)}) || exit\n"
            "fi"
        )
    command = ["apptainer", "run" if launch.spec.entrypoint else "exec", "--no-home", *["--nv"] * has_gpus]
    return Container(
        make_mount_sources(layout, launch) + before,
        prefix=f'{join(command)} --bind {task_mounts(layout, launch)} --pwd "$rf_work" {file}',
    )
