"""A host behind a kept SSH connection, which is opened again whenever it is found closed."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from shlex import join
from typing import Any
from urllib.parse import SplitResult, urlsplit

import asyncssh

from runferry.errors import UnavailableError
from runferry.event_loop import loop_time
from runferry.model.config.sections import SshConfig
from runferry.targets.hosts.find import find_script, read_rows
from runferry.targets.hosts.hangs import HangGuard, probe_links, probe_span
from runferry.targets.hosts.interface import (
    COMMAND_SECONDS,
    HostError,
    HostKeyError,
    Result,
    Root,
    Scan,
    Span,
    Unreadable,
    is_process_running,
)
from runferry.targets.hosts.sftp import Sftp
from runferry.targets.hosts.shell import Shell, start_bash
from runferry.targets.hosts.streaming import READ_SCRIPT, Sink, stream_through

SHELLS = 4  # with SFTP, 5 channels: sshd allows 10, and refuses some well below that
SLOWEST_UPLOAD = 100_000  # bytes a second
UPLOAD_BLOCK_BYTES = 32 << 10
UPLOAD_BLOCKS = 32  # in flight at once. Each request of another upload waits behind them
LONG_LISTING_ROWS = 5000  # more are read in a thread
RESOLVE_SECONDS = 20
RETRY_SECONDS = 2  # after a failed login; many in a row get an address banned

_STUCK = (TimeoutError, asyncssh.ChannelOpenError, asyncssh.SFTPConnectionLost, asyncssh.SFTPNoConnection)

CONNECT_SECONDS = 20
KEEPALIVE_SECONDS = 10
WINDOW_BYTES = 8 << 20  # in flight to us on one channel. The default would take four round trips for that


class SshSession:
    """A connection, and the channels that are open on it."""

    def __init__(self, connection: asyncssh.SSHClientConnection) -> None:
        self.connection = connection
        self.idle: list[Shell] = []
        self.sftp: Sftp | None = None
        self.uploads = 0  # under way
        self._is_dropped = False

    @property
    def is_open(self) -> bool:
        return not self._is_dropped and not self.connection.is_closed()

    def drop(self) -> None:
        self._is_dropped = True
        self.connection.abort()


class SshHost:
    """Runs commands in a few kept shells, and moves files over SFTP."""

    def __init__(self, config: SshConfig) -> None:
        self._config = config
        self._session: SshSession | None = None
        self._failure: tuple[float, HostError] | None = None
        self._opening = asyncio.Lock()
        self._shells = asyncio.Semaphore(SHELLS)
        self._bulk: SshHost | None = None
        self._guard = HangGuard(self, self._abandon_sftp)

    @property
    def bulk(self) -> "SshHost":
        """A second connection: on one, a short reply would queue behind all that a transfer has in flight."""
        self._bulk = self._bulk or SshHost(self._config)
        return self._bulk

    async def close(self) -> None:
        if self._bulk:
            await self._bulk.close()
        session, self._session = self._session, None
        if session:
            session.drop()
            await session.connection.wait_closed()

    async def run(self, script: str, timeout: float = COMMAND_SECONDS) -> Result:
        with as_unavailable(self._config.ssh):
            async with self._shells, self._using(timeout) as session:
                session.idle = [shell for shell in session.idle if shell.is_open]
                shell = session.idle.pop() if session.idle else await Shell.open(session.connection)
                try:
                    result = await shell.run(script)
                except BaseException:
                    shell.close()
                    raise
                session.idle.append(shell)
                return result

    async def stream(self, script: str, stdin: AsyncIterator[bytes], stdout: Sink) -> Result:
        """On a connection of its own, which no other call's trouble drops."""
        with as_unavailable(self._config.ssh):
            async with await connect(self._config) as connection:
                process = await start_bash(connection, READ_SCRIPT)
                stderr = await stream_through(process, script, stdin, stdout)
                code = (await process.wait()).returncode
            return Result(code or 0, b"", stderr)

    async def put(self, source: Path, destination: str) -> None:
        with as_unavailable(self._config.ssh):
            size = (await asyncio.to_thread(source.stat)).st_size
            async with self._using(COMMAND_SECONDS + size / SLOWEST_UPLOAD) as session:
                sftp = await self._sftp(session)
                session.uploads += 1
                try:
                    await sftp.client.put(
                        source,
                        os.fsencode(destination),
                        follow_symlinks=True,
                        block_size=UPLOAD_BLOCK_BYTES,
                        max_requests=UPLOAD_BLOCKS,
                    )
                finally:
                    session.uploads -= 1

    async def scan(self, base: str, roots: Sequence[Root], seconds: float, limit: int) -> Scan:
        result = await self.run(find_script(base, roots, seconds, limit), seconds + COMMAND_SECONDS)
        if result.code:
            raise UnavailableError(f"Could not list {base}: {result.complaint}")
        pid, *rows, _ = result.stdout.split(b"\0")
        read = partial(read_rows, roots, rows)
        *finished, unfinished = await asyncio.to_thread(read) if len(rows) > LONG_LISTING_ROWS else read()
        is_at_limit = len(rows) >= limit + len(roots)
        return Scan(finished, unfinished, is_at_limit, partial(is_process_running, self, int(pid)))

    async def resolve(self, paths: Sequence[str]) -> Sequence[str | Unreadable]:
        return await self._guard.run(self._resolve, paths, probe_links)

    async def _resolve(self, paths: Sequence[str]) -> Sequence[str]:
        """The shell waits for `cat` alone, and not for ever: a link may lead to a mount that hangs."""
        if not paths:
            return []
        resolving = f"exec 2>/dev/null; printf '%s\\0' {join(paths)} | xargs -0 realpath -mz --"
        result = await self.run(f"timeout {RESOLVE_SECONDS} cat < <({resolving})")
        if len(reals := os.fsdecode(result.stdout).split("\0")[:-1]) != len(paths):
            raise UnavailableError(f"Could not resolve links: {result.complaint}")
        return reals

    async def read(self, spans: Sequence[Span]) -> Sequence[bytes | Unreadable | None]:
        return await self._guard.run(self._read, spans, probe_span)

    async def _read(self, spans: Sequence[Span]) -> Sequence[bytes | Unreadable | None]:
        with as_unavailable(self._config.ssh):
            async with self._using(COMMAND_SECONDS) as session:
                return await (await self._sftp(session)).read(spans)

    def _abandon_sftp(self) -> None:
        """An SFTP server answers in order, so one that is stuck is of no more use."""
        session = self._session
        if session and session.uploads:  # they would wait for ever. This way they fail, and are sent again
            session.drop()
        elif session and session.sftp:
            session.sftp.client.exit()
            session.sftp = None

    async def _connected(self) -> SshSession:
        async with self._opening:
            if self._session and self._session.is_open:
                return self._session
            if self._failure and loop_time() < self._failure[0]:
                raise self._failure[1].with_traceback(None)
            try:
                self._session = SshSession(await connect(self._config))
            except HostError as error:
                self._failure = (loop_time() + RETRY_SECONDS, error)
                raise
            return self._session

    @asynccontextmanager
    async def _using(self, timeout: float) -> AsyncIterator[SshSession]:
        session = await self._connected()
        try:
            async with asyncio.timeout(timeout):
                yield session
        except _STUCK:
            # sshd counts a channel until its command ends, which a hung one may never do.
            session.drop()
            raise

    async def _sftp(self, session: SshSession) -> Sftp:
        async with self._opening:
            try:
                session.sftp = session.sftp or Sftp(await session.connection.start_sftp_client())
            except (asyncssh.SFTPError, asyncssh.ChannelOpenError) as error:
                session.drop()
                fix = "sshd must offer it, and the account's shell start-up files must print nothing."
                raise HostError(f"SFTP did not start on {self._config.ssh}: {error}", fix) from error
            return session.sftp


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
