"""This machine as a host."""

import asyncio
import contextlib
import errno
import os
import pwd
import shutil
import stat
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, TypeVar

from runferry.errors import UnavailableError
from runferry.event_loop import child_process
from runferry.targets.hosts.hangs import HangGuard, Item, Probe, probe_links, probe_span
from runferry.targets.hosts.interface import (
    BASH,
    COMMAND_SECONDS,
    Entry,
    Found,
    Result,
    Root,
    Scan,
    Span,
    Unreadable,
)
from runferry.targets.hosts.streaming import READ_SCRIPT, Sink, stream_through

INHERITED = ("PATH", "HOME", "LANG", "TMPDIR", "SLURM_CONF", "SLURM_CONF_SERVER")
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO)
_KINDS: dict[int, Literal["file", "link", "special"]] = {stat.S_IFREG: "file", stat.S_IFLNK: "link"}

T = TypeVar("T")


def plain_environment() -> dict[str, str]:
    """Enough to find programs and Slurm. The rest of the daemon's environment may hold credentials."""
    environment = {"PATH": os.defpath}
    with contextlib.suppress(KeyError):  # a container's user may have no name
        user = pwd.getpwuid(os.getuid())
        environment |= {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}
    return environment | {name: os.environ[name] for name in INHERITED if name in os.environ}


class LocalHost:
    """Runs commands as child processes, and reads files in threads."""

    def __init__(self) -> None:
        self._guard = HangGuard(self)

    @property
    def bulk(self) -> "LocalHost":
        return self

    async def close(self) -> None:
        """There is no connection."""

    async def run(self, script: str, timeout: float = COMMAND_SECONDS) -> Result:
        async with _bash('eval "$(cat)"') as process:
            try:
                async with asyncio.timeout(timeout):
                    # In braces, a script that the daemon's death cut short is a syntax error, and does nothing.
                    stdout, stderr = await process.communicate(os.fsencode(f"{{ :\n{script}\n}}"))
                    return Result(await process.wait(), stdout, stderr)
            except TimeoutError:
                raise UnavailableError(f"A command gave no answer in {timeout:g} s") from None

    async def stream(self, script: str, stdin: AsyncIterator[bytes], stdout: Sink) -> Result:
        async with _bash(READ_SCRIPT) as process:
            stderr = await stream_through(process, script, stdin, stdout)
            return Result(await process.wait(), b"", stderr)

    async def put(self, source: Path, destination: str) -> None:
        try:
            await asyncio.wrap_future(_in_own_thread(lambda: shutil.copyfile(source, destination)))
        except OSError as error:
            raise UnavailableError(f"Could not write {destination}: {error.strerror}") from error

    async def scan(self, base: str, roots: Sequence[Root], seconds: float, limit: int) -> Scan:
        walk = _Walk(base, limit)
        work = _in_own_thread(lambda: walk.run(roots))
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await asyncio.wrap_future(work)
        finally:
            walk.is_stopped = True

        async def is_running() -> bool:
            return not work.done()

        *finished, unfinished = walk.found
        return Scan(finished, replace(unfinished, entries=unfinished.entries[:]), not walk.room, is_running)

    async def resolve(self, paths: Sequence[str]) -> Sequence[str | Unreadable]:
        return await self.map_files(os.path.realpath, paths, probe_links)

    async def read(self, spans: Sequence[Span]) -> Sequence[bytes | Unreadable | None]:
        return await self.map_files(_read, spans, probe_span)

    async def map_files(
        self, work: Callable[[Item], T], items: Sequence[Item], probe: Callable[[Item], Probe]
    ) -> list[T | Unreadable]:
        """Do blocking work on files. An item that hangs holds up no other."""
        return await self._guard.run(
            lambda usable: asyncio.wrap_future(_in_own_thread(lambda: [*map(work, usable)])), items, probe
        )


def _bash(command: str) -> contextlib.AbstractAsyncContextManager[asyncio.subprocess.Process]:
    def unstartable(error: OSError) -> Exception:
        return UnavailableError(f"Could not start bash: {error}")

    return child_process([*BASH, command], unstartable, env=plain_environment(), cwd="/")


def _in_own_thread(work: Callable[[], T]) -> Future[T]:
    """For work that may hang or take long. In the shared pool it would hold up other work, and the exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class _Walk:
    """One scan, which a thread carries out while the event loop may look at how far it has come."""

    def __init__(self, base: str, limit: int) -> None:
        self._base = base
        self.room = limit
        self.found = [Found()]  # the last is the root that is being listed
        self.is_stopped = False

    def run(self, roots: Sequence[Root]) -> None:
        for root in roots:
            waiting = [(root.folder, 0)]
            while waiting:
                if self.is_stopped or not self.room:
                    return
                path, level = waiting.pop()
                waiting += [(f"{path}/{name}", level + 1) for name in self._visit(root, path, level)]
            self.found.append(Found())

    def _visit(self, root: Root, path: str, level: int) -> Sequence[str]:
        """Note a file, or return the names in a folder that are to be visited."""
        found, is_on_the_way = self.found[-1], level < len(root.way)
        try:
            status = os.lstat(f"{self._base}/{path}")
            if stat.S_ISDIR(status.st_mode):
                if level < len(root.way) + root.depth:
                    names = os.listdir(f"{self._base}/{path}")  # noqa: PTH208 - pathlib is slow
                    return [name for name in names if name == root.way[level]] if is_on_the_way else names
            elif not is_on_the_way and (
                stat.S_ISLNK(status.st_mode) or fnmatchcase(path.rpartition("/")[2], root.name)
            ):
                found.entries.append(_entry(path, status))
                self.room -= 1
        except OSError as error:
            found.is_missing |= error.errno == errno.ENOENT and not level
            if error.errno not in _ABSENT:
                found.error = f"{path}: {error.strerror}"
        return []


def _entry(path: str, status: os.stat_result) -> Entry:
    kind, mode = _KINDS.get(stat.S_IFMT(status.st_mode), "special"), stat.S_IMODE(status.st_mode)
    return Entry(path, kind, status.st_size, status.st_ino, status.st_mtime_ns, mode, status.st_ctime_ns)


def _read(span: Span) -> bytes | Unreadable | None:
    try:
        return _read_regular(span)
    except OSError as error:
        if error.errno in _ABSENT or span.inode is not None:  # the latter will be read again
            return None
        return Unreadable(f"Could not read {span.path}: {error.strerror}")


def _read_regular(span: Span) -> bytes | None:
    descriptor = os.open(span.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        opened = os.fstat(descriptor)
        if not stat.S_ISREG(opened.st_mode) or os.path.realpath(span.path) != span.path:
            return None
        if not os.path.samestat(opened, os.lstat(span.path)):
            return None
        return os.pread(descriptor, span.length, span.offset)
    finally:
        os.close(descriptor)
