"""Runs a job's tasks in its `image`, through pyxis or Apptainer."""

import re
from collections.abc import Sequence
from shlex import join, quote
from typing import NamedTuple

from runferry.errors import InputError
from runferry.model.images import DOCKER_HUB, HUB_AUTH, HUB_REGISTRY, is_file, normalise, registry_of
from runferry.model.plan import JobSpec
from runferry.targets.interface import Launch, Login
from runferry.targets.workspace.layout import Layout
from runferry.targets.workspace.script import exports

# Variables that would steer the programs which start the container, rather than what is in it.
_STEERING = re.compile(
    r"PATH|HOME|ENV|IFS|SHELLOPTS|PS4|TMPDIR|GCONV_PATH|LOCPATH"
    r"|(rf_|BASH|LD_|GLIBC_|XDG_|_?SLURM|SRUN_|PMI|PYXIS_|ENROOT_|APPTAINER|SINGULARITY).*"
)


class Container(NamedTuple):
    """Shell text around the task."""

    before: str = ""
    srun_options: str = ""
    prefix: str = ""


def check_container(spec: JobSpec) -> None:
    if spec.image and (spec.image.startswith("-") or not re.fullmatch(r"[!-~]+", spec.image)):
        raise InputError(f"{spec.where}: {spec.image!r} is not the name of an image")
    for mount in spec.mounts:
        if not mount.source.startswith("/"):
            raise InputError(
                f"{spec.where}: on Slurm a mount's source is an absolute path, not {mount.source!r}"
            )
        for path in (mount.source, mount.destination):
            if set(path) & set(',:\\"') or not path.isprintable():
                raise InputError(f"{spec.where}: on Slurm a mount's path cannot hold , : \\ or \": {path!r}")


def enroot_name(image: str) -> str:
    """REGISTRY#PATH. A digest goes in the tag's place, where old releases of enroot take it too."""
    if is_file(image):
        return image
    registry, _, path = normalise(image).partition("/")
    path, at, digest = path.partition("@")
    if at:
        path = f"{path.partition(':')[0]}:{digest}"
    return f"{HUB_REGISTRY if registry == DOCKER_HUB else registry}#{path}"


def enroot_credentials(logins: Sequence[Login]) -> str:
    lines = []
    for login in logins:
        # enroot splits the line at spaces, and hands a password that starts with $ to a shell.
        if not re.fullmatch(r"[!-~]+ [!#%-~][!-~]*", f"{login.username} {login.password}"):
            raise InputError(
                f'enroot cannot use the login for {login.registry}: it has a space, or starts with $ or "'
            )
        is_hub = registry_of(f"{login.registry}/image") == DOCKER_HUB
        for machine in (HUB_REGISTRY, HUB_AUTH) if is_hub else (login.registry.partition(":")[0],):
            lines.append(f"machine {machine} login {login.username} password {login.password}\n")
    return "".join(lines)


def private_files(runtime: str, launch: Launch) -> dict[str, str]:
    spec, files = launch.spec, {}
    if runtime == "pyxis" and launch.logins and (spec.image or spec.script):
        files[".credentials"] = enroot_credentials(launch.logins)
    if runtime == "apptainer" and spec.image:
        own = [
            login for login in launch.logins if registry_of(f"{login.registry}/x") == registry_of(spec.image)
        ]
        files["login"] = "".join(
            exports(
                {"APPTAINER_DOCKER_USERNAME": login.username, "APPTAINER_DOCKER_PASSWORD": login.password}
            )
            for login in own[:1]
        )
    if spec.image and spec.entrypoint:  # it runs before the task script has set them
        variables = {**spec.env, **launch.secrets}
        files["entrypoint"] = exports({k: v for k, v in variables.items() if not _STEERING.fullmatch(k)})
    return files


def mounts_of(spec: JobSpec) -> list[str]:
    return [f"{mount.source}:{mount.destination}{':ro' if mount.read_only else ''}" for mount in spec.mounts]


def _mounts(layout: Layout, launch: Launch) -> str:
    """The job's own files, each at its own path. Logs, markers and registry logins stay outside."""
    job, shared = f"{layout.attempt(launch.mark)}/job", layout.shared(launch.shared_owner)
    scripts = ["task.sh", "script", *(["private/secrets"] if launch.secrets else [])]
    own = [f"{shared}:{shared}", *(f"{job}/{name}:{job}/{name}:ro" for name in scripts)]
    return '"$rf_work:$rf_work",' + quote(",".join([*own, *mounts_of(launch.spec)]))


def pyxis(layout: Layout, launch: Launch, image: str) -> Container:
    name = f'--container-name={launch.mark}-"$rf_part-$rf_run"'
    each_node = 'srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1'
    before = f"""\
rf_after+=" rf_remove_container"
rf_remove_container() {{ # unless the site's epilog does it, a named container stays on its node
    [ "$rf_how" = stopped ] || ! command -v enroot >/dev/null ||
        {each_node} enroot remove -f pyxis_{name.partition("=")[2]} >/dev/null 2>&1
}}
{each_node} {name} {quote(f"--container-image={enroot_name(image)}")} --no-container-entrypoint true || exit"""
    entrypoint = "--container-entrypoint" if launch.spec.entrypoint else "--no-container-entrypoint"
    options = f'{name} --container-mounts={_mounts(layout, launch)} --container-workdir="$rf_work"'
    return Container(before, f"{options} --no-container-mount-home {entrypoint}")


def apptainer(layout: Layout, launch: Launch, image: str, has_gpus: bool) -> Container:
    before, file = "", quote(image)
    if not is_file(image) or "://" in image:
        # Apptainer refuses a tag beside a digest.
        address = image if is_file(image) else "docker://" + re.sub(r":[^/@:]*@", "@", normalise(image))
        file = '"$rf_dir/job/private/image-$rf_part.sif"'
        before = f'(. "$rf_dir/job/private/login"; apptainer pull --force {file} {quote(address)}) || exit'
    command = ["apptainer", "run" if launch.spec.entrypoint else "exec", "--no-home", *["--nv"] * has_gpus]
    return Container(
        before, prefix=f'{join(command)} --bind {_mounts(layout, launch)} --pwd "$rf_work" {file}'
    )
