"""Opens an SSH connection, and says what to do when that fails."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import SplitResult, urlsplit

import asyncssh

from runferry.errors import UnavailableError
from runferry.model.config.sections import SshConfig
from runferry.targets.hosts.interface import HostError, HostKeyError

CONNECT_SECONDS = 20
KEEPALIVE_SECONDS = 10
WINDOW_BYTES = (
    8 << 20
)  # what a channel may have on its way to us. The default would take four round trips for that


async def connect(config: SshConfig) -> asyncssh.SSHClientConnection:
    """What the config leaves out comes from ~/.ssh/config, as for `ssh`."""
    address = urlsplit(f"//{config.ssh}")
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            options = await asyncio.to_thread(_options, config, address)
            return await asyncssh.connect(**options)
    except asyncssh.HostKeyNotVerifiable as error:
        port = f"-p {address.port} " if address.port else ""
        raise HostKeyError(
            f"The host key of {config.ssh}, or of a jump host before it, is unknown or has changed",
            f"Check its fingerprint with the cluster's admins, then run: ssh-keyscan {port}{address.hostname}"
            f" >> {config.known_hosts_file or '~/.ssh/known_hosts'}",
        ) from error
    except asyncssh.PermissionDenied as error:
        fix = "Add the public half of `ssh_key_file` to that user's ~/.ssh/authorized_keys."
        raise HostError(f"{config.ssh} did not accept the SSH key", fix) from error
    except (ValueError, FileNotFoundError, PermissionError) as error:
        fix = "Check `ssh_key_file` (a key with no passphrase), `known_hosts_file` and ~/.ssh/config."
        raise HostError(f"The SSH settings for {config.ssh} cannot be used: {error}", fix) from error
    except (asyncssh.Error, OSError) as error:
        fix = "Check the address in `ssh`, and that this host may reach it."
        raise HostError(f"Could not connect to {config.ssh}: {str(error) or 'no answer'}", fix) from error


def _options(config: SshConfig, address: SplitResult) -> dict[str, Any]:
    options: dict[str, Any] = {
        "host": address.hostname,
        "port": address.port or (),
        "username": address.username or (),
        "window": WINDOW_BYTES,
        "keepalive_interval": KEEPALIVE_SECONDS,
        "encryption_algs": "^aes256-gcm@openssh.com",  # first: far cheaper a packet than asyncssh's ChaCha20
        # Whatever ~/.ssh/config says, nothing of the daemon's goes along, and no terminal alters bytes.
        "agent_forwarding": False,
        "send_env": [],
        "request_pty": False,
    }
    if config.ssh_key_file:
        options["client_keys"] = [str(config.ssh_key_file)]
    if config.known_hosts_file:
        options["known_hosts"] = str(config.known_hosts_file)
    elif asyncssh.SSHClientConnectionOptions(config=(), **options).known_hosts is None:
        options["known_hosts"] = ([], [], [])  # asyncssh takes `UserKnownHostsFile none` to mean any key
    return options


@contextmanager
def as_unavailable(address: str | None) -> Iterator[None]:
    try:
        yield
    except (asyncssh.Error, OSError, EOFError) as error:
        raise UnavailableError(f"SSH to {address} failed: {str(error) or 'no answer in time'}") from error
