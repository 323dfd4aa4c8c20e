"""Runs git for the daemon: with time limits, with a token only in its environment, and with no config but ours."""

import asyncio
import base64
import os
import shutil
import signal
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from yarl import URL

from runferry.errors import InputError, UnavailableError

GIT_SECONDS = 1800
DISK_CHECK_SECONDS = 1
_PASSED_ON = ("PATH", "HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy", "SSL_CERT_FILE", "GIT_SSL_CAINFO")
_ENVIRONMENT = {
    "HOME": os.devnull,  # so that there is no ~/.gitconfig and no ~/.netrc
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ATTR_NOSYSTEM": "1",
    "GIT_TEMPLATE_DIR": "",  # a template may bring hooks
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_LFS_SKIP_SMUDGE": "1",
}
_SETTINGS = (
    ("gc.auto", "0"),
    ("maintenance.auto", "false"),
    ("core.logAllRefUpdates", "false"),  # a reflog would name the daemon's user and host
    ("fetch.unpackLimit", "1"),  # one pack for each fetch, since many small files are slow on NFS
    ("http.lowSpeedLimit", "1"),
    ("http.lowSpeedTime", "60"),
)
_REFUSALS = (
    "not found",
    "not our ref",
    "error: 403",
    "could not read Username",
    "not allowed",
    "not a git command",
)
_OUTAGES = ("unable to access", "RPC failed", "early EOF", "disconnect", "No space left", "quota exceeded")


class GitError(UnavailableError):
    """git failed for a reason that is not known to lie with the server, the network or the disk's room."""


def basic_login(token: str) -> str:
    """The value of the Authorization header by which GitHub's git server takes an App's token."""
    return "Basic " + base64.b64encode(f"x-access-token:{token}".encode()).decode()


class Git:
    """Runs git commands that may reach one GitHub server with one token."""

    def __init__(self, min_free_mb: int, url: str = "", token: str = "", ca_file: Path | None = None) -> None:
        self._min_free_mb = min_free_mb
        environment = {name: os.environ[name] for name in _PASSED_ON if name in os.environ} | _ENVIRONMENT
        settings = list(_SETTINGS)
        if url:
            server = URL(url).origin()
            environment["GIT_ALLOW_PROTOCOL"] = f"https:{server.scheme}"
            settings += [
                (f"http.{server}/.extraheader", f"Authorization: {basic_login(token)}"),
                (f"url.{server}/.insteadOf", f"git@{server.host}:"),
                (f"url.{server}/.insteadOf", f"ssh://git@{server.host}/"),
            ]
        if url and ca_file:
            settings.append((f"http.{server}/.sslCAInfo", str(ca_file)))
            if others := environment.pop("GIT_SSL_CAINFO", None):  # as a variable it would override that
                settings.append(("http.sslCAInfo", others))
        environment["GIT_CONFIG_COUNT"] = str(len(settings))
        for index, (key, value) in enumerate(settings):
            environment |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
        self._environment: Mapping[str, str] = environment

    async def run(self, folder: Path, *arguments: str) -> None:
        """Raises InputError where trying again would not help, and otherwise UnavailableError."""
        pipes = asyncio.subprocess
        # The ceiling keeps git from taking a repository around the state folder for a damaged one in it.
        environment = {**self._environment, "GIT_CEILING_DIRECTORIES": str(folder.parent)}
        process = await asyncio.create_subprocess_exec(
            "git", *arguments, cwd=folder, env=environment, start_new_session=True, umask=0o022,
            stdin=pipes.DEVNULL, stdout=pipes.DEVNULL, stderr=pipes.PIPE,
        )  # fmt: skip
        try:
            async with asyncio.timeout(GIT_SECONDS):
                complaint = await self._last_words(process, folder)
        except TimeoutError:
            raise UnavailableError(f"git {arguments[0]} timed out") from None
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
        if process.returncode:
            raise _error(f"git {arguments[0]}: {complaint}")

    def require_room(self, folder: Path, more_bytes: int = 0) -> None:
        """Blocks. A huge repository must not take the room that the record needs."""
        if shutil.disk_usage(folder).free - more_bytes < self._min_free_mb << 20:
            raise UnavailableError(
                f"the state folder has no room for it (min_free_mb is {self._min_free_mb})"
            )

    async def _last_words(self, process: asyncio.subprocess.Process, folder: Path) -> str:
        """Wait for git to end, with an eye on the disk, and return the end of what it said."""
        assert process.stderr
        said = b""
        while not process.stderr.at_eof():
            with suppress(TimeoutError):
                async with asyncio.timeout(DISK_CHECK_SECONDS):
                    while more := await process.stderr.read(1 << 16):
                        said = (said + more)[-1000:]
                    break
            await asyncio.to_thread(self.require_room, folder)
        await process.wait()
        return " ".join(said.decode(errors="replace").split())


def _error(message: str) -> InputError | UnavailableError:
    if any(sign in message for sign in _REFUSALS):
        return InputError(message)
    return UnavailableError(message) if any(sign in message for sign in _OUTAGES) else GitError(message)
