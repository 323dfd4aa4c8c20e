"""Keeps what was fetched of each repository in the state folder, so that a request fetches only what is new.

A repository has a shallow mirror, and a second one with its whole history once a job asks for that. So a
fetch of the whole history never holds up the requests that need one commit. A mirror is only a cache: one
that is damaged, or that does not fit, is deleted and fetched again.
"""

import asyncio
import os
import re
import shutil
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import structlog

from runferry.errors import RunferryError
from runferry.github.source.git import Git, GitError
from runferry.model.data.origin import Origin, Repository
from runferry.model.data.tree import LINK, Tree, TreeEntry

log = structlog.get_logger()

MAX_PACKS = 50  # each fetch adds one, and git slows down with many
_ALL_REFS = ("+refs/heads/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*")
LATEST_TAG = "refs/recent/tag"  # in a shallow mirror: the tag of the request that holds it
_LEFT_BY_A_KILL = (
    "*.lock",
    "refs/**/*.lock",
    "objects/pack/tmp_*",
    "objects/pack/.tmp-*",
    "objects/pack/*.keep",
)

NO_MATCH = 1  # an exit code of `git grep`


class Mirrors:
    """The bare repositories in one folder. Each is used by one request at a time."""

    def __init__(self, folder: Path, max_mb: int, local_git: Git) -> None:
        self._folder = folder.absolute()
        self._max_bytes = max_mb << 20
        self._local_git = local_git
        self._locks: defaultdict[Path, asyncio.Lock] = defaultdict(asyncio.Lock)

    @asynccontextmanager
    async def holding(self, git: Git, origin: Origin, depth: int = 1) -> AsyncIterator[Path]:
        """The mirror, in which the commit has this much history. Depth 0 brings all branches and tags.

        A GitError in the block deletes the mirror, so that the next try starts afresh.
        """
        mirror = self._path(origin.repository, depth)
        try:
            async with self._locks[mirror]:
                try:
                    await self._fetch(git, origin, depth, mirror)
                    yield mirror
                except GitError as error:
                    await self._remove(mirror, str(error))
                    raise
                finally:
                    await asyncio.to_thread(_clear_leftovers, mirror)
        finally:
            await self._make_room()

    async def discard(self, repository: Repository, depth: int, reason: str) -> None:
        """For a mirror whose packs have proved damaged."""
        async with self._locks[mirror := self._path(repository, depth)]:
            await self._remove(mirror, reason)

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

    async def _fetch(self, git: Git, origin: Origin, depth: int, mirror: Path) -> None:
        # A ref tells GitHub what the mirror has. Naming it by one digit keeps at most 16 recent commits.
        recent = f"refs/recent/{origin.sha[0]}"
        extent = (f"--depth={depth}",) if depth else ("--prune", "--update-shallow")
        url = f"{origin.repository.html_url}.git"
        fetch = ("fetch", "--quiet", "--no-tags", "--no-recurse-submodules", *extent, url)
        if await asyncio.to_thread(_open, mirror):
            await self._local_git.run(mirror, "init", "--quiet", "--bare")
        if depth and origin.ref.startswith("refs/tags/"):
            if await git.run(mirror, "ls-remote", url, origin.ref):  # it may have been deleted since
                await git.run(mirror, *fetch, f"+{origin.ref}:{LATEST_TAG}")
            else:
                await git.run(mirror, "update-ref", "-d", LATEST_TAG)
        if depth != 1 or not await asyncio.to_thread(_has_only, mirror, recent, origin.sha):
            await git.run(mirror, *fetch, f"+{origin.sha}:{recent}", *(() if depth else _ALL_REFS))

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
        if await asyncio.to_thread(mirror.exists):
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


def _has_only(mirror: Path, ref: str, sha: str) -> bool:
    """Whether the ref points at the commit, and the mirror's history ends there."""
    return all(sha in words_in(mirror / name) for name in (ref, "shallow"))


def words_in(path: Path) -> list[str]:
    return path.read_text(errors="replace").split() if path.is_file() else []


def _packs(mirror: Path) -> list[Path]:
    return list(mirror.glob("objects/pack/*.pack"))


async def read_tree(git: Git, mirror: Path, origin: Origin) -> Tree:
    """What `reuse` must know of a commit: its files, its links, and the variables that it names."""
    entries = await asyncio.to_thread(_entries, await git.run(mirror, "ls-tree", "-r", "-z", origin.sha))
    links = [entry for entry in entries if entry.mode == LINK]
    ids = "".join(f"{entry.sha}\n" for entry in links).encode()
    texts = _text(await git.run(mirror, "cat-file", "--batch=%(objecttype) ", stdin=ids)) if links else ""
    targets = re.findall(r"blob \n(.*?)\n(?=blob \n|\Z)", texts, re.DOTALL)
    names = f"GITHUB_({'|'.join(origin.context()).upper()})"
    found = await git.run(mirror, "grep", "-aowzE", names, origin.sha, also_ok=NO_MATCH)
    variables = await asyncio.to_thread(_variables, found)
    return Tree(entries, {entry.path: each for entry, each in zip(links, targets, strict=False)}, variables)


def _entries(listing: bytes) -> list[TreeEntry]:
    rows = (row.partition("\t") for row in _text(listing).split("\0") if row)
    return [TreeEntry(path, facts.split()[0], facts.split()[2]) for facts, _, path in rows]


def _variables(found: bytes) -> dict[str, set[str]]:
    variables = defaultdict(set)
    for match in re.finditer(r"[0-9a-f]+:([^\0]*)\0(\w+)\n", _text(found)):
        variables[match[1]].add(match[2])
    return variables


def _text(output: bytes) -> str:
    return output.decode(errors="backslashreplace")
