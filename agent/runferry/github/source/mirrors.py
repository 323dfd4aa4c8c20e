"""Keeps what was fetched of each repository in the state folder, so that a request fetches only what is new.

A repository has a shallow mirror, and a second one with its whole history once a job asks for that. So a
fetch of the whole history never holds up the requests that need one commit. A mirror is only a cache: one
that is damaged, or that does not fit, is deleted and fetched again.
"""

import asyncio
import os
import shutil
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import structlog

from runferry.errors import RunferryError
from runferry.github.source.git import Git, GitError
from runferry.model.data.origin import Origin, Repository

log = structlog.get_logger()

MAX_PACKS = 50  # each fetch adds one, and git slows down with many
_ALL_REFS = ("+refs/heads/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*")
_ALL_FETCHED_REFS = ("+refs/remotes/origin/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*")
_LEFT_BY_A_KILL = (
    "*.lock",
    "refs/**/*.lock",
    "objects/pack/tmp_*",
    "objects/pack/.tmp-*",
    "objects/pack/*.keep",
)


class Mirrors:
    """The bare repositories in one folder. Each is used by one request at a time."""

    def __init__(self, folder: Path, max_mb: int, local_git: Git) -> None:
        self._folder = folder.absolute()
        self._max_bytes = max_mb << 20
        self._local_git = local_git
        self._locks: defaultdict[Path, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def copy(self, git: Git, origin: Origin, depth: int, clone: Path) -> None:
        """Bring the commit into the repository `clone`, by way of the mirror. Depth 0 brings all branches and tags."""
        mirror = self._path(origin.repository, depth)
        try:
            async with self._locks[mirror]:
                try:
                    await self._fetch_and_copy(git, origin, depth, mirror, clone)
                except GitError as error:
                    await self._remove(mirror, str(error))
                    raise
                finally:
                    await asyncio.to_thread(_clear_leftovers, mirror)
        finally:
            await self._make_room()

    async def has_fetched(self, repository: Repository) -> bool:
        """Whether git is known to have worked for this repository, also before a restart."""
        mirrors = (self._path(repository, depth) for depth in (0, 1))
        return await asyncio.to_thread(lambda: any(map(_packs, mirrors)))

    async def tidy(self) -> None:
        """Merge each mirror's packs once they are many, which also drops what no recent commit needs."""
        for mirror in await asyncio.to_thread(self._sizes):
            if len(await asyncio.to_thread(_packs, mirror)) > MAX_PACKS:
                async with self._locks[mirror]:
                    try:
                        await asyncio.to_thread(_clear_leftovers, mirror)
                        await self._local_git.run(
                            mirror, "repack", "-a", "-d", "-q", "-n", "--no-write-bitmap-index"
                        )
                    except (RunferryError, OSError) as error:
                        await self._remove(mirror, str(error))
        await self._make_room()

    async def _fetch_and_copy(self, git: Git, origin: Origin, depth: int, mirror: Path, clone: Path) -> None:
        # A ref tells GitHub what the mirror has. Naming it by one digit keeps at most 16 recent commits.
        recent = f"refs/recent/{origin.sha[0]}"
        extent = (f"--depth={depth}",) if depth else ("--prune", "--update-shallow")
        fetch = ("fetch", "--quiet", "--no-tags", "--no-recurse-submodules", *extent)
        if await asyncio.to_thread(_open, mirror):
            await self._local_git.run(mirror, "init", "--quiet", "--bare")
        if depth != 1 or not await asyncio.to_thread(_points_at, mirror / recent, origin.sha):
            url = f"{origin.repository.html_url}.git"
            await git.run(mirror, *fetch, url, f"+{origin.sha}:{recent}", *(() if depth else _ALL_REFS))
        try:
            await self._local_git.run(
                clone, *fetch, str(mirror), recent, *(() if depth else _ALL_FETCHED_REFS)
            )
        except RunferryError as error:  # no server has a part in this, whatever git's words suggest
            raise GitError(str(error)) from None

    def _path(self, repository: Repository, depth: int) -> Path:
        return self._folder / f"{repository.id}{'' if depth else '-history'}.git"

    async def _make_room(self) -> None:
        """Delete the mirrors that were used longest ago until the rest fit. One that is in use stays for now."""
        sizes = await asyncio.to_thread(self._sizes)
        total = sum(sizes.values())
        # A mirror that is too large by itself goes first.
        for mirror in sorted(sizes, key=lambda each: sizes[each] <= self._max_bytes):
            if total > self._max_bytes and not self._locks[mirror].locked():
                async with self._locks[mirror]:
                    await self._remove(mirror, "the mirrors are larger than max_mirror_mb")
                total -= sizes[mirror]

    def _sizes(self) -> dict[Path, int]:
        """Each mirror's bytes, beginning with the one that was used longest ago."""
        found = []
        for mirror in self._folder.glob("[0-9]*.git"):
            with suppress(FileNotFoundError):  # it is being changed, and is measured again after that
                size = sum(path.stat().st_size for path in mirror.glob("objects/*/*"))
                found.append((mirror.stat().st_mtime, mirror, size))
        return {mirror: size for _, mirror, size in sorted(found)}

    async def _remove(self, mirror: Path, reason: str) -> None:
        log.warning("mirror.removed", mirror=mirror.name, reason=reason)
        await asyncio.to_thread(shutil.rmtree, mirror, ignore_errors=True)


def _open(mirror: Path) -> bool:
    """Make the folder ready for use, date it now, and return whether it has no repository yet."""
    mirror.parent.mkdir(mode=0o700, exist_ok=True)
    mirror.mkdir(exist_ok=True)
    os.utime(mirror)
    _clear_leftovers(mirror)
    return not (mirror / "objects").exists()


def _clear_leftovers(mirror: Path) -> None:
    for pattern in _LEFT_BY_A_KILL:
        for path in mirror.glob(pattern):
            path.unlink(missing_ok=True)


def _points_at(ref: Path, sha: str) -> bool:
    return ref.is_file() and ref.read_bytes().strip() == sha.encode()


def _packs(mirror: Path) -> list[Path]:
    return list(mirror.glob("objects/pack/*.pack"))
