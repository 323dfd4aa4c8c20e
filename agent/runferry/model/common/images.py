"""An image's name: one spelling for those of Docker, enroot and Apptainer, and its checked parts in a registry."""

import re
from dataclasses import dataclass

from runferry.errors import InputError

DOCKER_HUB = "docker.io"
HUB_REGISTRY, HUB_AUTH = "registry-1.docker.io", "auth.docker.io"  # the hosts behind that name
DOCKER_HUB_ALIASES = {"index.docker.io", HUB_REGISTRY}
TAG = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
DIGEST = r"sha256:[0-9a-f]{64}"
_WORD = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?P<host>[a-z0-9.-]+(?::\d+)?)/(?P<path>{_WORD}(?:/{_WORD})*)(?::(?P<tag>{TAG}))?(?:@(?P<digest>{DIGEST}))?"
)


def is_file(image: str) -> bool:
    """A squashfs or SIF file on the cluster, or a source other than a registry, such as `library://`."""
    return image.startswith(("/", "./", "../", "~")) or "://" in image.removeprefix("docker://")


def pinned_digest(image: str) -> str | None:
    named = re.search(f"@({DIGEST})$", image)
    return named[1] if named and not is_file(image) else None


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


@dataclass(frozen=True)
class Reference:
    """An image's host, repository, and tag or digest."""

    host: str
    path: str
    version: str = "latest"  # a tag or a digest

    @classmethod
    def parse(cls, image: str) -> "Reference":
        match = _REFERENCE.fullmatch(normalise(image.strip()))
        if not match:
            raise InputError(f"{image[:200]!r} is not the name of an image in a registry")
        return cls(match["host"], match["path"], match["digest"] or match["tag"] or "latest")

    @property
    def repository(self) -> str:
        return f"{self.host}/{self.path}"

    def at(self, version: str) -> "Reference":
        if not re.fullmatch(f"{TAG}|{DIGEST}", version):
            raise InputError(f"{version[:200]!r} is not a valid image tag")
        return Reference(self.host, self.path, version)

    def beside(self, repository: str | None) -> "Reference":
        """The same version in another repository of this registry, named with or without the host."""
        if repository is None:
            return self
        other = Reference.parse(repository if has_host(repository) else f"{self.host}/{repository}")
        if other.host != self.host or other.version != "latest":
            raise InputError(f"{repository!r} must name a repository of {self.host}, without a tag")
        return other.at(self.version)

    def __str__(self) -> str:
        return f"{self.repository}{'@' if ':' in self.version else ':'}{self.version}"
