"""What each target's jobs can reach: the daemon's own keys and config, or the account of trusted jobs."""

import asyncio
import hashlib
import os
import pwd
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import runferry
from runferry.errors import InputError
from runferry.model.config.sections import Config, KubernetesConfig, SshConfig, TargetConfig
from runferry.targets.interface import Target
from runferry.targets.shell import with_values

SAFE_LAYOUTS = "Give jobs a Unix user of their own, or run the daemon on another machine: see docs/setup.md."
ACCEPT_RISK = (
    "If you trust everyone who can push a branch with the daemon's account, write "
    "`jobs_share_my_account = true` as the first line of the config."
)


class JobAccess(NamedTuple):
    """Whom a target's jobs run as, and whether that lets them forge checks and escape the policy."""

    account: str | None  # such as "the Unix user ci". None while only the SSH host knows
    reaches_daemon: bool = False
    files: tuple[Path, ...] = ()  # the daemon's files that a probe could read or replace


def own_user() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # in a container
        return str(os.geteuid())


def private_files(config: Config) -> list[Path]:
    sections = [*config.targets.values(), *config.destinations.values()]
    files = [
        config.github.private_key_file,
        *config.sealing_key_files,
        *(secret.file for secret in config.secrets.values()),
        *(registry.password_file for registry in config.registries.values()),
        *(each.ssh_key_file for each in sections if isinstance(each, SshConfig)),
        *(each.kubeconfig for each in sections if isinstance(each, KubernetesConfig)),
    ]
    return list(dict.fromkeys(filter(None, files)))


def configured_access(section: TargetConfig) -> JobAccess:
    """As far as the config tells. A host's name says nothing, since it may be an alias or share this host's files."""
    if isinstance(section, KubernetesConfig):
        return JobAccess(f"the namespace {section.namespace}")
    if isinstance(section, SshConfig) and section.ssh:
        login = urlsplit(f"//{section.ssh}").username
        return JobAccess(login and f"the Unix user {login}")
    return JobAccess(f"the Unix user {own_user()}", reaches_daemon=True)


async def probe_access(config: Config, config_file: Path | None, name: str, target: Target) -> JobAccess:
    """Have the jobs' user try to read each key, and see whether it may replace the config or the daemon's code."""
    section = config.targets[name]
    if not (isinstance(section, SshConfig) and section.ssh):
        return configured_access(section)
    keys, guarded = await asyncio.to_thread(_signs_of_access, config, config_file, section)
    script = with_values("access.sh", keys=[*map(str, keys)], guarded=[*map(str, guarded)])
    user, _, output = (await target.run_as_job_user(script)).partition("\n")
    files = tuple(path for path, sign in (keys | guarded).items() if sign in output)
    return JobAccess(f"the Unix user {user}", bool(files), files)


def _signs_of_access(
    config: Config, config_file: Path | None, section: SshConfig
) -> tuple[dict[Path, str], dict[Path, str]]:
    """What access.sh prints for each key that it can read, and for each file that it may replace."""
    logins = [*config.targets.values(), *config.destinations.values()]
    opened = {
        each.ssh
        for each in logins
        if isinstance(each, SshConfig) and each.ssh_key_file == section.ssh_key_file
    }
    harmless = section.ssh_key_file if len(opened) == 1 else None  # it opens only the account that jobs have
    readable = (path for path in private_files(config) if os.access(path, os.R_OK) and path.is_file())
    keys = [path for path in readable if path != harmless]
    guarded = [path.resolve() for path in (config_file, Path(runferry.__file__)) if path and path.exists()]
    return (
        {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in keys},
        {path: f"writes {path.stat().st_ino} {int(path.stat().st_mtime)}\n" for path in guarded},
    )


def require_consent(config: Config, name: str, access: JobAccess) -> None:
    """Raise InputError if nothing may run on the target. Checks show the message, so it names no path."""
    if access.reaches_daemon and not config.jobs_share_my_account:
        raise InputError(
            f"Jobs on {name} run as {access.account}, who can read the daemon's keys or change its config, "
            f"so nothing runs there. {SAFE_LAYOUTS} {ACCEPT_RISK}"
        )


def trusted_targets(config: Config) -> list[str]:
    policies = (policy for section in config.repos.values() for policy in section.all_policies())
    return sorted(
        {name for policy in policies if policy.trusted for name in policy.targets} & {*config.targets}
    )


def why_closed_to_untrusted(config: Config, name: str, probed: Mapping[str, JobAccess]) -> str | None:
    """Accounts are compared by name alone, since one cluster has many login nodes and kubeconfigs."""
    access = {each: configured_access(section) for each, section in config.targets.items()} | dict(probed)
    account, refusal = access[name].account, f"an untrusted request may not use {name}"
    if access[name].reaches_daemon:
        return f"{refusal}, whose jobs can reach the daemon's keys"
    for other in trusted_targets(config):
        if other == name or (account and account == access[other].account):
            return f"{refusal}, since trusted jobs on {other} have {account or 'the same Unix user'} too"
    return None
