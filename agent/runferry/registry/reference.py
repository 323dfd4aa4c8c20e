"""An image's name in a registry, checked so that no part of it can change the meaning of a URL."""

import re
from dataclasses import dataclass

from runferry.errors import InputError
from runferry.model.common.images import has_host, normalise

TAG = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
DIGEST = r"sha256:[0-9a-f]{64}"
_WORD = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?P<host>[a-z0-9.-]+(?::\d+)?)/(?P<path>{_WORD}(?:/{_WORD})*)(?::(?P<tag>{TAG}))?(?:@(?P<digest>{DIGEST}))?"
)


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
