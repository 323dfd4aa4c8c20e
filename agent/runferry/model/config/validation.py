"""What a config must satisfy beyond its types: references between sections, and values with a syntax."""

import re
import zoneinfo
from collections.abc import Collection, Iterable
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


def check_config(config: Config) -> None:
    """Raises the first Problem."""
    _check_url(("github", "api_url"), config.github.api_url)
    _check_url(("github", "oidc_issuer"), config.github.oidc_issuer)
    _check_time_zone(config.time_zone)
    _check_repos(config)
    _check_targets(config)
    _check_destinations(config)
    if config.storage:
        _check_url(("storage", "endpoint_url"), config.storage.endpoint_url)
        _check_form(("storage", "bucket"), config.storage.bucket, r"\w[\w.-]+", "a bucket's bare name")
    for name in config.secrets:
        _check_name(("secrets", name), r"[A-Za-z_]\w*", "a variable's name, such as HF_TOKEN")
    for host, registry in config.registries.items():
        key = ("registries", host)
        _check_name(key, _HOST, 'a host, such as "ghcr.io"')
        if registry.auth_host is not None:
            _check_form((*key, "auth_host"), registry.auth_host, _HOST, "a host, such as auth.docker.io")
        if (registry.username is None) != (registry.password_file is None):
            raise Problem(key, f"[{dotted(key)}] needs both 'username' and 'password_file', or neither.")


def _check_repos(config: Config) -> None:
    seen: set[str] = set()
    for name, repo in config.repos.items():
        key = ("repos", name)
        _check_name(key, r"[\w-]+/([\w.-]+|\*)", '"owner/name" or "owner/*"')
        if name.lower() in seen:
            raise Problem(key, f"[{dotted(key)}] is given twice: GitHub's names ignore case.")
        seen.add(name.lower())
        _check_policy(config, key, repo)
        for index, rule in enumerate(repo.rules):
            _check_rule(config, (*key, "rules", position(index)), rule)


def _check_rule(config: Config, key: KeyPath, rule: Rule) -> None:
    _check_policy(config, key, rule)
    _check_events((*key, "when", "events"), rule.when.events)
    for name, value in rule.when:
        if value == ():
            part = (*key, "when", name)
            raise Problem(part, f"{dotted(part)} is empty, so the rule would never apply.")


def _check_policy(config: Config, key: KeyPath, policy: Policy) -> None:
    _check_known((*key, "targets"), policy.targets, "targets", config.targets)
    _check_known((*key, "secrets"), policy.secrets, "secrets", config.secrets)
    destinations = [name for name in policy.publish if not WILDCARD.search(name)]
    _check_known((*key, "publish"), destinations, "destinations", config.destinations)
    _check_events((*key, "events"), policy.events)


def _check_events(key: KeyPath, events: tuple[str, ...] | None) -> None:
    for event in events or ():
        _check_form(key, event, r"[a-z_]+", "an event's name, such as push")


def _check_targets(config: Config) -> None:
    for name, target in config.targets.items():
        key = ("targets", name)
        _check_name(key, _NAME, "up to 63 letters, digits, _, . and -")
        _check_known((*key, "registries"), target.registries, "registries", config.registries)
        if isinstance(target, KubernetesConfig):
            label = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
            _check_form((*key, "namespace"), target.namespace, label, "lower-case letters, digits and -")
            if target.cache_claim and not (target.helper_image or target.default_image):
                claim = (*key, "cache_claim")
                raise Problem(
                    claim, f"{dotted(claim)} needs 'helper_image', for the pod that tidies the claim."
                )
        if isinstance(target, BatchConfig):
            _check_ssh(key, target)
        if isinstance(target, SlurmConfig):
            for option in target.defaults:
                expected = "a long sbatch option without its leading dashes"
                _check_name((*key, "defaults", option), r"[a-z][a-z0-9_-]*", expected)


def _check_destinations(config: Config) -> None:
    for name, destination in config.destinations.items():
        key = ("destinations", name)
        _check_name(key, _NAME, "up to 63 letters, digits, _, . and -")
        _check_ssh(key, destination)
        _check_url((*key, "url"), destination.url)
        if destination.ssh and destination.path.startswith(S3):
            raise Problem((*key, "ssh"), f"[{dotted(key)}] has an s3:// path, so 'ssh' has no effect.")


def _check_ssh(key: KeyPath, section: SshConfig) -> None:
    for name in ("ssh_key_file", "known_hosts_file"):
        if section.ssh is None and getattr(section, name):
            raise Problem((*key, name), f"{dotted((*key, name))} has no effect without 'ssh'.")


def _check_time_zone(name: str) -> None:
    try:
        if name != "UTC":
            zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        nearest = suggestion(name, sorted(zoneinfo.available_timezones()))
        raise Problem(
            ("time_zone",), f"time_zone {quoted(name)} is not known on this host.{nearest}"
        ) from None


def _check_url(key: KeyPath, url: str | None) -> None:
    if url is None:
        return
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"\s", url):
        raise Problem(
            key, f"{dotted(key)} must be an address that starts with https://, but is {quoted(url)}."
        )


def _check_known(key: KeyPath, names: Iterable[str], section: str, known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            missing = f"there is no [{dotted((section, name))}]"
            raise Problem(key, f"{dotted(key)} names {quoted(name)}, but {missing}.{suggestion(name, known)}")


def _check_form(key: KeyPath, value: str, pattern: str, expected: str) -> None:
    if not re.fullmatch(pattern, value, re.ASCII):
        raise Problem(key, f"{dotted(key)} must be {expected}, but is {quoted(value)}.")


def _check_name(key: KeyPath, pattern: str, expected: str) -> None:
    if not re.fullmatch(pattern, key[-1], re.ASCII):
        raise Problem(key, f"the name {quoted(key[-1])} in [{dotted(key[:-1])}] must be {expected}.")
