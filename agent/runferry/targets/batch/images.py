"""Lets a job take its image from the workspace, where images.sh keeps each by its digest.

The job asks the registry itself, with its own login, so the cache gives no job what the registry would refuse it.
An untrusted job reads the trusted images, but what it fetches goes into a folder of its own scope.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from shlex import join, quote
from typing import NamedTuple

from runferry.model.common.images import DOCKER_HUB, HUB_REGISTRY, is_file, normalise, registry_of
from runferry.model.data.origin import TRUSTED_SCOPE
from runferry.model.rules.caches import is_trusted
from runferry.targets.interface import Launch, Login
from runferry.targets.workspace.layout import Layout

PATIENCE_SECONDS = 60  # without a sign of life, after which another job takes a fetch over

_FUNCTIONS = Path(__file__).with_name("images.sh").read_text()
_REFERENCE = re.compile(r"([a-z0-9.:-]+)/([a-z0-9._/-]+)(?::([\w.-]+))?(?:@(sha256:[0-9a-f]{64}))?", re.ASCII)


class Runtime(NamedTuple):
    """How a container runtime fetches an image into a file."""

    program: str
    suffix: str
    pull: str  # shell text that fetches $rf_host/$rf_path, by the digest $1, into the file $2
    allows_http: str  # shell text that succeeds if the site lets the runtime pull without TLS


def use_cached_image(layout: Layout, launch: Launch, runtime: Runtime, max_mb: int) -> str:
    """Shell text that sets rf_image to a file, or leaves it empty if the runtime must pull as usual."""
    image = launch.spec.image or ""
    reference = None if is_file(image) else _REFERENCE.fullmatch(normalise(image))
    if not (reference and max_mb):
        return "rf_image=\n"
    host, path, tag, digest = reference.groups()
    host = HUB_REGISTRY if host == DOCKER_HUB else host
    scope = TRUSTED_SCOPE if is_trusted(launch.cache) else launch.cache
    call = join(["rf_use_cached_image", host, path, digest or tag or "latest", runtime.suffix])
    return f"""\
rf_image= rf_host={quote(host)} rf_path={quote(path)}
rf_images={quote(layout.images)} rf_most_image_bytes={max_mb << 20} rf_patience={PATIENCE_SECONDS}
rf_own_images=$rf_images/{quote(scope)} rf_trusted_images=$rf_images/{TRUSTED_SCOPE}
rf_pull() ({runtime.pull})
rf_allows_http() {{ {runtime.allows_http}; }}
{_FUNCTIONS}
! command -v {runtime.program} >/dev/null || {call}
"""


def login_for(image: str, logins: Sequence[Login]) -> Login | None:
    return next((each for each in logins if registry_of(f"{each.registry}/x") == registry_of(image)), None)


def curl_config(login: Login | None) -> str:
    if not login:
        return ""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})
    return 'user = "{}"\n'.format(f"{login.username}:{login.password}".translate(escapes))
