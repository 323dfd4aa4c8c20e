"""Runs a job in its `image` through pyxis, the Slurm plugin that starts enroot containers."""

import re
from collections.abc import Sequence
from shlex import quote

from runferry.errors import InputError
from runferry.model.common.images import DOCKER_HUB, HUB_AUTH, HUB_REGISTRY, is_file, normalise, registry_of
from runferry.targets.batch.containers import (
    Container,
    lasting_folders,
    make_mount_sources,
    mounts_of,
    task_mounts,
)
from runferry.targets.batch.images import Runtime, use_cached_image
from runferry.targets.interface import Launch, Login
from runferry.targets.slurm.options import Options
from runferry.targets.workspace.layout import Layout

_ENROOT = Runtime(
    program="enroot",
    suffix="sqsh",
    pull='enroot import --output "$2" "docker://$rf_host#$rf_path:$1"',
    allows_http="[[ $ENROOT_ALLOW_HTTP =~ ^(1|[yYtT].*)$ ]]",
)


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


def around_tasks(layout: Layout, launch: Launch, image: str, max_images_mb: int) -> Container:
    """Options for srun. The container has no name, so it runs its entrypoint and goes with its step."""
    options = [
        '--container-image="$rf_image"',
        f"--container-mounts={task_mounts(layout, launch)}",
        '--container-workdir="$rf_work" --no-container-mount-home',
        "--container-entrypoint" if launch.spec.entrypoint else "--no-container-entrypoint",
    ]
    before = make_mount_sources(layout, launch) + use_cached_image(layout, launch, _ENROOT, max_images_mb)
    before += f'[ "$rf_image" ] || rf_image={quote(enroot_name(image))}'
    return Container(before, prefix=" ".join(options))


def around_script(layout: Layout, launch: Launch, options: Options, is_runtime: bool) -> Options:
    """Options for sbatch. pyxis then puts the batch script in the container, which needs all its folders."""
    spec = launch.spec
    by_key = spec.script and spec.image and is_runtime
    image = enroot_name(spec.image or "") if by_key else options.get("container-image")
    if not image:
        return {}
    folders = (
        layout.attempt(launch.mark),
        layout.request(launch.request_id),
        *lasting_folders(layout, launch),
    )
    mounts = [*(f"{path}:{path}" for path in folders), *mounts_of(spec)]
    mounts += [str(options["container-mounts"])] if "container-mounts" in options else []
    container: Options = {"container-image": image, "container-mounts": ",".join(mounts)}
    if spec.entrypoint:
        container["container-entrypoint"] = True
    if by_key and "container-mount-home" not in options:
        container["no-container-mount-home"] = True
    return container
