"""Matches what a job names against what the operator allows, without falling for a look-alike."""

import re
from fnmatch import fnmatchcase

from runferry.model.common.globs import S3, fixed_start
from runferry.model.common.images import is_file, normalise
from runferry.model.config.sections import StorageConfig

REFERENCE = re.compile(r"[a-z0-9.:-]+(/[a-z0-9][a-z0-9._-]*)+(:\w[\w.-]*)?(@\w+:[0-9a-f]+)?", re.ASCII)


def image_matches(image: str, pattern: str) -> bool:
    """A pattern without a tag takes every tag and digest. `*` in the host stays within the host."""
    if pattern == "*":
        return True
    if is_file(image) or is_file(pattern):
        return is_file(image) and _is_plain_path(image) and fnmatchcase(image, pattern)
    if not REFERENCE.fullmatch(normalise(image)):
        return False
    wanted = _parts(normalise(pattern), default_version="*")
    return all(map(fnmatchcase, _parts(normalise(image), default_version="latest"), wanted))


def repository_matches(image: str, pattern: str) -> bool:
    """Whether the pattern would take the image under some tag or digest."""
    host, repository, _ = _parts(normalise(pattern), default_version="*")
    return image_matches(image, f"{host}/{repository}")


def is_under(url: str, prefix: str) -> bool:
    """Whether the address lies below the prefix, taken as a folder.

    To S3, the prefix `team` would also list `team-b/`.
    """
    return _is_plain_path(url) and url.startswith(prefix.rstrip("/") + "/")


def reaches_storage(url: str, storage: StorageConfig | None) -> bool:
    """Whether a prefix or glob could list the daemon's own files, which hold other repositories' logs."""
    if storage is None:
        return False
    own = f"{S3}{storage.bucket}/{storage.prefix.strip('/')}".rstrip("/") + "/"
    literal = fixed_start(url)
    return literal.startswith(own) or own.startswith(literal)


def _parts(reference: str, default_version: str) -> tuple[str, str, str]:
    """Host, repository and version. Beside a digest, a tag means nothing to a registry."""
    host, _, rest = reference.partition("/")
    named, _, digest = rest.partition("@")
    repository, _, tag = named.partition(":")
    return host, repository, digest or tag or default_version


def _is_plain_path(path: str) -> bool:
    """Nothing that a shell, a proxy or an S3 clone might resolve to somewhere else."""
    return not re.search(r"(^|/)\.\.(/|$)|[\\$`]|%2[ef]", path, re.IGNORECASE)
