"""Runs a job in its `image` through pyxis, the Slurm plugin that starts enroot containers."""

import re
from collections.abc import Sequence

from runferry.errors import InputError
from runferry.model.common.images import DOCKER_HUB, HUB_AUTH, HUB_REGISTRY, is_file, normalise, registry_of
from runferry.model.config.sections import SlurmConfig
from runferry.model.data.plan import JobSpec
from runferry.targets.batch.containers import as_option, lasting_mounts
from runferry.targets.interface import Launch, Login
from runferry.targets.shell import Piece
from runferry.targets.slurm.sbatch.options import Options
from runferry.targets.workspace.layout import Layout

# Registries whose tokens come from another host. A job asks any other for that host, but pyxis pulls a
# script's image before the job can.
_KNOWN_HOSTS = {
    DOCKER_HUB: [HUB_REGISTRY, HUB_AUTH],
    "registry.gitlab.com": ["registry.gitlab.com", "gitlab.com"],
}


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
        for machine in _KNOWN_HOSTS.get(_registry(login), [login.registry.partition(":")[0]]):
            lines.append(f"machine {machine} login {login.username} password {login.password}\n")
    return "".join(lines)


def _registry(login: Login) -> str:
    return registry_of(f"{login.registry}/image")


def logins(layout: Layout, launch: Launch, is_runtime: bool) -> Piece:
    """A script without an `image` gets them too, for its own `srun --container-image`."""
    if not (is_runtime and launch.logins and (launch.spec.image or launch.spec.script)):
        return Piece(values={"enroot_logins": None})
    private = {".credentials": enroot_credentials(launch.logins)}
    asked = [login.registry for login in launch.logins if _registry(login) not in _KNOWN_HOSTS]
    values = {"enroot_logins": layout.private(launch.mark), "login_registries": asked}
    return Piece(["slurm/enroot.sh", "slurm/enroot_logins.sh"], values, private=private)


def around_tasks(launch: Launch) -> Piece:
    return Piece(["slurm/enroot.sh", "slurm/pyxis.sh"], {"image_name": enroot_name(launch.spec.image or "")})


def starts_script(config: SlurmConfig, spec: JobSpec, options: Options) -> bool:
    """Whether pyxis puts the whole batch script in the container."""
    is_by_key = bool(spec.image) and config.container_runtime == "pyxis"
    return bool(spec.script) and (is_by_key or "container-image" in options)


def around_script(layout: Layout, launch: Launch, options: Options) -> Options:
    """Options for sbatch. The batch script needs all its folders in the container."""
    spec = launch.spec
    mounts = [f"{path}:{path}" for path in (layout.attempt(launch.mark), layout.request(launch.request_id))]
    mounts += [f"{path}:{path}" for path in map(layout.attempt, filter(None, [spec.workspace_at]))]
    mounts += [*lasting_mounts(layout, launch), *map(as_option, spec.mounts)]
    mounts += [str(options["container-mounts"])] if "container-mounts" in options else []
    image = enroot_name(spec.image) if spec.image else options["container-image"]
    container: Options = {"container-image": image, "container-mounts": ",".join(mounts)}
    if spec.entrypoint:
        container["container-entrypoint"] = True
    if spec.image and "container-mount-home" not in options:
        container["no-container-mount-home"] = True
    return container
