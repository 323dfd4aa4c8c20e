"""The values with which a job's tasks run in its `image`: those that any runtime needs, and Apptainer's."""

import re

from runferry.errors import InputError
from runferry.model.common.images import DOCKER_HUB, HUB_REGISTRY, is_file, normalise, registry_of
from runferry.model.data.origin import TRUSTED_SCOPE
from runferry.model.data.plan import JobSpec, Mount
from runferry.model.rules.caches import is_trusted
from runferry.targets.interface import Launch, Login
from runferry.targets.shell import Piece, Values, exports
from runferry.targets.workspace.layout import Layout

PATIENCE_SECONDS = 60  # without a sign of life, after which another job takes an image's fetch over

# Variables that would steer the programs which start the container, rather than what is in it.
_STEERING = re.compile(
    r"PATH|HOME|ENV|IFS|SHELLOPTS|PS4|TMPDIR|GCONV_PATH|LOCPATH"
    r"|(rf_|BASH|LD_|GLIBC_|XDG_|_?SLURM|SRUN_|PMI|PYXIS_|ENROOT_|APPTAINER|SINGULARITY).*"
)
_REFERENCE = re.compile(r"([a-z0-9.:-]+)/([a-z0-9._/-]+)(?::([\w.-]+))?(?:@(sha256:[0-9a-f]{64}))?", re.ASCII)
_CURL_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})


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


def any_runtime(layout: Layout, launch: Launch, max_images_mb: int) -> Piece:
    """The container gets the job's own files, each at its own path. Logs, markers and logins stay outside."""
    spec, job, cache = launch.spec, f"{layout.attempt(launch.mark)}/job", layout.cache(launch.cache)
    files = ["task.sh", "variables.sh", "on_error.sh", "script", *["private/secrets"] * bool(launch.secrets)]
    own = [*lasting_mounts(layout, launch), *(f"{job}/{name}:{job}/{name}:ro" for name in files)]
    values: Values = {
        "mounts": [*own, *map(as_option, spec.mounts)],
        # The workspace and the cache may start empty.
        "sources_to_make": [
            m.source for m in spec.mounts if m.is_in_workspace or m.source.startswith(f"{cache}/")
        ],
        "has_entrypoint": spec.entrypoint,
        **_image_cache(layout, launch, max_images_mb),
    }
    login = _login(launch)
    user = login and f"{login.username}:{login.password}".translate(_CURL_ESCAPES)
    private = {"curl": f'user = "{user}"\n' if user else ""}
    if spec.entrypoint:
        variables = {**spec.env, **launch.secrets}
        private["entrypoint"] = exports({k: v for k, v in variables.items() if not _STEERING.fullmatch(k)})
    return Piece(["batch/images.sh", "batch/containers.sh"], values, private=private)


def _image_cache(layout: Layout, launch: Launch, max_mb: int) -> Values:
    """For images.sh. An image without a host is not kept."""
    image = launch.spec.image or ""
    reference = _REFERENCE.fullmatch(normalise(image)) if max_mb and not is_file(image) else None
    host, path, tag, digest = reference.groups() if reference else [None] * 4
    return {
        "image_host": HUB_REGISTRY if host == DOCKER_HUB else host,
        "image_path": path,
        "image_version": digest or tag or "latest",
        "images": layout.images,
        "trusted_images": f"{layout.images}/{TRUSTED_SCOPE}",
        "own_images": f"{layout.images}/{TRUSTED_SCOPE if is_trusted(launch.cache) else launch.cache}",
        "most_image_bytes": max_mb << 20,
        "patience": PATIENCE_SECONDS,
    }


def as_option(mount: Mount) -> str:
    return f"{mount.source}:{mount.destination}{':ro' if mount.read_only else ''}"


def lasting_mounts(layout: Layout, launch: Launch) -> list[str]:
    """Of RUNFERRY_SHARED and RUNFERRY_CACHE."""
    return [f"{path}:{path}" for path in (layout.shared(launch.shared_owner), layout.cache(launch.cache))]


def _login(launch: Launch) -> Login | None:
    registry = registry_of(launch.spec.image or "")
    return next((each for each in launch.logins if registry_of(f"{each.registry}/x") == registry), None)


def apptainer(launch: Launch) -> Piece:
    image, login = launch.spec.image or "", _login(launch)
    # Apptainer refuses a tag beside a digest.
    name = image if is_file(image) else "docker://" + re.sub(r":[^/@:]*@", "@", normalise(image))
    account = login and {
        "APPTAINER_DOCKER_USERNAME": login.username,
        "APPTAINER_DOCKER_PASSWORD": login.password,
    }
    values: Values = {"image_name": name, "is_image_file": "://" not in name}
    return Piece(["batch/apptainer.sh"], values, private={"login": exports(account or {})})
