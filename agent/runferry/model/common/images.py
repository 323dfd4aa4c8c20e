"""One spelling for an image, whichever of Docker's, enroot's or Apptainer's a user chose."""

DOCKER_HUB = "docker.io"
HUB_REGISTRY, HUB_AUTH = "registry-1.docker.io", "auth.docker.io"  # the hosts behind that name
DOCKER_HUB_ALIASES = {"index.docker.io", HUB_REGISTRY}


def is_file(image: str) -> bool:
    """A squashfs or SIF file on the cluster, or a source other than a registry, such as `library://`."""
    return image.startswith(("/", "./", "../", "~")) or "://" in image.removeprefix("docker://")


def has_host(image: str) -> bool:
    first, slash, _ = image.partition("/")
    return bool(slash) and ("." in first or ":" in first or first == "localhost")


def normalise(image: str) -> str:
    """With its host, and the tag or digest as given: `ubuntu:24.04` is `docker.io/library/ubuntu:24.04`."""
    if is_file(image):
        return image
    image = image.removeprefix("docker://")
    if "#" in image:  # enroot's [USER@][REGISTRY#]IMAGE
        login, _, path = image.partition("#")
        host = login.rpartition("@")[2]
    else:
        host, _, path = (image if has_host(image) else f"{DOCKER_HUB}/{image}").partition("/")
    host = DOCKER_HUB if host.lower() in DOCKER_HUB_ALIASES else host.lower()
    return f"{host}/library/{path}" if host == DOCKER_HUB and "/" not in path else f"{host}/{path}"


def registry_of(image: str) -> str:
    return normalise(image).partition("/")[0]
