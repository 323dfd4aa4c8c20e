"""The machine on which a target's commands run and its files lie: this one, or one behind SSH."""

import warnings

from runferry.model.config.sections import SshConfig
from runferry.targets.hosts.interface import Host
from runferry.targets.hosts.local import LocalHost


def open_host(config: SshConfig) -> Host:
    """Contacts nothing yet. The owner ends with `close`."""
    if config.ssh is None:
        return LocalHost()
    with warnings.catch_warnings(action="ignore"):  # asyncssh warns of old ciphers on import
        from runferry.targets.hosts.ssh import SshHost
    return SshHost(config)
