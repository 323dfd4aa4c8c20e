"""Which of the daemon's files must stay from jobs, and which targets run jobs as a user who owns them."""

import os
import pwd
import socket
from pathlib import Path
from urllib.parse import urlsplit

from runferry.model.config.sections import BatchConfig, Config, KubernetesConfig, LocalConfig, SshConfig

OWN_USER_FIX = 'Give jobs a user of their own: see "Run jobs as another Unix user" in docs/security.md.'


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


def targets_of_own_user(config: Config) -> list[str]:
    """As far as the config tells. `doctor` also asks each SSH host, which may share this one's files."""
    return [
        name
        for name, target in config.targets.items()
        if isinstance(target, LocalConfig) or (isinstance(target, BatchConfig) and _is_own_login(target.ssh))
    ]


def _is_own_login(ssh: str | None) -> bool:
    if ssh is None:
        return True
    address = urlsplit(f"//{ssh}")
    is_here = address.hostname in ("localhost", "127.0.0.1", "::1", socket.gethostname().lower())
    return is_here and address.username in (None, own_user())
