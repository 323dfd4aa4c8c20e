"""What a host can do. A call that gets no answer raises `UnavailableError`."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from runferry.errors import UnavailableError

COMMAND_SECONDS = 60.0
BULK_BYTES = 1 << 20  # a larger transfer belongs on `Host.bulk`

BASH = ("bash", "--norc", "-c")


class HostError(UnavailableError):
    """A failure whose remedy is known."""

    def __init__(self, detail: str, fix: str) -> None:
        super().__init__(f"{detail}. {fix}")
        self.detail = detail
        self.fix = fix


class HostKeyError(HostError):
    """The server is not known to be the one that was meant."""


class Result(NamedTuple):
    """The exit code and the output of a command."""

    code: int
    stdout: bytes
    stderr: bytes

    @property
    def text(self) -> str:
        return self.stdout.decode(errors="replace")

    @property
    def complaint(self) -> str:
        """Its stderr, on one line."""
        return " ".join(self.stderr.decode(errors="replace").split())[-1000:] or f"exit code {self.code}"

    def checked(self, doing: str) -> str:
        if self.code != 0:
            raise UnavailableError(f"Could not {doing}: {self.complaint}")
        return self.text


class Root(NamedTuple):
    """Where a listing starts: at `way` inside `folder`.

    The names of `way` are searched for in their parents' listings, and never asked for directly. NFS would
    remember for up to a minute that there was no such file, and so hide what a job makes there later.
    """

    folder: str
    depth: int  # 0: only the start itself
    name: str = "*"  # with `*` and `?`. Links are listed whatever their names
    way: tuple[str, ...] = ()


class Entry(NamedTuple):
    """One file, link or device in a listing. Folders are not listed."""

    path: str
    kind: Literal["file", "link", "special"]
    size: int
    inode: int
    modified_ns: int
    mode: int  # the permission bits
    changed_ns: int  # its ctime, which no program can set

    @property
    def modified(self) -> int:
        return self.modified_ns // 10**9


@dataclass
class Found:
    """What lies under one root."""

    entries: list[Entry] = field(default_factory=list)
    is_missing: bool = False  # the root's folder does not exist
    error: str = ""  # why some of it could not be listed


class Scan(NamedTuple):
    """The roots that were listed to their end, in order, and the part of the next one that was reached."""

    finished: Sequence[Found]
    unfinished: Found
    is_at_limit: bool  # it stopped for the number of entries, not for the time
    is_running: Callable[[], Awaitable[bool]]  # whether the process or thread that listed still hangs


class Span(NamedTuple):
    """A part of a file."""

    path: str  # absolute, with no link in it
    offset: int
    length: int
    inode: int | None = None  # given for a file that will be read again, which a host may then keep open


class Unreadable(NamedTuple):
    """A read that failed for a fault of the file system, such as an I/O error or a hang. It may work later."""

    reason: str


class Host(Protocol):
    """A machine on which a target runs commands and reads files."""

    @property
    def bulk(self) -> "Host":
        """The same machine, for large transfers and slow commands. They hold up no call on this object."""

    async def close(self) -> None:
        """Drop connections. A later call opens them again."""

    async def run(self, script: str, timeout: float = COMMAND_SECONDS) -> Result:
        """Run bash text. It travels on stdin, so it is on no command line and may hold secrets."""

    async def stream(
        self, script: str, stdin: AsyncIterator[bytes], stdout: Callable[[bytes], Awaitable[None]]
    ) -> Result:
        """Run bash text with no time limit, for a person to talk to. The result has no stdout."""

    async def put(self, source: Path, destination: str) -> None:
        """Copy a file of this machine into a folder that exists."""

    async def scan(self, base: str, roots: Sequence[Root], seconds: float, limit: int) -> Scan:
        """List the roots in order, entering no link, until the time is up or `limit` entries are found.

        Paths are relative to `base`. Neighbouring roots that differ only in their folder are cheapest.
        """

    async def resolve(self, paths: Sequence[str]) -> Sequence[str | Unreadable]:
        """Each path with its links replaced by where they lead."""

    async def read(self, spans: Sequence[Span]) -> Sequence[bytes | Unreadable | None]:
        """Short only at a file's end. None where there is no readable, regular file, or a link on the way.

        A file that hangs holds up the others only for the few seconds that it takes to find it.
        """


async def is_process_running(host: Host, pid: int) -> bool:
    script = f"kill -0 {pid} && ! grep -qs '^State:.Z' /proc/{pid}/status"  # a zombie has ended
    return (await host.run(script)).code == 0
