"""Runs git for the daemon: with time limits, with a token only in its environment, and with no config but ours."""

import asyncio
import base64
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from yarl import URL

from runferry.errors import InputError, UnavailableError
from runferry.event_loop import child_process, in_background

GIT_SECONDS = 1800
DISK_CHECK_SECONDS = 1
OLDEST_GIT = "2.27"
_PASSED_ON = (
    *("PATH", "LD_LIBRARY_PATH", "GIT_EXEC_PATH"),  # a git from a module needs these
    *("HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy", "SSL_CERT_FILE", "GIT_SSL_CAINFO"),
)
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
    ("core.packedGitWindowSize", "16m"),  # with the next three, git's memory does not grow with a pack
    ("core.packedGitLimit", "48m"),
    ("core.deltaBaseCacheLimit", "32m"),
    ("pack.windowMemory", "32m"),
    ("protocol.version", "2"),
    ("http.lowSpeedLimit", "1"),
    ("http.lowSpeedTime", "60"),
)
_REFUSALS = ("not found", "not our ref", "error: 403", "not allowed", "not a git command")
_OUTAGES = (
    *("unable to access", "RPC failed", "early EOF", "disconnect", "hung up", "could not read Username"),
    *("No space left", "quota exceeded"),
)

Settings = Sequence[tuple[str, str]]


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
            settings.append((f"http.{server}/.extraheader", f"Authorization: {basic_login(token)}"))
        if url and ca_file:
            settings.append((f"http.{server}/.sslCAInfo", str(ca_file)))
            if others := environment.pop("GIT_SSL_CAINFO", None):  # as a variable it would override that
                settings.append(("http.sslCAInfo", others))
        self._environment, self._settings = environment, settings

    async def run(
        self,
        folder: Path,
        *arguments: str,
        stdin: bytes = b"",
        settings: Settings = (),
        also_ok: int = 0,
        into: IO[bytes] | None = None,
    ) -> bytes:
        """Returns its output, unless that goes `into` a file. `also_ok` is an exit code that is no error.

        Raises InputError where trying again would not help, and otherwise UnavailableError.
        """
        environment = self._environment | {
            # The ceiling keeps git from taking a repository around the state folder for a damaged one in it.
            "GIT_CEILING_DIRECTORIES": str(folder.parent),
            "GIT_CONFIG_PARAMETERS": _as_parameters([*self._settings, *settings]),
        }
        if not await asyncio.to_thread(shutil.which, "git"):
            raise InputError(f"the daemon's host has no git. It needs {OLDEST_GIT} or later")
        options = {"cwd": folder, "env": environment, "stdout": into or asyncio.subprocess.PIPE}
        async with (
            child_process(["git", *arguments], lambda error: error, umask=0o022, **options) as process,
            in_background(process.communicate(stdin)) as talking,
        ):
            try:
                async with asyncio.timeout(GIT_SECONDS):
                    while not (await asyncio.wait([talking], timeout=DISK_CHECK_SECONDS))[0]:
                        await asyncio.to_thread(self.require_room, folder)
            except TimeoutError:
                raise UnavailableError(f"git {arguments[0]} timed out") from None
        output, complaint = talking.result()
        if process.returncode not in (0, also_ok):
            words = complaint[-1000:].decode(errors="replace").split()
            raise _error(f"git {arguments[0]}: {' '.join(words)}")
        return output

    def require_room(self, folder: Path, more_bytes: int = 0) -> None:
        """Blocks. A huge repository must not take the room that the record needs."""
        if shutil.disk_usage(folder).free - more_bytes < self._min_free_mb << 20:
            raise UnavailableError(
                f"the state folder has no room for it (min_free_mb is {self._min_free_mb})"
            )


def _as_parameters(settings: Settings) -> str:
    """The form in which git hands `-c` options to its children. GIT_CONFIG_COUNT would need git 2.31."""
    return " ".join("'" + f"{key}={value}".replace("'", r"'\''") + "'" for key, value in settings)


def _error(message: str) -> InputError | UnavailableError:
    if any(sign in message for sign in _REFUSALS):
        return InputError(message)
    return UnavailableError(message) if any(sign in message for sign in _OUTAGES) else GitError(message)
