"""The values with which a job's tasks run in its `image`: those that any runtime needs, and Apptainer's."""

import re
from collections.abc import Sequence

from runferry.errors import InputError
from runferry.model.common.images import DOCKER_HUB, HUB_REGISTRY, is_file, normalise, registry_of
from runferry.model.config.sections import BatchConfig, LocalConfig
from runferry.model.data.origin import TRUSTED_SCOPE
from runferry.model.data.plan import JobSpec, Mount
from runferry.model.rules.caches import is_trusted
from runferry.targets.hosts.interface import Host
from runferry.targets.interface import Launch, Login
from runferry.targets.shell import SCRIPTS, Piece, Values, exports, with_values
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
    private = {"curl": _curl_login(spec.image or "", launch.logins)}
    if spec.entrypoint:
        variables = {**spec.env, **launch.secrets}
        private["entrypoint"] = exports({k: v for k, v in variables.items() if not _STEERING.fullmatch(k)})
    return Piece(["batch/images.sh", "batch/containers.sh"], values, private=private)


def _image_cache(layout: Layout, launch: Launch, max_mb: int) -> Values:
    """For images.sh. An image without a host is not kept."""
    return {
        **_reference(launch.spec.image or "" if max_mb else ""),
        "images": layout.images,
        "trusted_images": f"{layout.images}/{TRUSTED_SCOPE}",
        "own_images": f"{layout.images}/{TRUSTED_SCOPE if is_trusted(launch.cache) else launch.cache}",
        "most_image_bytes": max_mb << 20,
        "patience": PATIENCE_SECONDS,
    }


def _reference(image: str) -> Values:
    reference = None if is_file(image) else _REFERENCE.fullmatch(normalise(image))
    host, path, tag, digest = reference.groups() if image and reference else [None] * 4
    host = HUB_REGISTRY if host == DOCKER_HUB else host
    return {"image_host": host, "image_path": path, "image_version": digest or tag or "latest"}


async def identify_image(
    host: Host, config: BatchConfig | LocalConfig, image: str, logins: Sequence[Login] | None
) -> str | None:
    """The registry is asked as a job asks it, with the variables that `setup` exports, such as a proxy."""
    file, reference = image if image.startswith("/") else None, _reference(image)
    if not file and isinstance(config, LocalConfig):
        return "not used"
    if not file and (logins is None or not reference["image_host"]):
        return None
    variables = "\n".join(line for line in config.setup if line.startswith("export "))
    login = _curl_login(image, logins or ())
    script = with_values(
        "batch/identify_image.sh", image_file=file, login=login, exports=variables, **reference
    )
    result = await host.bulk.run(SCRIPTS["batch/images.sh"] + script)
    return None if result.code else result.checked("look at an image").strip() or None


def as_option(mount: Mount) -> str:
    return f"{mount.source}:{mount.destination}{':ro' if mount.read_only else ''}"


def lasting_mounts(layout: Layout, launch: Launch) -> list[str]:
    """Of RUNFERRY_SHARED and RUNFERRY_CACHE."""
    return [f"{path}:{path}" for path in (layout.shared(launch.shared_owner), layout.cache(launch.cache))]


def _login(image: str, logins: Sequence[Login]) -> Login | None:
    return next((each for each in logins if registry_of(f"{each.registry}/x") == registry_of(image)), None)


def _curl_login(image: str, logins: Sequence[Login]) -> str:
    login = _login(image, logins)
    user = login and f"{login.username}:{login.password}".translate(_CURL_ESCAPES)
    return f'user = "{user}"\n' if user else ""


def apptainer(launch: Launch) -> Piece:
    image = launch.spec.image or ""
    login = _login(image, launch.logins)
    # Apptainer refuses a tag beside a digest.
    name = image if is_file(image) else "docker://" + re.sub(r":[^/@:]*@", "@", normalise(image))
    account = login and {
        "APPTAINER_DOCKER_USERNAME": login.username,
        "APPTAINER_DOCKER_PASSWORD": login.password,
    }
    values: Values = {"image_name": name, "is_image_file": "://" not in name}
    return Piece(["batch/apptainer.sh"], values, private={"login": exports(account or {})})
