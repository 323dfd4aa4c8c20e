"""What a config must satisfy beyond its types: references between sections, and values with a syntax."""

import re
import zoneinfo
from collections.abc import Collection, Iterable, Iterator
from urllib.parse import urlsplit

from runferry.model.common.globs import S3, WILDCARD
from runferry.model.common.wording import quoted, suggestion
from runferry.model.config.policy import Policy, Rule
from runferry.model.config.sections import BatchConfig, Config, KubernetesConfig, SlurmConfig, SshConfig
from runferry.model.config.toml_lines import KeyPath, dotted, position

_NAME = r"[A-Za-z0-9][\w.-]{0,62}"
_HOST = r"(\w[\w.-]*|\[[0-9A-Fa-f:.]+\])(:\d{1,5})?"


class Problem(Exception):
    """What is wrong with one key of the config. The key's path leads to its line in the file."""

    def __init__(self, key: KeyPath, message: str) -> None:
        self.key = key
        self.message = message


def find_problems(config: Config) -> Iterator[Problem]:
    yield from _url(("github", "api_url"), config.github.api_url)
    yield from _url(("github", "oidc_issuer"), config.github.oidc_issuer)
    yield from _time_zone(config.time_zone)
    yield from _repos(config)
    yield from _targets(config)
    yield from _destinations(config)
    if config.storage:
        yield from _url(("storage", "endpoint_url"), config.storage.endpoint_url)
        yield from _form(("storage", "bucket"), config.storage.bucket, r"\w[\w.-]+", "a bucket's bare name")
    for name in config.secrets:
        yield from _name(("secrets", name), r"[A-Za-z_]\w*", "a variable's name, such as HF_TOKEN")
    for host, registry in config.registries.items():
        yield from _name(("registries", host), _HOST, 'a host, such as "ghcr.io"')
        key = ("registries", host)
        if registry.auth_host is not None:
            yield from _form((*key, "auth_host"), registry.auth_host, _HOST, "a host, such as auth.docker.io")
        if (registry.username is None) != (registry.password_file is None):
            yield Problem(key, f"[{dotted(key)}] needs both 'username' and 'password_file', or neither.")


def _repos(config: Config) -> Iterator[Problem]:
    seen: set[str] = set()
    for name, repo in config.repos.items():
        key = ("repos", name)
        yield from _name(key, r"[\w-]+/([\w.-]+|\*)", '"owner/name" or "owner/*"')
        if name.lower() in seen:
            yield Problem(key, f"[{dotted(key)}] is given twice: GitHub's names ignore case.")
        seen.add(name.lower())
        yield from _policy(config, key, repo)
        for index, rule in enumerate(repo.rules):
            yield from _rule(config, (*key, "rules", position(index)), rule)


def _rule(config: Config, key: KeyPath, rule: Rule) -> Iterator[Problem]:
    yield from _policy(config, key, rule)
    yield from _events((*key, "when", "events"), rule.when.events)
    for name, value in rule.when:
        if value == ():
            part = (*key, "when", name)
            yield Problem(part, f"{dotted(part)} is empty, so the rule would never apply.")


def _policy(config: Config, key: KeyPath, policy: Policy) -> Iterator[Problem]:
    yield from _known((*key, "targets"), policy.targets, "targets", config.targets)
    yield from _known((*key, "secrets"), policy.secrets, "secrets", config.secrets)
    destinations = [name for name in policy.publish if not WILDCARD.search(name)]
    yield from _known((*key, "publish"), destinations, "destinations", config.destinations)
    yield from _events((*key, "events"), policy.events)


def _events(key: KeyPath, events: tuple[str, ...] | None) -> Iterator[Problem]:
    for event in events or ():
        yield from _form(key, event, r"[a-z_]+", "an event's name, such as push")


def _targets(config: Config) -> Iterator[Problem]:
    for name, target in config.targets.items():
        key = ("targets", name)
        yield from _name(key, _NAME, "up to 63 letters, digits, _, . and -")
        yield from _known((*key, "registries"), target.registries, "registries", config.registries)
        if isinstance(target, KubernetesConfig):
            label = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
            yield from _form((*key, "namespace"), target.namespace, label, "lower-case letters, digits and -")
            if target.cache_claim and not (target.helper_image or target.default_image):
                claim = (*key, "cache_claim")
                yield Problem(
                    claim, f"{dotted(claim)} needs 'helper_image', for the pod that tidies the claim."
                )
        if isinstance(target, BatchConfig):
            yield from _ssh(key, target)
        if isinstance(target, SlurmConfig):
            for option in target.defaults:
                expected = "a long sbatch option without its leading dashes"
                yield from _name((*key, "defaults", option), r"[a-z][a-z0-9_-]*", expected)


def _destinations(config: Config) -> Iterator[Problem]:
    for name, destination in config.destinations.items():
        key = ("destinations", name)
        yield from _name(key, _NAME, "up to 63 letters, digits, _, . and -")
        yield from _ssh(key, destination)
        yield from _url((*key, "url"), destination.url)
        if destination.ssh and destination.path.startswith(S3):
            yield Problem((*key, "ssh"), f"[{dotted(key)}] has an s3:// path, so 'ssh' has no effect.")


def _ssh(key: KeyPath, section: SshConfig) -> Iterator[Problem]:
    if section.ssh is not None:
        return
    for name in ("ssh_key_file", "known_hosts_file"):
        if getattr(section, name):
            yield Problem((*key, name), f"{dotted((*key, name))} has no effect without 'ssh'.")


def _time_zone(name: str) -> Iterator[Problem]:
    try:
        if name != "UTC":
            zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        nearest = suggestion(name, sorted(zoneinfo.available_timezones()))
        yield Problem(("time_zone",), f"time_zone {quoted(name)} is not known on this host.{nearest}")


def _url(key: KeyPath, url: str | None) -> Iterator[Problem]:
    if url is None:
        return
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"\s", url):
        yield Problem(
            key, f"{dotted(key)} must be an address that starts with https://, but is {quoted(url)}."
        )


def _known(key: KeyPath, names: Iterable[str], section: str, known: Collection[str]) -> Iterator[Problem]:
    for name in names:
        if name not in known:
            missing = f"there is no [{dotted((section, name))}]"
            yield Problem(key, f"{dotted(key)} names {quoted(name)}, but {missing}.{suggestion(name, known)}")


def _form(key: KeyPath, value: str, pattern: str, expected: str) -> Iterator[Problem]:
    if not re.fullmatch(pattern, value, re.ASCII):
        yield Problem(key, f"{dotted(key)} must be {expected}, but is {quoted(value)}.")


def _name(key: KeyPath, pattern: str, expected: str) -> Iterator[Problem]:
    if not re.fullmatch(pattern, key[-1], re.ASCII):
        yield Problem(key, f"the name {quoted(key[-1])} in [{dotted(key[:-1])}] must be {expected}.")
