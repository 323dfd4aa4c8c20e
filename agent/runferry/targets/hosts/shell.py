"""A bash that is kept open on an SSH channel.

A channel for each command would run the user's login shell, and all its start-up files, twice a second.
"""

import asyncio
import os
from uuid import uuid4

import asyncssh

from runferry.targets.hosts.interface import BASH, Result

_LOOP = (
    "export LC_ALL=C; "
    'while read -r size token && read -r -N "$size" script; do '
    '(eval "$script") </dev/null; printf "%s%03d" "$token" "$?"; printf "%s000" "$token" >&2; done'
)
_CODE_DIGITS = 3


async def start_bash(connection: asyncssh.SSHClientConnection, line: str) -> asyncssh.SSHClientProcess[bytes]:
    """The line must have no single quote or exclamation mark: tcsh and fish then pass it on as sh does."""
    return await connection.create_process(f"exec {' '.join(BASH)} '{line}'", encoding=None)


class Shell:
    """Runs one script at a time. A random token ends each reply."""

    def __init__(self, process: asyncssh.SSHClientProcess[bytes]) -> None:
        self._process = process

    @classmethod
    async def open(cls, connection: asyncssh.SSHClientConnection) -> "Shell":
        shell = cls(await start_bash(connection, _LOOP))
        try:
            await shell.run(":")  # takes away what the start-up files printed
        except BaseException:
            shell.close()
            raise
        return shell

    @property
    def is_open(self) -> bool:
        return not self._process.is_closing()

    def close(self) -> None:
        self._process.close()

    async def run(self, script: str) -> Result:
        text, token = os.fsencode(script), uuid4().hex.encode()
        self._process.stdin.write(b"%d %s\n%s" % (len(text), token, text))
        (stdout, code), (stderr, _) = await asyncio.gather(
            _read_reply(self._process.stdout, token), _read_reply(self._process.stderr, token)
        )
        return Result(code, stdout, stderr)


async def _read_reply(stream: asyncssh.SSHReader[bytes], token: bytes) -> tuple[bytes, int]:
    data = bytearray()
    ending = len(token) + _CODE_DIGITS
    while data[-ending:-_CODE_DIGITS] != token:
        if not (chunk := await stream.read(1 << 20)):
            raise EOFError("the remote shell ended; the account must be able to run bash")
        data += chunk
    return bytes(data[:-ending]), int(data[-_CODE_DIGITS:])
